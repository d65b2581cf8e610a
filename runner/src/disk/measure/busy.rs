//! Keeping the CPU's threads as busy as decoding does, while the disk is timed.
//!
//! Reads need processors and memory too: for their system calls, their interrupts and, on a virtual disk, the host's copy
//! of every byte. So a disk can be much slower beside arithmetic than alone.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Enough to outgrow most processors' caches, as weights do.
const WORDS: usize = (64 << 20) / size_of::<u64>();
/// The words that a thread reads between two looks at whether it is to stop.
const STRETCH: usize = 1 << 15;

/// Does some work while so many other threads read memory as fast as they can.
pub(super) fn beside_busy_threads<T>(threads: usize, work: impl FnOnce() -> T) -> T {
    let memory = vec![1_u64; WORDS];
    let is_over = AtomicBool::new(false);
    let read_from = |first: usize| {
        for stretch in memory.chunks(STRETCH).cycle().skip(first).take_while(|_| !is_over.load(Relaxed)) {
            std::hint::black_box(stretch.iter().fold(0, |sum, word| sum ^ word));
        }
    };
    std::thread::scope(|scope| {
        // It is dropped even if the work panics, without which the scope would never end.
        let _stop = RaiseOnDrop(&is_over);
        for thread in 0..threads {
            scope.spawn(move || read_from(thread * (WORDS / STRETCH) / threads));
        }
        work()
    })
}

struct RaiseOnDrop<'a>(&'a AtomicBool);

impl Drop for RaiseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_busy_threads_end_with_the_work_even_if_it_panics() {
        assert_eq!(beside_busy_threads(3, || "done"), "done");
        assert!(std::panic::catch_unwind(|| beside_busy_threads(3, || panic!("the work failed"))).is_err());
    }
}
