//! A slot's tickets under loom, which tries every order in which the runner and the uploader may run, and the stale
//! values that they may read.

#[path = "tickets.rs"]
#[allow(clippy::duplicate_mod)]
mod tickets;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::{atomic, mpsc};
use tickets::Tickets;

#[test]
fn a_slot_that_is_ready_holds_all_of_its_latest_expert() {
    const EXPERTS: [u8; 3] = [1, 2, 3];
    static SAW: std::sync::Mutex<[bool; 2]> = std::sync::Mutex::new([false; 2]);
    loom::model(|| {
        // Relaxed, so that only the tickets order a read after the writes.
        let slot = Arc::new((Tickets::default(), [0, 0].map(atomic::AtomicU8::new)));
        let ((uploads, inbox), theirs) = (mpsc::channel(), Arc::clone(&slot));
        let uploader = loom::thread::spawn(move || {
            let (tickets, chunks) = &*theirs;
            for (expert, ticket) in EXPERTS.iter().map(|_| inbox.recv().unwrap()) {
                let writable = chunks.iter().take_while(|_| tickets.is_latest(ticket));
                if writable.map(|chunk| chunk.store(expert, Relaxed)).count() == chunks.len() {
                    tickets.finish(ticket);
                }
            }
        });
        let (tickets, chunks) = &*slot;
        let holds = |expert| chunks.iter().all(|chunk| chunk.load(Relaxed) == expert);
        for expert in EXPERTS {
            uploads.send((expert, tickets.issue())).unwrap();
            let is_ready = tickets.is_ready();
            assert!(!is_ready || holds(expert));
            SAW.lock().unwrap()[usize::from(is_ready)] = true;
        }
        uploader.join().unwrap();
        assert!(tickets.is_ready() && holds(3));
    });
    assert_eq!(*SAW.lock().unwrap(), [true; 2], "both a late access and a hit must have been tried");
}
