//! Which recordings become graphs, and which graphs are kept.

use hotseat_backend_api::op::Add;
use hotseat_backend_api::{Backend, Op, Result, View};

use crate::mock::{self, put};

/// How many the back end keeps.
const MOST_GRAPHS: usize = 2048;
const MADE: &str = "cuGraphInstantiateWithFlags";
const LAUNCHED: &str = "cuGraphLaunch";

/// Records an addition and a read, queues them, and gives what was read.
fn add_and_read(backend: &mut dyn Backend, addend: View, sum: View, read: View) -> Result<Vec<f32>> {
    backend.overlap().unwrap().begin_recording()?;
    backend.enqueue(&Op::Add(Add::new(addend, sum)))?;
    let overlap = backend.overlap().unwrap();
    overlap.begin_read(&[read])?;
    overlap.end_recording()?;
    overlap.queue_recording()?;
    let mut floats = Vec::new();
    overlap.finish_read(&mut floats)?;
    Ok(floats)
}

#[test]
fn a_recording_becomes_a_graph_only_when_it_comes_again() {
    mock::run(|mock| {
        let mut backend = mock.open_unchecked()?;
        let ones = put(&mut *backend, 64, &[1.0; 64])?;
        let sums = put(&mut *backend, 64, &[0.0; 64])?;
        let mut prompt = |tokens| {
            let sums = sums.slice_rows(0..tokens);
            add_and_read(&mut *backend, ones.slice_rows(0..tokens), sums, sums).map(drop)
        };
        assert_eq!(mock.counts_of([MADE], || (1..=64).try_for_each(&mut prompt))?, [0]);
        assert_eq!(mock.counts_of([MADE, LAUNCHED], || prompt(7))?, [1, 1]);
        assert_eq!(mock.counts_of([MADE, LAUNCHED], || prompt(7))?, [0, 1]);
        Ok(())
    });
}

#[test]
fn once_there_is_no_room_the_stalest_graphs_go_and_no_layers_share_one() {
    mock::run(|mock| {
        let mut backend = mock.open_unchecked()?;
        let one = put(&mut *backend, 1, &[1.0])?;
        let sums = put(&mut *backend, 1, &[0.0; MOST_GRAPHS + 2])?;
        let mut layer = |index| add_and_read(&mut *backend, one, sums.slice_columns(index..index + 1), one).map(drop);
        for index in 0..MOST_GRAPHS {
            layer(index)?;
            layer(index)?;
        }
        layer(0)?;

        let calls = [MADE, "cuGraphExecDestroy", "cuGraphExecKernelNodeSetParams"];
        let mut two_new_layers = [MOST_GRAPHS, MOST_GRAPHS + 1].into_iter().cycle().take(6);
        assert_eq!(mock.counts_of(calls, || two_new_layers.try_for_each(&mut layer))?, [2, 2, 0]);
        assert_eq!(mock.counts_of([MADE, LAUNCHED], || layer(0))?, [0, 1]);
        assert_eq!(mock.counts_of([MADE, LAUNCHED], || layer(1))?, [0, 0]);
        Ok(())
    });
}

#[test]
fn a_read_into_pageable_memory_stays_out_of_graphs_and_small_reads_keep_theirs() {
    mock::run(|mock| {
        let mut backend = mock.open_unchecked()?;
        let one = put(&mut *backend, 1, &[1.0])?;
        let large = put(&mut *backend, 1, &vec![0.0; 1 << 20])?;
        let sum = large.slice_columns(0..1);
        add_and_read(&mut *backend, one, sum, sum)?;
        add_and_read(&mut *backend, one, sum, sum)?;

        mock.set("bytes that can be pinned", mock.count("pinned bytes held"));
        for expected in [3.0, 4.0, 5.0] {
            assert_eq!(add_and_read(&mut *backend, one, sum, large)?[0], expected);
        }
        assert_eq!(add_and_read(&mut *backend, one, sum, sum)?, [6.0]);
        assert_eq!([mock.count(MADE), mock.count(LAUNCHED)], [1, 2]);
        Ok(())
    });
}
