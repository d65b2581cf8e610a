//! A layer's *front*: all that its device can be given before anybody knows the routing.
//!
//! That is the mixer, the router, the read that brings the routing to the host, and any shared expert. It depends on
//! nothing that the host learns during a step, so it can be recorded while the layer before is still under way.

use std::ops::Range;

use super::{Batch, Layer, Network};
use crate::Result;
use crate::device::Device;
use crate::model::Instruction;
use crate::offload::{Fetch, Job, Offload};
use crate::routing::Routing;

pub(super) struct Front<'a> {
    layer: &'a Layer,
    /// The layer after it, if that is on the same device.
    next: Option<&'a Layer>,
    batch: &'a Batch<'a>,
    /// The rows that go on after the mixer.
    needed_rows: Range<usize>,
    /// The routed experts that follow, if the layer has some and any row needs them.
    pub(super) job: Option<Job>,
    fetch: Fetch,
}

impl Network {
    pub(super) fn front<'a>(&'a self, layer: &'a Layer, batch: &'a Batch, offload: &Offload) -> Front<'a> {
        // The prediction head's block comes after the last layer, and nothing follows it either.
        let is_last = layer.index + 1 >= self.layers.len();
        let needed_rows = if is_last { batch.needed_rows.clone() } else { batch.rows() };
        let next = self.layers.get(layer.index + 1).filter(|next| next.place.device == layer.place.device);
        let mut front = Front { layer, next, batch, needed_rows, job: None, fetch: Fetch::Nothing };
        if let Some(routed) = &layer.routed
            && !front.needed_rows.is_empty()
        {
            let job = Job {
                layer: layer.index,
                place: layer.place,
                rows: front.needed_rows.clone(),
                decoded: batch.decoded.clone(),
                tokens_with_signals: batch.rows_with_signals().len(),
                is_warm_up: batch.is_warm_up,
                input: routed.input,
                shape: routed.shape,
                home: routed.home,
                experts: self.config.experts,
                scale: routed.scale,
            };
            front.fetch = offload.fetch(&job);
            front.job = Some(job);
        }
        front
    }
}

impl Front<'_> {
    pub(super) fn queue(&self, device: &mut Device, routing: &Routing) -> Result<()> {
        self.write_forced_routing(device, routing)?;
        self.queue_from(&self.layer.for_all_rows, device)
    }

    /// The recording starts by adding the sum of the CPU's experts in the layer before, which is written later.
    pub(super) fn record(&self, device: &mut Device, routing: &Routing) -> Result<()> {
        self.write_forced_routing(device, routing)?;
        device.record(|device| {
            let rest = self.layer.add_host_sum(device, &self.batch.rows())?;
            self.queue_from(rest, device)
        })
    }

    /// Queues what is left of the instructions for all rows, and everything after them.
    fn queue_from(&self, for_all_rows: &[Instruction], device: &mut Device) -> Result<()> {
        let Self { layer, batch, needed_rows, .. } = self;
        layer.run(for_all_rows, device, &batch.rows(), batch)?;
        if needed_rows.is_empty() {
            return Ok(());
        }
        layer.run(&layer.for_needed_rows, device, needed_rows, batch)?;

        if let (Some(job), Some(routed)) = (&self.job, &layer.routed) {
            job.begin_fetch(self.fetch, device)?;
            // Behind the read, so that the host does not wait for it.
            layer.run(&routed.beside, device, needed_rows, batch)?;
        }
        // Here too, since the GPU would idle while the host looks the experts up.
        if let Some(next) = self.next {
            next.copy_states(device, batch)?;
        }
        if self.job.as_ref().is_some_and(Job::is_offloaded) {
            device.submit()?;
        }
        Ok(())
    }

    /// A router whose choice is overruled writes elsewhere, so this need not wait for it.
    fn write_forced_routing(&self, device: &mut Device, routing: &Routing) -> Result<()> {
        if !self.batch.is_forced || self.job.is_none() {
            return Ok(());
        }
        let floats = routing.as_from_device(self.layer.index, &self.needed_rows);
        device.write(device.routing(self.layer.index, &self.needed_rows), &floats)
    }
}
