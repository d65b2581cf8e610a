//! Equal buffers of host memory that are filled, read, and then used again.

use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memmap2::MmapRaw;

use crate::{HostBytes, HostMemory, Result};

/// Buffers of one size, side by side in one mapping. Each costs nothing until it is first written. Clones are the same pool.
#[derive(Clone)]
pub struct HostPool(Arc<Buffers>);

struct Buffers {
    memory: MmapRaw,
    buffer_bytes: usize,
    /// The numbers of the buffers that nobody has. The last is lent next, so that few are ever touched.
    free: Mutex<Vec<usize>>,
}

impl Buffers {
    fn free(&self) -> MutexGuard<'_, Vec<usize>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl HostPool {
    /// The first buffer starts on a page, and the others at multiples of `buffer_bytes` from there.
    pub fn new(buffers: usize, buffer_bytes: usize) -> Result<Self> {
        let memory = HostMemory::for_weights(buffers.saturating_mul(buffer_bytes))?.into_raw();
        Ok(Self(Arc::new(Buffers { memory, buffer_bytes, free: Mutex::new((0..buffers).rev().collect()) })))
    }

    /// Lends a buffer, if one is free. It holds whatever was last written to it.
    pub fn lend(&self) -> Option<HostBuffer> {
        let number = self.0.free().pop()?;
        let start = number * self.0.buffer_bytes;
        let loan = Arc::new(Loan { pool: Arc::clone(&self.0), number });
        Some(HostBuffer { loan, range: start..start + self.0.buffer_bytes })
    }

    /// The size of each buffer.
    pub fn buffer_bytes(&self) -> usize {
        self.0.buffer_bytes
    }
}

/// Gives a buffer back when the last of its parts is dropped.
struct Loan {
    pool: Arc<Buffers>,
    number: usize,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.pool.free().push(self.number);
    }
}

/// A buffer of a [`HostPool`], or a part of one, which nobody else can reach.
pub struct HostBuffer {
    loan: Arc<Loan>,
    /// In the pool's mapping. No two buffers that are alive overlap.
    range: Range<usize>,
}

impl HostBuffer {
    /// Cuts off the first `bytes` bytes as a part of their own, which another thread may fill. It panics if there are fewer.
    pub fn split_first(&mut self, bytes: usize) -> Self {
        assert!(bytes <= self.range.len(), "cannot take {bytes} bytes from a buffer of {}", self.range.len());
        let first = self.range.start..self.range.start + bytes;
        self.range.start = first.end;
        Self { loan: Arc::clone(&self.loan), range: first }
    }

    /// Makes it read-only and shareable. The loan lasts as long as any view of it.
    pub fn freeze(self) -> HostBytes {
        HostBytes::lent(self)
    }

    fn start(&self) -> *mut u8 {
        self.loan.pool.memory.as_mut_ptr().wrapping_add(self.range.start)
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    #[expect(unsafe_code)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in a mapping that the loan keeps alive, and only this buffer can write to it.
        unsafe { std::slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

impl DerefMut for HostBuffer {
    #[expect(unsafe_code)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range lies in a writable mapping that the loan keeps alive, and no other buffer overlaps it.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.range.len()) }
    }
}

#[test]
fn a_buffer_is_lent_again_only_when_every_view_of_every_part_is_gone() {
    let pool = HostPool::new(2, 8).unwrap();
    let mut rest = pool.lend().unwrap();
    let mut other = pool.lend().unwrap();
    let mut first = rest.split_first(3);
    first.fill(1);
    rest.fill(2);
    other.fill(3);
    let view = first.freeze().slice(1..3).unwrap();
    drop(rest);
    assert!(pool.lend().is_none());
    assert_eq!(*view, [1, 1]);

    drop(view);
    assert_eq!(*pool.lend().unwrap(), [1, 1, 1, 2, 2, 2, 2, 2]);
}
