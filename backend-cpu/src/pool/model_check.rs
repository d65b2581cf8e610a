//! A job under loom, which tries the orders in which threads may run and the stale values that they may read.

#[path = "job.rs"]
#[allow(clippy::duplicate_mod)]
mod job;

use std::sync::Arc;

use job::Job;
use loom::cell::UnsafeCell;
use loom::sync::atomic;

use super::{Scratch, Work};

/// loom fails on any two accesses that the job does not order.
struct Runs(UnsafeCell<usize>);

// SAFETY: that is what is being checked, and loom runs one thread at a time.
unsafe impl Sync for Runs {}

impl Runs {
    fn count(&self) -> usize {
        // SAFETY: as above.
        self.0.with_mut(|runs| unsafe { runs.replace(*runs + 1) })
    }
}

#[test]
fn each_task_runs_once_and_before_the_outcome() {
    for (threads, tasks) in [(2, 4), (3, 3)] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(if threads == 2 { 4 } else { 2 });
        model.check(move || {
            let runs = Vec::from_iter((0..tasks).map(|_| Runs(UnsafeCell::new(0))));
            let work = |task: usize, _: &mut Scratch| _ = runs[task].count();
            // SAFETY: the workers are joined below.
            let job = Arc::new(unsafe { Job::new(&work, tasks, threads) });
            let workers = Vec::from_iter((1..threads).map(|share| {
                let job = Arc::clone(&job);
                loom::thread::spawn(move || job.drain(share, &mut Scratch::default()))
            }));
            job.drain(0, &mut Scratch::default());
            while job.outcome().is_none() {
                loom::thread::yield_now();
            }
            assert!(matches!(job.outcome(), Some(Ok(()))) && runs.iter().all(|runs| runs.count() == 1));
            workers.into_iter().for_each(|worker| worker.join().unwrap());
            assert!(runs.iter().all(|runs| runs.count() == 2));
        });
    }
}
