//! Tasks that threads claim one at a time. The atomics come from the parent, so that loom can run the same code.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam::utils::CachePadded;

use super::atomic::{AtomicBool, AtomicUsize};
use super::{Scratch, Work};

struct Share {
    next: AtomicUsize,
    end: usize,
}

pub(super) struct Panicked;

pub(super) struct Job {
    /// Borrowed from the caller's stack, and so valid only while a task is unfinished.
    work: *const Work<'static>,
    shares: Box<[CachePadded<Share>]>,
    unfinished: CachePadded<AtomicUsize>,
    panicked: AtomicBool,
}

// SAFETY: `work` points to a `Sync` closure, and the rest is atomics.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    /// # Safety
    /// `work` must live until there is an [`outcome`](Self::outcome).
    pub(super) unsafe fn new(work: &Work, tasks: usize, threads: usize) -> Self {
        let share = |i| Share { next: AtomicUsize::new(i * tasks / threads), end: (i + 1) * tasks / threads };
        Self {
            // SAFETY: only the lifetime changes, and nobody follows the pointer once there is an outcome.
            work: unsafe { std::mem::transmute::<*const Work, *const Work<'static>>(work) },
            shares: (0..threads).map(share).map(CachePadded::new).collect(),
            unfinished: CachePadded::new(AtomicUsize::new(tasks)),
            panicked: AtomicBool::new(false),
        }
    }

    /// Runs tasks until none is unclaimed, starting with a thread's `own` share.
    pub(super) fn drain(&self, own: usize, scratch: &mut Scratch) {
        let mut finished = 0;
        for share in self.shares[own..].iter().chain(&self.shares[..own]) {
            while share.next.load(Relaxed) < share.end {
                let task = share.next.fetch_add(1, Relaxed);
                if task < share.end {
                    // SAFETY: this task is claimed and not yet counted, so there is no outcome.
                    let work = unsafe { &*self.work };
                    if catch_unwind(AssertUnwindSafe(|| work(task, scratch))).is_err() {
                        self.panicked.store(true, Relaxed);
                    }
                    finished += 1;
                }
            }
        }
        if finished > 0 {
            self.unfinished.fetch_sub(finished, Release);
        }
    }

    /// `None` while a task is unfinished. After that, all that the tasks wrote is visible.
    pub(super) fn outcome(&self) -> Option<Result<(), Panicked>> {
        (self.unfinished.load(Acquire) == 0).then(|| if self.panicked.load(Relaxed) { Err(Panicked) } else { Ok(()) })
    }
}
