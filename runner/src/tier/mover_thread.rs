//! The mover's thread: it copies experts from the source to their slots, the most urgent first.
//!
//! It copies a chunk at a time and looks at its inbox in between, so that an urgent transfer can overtake one that has
//! begun, and a superseded one ends early.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crossbeam::channel::{Receiver, Sender, TryRecvError};
use hotseat_backend_api::SlotWriter;

use super::ExpertSource;
use super::mover::{FailedRead, MoverSettings, Request, Shared, Transfer, Urgency, WaitFor};
use crate::Result;
use crate::timeline::Track;

const LARGEST_CHUNK: usize = 2 << 20;
/// Below this a write costs more than its bytes do.
const SMALLEST_CHUNK: usize = 64 << 10;
/// A [`SlotWriter`] takes offsets and lengths that are multiples of this.
const ALIGNMENT: usize = 4;
/// Over a simulated link a chunk takes no longer than this, so that the thread soon looks at its inbox again.
const CHUNK_SECONDS: f64 = 0.02;

struct Queued {
    transfer: Transfer,
    bytes_written: usize,
}

pub(super) struct MoverThread {
    shared: Arc<Shared>,
    source: Box<dyn ExpertSource>,
    /// One for each pool.
    writers: Vec<Box<dyn SlotWriter>>,
    settings: MoverSettings,
    failed_reads: Sender<FailedRead>,
    /// The most urgent first, and the oldest first among equals.
    queue: VecDeque<Queued>,
    /// The bytes of background transfers that have been released and not yet written.
    released: usize,
    /// What the model's thread is waiting for.
    waiting: Option<WaitFor>,
}

impl MoverThread {
    pub(super) fn new(
        shared: Arc<Shared>,
        source: Box<dyn ExpertSource>,
        writers: Vec<Box<dyn SlotWriter>>,
        settings: MoverSettings,
        failed_reads: Sender<FailedRead>,
    ) -> Self {
        Self { shared, source, writers, settings, failed_reads, queue: VecDeque::new(), released: 0, waiting: None }
    }

    /// Works until the inbox is closed or a write fails.
    pub(super) fn serve(mut self, inbox: &Receiver<Request>, end_wait: &Sender<()>) -> Result<()> {
        loop {
            if self.is_wait_over() {
                self.waiting = None;
                _ = end_wait.send(());
            }
            let chunk_bytes = self.next_chunk_bytes();
            let request = if chunk_bytes > 0 { inbox.try_recv() } else { inbox.recv().map_err(TryRecvError::from) };
            match request {
                Ok(Request::Transfer(transfer)) => self.enqueue(transfer),
                Ok(Request::Release(bytes)) => self.released = self.released.saturating_add(bytes),
                Ok(Request::Wait(transfers)) => self.waiting = Some(transfers),
                Err(TryRecvError::Empty) => self.advance(chunk_bytes)?,
                Err(TryRecvError::Disconnected) => return Ok(()),
            }
        }
    }

    fn is_wait_over(&self) -> bool {
        match self.waiting {
            None => false,
            Some(WaitFor::All) => self.queue.is_empty(),
            Some(WaitFor::Awaited) => self.queue.front().is_none_or(|next| next.transfer.urgency != Urgency::Awaited),
        }
    }

    /// A transfer replaces any that it supersedes, so that however slow the link, no more wait than there are slots.
    fn enqueue(&mut self, transfer: Transfer) {
        if let Some(superseded) = self.queue.iter().position(|queued| queued.transfer.to == transfer.to) {
            self.queue.remove(superseded);
            self.shared.pending.fetch_sub(1, Relaxed);
        }
        let place = self.queue.partition_point(|queued| queued.transfer.urgency <= transfer.urgency);
        self.queue.insert(place, Queued { transfer, bytes_written: 0 });
    }

    /// How much of the first transfer may be written now. It is 0 if there is nothing to do but wait.
    fn next_chunk_bytes(&self) -> usize {
        let Some(next) = self.queue.front() else { return 0 };
        let largest = match &self.settings.link {
            Some(link) => ((link.bytes_per_second * CHUNK_SECONDS) as usize).clamp(ALIGNMENT, LARGEST_CHUNK),
            None => LARGEST_CHUNK,
        };
        let left = self.source.expert_bytes(next.transfer.expert.layer) - next.bytes_written;
        let mut chunk = largest.min(left);

        let is_waited_for = next.transfer.urgency == Urgency::Awaited || self.waiting == Some(WaitFor::All);
        if self.settings.is_paced && !is_waited_for {
            if self.released < chunk.min(SMALLEST_CHUNK) {
                return 0;
            }
            chunk = chunk.min(self.released);
        }
        chunk - chunk % ALIGNMENT
    }

    /// Writes a chunk of the first transfer, and ends that transfer if it is whole, superseded or unreadable.
    fn advance(&mut self, chunk_bytes: usize) -> Result<()> {
        let Some(Queued { transfer, bytes_written }) = self.queue.pop_front() else { return Ok(()) };
        if !self.shared.tickets(transfer.to).is_latest(transfer.ticket) {
            self.end_transfer();
            return Ok(());
        }
        let expert = match self.source.read(transfer.expert) {
            Ok(expert) => expert,
            Err(error) => {
                // Its ticket is never finished, so nobody reads the slot.
                _ = self.failed_reads.send(FailedRead { transfer, error });
                self.end_transfer();
                return Ok(());
            }
        };
        let expert_bytes = expert.len();

        // Only now, since a wait for the disk says nothing of the link.
        let start = Instant::now();
        if let Some(link) = &self.settings.link {
            link.charge(chunk_bytes);
        }
        let writer = &mut self.writers[transfer.to.pool];
        writer.write(transfer.to.slot, bytes_written, &expert[bytes_written..][..chunk_bytes])?;
        writer.finish()?;
        if let Some(link) = &self.settings.link {
            link.wait_until_idle();
        }
        self.count_chunk(transfer.urgency, chunk_bytes, start);

        let bytes_written = bytes_written + chunk_bytes;
        if bytes_written < expert_bytes {
            self.queue.push_front(Queued { transfer, bytes_written });
        } else {
            self.shared.tickets(transfer.to).finish(transfer.ticket);
            self.end_transfer();
        }
        Ok(())
    }

    fn count_chunk(&mut self, urgency: Urgency, bytes: usize, start: Instant) {
        let name = match urgency {
            Urgency::Awaited => "awaited miss",
            Urgency::Prefetch => "prefetch",
            Urgency::AfterMiss => "admission",
        };
        let end = Instant::now();
        self.settings.timeline.add(Track::Uploads, name, start..end);

        let nanoseconds = (end - start).as_nanos() as u64;
        self.shared.bytes_moved.fetch_add(bytes as u64, Relaxed);
        self.shared.nanoseconds.fetch_add(nanoseconds, Relaxed);
        if urgency != Urgency::Awaited {
            self.shared.background_nanoseconds.fetch_add(nanoseconds, Relaxed);
            self.released = self.released.saturating_sub(bytes);
        }
    }

    fn end_transfer(&mut self) {
        self.shared.pending.fetch_sub(1, Relaxed);
        // Bytes are released for a moment at which the GPU is idle, so what is left over is not kept for a later one.
        if self.queue.is_empty() {
            self.released = 0;
        }
    }
}
