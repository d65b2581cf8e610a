//! macOS: `F_NOCACHE`, `F_RDAHEAD` and `msync`. This is type-checked, and has never been run.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;

use hotseat_backend_api::HostBytes;

use super::{DirectRules, SAFE_ALIGNMENT};
use crate::disk::ReadMode;

pub(in crate::disk) const HANDLES: usize = 1;

/// The size of a page on Apple silicon, and a multiple of its size on Intel.
const PAGE_BYTES: usize = 16 << 10;

#[expect(unsafe_code)]
pub(in crate::disk) fn open(path: &Path, mode: ReadMode) -> io::Result<File> {
    let file = File::open(path)?;
    // SAFETY: the descriptor is open, and this command takes an integer. Zero turns read-ahead off.
    let _hint_only = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_RDAHEAD, 0) };
    if mode == ReadMode::Direct {
        rustix::fs::fcntl_nocache(&file, true)?;
    }
    Ok(file)
}

/// `F_NOCACHE` keeps an aligned read from filling the cache, but the read still takes whatever is in it already.
pub(in crate::disk) fn direct_rules(_: &File) -> io::Result<DirectRules> {
    Ok(DirectRules { alignment: SAFE_ALIGNMENT, bypasses_cache: false })
}

/// There is no `posix_fadvise`. Invalidating a mapping of the pages is the nearest thing.
#[expect(unsafe_code)]
pub(in crate::disk) fn drop_pages(file: &File, range: Range<u64>) {
    let Ok(mapped) = HostBytes::map(file) else { return };
    let start = range.start as usize / PAGE_BYTES * PAGE_BYTES;
    let end = (range.end as usize).next_multiple_of(PAGE_BYTES).min(mapped.len());
    if let Some(pages) = mapped.get(start..end) {
        // SAFETY: the range lies within a live, read-only mapping, so a dropped page is read again as it was.
        let _hint_only = unsafe { libc::msync(pages.as_ptr().cast_mut().cast(), pages.len(), libc::MS_INVALIDATE) };
    }
}

pub(in crate::disk) fn has_cached(_: &File, _: u64) -> Option<bool> {
    None
}

pub(in crate::disk) fn volume(file: &File, _: &Path) -> Option<String> {
    super::unix_volume(file)
}
