//! The clock's disk: the reads that the RAM cache has asked for, and when each of them ends.
//!
//! It keeps the runner's order. An expert is read in pieces, of which a few are under way at once, and nothing interrupts
//! a piece. A read that a step waits for goes first. A prefetch starts a piece only while no such read is queued or
//! under way, the latest event's first.
//! Times are seconds since the replay began.

use std::collections::VecDeque;

use super::Machine;
use super::layer::ExpertCost;
use crate::Key;

/// The runner's threads, each of which reads one piece at a time.
const READERS: usize = 4;
/// The pieces of an expert: its three matrices.
pub(super) const PIECES: u32 = 3;

/// The pieces under way. Their latencies pass side by side, and their bytes one after another.
pub(super) struct Readers {
    latency: f64,
    /// When each reader's latest piece ends. They take turns, so the first is the earliest.
    ends: [f64; READERS],
}

impl Readers {
    pub(super) fn new(machine: &Machine) -> Self {
        Self { latency: machine.disk_latency, ends: [0.0; READERS] }
    }

    /// When a reader is free for another piece.
    fn free_at(&self) -> f64 {
        self.ends[0]
    }

    /// Reads pieces of so many seconds of bytes each, none before `earliest`. Returns when the last ends.
    pub(super) fn read(&mut self, pieces: u32, piece_seconds: f64, earliest: f64) -> f64 {
        for _ in 0..pieces {
            let first_byte = (self.free_at().max(earliest) + self.latency).max(self.ends[READERS - 1]);
            self.ends.rotate_left(1);
            self.ends[READERS - 1] = first_byte + piece_seconds;
        }
        self.ends[READERS - 1]
    }
}

/// How far an expert's latest read has got.
#[derive(Clone, Copy, Default)]
struct Read {
    /// The pieces that have not begun.
    pieces: u32,
    /// When those that have begun end.
    end: f64,
    /// Tells it from the expert's earlier reads, which may still stand in the queue.
    ticket: u64,
}

#[derive(Clone, Copy)]
struct Prefetch {
    key: Key,
    ticket: u64,
    piece_seconds: f64,
    asked_at: f64,
}

pub(super) struct Disk {
    readers: Readers,
    /// By key.
    reads: Vec<Read>,
    last_ticket: u64,
    /// Cancelled and awaited ones stay until they are met or swept out.
    prefetches: VecDeque<Prefetch>,
    /// How many of the first have been asked for since time last passed, and so by one event.
    latest_prefetches: usize,
    /// When the latest awaited read ends.
    awaited_until: f64,
    now: f64,
    /// The pieces that have begun since [`take_pieces_begun`](Self::take_pieces_begun).
    pieces_begun: u32,
}

impl Disk {
    pub(super) fn new(machine: &Machine, keys: usize) -> Self {
        Self {
            readers: Readers::new(machine),
            reads: vec![Read::default(); keys],
            last_ticket: 0,
            prefetches: VecDeque::new(),
            latest_prefetches: 0,
            awaited_until: 0.0,
            now: 0.0,
            pieces_begun: 0,
        }
    }

    /// Lets time pass, in which prefetches start.
    pub(super) fn advance(&mut self, seconds: f64) {
        self.now += seconds;
        self.prefetch_until(self.now);
    }

    /// Lets every read end, at no cost to the steps.
    pub(super) fn drain(&mut self) {
        self.prefetch_until(f64::INFINITY);
        self.now = self.now.max(self.readers.ends[READERS - 1]);
        self.pieces_begun = 0;
    }

    fn prefetch_until(&mut self, time: f64) {
        self.latest_prefetches = 0;
        // A disk that is never idle would not get to the cancelled ones, and they would pile up.
        if self.prefetches.len() > 2 * self.reads.len() {
            self.prefetches.retain(|prefetch| {
                let read = &self.reads[prefetch.key.index()];
                read.ticket == prefetch.ticket && read.pieces > 0
            });
        }
        while let Some(&prefetch) = self.prefetches.front() {
            let read = &mut self.reads[prefetch.key.index()];
            if read.ticket != prefetch.ticket || read.pieces == 0 {
                self.prefetches.pop_front();
                continue;
            }
            let start = self.readers.free_at().max(self.awaited_until).max(prefetch.asked_at);
            if start >= time {
                return;
            }
            read.end = self.readers.read(1, prefetch.piece_seconds, start);
            read.pieces -= 1;
            self.pieces_begun += 1;
        }
    }

    /// Reads an expert that the step waits for.
    pub(super) fn read_awaited(&mut self, key: Key, cost: &ExpertCost) {
        self.begin_read(key);
        self.hurry(key, cost);
    }

    /// Makes what has not begun of an expert's read awaited.
    pub(super) fn hurry(&mut self, key: Key, cost: &ExpertCost) {
        let read = &mut self.reads[key.index()];
        if read.pieces > 0 {
            self.pieces_begun += read.pieces;
            read.end = self.readers.read(read.pieces, cost.read_piece, self.now);
            read.pieces = 0;
        }
        self.awaited_until = self.awaited_until.max(read.end);
    }

    /// Queues an expert to be read in idle time.
    pub(super) fn prefetch(&mut self, key: Key, cost: &ExpertCost) {
        let ticket = self.begin_read(key);
        let prefetch = Prefetch { key, ticket, piece_seconds: cost.read_piece, asked_at: self.now };
        self.prefetches.insert(self.latest_prefetches, prefetch);
        self.latest_prefetches += 1;
    }

    fn begin_read(&mut self, key: Key) -> u64 {
        self.last_ticket += 1;
        self.reads[key.index()] = Read { pieces: PIECES, end: self.now, ticket: self.last_ticket };
        self.last_ticket
    }

    /// Gives up what has not begun of an expert's read, and returns whether there was any.
    pub(super) fn cancel(&mut self, key: Key) -> bool {
        std::mem::take(&mut self.reads[key.index()].pieces) > 0
    }

    /// The seconds until an expert's read ends: negative if it has ended, and infinite while some of it has not begun.
    pub(super) fn until_read(&self, key: Key) -> f64 {
        let read = &self.reads[key.index()];
        if read.pieces > 0 { f64::INFINITY } else { read.end - self.now }
    }

    /// The pieces that have begun since this was last asked.
    pub(super) fn take_pieces_begun(&mut self) -> u32 {
        std::mem::take(&mut self.pieces_begun)
    }
}

/// The seconds for which one worker idles if it is free from `start` on, and takes `each` for each expert once that
/// has arrived. It reorders the `arrivals`.
pub(super) fn idle_seconds(arrivals: &mut [f64], start: f64, each: f64) -> f64 {
    arrivals.sort_unstable_by(f64::total_cmp);
    let mut idle = 0.0_f64;
    for (done, &arrival) in arrivals.iter().enumerate() {
        idle = idle.max(arrival - start - done as f64 * each);
    }
    idle
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_events_prefetches_go_first_in_their_own_order() {
        // An expert takes the disk three seconds.
        let machine = Machine { disk: 1.0, ..Machine::without_gpu(1.0, 0.0) };
        let cost = machine.expert_cost(3.0);
        let mut disk = Disk::new(&machine, 4);
        for event in [[0, 1], [2, 3]] {
            disk.advance(0.0);
            for key in event {
                disk.prefetch(Key(key), &cost);
            }
        }
        disk.advance(20.0);
        assert_eq!([0, 1, 2, 3].map(|key| 20.0 + disk.until_read(Key(key))), [9.0, 12.0, 3.0, 6.0]);
    }
}
