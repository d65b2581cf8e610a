//! Host memory: mapped files, and anonymous pages.

use std::fs::File;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::{fmt, io};

use memmap2::{Mmap, MmapMut, MmapRaw};

use crate::{Error, HostBuffer, Result};

/// Zeroed, page-aligned memory that costs nothing until it is touched.
pub struct HostMemory(MmapMut);

impl HostMemory {
    /// Reserves `bytes` bytes.
    pub fn new(bytes: usize) -> Result<Self> {
        MmapMut::map_anon(bytes).map(Self).map_err(|error| out_of_memory(bytes, &error))
    }

    /// Reserves memory that is about to be filled. Huge pages make that several times faster.
    pub fn for_weights(bytes: usize) -> Result<Self> {
        let memory = Self::new(bytes)?;
        #[cfg(target_os = "linux")]
        let _hint_only = memory.0.advise(memmap2::Advice::HugePage);
        Ok(memory)
    }

    /// Makes the memory read-only and shareable.
    pub fn freeze(self) -> Result<HostBytes> {
        Ok(HostBytes { range: 0..self.len(), map: Arc::new(Mapping::Anonymous(self.0)) })
    }

    pub(crate) fn into_raw(self) -> MmapRaw {
        self.0.into()
    }
}

fn out_of_memory(bytes: usize, error: &io::Error) -> Error {
    Error::OutOfMemory { device: "the host".into(), detail: format!("{} MiB more: {error}", bytes.div_ceil(1 << 20)) }
}

impl Deref for HostMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for HostMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

enum Mapping {
    File(Mmap),
    /// It is never written again. Its pages stay writable because some CUDA drivers cannot pin read-only ones.
    Anonymous(MmapMut),
    Lent(HostBuffer),
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::File(map) => map,
            Self::Anonymous(map) => map,
            Self::Lent(buffer) => buffer,
        }
    }
}

/// A shared, read-only range of host memory. Cloning and slicing copy nothing.
#[derive(Clone)]
pub struct HostBytes {
    map: Arc<Mapping>,
    range: Range<usize>,
}

impl HostBytes {
    /// Maps a whole file, which must not change while it is in use.
    #[expect(unsafe_code)]
    pub fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the mapping is read-only. No process can stop another from rewriting a file; like every engine that
        // maps its weights, we make that the caller's part.
        let map = unsafe { Mmap::map(file)? };
        Ok(Self { range: 0..map.len(), map: Arc::new(Mapping::File(map)) })
    }

    pub(crate) fn lent(buffer: HostBuffer) -> Self {
        Self { range: 0..buffer.len(), map: Arc::new(Mapping::Lent(buffer)) }
    }

    /// Copies bytes into memory of their own.
    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut memory = HostMemory::new(bytes.len())?;
        memory.copy_from_slice(bytes);
        memory.freeze()
    }

    /// A part of the range, or `None` if it reaches beyond the end.
    pub fn slice(&self, part: Range<usize>) -> Option<Self> {
        self.get(part.clone())?;
        Some(Self { range: self.range.start + part.start..self.range.start + part.end, ..self.clone() })
    }

    /// Whether it lies in a mapped file, whose pages the system reads and drops as it likes.
    pub fn is_mapped_file(&self) -> bool {
        matches!(*self.map, Mapping::File(_))
    }

    /// Lets go of a file's pages after they were copied, so that they are not held twice. They stay readable.
    #[cfg_attr(unix, expect(unsafe_code))]
    pub fn release(&self) {
        #[cfg(unix)]
        if let Mapping::File(map) = &*self.map {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: a dropped page of a read-only file mapping is read again on its next use, with the same contents.
            let _hint_only = unsafe { map.unchecked_advise_range(advice, self.range.start, self.len()) };
        }
    }

    /// Asks the system to start reading these parts of the range from their file, and returns without waiting. The disk
    /// then has all of them to work on at once, where faults would give it one at a time.
    #[cfg_attr(windows, expect(unsafe_code))]
    pub fn prefetch(&self, parts: impl Iterator<Item = Range<usize>>) {
        let Mapping::File(map) = &*self.map else { return };
        let parts = parts.filter(|part| self.get(part.clone()).is_some());
        #[cfg(unix)]
        for part in parts {
            let _hint_only = map.advise_range(memmap2::Advice::WillNeed, self.range.start + part.start, part.len());
        }
        #[cfg(windows)]
        {
            use windows_sys::Win32::System::Memory::{PrefetchVirtualMemory, WIN32_MEMORY_RANGE_ENTRY};
            use windows_sys::Win32::System::Threading::GetCurrentProcess;
            let entry = |part: Range<usize>| WIN32_MEMORY_RANGE_ENTRY {
                VirtualAddress: map[self.range.start + part.start..].as_ptr().cast_mut().cast(),
                NumberOfBytes: part.len(),
            };
            let entries: Vec<_> = parts.map(entry).collect();
            // SAFETY: every entry lies within a live mapping, and prefetching changes neither it nor its contents.
            let _hint_only = unsafe { PrefetchVirtualMemory(GetCurrentProcess(), entries.len(), entries.as_ptr(), 0) };
        }
    }

    /// Tells the system that a fault in this range of a file should read only its own page, and none around it.
    pub fn expect_scattered_reads(&self) {
        #[cfg(unix)]
        if let Mapping::File(map) = &*self.map {
            let _hint_only = map.advise_range(memmap2::Advice::Random, self.range.start, self.len());
        }
    }

    /// Keeps the whole mapping behind this range in RAM.
    pub fn lock(&self) -> io::Result<()> {
        #[cfg(unix)]
        return match &*self.map {
            Mapping::File(map) => map.lock(),
            Mapping::Anonymous(map) => map.lock(),
            Mapping::Lent(_) => self.lock_pages(),
        };
        #[cfg(not(unix))]
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Keeps only the pages of this range in RAM, for as long as the mapping behind it lasts.
    #[cfg_attr(unix, expect(unsafe_code))]
    pub fn lock_pages(&self) -> io::Result<()> {
        #[cfg(unix)]
        {
            // SAFETY: the range lies within a live mapping, and locking neither reads nor changes its contents.
            let status = unsafe { libc::mlock(self.as_ptr().cast(), self.len()) };
            if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
        }
        #[cfg(not(unix))]
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Deref for HostBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }
}

impl fmt::Debug for HostBytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "HostBytes({} bytes)", self.len())
    }
}
