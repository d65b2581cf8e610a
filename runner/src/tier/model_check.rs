//! A slot's tickets under loom, which tries every order in which the model's thread and the mover's may run, and the
//! stale values that they may read.

#[path = "tickets.rs"]
#[allow(clippy::duplicate_mod)]
mod tickets;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::{atomic, mpsc};
use tickets::{Ticket, Tickets};

/// A slot that is filled in two chunks, each of which holds the number of an expert.
struct Slot {
    tickets: Tickets,
    /// Always accessed `Relaxed`, so that only the tickets order a read after the writes.
    chunks: [atomic::AtomicU8; 2],
}

impl Slot {
    /// What the mover's thread does.
    fn fill(&self, expert: u8, ticket: Ticket) {
        for chunk in &self.chunks {
            if !self.tickets.is_latest(ticket) {
                return;
            }
            chunk.store(expert, Relaxed);
        }
        self.tickets.finish(ticket);
    }

    fn holds(&self, expert: u8) -> bool {
        self.chunks.iter().all(|chunk| chunk.load(Relaxed) == expert)
    }
}

#[test]
fn a_slot_that_is_ready_holds_all_of_its_latest_expert() {
    const EXPERTS: [u8; 3] = [1, 2, 3];
    static SAW_HIT: AtomicBool = AtomicBool::new(false);
    static SAW_LATE: AtomicBool = AtomicBool::new(false);
    loom::model(|| {
        let slot = Arc::new(Slot { tickets: Tickets::default(), chunks: [0, 0].map(atomic::AtomicU8::new) });
        let (transfers, inbox) = mpsc::channel();
        let movers_slot = Arc::clone(&slot);
        let mover = loom::thread::spawn(move || {
            for _ in EXPERTS {
                let (expert, ticket) = inbox.recv().unwrap();
                movers_slot.fill(expert, ticket);
            }
        });
        for expert in EXPERTS {
            transfers.send((expert, slot.tickets.issue())).unwrap();
            if slot.tickets.is_ready() {
                assert!(slot.holds(expert));
                SAW_HIT.store(true, Relaxed);
            } else {
                SAW_LATE.store(true, Relaxed);
            }
        }
        mover.join().unwrap();
        assert!(slot.tickets.is_ready() && slot.holds(3));
    });
    assert!(SAW_HIT.load(Relaxed) && SAW_LATE.load(Relaxed), "both a hit and a late access must have been tried");
}
