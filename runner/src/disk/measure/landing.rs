//! The memory that a measurement reads into, which is made like a cache's.
//!
//! It matters. A read into small pages reaches the disk as one segment for each, which on a virtual disk was four times
//! slower than into huge pages. And where a host copies the bytes, a buffer that stays in the processor's cache is faster
//! than any slot is.

use hotseat_backend_api::HostMemory;

use super::trial::LONGEST_READ;
use crate::Result;

/// For each reader. Together they outgrow most processors' caches.
const BYTES: usize = 4 * LONGEST_READ;
/// No file needs more, and [`LONGEST_READ`] is a multiple of it.
const ALIGNMENT: usize = 64 << 10;

/// One reader's memory. Each read lands behind the one before.
pub(in crate::disk) struct Landing {
    memory: HostMemory,
    next: usize,
}

impl Landing {
    /// `model_bytes` is all that there is to read, so that a tiny model takes little.
    pub(in crate::disk) fn new(model_bytes: usize) -> Result<Self> {
        let mut memory = HostMemory::for_weights(model_bytes.next_multiple_of(ALIGNMENT).min(BYTES))?;
        // Its pages exist before the first read, as a cache's do once it is full.
        memory.fill(1);
        Ok(Self { memory, next: 0 })
    }

    pub(super) fn take(&mut self, bytes: usize) -> &mut [u8] {
        let start = if self.next + bytes <= self.memory.len() { self.next } else { 0 };
        self.next = (start + bytes).next_multiple_of(ALIGNMENT);
        &mut self.memory[start..start + bytes]
    }
}
