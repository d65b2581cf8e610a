//! The few calls in which Linux, macOS and Windows differ. Each system's file has the same items:
//!
//! | Item | Its job |
//! |---|---|
//! | `HANDLES` | How many handles a file needs for its reads to run side by side. |
//! | `open` | Opens a file for reading only, in one of the two modes. |
//! | `direct_rules` | Says what direct reads of an open file require and promise. |
//! | `drop_pages` | Drops at least a range of a file from the page cache, as far as the system can. |
//! | `has_cached` | Says whether the page cache has a byte of a file, if the system tells. |
//! | `volume` | Names the file system that a file is on, in letters, digits and hyphens. |

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(any(target_os = "linux", target_os = "macos", windows)), path = "other.rs")]
mod this;

use std::fs::File;
use std::io;

pub(super) use this::{HANDLES, direct_rules, drop_pages, has_cached, open, volume};

/// The smallest block that any disk has.
pub(super) const LEAST_ALIGNMENT: usize = 512;
/// The largest block that disks commonly have.
pub(super) const SAFE_ALIGNMENT: usize = 4096;

/// What direct reads of one file require and promise.
pub(super) struct DirectRules {
    /// A read's offset, its length and its buffer's address must all be multiples of this power of two.
    pub(super) alignment: usize,
    /// Whether the system promises that such reads neither use nor fill the page cache.
    pub(super) bypasses_cache: bool,
}

/// One read at an offset. It may give fewer bytes than were asked for.
pub(super) fn read_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, out, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, out, offset);
}

/// A file system's own id, which for most is made from its UUID and so outlasts a reboot, or else its device's number.
#[cfg(unix)]
fn unix_volume(file: &File) -> Option<String> {
    use std::os::unix::fs::MetadataExt;
    match rustix::fs::fstatvfs(file).map(|status| status.f_fsid) {
        Ok(0) | Err(_) => Some(format!("device-{:x}", file.metadata().ok()?.dev())),
        Ok(id) => Some(format!("volume-{id:x}")),
    }
}
