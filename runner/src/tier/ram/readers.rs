//! The threads that read experts from disk, and the order in which they do.
//!
//! What a step needs goes first, in the order in which it was asked for. A prefetch begins only while nothing that a
//! step needs is queued or under way. Of prefetches the latest event's go first: an older one that is still waiting was
//! most likely meant for a layer that has passed without it.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::meter::Meter;
use super::reading::{Reading, Task, TaskResult};
use crate::disk::{READERS, Scratch};
use crate::timeline::Track;
use crate::{Result, Stats, Timeline};

pub(super) struct Readers {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    has_work: Condvar,
    reading_ended: Condvar,
    timeline: Timeline,
}

/// Readings end only while it is locked, so a waiter cannot miss one.
#[derive(Default)]
pub(super) struct Queue {
    needed: VecDeque<Arc<Reading>>,
    /// It does not keep them alive, so one that is evicted before its turn is never read.
    prefetches: VecDeque<Weak<Reading>>,
    /// The length at which those are next cleared out.
    tidy_at: usize,
    meter: Meter,
    pieces_under_way: usize,
    /// Since when there has been one.
    busy_since: Option<Instant>,
    is_closed: bool,
}

impl Queue {
    pub(super) fn add_needed(&mut self, reading: &Arc<Reading>) {
        if !reading.has_ended() && !reading.is_needed() {
            reading.mark_needed();
            self.meter.begin_need(Instant::now());
            self.needed.push_back(Arc::clone(reading));
        }
    }

    pub(super) fn add_prefetches(&mut self, readings: &[Arc<Reading>]) {
        for reading in readings.iter().rev() {
            self.prefetches.push_front(Arc::downgrade(reading));
        }
        // A disk that is never idle never reaches the old ones.
        if self.prefetches.len() > self.tidy_at {
            self.prefetches.retain(|reading| reading.upgrade().is_some_and(|reading| !reading.has_ended()));
            self.tidy_at = 2 * self.prefetches.len() + 64;
        }
    }

    /// The piece to read next, if any may be read now.
    pub(super) fn next_task(&mut self) -> Option<(Arc<Reading>, Task)> {
        while let Some(reading) = self.needed.front().cloned() {
            if let Some(task) = self.change(&reading, Reading::take_task) {
                return Some((reading, task));
            }
            self.needed.pop_front();
        }
        if self.meter.is_needed() {
            return None;
        }
        while let Some(reading) = self.prefetches.front() {
            if let Some(reading) = reading.upgrade()
                && let Some(task) = reading.take_task()
            {
                return Some((reading, task));
            }
            self.prefetches.pop_front();
        }
        None
    }

    pub(super) fn finish_task(&mut self, reading: &Reading, result: TaskResult) {
        self.change(reading, |reading| reading.finish_task(result));
    }

    /// Does something that may end a reading, and tells the meter if it does.
    fn change<T>(&mut self, reading: &Reading, change: impl FnOnce(&Reading) -> T) -> T {
        let had_ended = reading.has_ended();
        let result = change(reading);
        if !had_ended && reading.has_ended() && reading.is_needed() {
            self.meter.end_need(Instant::now());
        }
        result
    }
}

impl Shared {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A reader's whole life.
    fn serve(&self) {
        let mut scratch = Scratch::default();
        let mut queue = self.queue();
        while !queue.is_closed {
            let Some((reading, task)) = queue.next_task() else {
                // Looking for work ends a reading for which there is no memory.
                self.reading_ended.notify_all();
                queue = self.has_work.wait(queue).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let now = Instant::now();
            let start = queue.meter.begin_piece(now);
            queue.pieces_under_way += 1;
            queue.busy_since.get_or_insert(now);
            drop(queue);

            let result = reading.read(task, &mut scratch);

            queue = self.queue();
            let now = Instant::now();
            queue.meter.end_piece(start, now, result.file_bytes, reading.phase());
            queue.pieces_under_way -= 1;
            if queue.pieces_under_way == 0
                && let Some(since) = queue.busy_since.take()
            {
                self.timeline.add(Track::Disk, "reading", since..now);
            }
            queue.finish_task(&reading, result);
            if reading.has_ended() {
                self.reading_ended.notify_all();
                if !queue.meter.is_needed() && !queue.prefetches.is_empty() {
                    self.has_work.notify_all();
                }
            }
        }
    }
}

impl Readers {
    pub(super) fn start(timeline: Timeline) -> Result<Self> {
        let mut readers = Self { shared: Arc::new(Shared { timeline, ..Shared::default() }), threads: Vec::new() };
        for _ in 0..READERS {
            let shared = Arc::clone(&readers.shared);
            let spawned = thread::Builder::new().name("hotseat-reader".into()).spawn(move || shared.serve());
            readers.threads.push(spawned.map_err(|error| hotseat_backend_api::Error::Device {
                device: "the disk's reader".into(),
                detail: error.to_string(),
            })?);
        }
        Ok(readers)
    }

    /// Has these read as soon as can be. One that is waiting as a prefetch moves up.
    pub(super) fn need<'a>(&self, readings: impl IntoIterator<Item = &'a Arc<Reading>>) {
        let mut queue = self.shared.queue();
        let before = queue.needed.len();
        for reading in readings {
            queue.add_needed(reading);
        }
        let has_more = queue.needed.len() > before;
        drop(queue);
        if has_more {
            self.shared.has_work.notify_all();
        }
    }

    /// Has these read in the disk's idle time.
    pub(super) fn prefetch(&self, readings: &[Arc<Reading>]) {
        if readings.is_empty() {
            return;
        }
        let mut queue = self.shared.queue();
        queue.add_prefetches(readings);
        let may_begin = !queue.meter.is_needed();
        drop(queue);
        if may_begin {
            self.shared.has_work.notify_all();
        }
    }

    /// Sleeps until `is_over`, which may depend only on which readings have ended.
    pub(super) fn wait_until(&self, is_over: impl Fn() -> bool) {
        if !is_over() {
            drop(self.shared.reading_ended.wait_while(self.shared.queue(), |_| !is_over()));
        }
    }

    /// Adds the bytes that have arrived since the last call, and the time in which a step needed some.
    pub(super) fn count(&self, stats: &mut Stats, is_decoding: bool) {
        self.shared.queue().meter.count(Instant::now(), stats, is_decoding);
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.shared.queue().is_closed = true;
        self.shared.has_work.notify_all();
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
    }
}
