//! The mover, which fills a tier's slots in the background. This is the side that the model's thread sees, and
//! `mover_thread.rs` is the mover's own thread.
//!
//! Two rules keep a slot's readers and its writer apart:
//!
//! - A transfer is *reserved* the moment that its slot is given away, and from then on [`Tickets`] say that the slot
//!   is not ready. So nobody reads a half-written slot.
//! - It is *sent* only after the slot's last reader has been submitted, and a [`SlotWriter`] orders its writes after
//!   what is already submitted. So nobody's slot is rewritten under them.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};
use hotseat_backend_api::SlotWriter;

use super::mover_thread::MoverThread;
use super::tickets::{Ticket, Tickets};
use super::{ExpertId, ExpertSource, Link};
use crate::{Error, Result, Timeline};

/// One slot of one of the mover's pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SlotId {
    pub(super) pool: usize,
    pub(super) slot: usize,
}

/// How soon an expert is wanted. Transfers go in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    /// A step waits for it, so it is not paced.
    Awaited,
    /// The policy expects a use of it, perhaps within this step.
    Prefetch,
    /// It has just missed, so it cannot be used before the next step.
    AfterMiss,
}

/// An expert on its way to a slot.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) expert: ExpertId,
    pub(super) to: SlotId,
    pub(super) urgency: Urgency,
    pub(super) ticket: Ticket,
}

/// Which transfers to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitFor {
    Awaited,
    All,
}

/// What the model's thread tells the mover's.
pub(super) enum Request {
    Transfer(Transfer),
    /// This many more bytes of background transfers may go.
    Release(usize),
    /// Answer when these transfers have ended.
    Wait(WaitFor),
}

/// A transfer that was given up, because its expert could not be read from the source.
pub(super) struct FailedRead {
    pub(super) transfer: Transfer,
    pub(super) error: Error,
}

/// What both threads see.
#[derive(Default)]
pub(super) struct Shared {
    /// By pool, and then by slot.
    tickets: Vec<Vec<Tickets>>,
    /// Transfers that have been sent, and have not ended.
    pub(super) pending: AtomicU64,
    pub(super) bytes_moved: AtomicU64,
    /// The time that moving them took.
    pub(super) nanoseconds: AtomicU64,
    /// The part of that time that no step waited for.
    pub(super) background_nanoseconds: AtomicU64,
}

impl Shared {
    pub(super) fn tickets(&self, SlotId { pool, slot }: SlotId) -> &Tickets {
        &self.tickets[pool][slot]
    }
}

/// The means to fill one pool.
pub(crate) struct PoolWriter {
    pub(crate) writer: Box<dyn SlotWriter>,
    pub(crate) slots: usize,
}

#[derive(Clone, Default)]
pub(crate) struct MoverSettings {
    /// Whether background transfers go only as far as [`Mover::release`] lets them.
    pub(crate) is_paced: bool,
    pub(crate) link: Option<Link>,
    pub(crate) timeline: Timeline,
}

/// The model's thread's handle on the mover.
pub(crate) struct Mover {
    shared: Arc<Shared>,
    /// Dropping it ends the thread.
    requests: Option<Sender<Request>>,
    /// Has a message for each [`Request::Wait`] that is over.
    waits_ended: Receiver<()>,
    failed_reads: Receiver<FailedRead>,
    thread: Option<JoinHandle<Result<()>>>,
    /// Transfers that have a ticket, and have not been sent.
    reserved: Vec<Transfer>,
    /// Slots whose latest transfer failed.
    unfilled: HashSet<SlotId>,
}

fn thread_error(detail: impl ToString) -> Error {
    hotseat_backend_api::Error::Device { device: "the expert cache's mover".into(), detail: detail.to_string() }.into()
}

impl Mover {
    pub(crate) fn start(
        source: Box<dyn ExpertSource>,
        pools: Vec<PoolWriter>,
        settings: MoverSettings,
    ) -> Result<Self> {
        let tickets = pools.iter().map(|pool| (0..pool.slots).map(|_| Tickets::default()).collect()).collect();
        let shared = Arc::new(Shared { tickets, ..Shared::default() });
        let (requests, inbox) = channel::unbounded();
        let (end_wait, waits_ended) = channel::unbounded();
        let (report_failure, failed_reads) = channel::unbounded();

        let writers = pools.into_iter().map(|pool| pool.writer).collect();
        let mover_thread = MoverThread::new(Arc::clone(&shared), source, writers, settings, report_failure);
        let serve = move || mover_thread.serve(&inbox, &end_wait);
        let thread = thread::Builder::new().name("hotseat-mover".into()).spawn(serve).map_err(thread_error)?;
        Ok(Self {
            shared,
            requests: Some(requests),
            waits_ended,
            failed_reads,
            thread: Some(thread),
            reserved: Vec::new(),
            unfilled: HashSet::new(),
        })
    }

    /// Whether a slot holds all of the expert that it was last reserved for.
    pub(super) fn is_ready(&self, slot: SlotId) -> bool {
        self.shared.tickets(slot).is_ready()
    }

    /// Whether a slot will never be ready unless it is reserved again.
    pub(super) fn is_unfilled(&self, slot: SlotId) -> bool {
        self.unfilled.contains(&slot)
    }

    /// Takes a slot for an expert, which supersedes any earlier transfer to it. Nothing moves until it is sent.
    pub(super) fn reserve(&mut self, expert: ExpertId, to: SlotId, urgency: Urgency) {
        self.unfilled.remove(&to);
        let ticket = self.shared.tickets(to).issue();
        self.reserved.push(Transfer { expert, to, urgency, ticket });
    }

    /// Lets the reserved transfers go. Every reader of their slots must have been submitted.
    ///
    /// It fails if an awaited transfer's read has failed since the last call, after which the mover still works. A
    /// failure in the background only leaves its expert late, so that it fails no step that does not need it.
    pub(crate) fn send_reserved(&mut self) -> Result<()> {
        self.send()?;
        self.report_failed_reads(WaitFor::Awaited)
    }

    fn send(&mut self) -> Result<()> {
        for transfer in std::mem::take(&mut self.reserved) {
            self.shared.pending.fetch_add(1, Relaxed);
            self.request(Request::Transfer(transfer))?;
        }
        Ok(())
    }

    /// Lets a paced mover send this many more bytes in the background.
    pub(crate) fn release(&mut self, bytes: usize) -> Result<()> {
        let has_work = self.shared.pending.load(Relaxed) > 0;
        if has_work { self.request(Request::Release(bytes)) } else { Ok(()) }
    }

    /// Sends what is reserved, and waits. If it succeeds, the slots of those transfers are ready.
    pub(crate) fn wait(&mut self, transfers: WaitFor) -> Result<()> {
        // Failures from before the wait are dealt with first, so that those that remain are its own.
        self.report_failed_reads(WaitFor::Awaited)?;
        self.send_and_wait(transfers)?;
        self.report_failed_reads(transfers)
    }

    /// Lets the awaited transfers of a step that has failed end, so that no later step hears of their failures.
    pub(crate) fn write_off_awaited(&mut self) {
        // If the thread has stopped, the next step finds that out too.
        _ = self.send_and_wait(WaitFor::Awaited);
        _ = self.report_failed_reads(WaitFor::Awaited);
    }

    fn send_and_wait(&mut self, transfers: WaitFor) -> Result<()> {
        self.send()?;
        self.request(Request::Wait(transfers))?;
        self.waits_ended.recv().map_err(|_| self.stop())
    }

    /// Bytes a second while moving, if anything has moved.
    pub(crate) fn speed(&self) -> Option<f64> {
        let bytes = self.shared.bytes_moved.load(Relaxed);
        let nanoseconds = self.shared.nanoseconds.load(Relaxed);
        (nanoseconds > 0).then(|| bytes as f64 * 1e9 / nanoseconds as f64)
    }

    /// The time spent so far on transfers that no step waited for.
    pub(crate) fn background_time(&self) -> Duration {
        Duration::from_nanos(self.shared.background_nanoseconds.load(Relaxed))
    }

    /// Notes the slots that failed reads have left unfilled, and returns the first error of these transfers. A failure
    /// is no error if its slot has gone to another expert since.
    fn report_failed_reads(&mut self, transfers: WaitFor) -> Result<()> {
        let mut first_error = None;
        for FailedRead { transfer, error } in self.failed_reads.try_iter() {
            if self.shared.tickets(transfer.to).is_latest(transfer.ticket) {
                self.unfilled.insert(transfer.to);
                if transfers == WaitFor::All || transfer.urgency == Urgency::Awaited {
                    first_error.get_or_insert(error);
                }
            }
        }
        first_error.map_or(Ok(()), Err)
    }

    fn request(&mut self, request: Request) -> Result<()> {
        let is_delivered = self.requests.as_ref().is_some_and(|requests| requests.send(request).is_ok());
        if is_delivered { Ok(()) } else { Err(self.stop()) }
    }

    /// Ends the thread, and returns what had stopped it. A failed write does, since it means that the device has failed.
    fn stop(&mut self) -> Error {
        self.requests = None;
        match self.thread.take().map(JoinHandle::join) {
            Some(Ok(Err(error))) => error,
            _ => thread_error("its thread has stopped"),
        }
    }

    #[cfg(test)]
    pub(super) fn pending(&self) -> u64 {
        self.shared.pending.load(Relaxed)
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        self.stop();
    }
}
