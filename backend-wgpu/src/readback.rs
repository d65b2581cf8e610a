//! The buffer in host memory through which everything is read from the device.

use std::ops::Range;

use hotseat_backend_api::Result;

use crate::clock::Clock;
use crate::gpu::{Gpu, PendingMap};
use crate::recorder::Recorder;

const SMALLEST_BYTES: usize = 1 << 20;

/// Consecutive bytes of a buffer on the device. Both ends are multiples of 4.
pub(crate) struct Span<'a> {
    pub(crate) buffer: &'a wgpu::Buffer,
    pub(crate) bytes: Range<usize>,
}

pub(crate) struct Readback {
    buffer: wgpu::Buffer,
}

impl Readback {
    pub(crate) fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { buffer: gpu.readback_buffer(SMALLEST_BYTES)? })
    }

    /// Appends the floats of spans that have `bytes` bytes in all to `out` with a single wait, growing to hold them.
    /// The timestamps that are due come back with them.
    pub(crate) fn read_at_once<'a>(
        &mut self,
        recorder: &mut Recorder,
        bytes: usize,
        spans: impl Iterator<Item = Span<'a>>,
        out: &mut Vec<f32>,
    ) -> Result<()> {
        let with_stamps = bytes + recorder.clock.as_ref().map_or(0, Clock::pending_bytes);
        if with_stamps as u64 > self.buffer.size() {
            self.buffer = recorder.gpu.readback_buffer(with_stamps)?;
        }
        // Even with no spans there must be a submission, to wait for what is queued.
        let encoder = recorder.encoder();
        let mut filled = 0;
        for span in spans {
            self.queue_copy(encoder, &span, filled);
            filled += span.bytes.len();
        }
        recorder.fetch_stamps(&self.buffer, bytes as u64);
        self.fetch(recorder, with_stamps, |recorder, fetched| {
            let (floats, stamps) = fetched.split_at(bytes);
            out.extend_from_slice(bytemuck::cast_slice(floats));
            if let Some(clock) = &mut recorder.clock {
                clock.settle(stamps);
            }
        })
    }

    /// Appends the spans' bytes to `out` without growing: it waits each time that it is full.
    pub(crate) fn download(&self, recorder: &mut Recorder, spans: &[Span], out: &mut Vec<u8>) -> Result<()> {
        let capacity = self.buffer.size() as usize;
        let mut filled = 0;
        for span in spans {
            let mut start = span.bytes.start;
            while start < span.bytes.end {
                let end = span.bytes.end.min(start + capacity - filled);
                self.queue_copy(recorder.encoder(), &Span { buffer: span.buffer, bytes: start..end }, filled);
                filled += end - start;
                start = end;
                if filled == capacity {
                    self.fetch(recorder, filled, |_, fetched| out.extend_from_slice(fetched))?;
                    filled = 0;
                }
            }
        }
        if filled > 0 {
            self.fetch(recorder, filled, |_, fetched| out.extend_from_slice(fetched))?;
        }
        Ok(())
    }

    fn queue_copy(&self, encoder: &mut wgpu::CommandEncoder, from: &Span, offset: usize) {
        let start = from.bytes.start as u64;
        encoder.copy_buffer_to_buffer(from.buffer, start, &self.buffer, offset as u64, from.bytes.len() as u64);
    }

    /// Submits what is queued, waits for it, and shows `take` this buffer's first `bytes` bytes.
    fn fetch(&self, recorder: &mut Recorder, bytes: usize, take: impl FnOnce(&mut Recorder, &[u8])) -> Result<()> {
        let Some(submission) = recorder.submit()? else { return Ok(()) };
        // wgpu cannot map an empty slice.
        let slice = self.buffer.slice(..bytes.max(4) as u64);
        recorder.gpu.wait(&PendingMap::new(slice, wgpu::MapMode::Read, submission), true)?;
        let mapped = slice.get_mapped_range().map_err(|error| recorder.gpu.failed(error))?;
        take(recorder, &mapped[..bytes]);
        drop(mapped);
        self.buffer.unmap();
        Ok(())
    }
}
