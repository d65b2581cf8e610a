//! Commands that are queued but not yet submitted.

use std::sync::Arc;

use hotseat_backend_api::Result;

use crate::clock::Clock;
use crate::gpu::Gpu;
use crate::staging::Staging;

pub(crate) struct Recorder {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) clock: Option<Clock>,
    staging: Staging,
    /// Consecutive dispatches share a pass; a copy ends it.
    pass: Option<wgpu::ComputePass<'static>>,
    encoder: Option<wgpu::CommandEncoder>,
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
        self.encoder.take().map(|encoder| self.staging.submit(&self.gpu, encoder)).transpose()
    }

    /// Waits until all writes have crossed the link.
    pub(crate) fn finish_writes(&mut self) -> Result<()> {
        self.submit()?;
        self.staging.finish(&self.gpu)
    }
}
