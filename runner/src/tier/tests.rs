//! A tier whose slots are plain memory, over sources that the tests control.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use hotseat_backend_api::{DType, ExpertStore, Matrix, SlotWriter};
use hotseat_cache_policies::{CacheSize, Geometry, ModelShape, Registry};

use super::*;
use crate::Error;

const SLOTS: usize = 2;

#[derive(Clone, Default)]
struct PlainSlots(Arc<Mutex<[Vec<u8>; SLOTS]>>);

impl PlainSlots {
    fn contents(&self, slot: usize) -> Vec<u8> {
        self.0.lock().unwrap()[slot].clone()
    }

    fn mover(&self, source: impl ExpertSource + 'static, settings: MoverSettings) -> Mover {
        let pool = PoolWriter { writer: Box::new(self.clone()), slots: SLOTS };
        Mover::start(Box::new(source), vec![pool], settings).unwrap()
    }
}

impl SlotWriter for PlainSlots {
    fn write(&mut self, slot: usize, offset: usize, bytes: &[u8]) -> hotseat_backend_api::Result<()> {
        let slot = &mut self.0.lock().unwrap()[slot];
        slot.truncate(offset);
        slot.extend(bytes);
        Ok(())
    }

    fn finish(&mut self) -> hotseat_backend_api::Result<()> {
        Ok(())
    }

    fn shares_compute_queue(&self) -> bool {
        true
    }
}

/// Expert n is eight bytes of n. Expert 2 cannot be read while the fault lasts.
struct FaultySource {
    has_fault: Arc<AtomicBool>,
    latest: [u8; 8],
}

impl ExpertSource for FaultySource {
    fn expert_bytes(&self, _layer: usize) -> usize {
        self.latest.len()
    }

    fn read(&mut self, id: ExpertId) -> Result<&[u8]> {
        if id.expert == 2 && self.has_fault.load(Relaxed) {
            return Err(Error::Unsupported("a short read".into()));
        }
        self.latest.fill(id.expert as u8);
        Ok(&self.latest)
    }
}

/// One token's experts in the only layer.
struct Token([u16; 2]);

impl Choices for Token {
    fn experts(&self, _token: usize, _layer: usize) -> &[u16] {
        &self.0
    }

    fn weights(&self, _token: usize, _layer: usize) -> &[f32] {
        &[0.5, 0.5]
    }
}

fn expert(expert: usize) -> ExpertId {
    ExpertId { layer: 0, expert }
}

/// An LRU tier that has just admitted experts 1 and 2, to slots 0 and 1.
fn tier_after_admitting(slots: &PlainSlots, has_fault: &Arc<AtomicBool>) -> Tier {
    let geometry = Geometry::new(&ModelShape::new(4, 2, vec![8]), CacheSize::Bytes(8 * SLOTS as u64));
    let cache = Cache::new(geometry, &Registry::builtin().resolve("lru").unwrap()).unwrap();
    let source = FaultySource { has_fault: Arc::clone(has_fault), latest: [0; 8] };
    let pool = SlotPool { index: 0, id: PoolId(0), scratch: SLOTS..SLOTS };
    let storage = Storage { pools: vec![Some(pool)], mover: slots.mover(source, MoverSettings::default()) };
    let mut tier = Tier::new(cache, Some(storage));
    tier.cache.begin_step(&[None]);
    tier.show_event(0, &Token([1, 2]), &[1, 2]);
    tier
}

#[test]
fn an_admitted_expert_is_late_until_its_transfer_has_been_sent_and_has_ended() {
    let slots = PlainSlots::default();
    let mut tier = tier_after_admitting(&slots, &Arc::default());
    assert_eq!(tier.look_up(expert(0)), Residence::Miss);
    assert_eq!(tier.look_up(expert(1)), Residence::Late);
    assert!(slots.contents(0).is_empty());

    tier.wait(WaitFor::All).unwrap();
    assert_eq!(tier.look_up(expert(1)), Residence::Hit { slot: 0 });
    assert_eq!(slots.contents(0), [1; 8]);
}

#[test]
fn a_read_that_fails_is_reported_once_spoils_no_slot_and_is_tried_again_at_the_next_use() {
    let slots = PlainSlots::default();
    let has_fault = Arc::new(AtomicBool::new(true));
    let mut tier = tier_after_admitting(&slots, &has_fault);
    assert_eq!(tier.wait(WaitFor::All).unwrap_err().to_string(), "a short read");
    tier.wait(WaitFor::All).unwrap();
    assert_eq!(tier.look_up(expert(1)), Residence::Hit { slot: 0 });

    assert_eq!(tier.look_up(expert(2)), Residence::Late);
    tier.retry_if_failed(expert(2));
    assert_eq!(tier.wait(WaitFor::All).unwrap_err().to_string(), "a short read");

    has_fault.store(false, Relaxed);
    assert_eq!(tier.look_up(expert(2)), Residence::Late);
    tier.retry_if_failed(expert(2));
    tier.wait(WaitFor::All).unwrap();
    assert_eq!(tier.look_up(expert(2)), Residence::Hit { slot: 1 });
    assert_eq!(slots.contents(1), [2; 8]);
}

#[test]
fn a_stalled_queue_keeps_one_transfer_a_slot_and_untiled_experts_arrive_whole() {
    // At 3 MiB, each is two chunks.
    let matrices = |seed: u64| [0, 1, 2].map(|part| Matrix::random(DType::F32, 512, 512, 3 * seed + part).unwrap());
    let store = ExpertStore::new((0..3).map(matrices).collect()).unwrap();
    let slots = PlainSlots::default();
    let never_released = MoverSettings { is_paced: true, ..MoverSettings::default() };
    let mut mover = slots.mover(HostExperts::new(vec![Some(store.clone())], None), never_released);

    for nth in 0..1001 {
        mover.reserve(expert(nth % 3), SlotId { pool: 0, slot: nth % SLOTS }, Urgency::AfterMiss);
        mover.send_reserved().unwrap();
    }
    mover.wait(WaitFor::Awaited).unwrap();
    assert_eq!(mover.pending(), 2);
    assert!(!mover.is_ready(SlotId { pool: 0, slot: 0 }));

    mover.wait(WaitFor::All).unwrap();
    // The last two transfers were number 1,000, of expert 1 to slot 0, and number 999, of expert 0 to slot 1.
    assert!(slots.contents(0) == store.slot_bytes(1, &mut Vec::new()));
    assert!(slots.contents(1) == store.slot_bytes(0, &mut Vec::new()));
}
