//! The order of reads, with the test in the place of the readers' threads.

use std::sync::Arc;

use hotseat_backend_api::{DType, HostPool};
use hotseat_cache_policies::trace::Phase;
use hotseat_checkpoint::Checkpoint;
use hotseat_test_models::TinyModel;

use super::readers::Queue;
use super::reading::{Reading, Request, Task};
use crate::disk::{Files, ReadMode, Scratch};
use crate::model::Model;

/// A reading for each of the first few experts of a layer. None has been asked for.
fn readings<const N: usize>(folder: &std::path::Path) -> [Arc<Reading>; N] {
    let model = Model::read(&Checkpoint::open(folder).unwrap(), [DType::F32; 2]).unwrap();
    let experts = &model.layers[0].routed.as_ref().unwrap().experts;
    let files = Arc::new(experts.on_disk(&mut Files::new(ReadMode::Ordinary)).unwrap());
    // Fewer buffers than readings, so that some have to make their own.
    let buffers = HostPool::new(2, files.buffer_bytes(1)).unwrap();
    std::array::from_fn(|expert| {
        let files = Arc::clone(&files);
        let experts = expert..expert + 1;
        Arc::new(Reading::new(Request { layer: 0, files, experts, buffers: buffers.clone(), phase: Phase::Decode }))
    })
}

fn finish(queue: &mut Queue, (reading, task): (Arc<Reading>, Task)) -> usize {
    queue.finish_task(&reading, reading.read(task, &mut Scratch::default()));
    reading.first_expert().expert
}

/// Reads all that may be read, and returns the experts in their order.
fn drain(queue: &mut Queue) -> Vec<usize> {
    let mut experts = Vec::new();
    while let Some(task) = queue.next_task() {
        experts.push(finish(queue, task));
    }
    experts.dedup();
    experts
}

#[test]
fn needed_reads_go_first_then_the_latest_prefetches_and_an_evicted_one_never() {
    let folder = TinyModel::mixtral().save();
    let [old, promoted, evicted, recent, next, missed] = readings(folder.path());
    let mut queue = Queue::default();
    queue.add_prefetches(&[Arc::clone(&old), Arc::clone(&promoted), evicted]);
    queue.add_prefetches(&[Arc::clone(&recent), Arc::clone(&next)]);
    queue.add_needed(&missed);
    queue.add_needed(&promoted);
    assert_eq!(drain(&mut queue), [5, 1, 3, 4, 0]);
    assert!([old, promoted, recent, next, missed].iter().all(|reading| reading.matrices().is_ok()));
}

#[test]
fn no_prefetch_begins_while_a_needed_read_is_under_way() {
    let folder = TinyModel::mixtral().save();
    let [missed, prefetched] = readings(folder.path());
    let mut queue = Queue::default();
    queue.add_prefetches(&[Arc::clone(&prefetched)]);
    queue.add_needed(&missed);
    let under_way: Vec<_> = std::iter::from_fn(|| queue.next_task()).collect();
    assert!(missed.has_begun() && !prefetched.has_begun());

    for task in under_way {
        finish(&mut queue, task);
    }
    assert_eq!(drain(&mut queue), [1]);
}
