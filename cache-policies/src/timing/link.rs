//! The clock's link: the background uploads that a policy has asked for, and how far they have got.
//!
//! It keeps the runner's order. Prefetches go before experts that have just missed, and the oldest first among equals.
//! Its time is that of a link which nothing slows; the clock says how much of that has passed.

use std::collections::VecDeque;

use super::layer::ExpertCost;
use crate::Key;

/// The ticket of an expert that is not on its way.
const NO_TICKET: u64 = 0;

/// Why an expert is uploaded, the more urgent first.
#[derive(Clone, Copy)]
pub(super) enum Urgency {
    /// The policy expects a use of it, perhaps within this step.
    Prefetch,
    /// It has just missed, so it cannot be used before the next step.
    AfterMiss,
}

#[derive(Clone, Copy)]
struct Upload {
    key: Key,
    /// The pieces that have not begun.
    pieces: u32,
    piece_seconds: f64,
    /// It is cancelled unless this is still its key's ticket.
    ticket: u64,
}

pub(super) struct Link {
    /// For each key, the number of its upload, until that ends or is cancelled.
    tickets: Vec<u64>,
    last_ticket: u64,
    /// The keys that have a ticket.
    on_their_way: usize,
    /// One for each [`Urgency`]. Cancelled uploads stay until they are met or swept out.
    queues: [VecDeque<Upload>; 2],
    /// Uploads that join their queue only once their expert has been read from disk.
    held: Vec<(Upload, Urgency)>,
    /// The seconds left of the piece that is under way, which nothing interrupts.
    piece_left: f64,
    /// The upload that ends with that piece.
    ending: Option<Upload>,
}

impl Link {
    pub(super) fn new(keys: usize) -> Self {
        Self {
            tickets: vec![NO_TICKET; keys],
            last_ticket: NO_TICKET,
            on_their_way: 0,
            queues: Default::default(),
            held: Vec::new(),
            piece_left: 0.0,
            ending: None,
        }
    }

    /// Whether every expert that the policy holds has arrived.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.on_their_way == 0
    }

    /// How many of these experts have not arrived.
    #[inline]
    pub(super) fn count_late(&self, keys: &[Key]) -> usize {
        if self.is_idle() { 0 } else { keys.iter().filter(|&&key| self.is_on_its_way(key)).count() }
    }

    #[inline]
    pub(super) fn is_on_its_way(&self, key: Key) -> bool {
        self.tickets[key.index()] != NO_TICKET
    }

    /// Queues an expert that is not on its way.
    #[inline]
    pub(super) fn send(&mut self, key: Key, cost: &ExpertCost, urgency: Urgency) {
        let upload = self.begin_upload(key, cost);
        self.enqueue(upload, urgency);
    }

    /// The same for an expert that is not in RAM yet. It waits until it is [released](Self::release).
    pub(super) fn hold(&mut self, key: Key, cost: &ExpertCost, urgency: Urgency) {
        let upload = self.begin_upload(key, cost);
        self.held.push((upload, urgency));
    }

    /// Queues the held uploads whose expert `has_arrived` in RAM.
    pub(super) fn release(&mut self, has_arrived: impl Fn(Key) -> bool) {
        for (upload, urgency) in std::mem::take(&mut self.held) {
            if !self.is_wanted(&upload) {
                continue;
            }
            if has_arrived(upload.key) {
                self.enqueue(upload, urgency);
            } else {
                self.held.push((upload, urgency));
            }
        }
    }

    #[inline]
    fn begin_upload(&mut self, key: Key, cost: &ExpertCost) -> Upload {
        self.last_ticket += 1;
        self.tickets[key.index()] = self.last_ticket;
        self.on_their_way += 1;
        Upload { key, pieces: cost.pieces, piece_seconds: cost.piece, ticket: self.last_ticket }
    }

    #[inline]
    fn enqueue(&mut self, upload: Upload, urgency: Urgency) {
        let queue = &mut self.queues[urgency as usize];
        queue.push_back(upload);
        // A slow link would never get to the cancelled uploads, and they would pile up for as long as the trace is.
        if queue.len() > 2 * self.tickets.len() {
            queue.retain(|upload| self.tickets[upload.key.index()] == upload.ticket);
        }
    }

    /// Gives up an evicted expert's upload, and returns whether it had one.
    #[inline]
    pub(super) fn cancel(&mut self, key: Key) -> bool {
        let was_on_its_way = std::mem::replace(&mut self.tickets[key.index()], NO_TICKET) != NO_TICKET;
        self.on_their_way -= usize::from(was_on_its_way);
        was_on_its_way
    }

    /// Ends the piece that is under way, and returns the seconds that this takes.
    #[inline]
    pub(super) fn finish_piece(&mut self) -> f64 {
        if let Some(upload) = self.ending.take() {
            self.arrive(&upload);
        }
        std::mem::take(&mut self.piece_left)
    }

    /// The seconds until the next end of a piece; 0 if there is nothing to carry.
    pub(super) fn until_end_of_piece(&self) -> f64 {
        if self.piece_left > 0.0 {
            return self.piece_left;
        }
        let mut waiting = self.queues.iter().flatten();
        waiting.find(|upload| self.is_wanted(upload)).map_or(0.0, |upload| upload.piece_seconds)
    }

    /// Works for at most so many seconds, and returns for how many it had work.
    #[inline]
    pub(super) fn carry(&mut self, seconds: f64) -> f64 {
        if self.piece_left > seconds {
            self.piece_left -= seconds;
            return seconds;
        }
        let mut left = seconds - self.finish_piece();
        for urgency in 0..self.queues.len() {
            while left > 0.0
                && let Some(upload) = self.queues[urgency].pop_front()
            {
                if !self.is_wanted(&upload) {
                    continue;
                }
                let whole = f64::from(upload.pieces) * upload.piece_seconds;
                if whole > left {
                    self.stop_within(upload, urgency, left);
                    return seconds;
                }
                left -= whole;
                self.arrive(&upload);
            }
        }
        seconds - left
    }

    /// Leaves an upload after so many seconds of it, with one of its pieces under way.
    fn stop_within(&mut self, mut upload: Upload, urgency: usize, seconds: f64) {
        let ended = (seconds / upload.piece_seconds) as u32;
        let is_between_pieces = f64::from(ended) * upload.piece_seconds >= seconds;
        let begun = (ended + u32::from(!is_between_pieces)).min(upload.pieces);
        self.piece_left = (f64::from(begun) * upload.piece_seconds - seconds).max(0.0);
        upload.pieces -= begun;
        if upload.pieces == 0 {
            self.ending = Some(upload);
        } else {
            self.queues[urgency].push_front(upload);
        }
    }

    #[inline]
    fn is_wanted(&self, upload: &Upload) -> bool {
        self.tickets[upload.key.index()] == upload.ticket
    }

    #[inline]
    fn arrive(&mut self, upload: &Upload) {
        if self.is_wanted(upload) {
            self.tickets[upload.key.index()] = NO_TICKET;
            self.on_their_way -= 1;
        }
    }
}
