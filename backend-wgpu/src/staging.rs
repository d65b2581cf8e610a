//! A fixed ring of mapped buffers that carries every write to the device, so that writing allocates nothing.

use hotseat_backend_api::Result;

use crate::gpu::{Gpu, PendingMap};

const CHUNKS: usize = 4;
const CHUNK_BYTES: usize = 2 << 20;

struct Chunk {
    buffer: wgpu::Buffer,
    in_flight: Option<PendingMap>,
}

pub(crate) struct Staging {
    chunks: Vec<Chunk>,
    current: usize,
    used: usize,
    /// Whether a wait for a free chunk holds up the model.
    foreground: bool,
}

impl Staging {
    pub(crate) fn new(gpu: &Gpu, foreground: bool) -> Result<Self> {
        let chunk = |_| Ok(Chunk { buffer: gpu.upload_buffer(CHUNK_BYTES)?, in_flight: None });
        Ok(Self { chunks: (0..CHUNKS).map(chunk).collect::<Result<_>>()?, current: 0, used: 0, foreground })
    }

    /// The bytes that can still go with the next submission.
    pub(crate) fn room(&self) -> usize {
        CHUNK_BYTES - self.used
    }

    /// Copies bytes, for which there must be room, into the ring, and returns where they lie.
    pub(crate) fn push(&mut self, gpu: &Gpu, bytes: &[u8]) -> Result<(wgpu::Buffer, u64)> {
        let chunk = &mut self.chunks[self.current];
        if let Some(map) = chunk.in_flight.take() {
            gpu.wait(&map, self.foreground && !map.is_ready())?;
        }
        let range = self.used as u64..(self.used + bytes.len()) as u64;
        chunk.buffer.get_mapped_range_mut(range.clone()).map_err(|error| gpu.failed(error))?.copy_from_slice(bytes);
        self.used = (range.end.next_multiple_of(wgpu::MAP_ALIGNMENT)) as usize;
        Ok((chunk.buffer.clone(), range.start))
    }

    /// Submits commands that may read what was pushed.
    pub(crate) fn submit(&mut self, gpu: &Gpu, encoder: wgpu::CommandEncoder) -> Result<wgpu::SubmissionIndex> {
        if self.used == 0 {
            return gpu.submit(encoder);
        }
        let chunk = &mut self.chunks[self.current];
        chunk.buffer.unmap();
        let submission = gpu.submit(encoder)?;
        chunk.in_flight = Some(PendingMap::new(chunk.buffer.slice(..), wgpu::MapMode::Write, submission.clone()));
        (self.current, self.used) = ((self.current + 1) % CHUNKS, 0);
        Ok(submission)
    }

    /// Waits until everything submitted has been copied.
    pub(crate) fn finish(&mut self, gpu: &Gpu) -> Result<()> {
        self.chunks
            .iter_mut()
            .filter_map(|chunk| chunk.in_flight.take())
            .try_for_each(|map| gpu.wait(&map, self.foreground))
    }
}
