//! The ring of slots through which experts are streamed to a GPU, and the uploads that fill it.

use std::time::{Duration, Instant};

use hotseat_backend_api::{PoolId, SlotWriter};

use super::assign::{Assignment, InSlot};
use crate::device::Device;
use crate::plan::StreamBuffer;
use crate::tier::{ExpertId, ExpertSource, HostExperts, Link, Order, ReadAhead};
use crate::timeline::Track;
use crate::{Result, Timeline};

/// Where uploads take their turn on the compute queue, only their copy to staging memory can go on beside the GPU's
/// work, and that memory holds this many groups.
const GROUPS_STAGED: usize = 2;
/// A group takes longer than this to cross any link, so an upload that returns sooner has only been queued.
const QUICK: Duration = Duration::from_micros(500);

pub(super) struct Ring {
    pub(super) pool: PoolId,
    pub(super) buffer: StreamBuffer,
    source: HostExperts,
    /// The experts that are still to cross in this layer, if they come from disk.
    read_ahead: Option<ReadAhead>,
    writer: Box<dyn SlotWriter>,
    /// The slot that is filled next.
    next_slot: usize,
    /// Whether the latest upload returned at once, as one from pinned memory does.
    pub(super) is_quick: bool,
    link: Option<Link>,
    timeline: Timeline,
}

impl Ring {
    pub(super) fn new(
        device: &mut Device,
        buffer: StreamBuffer,
        source: HostExperts,
        link: Option<Link>,
        timeline: Timeline,
    ) -> Result<Self> {
        let (pool, writer) = device.backend.create_slots(buffer.slots, buffer.slot_bytes)?;
        Ok(Self { pool, buffer, source, read_ahead: None, writer, next_slot: 0, is_quick: false, link, timeline })
    }

    /// The most experts that can cross while the GPU is busy with something else.
    pub(super) fn room_for_early(&self) -> usize {
        if self.writer.shares_compute_queue() { GROUPS_STAGED * self.buffer.group } else { self.buffer.slots }
    }

    /// Starts to read the experts that an assignment streams, if they are on disk.
    pub(super) fn expect_from_disk(&mut self, layer: usize, assignment: &Assignment) {
        let order = Order::Ascending { is_alone: assignment.on_host.is_empty() };
        self.read_ahead = self.source.read_ahead(layer, &assignment.streamed, order);
    }

    /// Forgets those, once they have crossed or their step has failed.
    pub(super) fn expect_nothing(&mut self) {
        self.read_ahead = None;
    }

    /// Gives experts the next slots of the ring.
    pub(super) fn give_slots(&mut self, experts: &[u16]) -> Vec<InSlot> {
        let mut in_slots = Vec::new();
        for &expert in experts {
            in_slots.push(InSlot { expert, slot: self.next_slot });
            self.next_slot = (self.next_slot + 1) % self.buffer.slots;
        }
        in_slots
    }

    /// Whatever read the group's slots last must have been submitted.
    pub(super) fn upload(&mut self, layer: usize, group: &[InSlot]) -> Result<()> {
        let start = Instant::now();
        self.write(layer, group)?;
        let end = Instant::now();
        self.timeline.add(Track::Uploads, "streamed experts", start..end);
        // A smaller group may have been copied whole in that time.
        if group.len() == self.buffer.group {
            self.is_quick = end - start < QUICK;
        }
        Ok(())
    }

    fn write(&mut self, layer: usize, group: &[InSlot]) -> Result<()> {
        let expert_bytes = self.source.expert_bytes(layer);
        if let Some(link) = &self.link {
            link.charge(group.len() * expert_bytes);
        }
        if let Some(all) = self.source.store(layer).and_then(|store| store.contiguous()) {
            let bytes_of = |expert: u16| &all[usize::from(expert) * expert_bytes..][..expert_bytes];
            let writes: Vec<_> = group.iter().map(|&InSlot { expert, slot }| (slot, bytes_of(expert))).collect();
            self.writer.write_all(&writes)?;
        } else {
            // Experts that are in their file's layout are tiled one at a time.
            for &InSlot { expert, slot } in group {
                let bytes = match &mut self.read_ahead {
                    Some(read_ahead) => read_ahead.read(expert)?,
                    None => self.source.read(ExpertId { layer, expert: expert.into() })?,
                };
                self.writer.write(slot, 0, bytes)?;
            }
        }
        if let Some(link) = &self.link {
            link.wait_until_idle();
        }
        Ok(())
    }

    /// Waits until all that was uploaded has crossed.
    pub(super) fn finish(&mut self) -> Result<()> {
        self.expect_nothing();
        Ok(self.writer.finish()?)
    }
}
