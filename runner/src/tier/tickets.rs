//! When a slot may be read. The atomics come from the parent module, so that loom can run the same code.
//!
//! Each transfer takes a ticket for its slot. A slot may be read only while its latest ticket is the one that was last
//! finished, and a transfer whose ticket has been superseded is dropped.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::atomic::AtomicU64;

#[derive(Clone, Copy)]
pub(super) struct Ticket(u64);

/// One slot's tickets. The model's thread issues them and asks whether the slot is ready, and the mover's finishes them.
#[derive(Default)]
pub(super) struct Tickets {
    issued: AtomicU64,
    finished: AtomicU64,
}

impl Tickets {
    pub(super) fn issue(&self) -> Ticket {
        Ticket(self.issued.fetch_add(1, Relaxed) + 1)
    }

    /// If so, all that the latest transfer wrote is visible to the caller.
    pub(super) fn is_ready(&self) -> bool {
        self.finished.load(Acquire) == self.issued.load(Relaxed)
    }

    pub(super) fn is_latest(&self, ticket: Ticket) -> bool {
        self.issued.load(Relaxed) == ticket.0
    }

    pub(super) fn finish(&self, ticket: Ticket) {
        self.finished.store(ticket.0, Release);
    }
}
