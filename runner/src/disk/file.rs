//! One open file of weights, and reads from it that are whole and unchanged or else a fault.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crossbeam::queue::ArrayQueue;
use hotseat_backend_api::HostMemory;
use hotseat_checkpoint::location::SourceFile;

use super::system::{self, DirectRules, LEAST_ALIGNMENT, SAFE_ALIGNMENT};
use super::{DiskError, DiskFault, ReadMode};

/// Every system limits one read, to 2 GiB or so, and may cut a longer one where the alignment would be lost.
const LONGEST_CALL: usize = 1 << 30;

/// How a file is opened. It is [`system::open`], except where a test stands in for a file system that refuses.
pub(super) type Opener = fn(&Path, ReadMode) -> io::Result<File>;

pub(super) struct DiskFile {
    source: Arc<SourceFile>,
    /// As many as [`system::HANDLES`].
    handles: Vec<File>,
    /// The indices of the handles that no read is using.
    idle_handles: ArrayQueue<usize>,
    alignment: usize,
    /// Whether a read may go through the page cache, so that its pages must be dropped.
    drops_pages: bool,
}

/// A fault, and the offset in the file that the read had reached.
#[derive(Debug)]
pub(super) struct FailedRead {
    pub(super) at: u64,
    pub(super) fault: DiskFault,
}

impl DiskFile {
    /// Any failure that is peculiar to direct reads is a [`DiskFault::DirectRefused`].
    pub(super) fn open(source: &Arc<SourceFile>, mode: ReadMode, opener: Opener) -> Result<Self, DiskFault> {
        // File systems refuse with all sorts of errors, so a refusal is known by ordinary reads working in its place.
        let failed = |cause: io::Error| {
            let works_ordinarily = mode == ReadMode::Direct
                && opener(source.path(), ReadMode::Ordinary).is_ok_and(|file| try_read(&file, LEAST_ALIGNMENT).is_ok());
            if works_ordinarily { DiskFault::DirectRefused(cause.into()) } else { DiskFault::Open(cause.into()) }
        };
        let mut handles = Vec::new();
        let idle_handles = ArrayQueue::new(system::HANDLES);
        for index in 0..system::HANDLES {
            let handle = opener(source.path(), mode).map_err(failed)?;
            let metadata = handle.metadata()?;
            if !source.is_same_file(&metadata) {
                return Err(DiskFault::Replaced);
            }
            if !source.is_unchanged(&metadata) {
                return Err(DiskFault::Changed);
            }
            handles.push(handle);
            let _has_room = idle_handles.push(index);
        }
        let rules = match mode {
            ReadMode::Direct => tried_direct_rules(&handles[0]).map_err(failed)?,
            ReadMode::Ordinary => DirectRules { alignment: LEAST_ALIGNMENT, bypasses_cache: false },
        };
        let DirectRules { alignment, bypasses_cache } = rules;
        Ok(Self { source: Arc::clone(source), handles, idle_handles, alignment, drops_pages: !bypasses_cache })
    }

    /// A power of two, of which a read's offset, its length and its buffer's address must be multiples.
    pub(super) fn alignment(&self) -> usize {
        self.alignment
    }

    /// Fills `out` from the start of `range`, which is aligned. `out` goes on to the next aligned length, and what lies
    /// beyond the range's end may stay as it was, since the file may end there.
    pub(super) fn read(&self, range: Range<u64>, out: &mut [u8]) -> Result<(), FailedRead> {
        // Sharing a handle is always right, and only on Windows slower.
        let idle = self.idle_handles.pop();
        let result = self.read_with(&self.handles[idle.unwrap_or(0)], range, out);
        if let Some(index) = idle {
            let _has_room = self.idle_handles.push(index);
        }
        result
    }

    fn read_with(&self, handle: &File, range: Range<u64>, out: &mut [u8]) -> Result<(), FailedRead> {
        let padded = range.start..range.start + out.len() as u64;
        if self.drops_pages {
            system::drop_pages(handle, padded.clone());
        }
        let result = fill(|out, offset| system::read_at(handle, out, offset), range.clone(), self.alignment, out);
        if self.drops_pages {
            system::drop_pages(handle, padded);
        }
        // A write sets the modification time before its bytes can be read, so a check after the read cannot miss one.
        // A change is also the better explanation of any other fault.
        match handle.metadata() {
            Ok(now) if self.source.is_unchanged(&now) => result,
            Ok(_) => Err(FailedRead { at: range.start, fault: DiskFault::Changed }),
            Err(cause) => result.and(Err(FailedRead { at: range.start, fault: cause.into() })),
        }
    }

    /// Whether the page cache has the byte at this offset, if the system tells.
    pub(super) fn has_cached(&self, offset: u64) -> Option<bool> {
        system::has_cached(&self.handles[0], offset)
    }

    pub(super) fn volume(&self) -> Option<String> {
        system::volume(&self.handles[0], self.source.path())
    }

    pub(super) fn error(&self, tensor: &str, fault: DiskFault) -> DiskError {
        DiskError { path: self.source.path().into(), tensor: tensor.into(), fault }
    }
}

/// The system's rules, once a read has confirmed them. Some file systems open a file for direct reads and refuse only then.
fn tried_direct_rules(file: &File) -> io::Result<DirectRules> {
    let stated = system::direct_rules(file)?;
    match try_read(file, stated.alignment) {
        Ok(()) => Ok(stated),
        Err(_) if stated.alignment < SAFE_ALIGNMENT => {
            try_read(file, SAFE_ALIGNMENT).map(|()| DirectRules { alignment: SAFE_ALIGNMENT, ..stated })
        }
        Err(cause) => Err(cause),
    }
}

/// Reads the file's second block, so that offset, length and address are all no better aligned than they have to be.
fn try_read(file: &File, alignment: usize) -> io::Result<()> {
    let mut memory = HostMemory::new(2 * alignment).map_err(io::Error::other)?;
    read_uninterrupted(
        &mut |out, offset| system::read_at(file, out, offset),
        &mut memory[alignment..],
        alignment as u64,
    )?;
    Ok(())
}

fn read_uninterrupted(
    read_at: &mut impl FnMut(&mut [u8], u64) -> io::Result<usize>,
    out: &mut [u8],
    offset: u64,
) -> io::Result<usize> {
    loop {
        match read_at(out, offset) {
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// Calls `read_at` until all of `range` is in `out`. Every call is aligned.
pub(super) fn fill(
    mut read_at: impl FnMut(&mut [u8], u64) -> io::Result<usize>,
    range: Range<u64>,
    alignment: usize,
    out: &mut [u8],
) -> Result<(), FailedRead> {
    let needed = (range.end - range.start) as usize;
    let mut filled = 0;
    // After a read that stopped within a block, a direct one can only start that block again.
    let mut from = 0;
    while filled < needed {
        let at = range.start + filled as u64;
        let end = out.len().min(from + LONGEST_CALL);
        let count = read_uninterrupted(&mut read_at, &mut out[from..end], range.start + from as u64)
            .map_err(|cause| FailedRead { at, fault: cause.into() })?;
        if from + count <= filled {
            return Err(FailedRead { at, fault: DiskFault::ShortRead { at } });
        }
        filled = from + count;
        from = filled - filled % alignment;
    }
    Ok(())
}
