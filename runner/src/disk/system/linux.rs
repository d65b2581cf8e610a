//! Linux: `O_DIRECT`, `statx` and `posix_fadvise`.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use hotseat_backend_api::HostBytes;
use rustix::fs::{Advice, AtFlags, StatxFlags, fadvise, statx};

use super::{DirectRules, LEAST_ALIGNMENT, SAFE_ALIGNMENT};
use crate::disk::ReadMode;

pub(in crate::disk) const HANDLES: usize = 1;

/// The page cache holds a file in folios of one or more pages. With pages of 4 KiB, none is larger than this.
const LARGEST_FOLIO: u64 = 2 << 20;

pub(in crate::disk) fn open(path: &Path, mode: ReadMode) -> io::Result<File> {
    let flags = if mode == ReadMode::Direct { libc::O_DIRECT } else { 0 };
    let file = File::options().read(true).custom_flags(flags).open(path)?;
    // This turns read-ahead off. It would read other experts, and leave them in the page cache.
    let _hint_only = fadvise(&file, 0, None, Advice::Random);
    Ok(file)
}

pub(in crate::disk) fn direct_rules(file: &File) -> io::Result<DirectRules> {
    // Kernels before 6.1 do not tell, and nor do many file systems. Some of those, such as Btrfs for a compressed file,
    // accept `O_DIRECT` and then read through the page cache all the same.
    const UNTOLD: DirectRules = DirectRules { alignment: SAFE_ALIGNMENT, bypasses_cache: false };
    let Ok(status) = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) else { return Ok(UNTOLD) };
    if status.stx_mask & StatxFlags::DIOALIGN.bits() == 0 {
        return Ok(UNTOLD);
    }
    if status.stx_dio_offset_align == 0 {
        return Err(io::Error::new(io::ErrorKind::Unsupported, "statx reports none for this file"));
    }
    // A copy-on-write file system may state the size of its records, which binds only writes. A larger alignment is
    // therefore not taken on trust: the first read shows whether this one will do.
    let stated = status.stx_dio_offset_align.max(status.stx_dio_mem_align) as usize;
    if stated > SAFE_ALIGNMENT {
        return Ok(UNTOLD);
    }
    Ok(DirectRules { alignment: stated.max(LEAST_ALIGNMENT).next_power_of_two(), bypasses_cache: true })
}

/// The kernel keeps every folio that reaches beyond the range that it is given, so that range is rounded outwards.
pub(in crate::disk) fn drop_pages(file: &File, range: Range<u64>) {
    let start = range.start - range.start % LARGEST_FOLIO;
    let end = range.end.next_multiple_of(LARGEST_FOLIO);
    if let Some(len) = NonZeroU64::new(end - start) {
        let _hint_only = fadvise(file, start, Some(len), Advice::DontNeed);
    }
}

/// Of a file that this user neither owns nor may write, the kernel says that every page is cached.
#[expect(unsafe_code)]
pub(in crate::disk) fn has_cached(file: &File, offset: u64) -> Option<bool> {
    // SAFETY: `sysconf` only returns a number.
    let page_bytes = usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
    let mapped = HostBytes::map(file).ok()?;
    let page = mapped.chunks(page_bytes).nth(usize::try_from(offset).ok()? / page_bytes)?;
    let mut state = 0;
    // SAFETY: the range is one page of a live mapping, and is not touched. For one page `mincore` writes one byte.
    let status = unsafe { libc::mincore(page.as_ptr().cast_mut().cast(), page.len(), &mut state) };
    (status == 0).then_some(state & 1 == 1)
}

pub(in crate::disk) fn volume(file: &File, _: &Path) -> Option<String> {
    super::unix_volume(file)
}
