//! Commands that are queued but not yet submitted.

use std::sync::Arc;

use hotseat_backend_api::Result;

use crate::clock::Clock;
use crate::gpu::Gpu;
use crate::staging::Staging;

/// wgpu encodes commands only when they are submitted, and the GPU idles meanwhile. With a submission after this many
/// dispatches, it works on those while the host encodes the next. It also keeps the length of a submission, which a
/// driver's watchdog limits, from growing with the layers and the context.
const MOST_DISPATCHES: usize = 32;

pub(crate) struct Recorder {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) clock: Option<Clock>,
    staging: Staging,
    /// Consecutive dispatches share a pass; a copy ends it.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
    /// Since the last submission.
    dispatches: usize,
}

impl Recorder {
    /// A recorder for the thread that runs the model, or for one in the background.
    pub(crate) fn new(gpu: &Arc<Gpu>, foreground: bool) -> Result<Self> {
        Ok(Self {
            gpu: Arc::clone(gpu),
            clock: None,
            staging: Staging::new(gpu, foreground)?,
            pass: None,
            encoder: None,
            dispatches: 0,
        })
    }

    pub(crate) fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.pass = None;
        self.encoder.get_or_insert_with(|| self.gpu.device.create_command_encoder(&Default::default()))
    }

    pub(crate) fn pass(&mut self) -> &mut wgpu::ComputePass<'static> {
        self.pass.get_or_insert_with(|| {
            let descriptor = wgpu::ComputePassDescriptor {
                label: None,
                timestamp_writes: self.clock.as_mut().and_then(Clock::stamp_pass),
            };
            let encoder =
                self.encoder.get_or_insert_with(|| self.gpu.device.create_command_encoder(&Default::default()));
            encoder.begin_compute_pass(&descriptor).forget_lifetime()
        })
    }

    /// Counts a dispatch that has been added to the pass, and submits if there are enough.
    pub(crate) fn count_dispatch(&mut self) -> Result<()> {
        self.dispatches += 1;
        if self.dispatches >= MOST_DISPATCHES {
            self.submit()?;
        }
        Ok(())
    }

    /// Queues a copy of the timestamps that are due, if any are.
    pub(crate) fn fetch_stamps(&mut self, into: &wgpu::Buffer, offset: u64) {
        self.pass = None;
        if let (Some(clock), Some(encoder)) = (&mut self.clock, &mut self.encoder) {
            clock.fetch(encoder, into, offset);
        }
    }

    /// Queues a write, in order with the dispatches. A large one submits as it goes.
    pub(crate) fn write(&mut self, target: &wgpu::Buffer, mut offset: usize, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.staging.room() == 0 {
                self.submit()?;
            }
            let (now, later) = bytes.split_at(bytes.len().min(self.staging.room()));
            let (source, from) = self.staging.push(&self.gpu, now)?;
            self.encoder().copy_buffer_to_buffer(&source, from, target, offset as u64, now.len() as u64);
            (offset, bytes) = (offset + now.len(), later);
        }
        Ok(())
    }

    /// Returns the submission, if anything was queued.
    pub(crate) fn submit(&mut self) -> Result<Option<wgpu::SubmissionIndex>> {
        self.pass = None;
        self.dispatches = 0;
        self.encoder.take().map(|encoder| self.staging.submit(&self.gpu, encoder)).transpose()
    }

    /// Waits until all writes have crossed the link.
    pub(crate) fn finish_writes(&mut self) -> Result<()> {
        self.submit()?;
        self.staging.finish(&self.gpu)
    }
}

#[cfg(test)]
mod tests {
    use hotseat_backend_api::op::Add;
    use hotseat_backend_api::{Backend, Op, View, conformance};

    use super::*;
    use crate::WgpuPlugin;

    #[test]
    fn a_long_run_of_dispatches_is_submitted_as_it_goes() -> Result<()> {
        let plugin = WgpuPlugin::default();
        for device in conformance::devices_or_skip(&plugin) {
            let mut backend = plugin.open_backend(&device, Ok)?;
            let ones = View::new(backend.create_buffer(4)?, 1, 4);
            let sums = View::new(backend.create_buffer(4)?, 1, 4);
            backend.write(ones, &[1.0; 4])?;
            for queued in 1..=100 {
                backend.enqueue(&Op::Add(Add::new(ones, sums)))?;
                let is_all_submitted = backend.executor.recorder.encoder.is_none();
                assert_eq!(is_all_submitted, [32, 64, 96].contains(&queued), "after {queued}");
            }
            let mut got = Vec::new();
            backend.read(&[sums], &mut got)?;
            assert_eq!(got, [100.0; 4]);
        }
        Ok(())
    }
}
