//! Windows: `FILE_FLAG_NO_BUFFERING`. This is type-checked, and has never been run.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::windows::fs::OpenOptionsExt;
use std::path::{Component, Path};

use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_NO_BUFFERING;

use super::{DirectRules, SAFE_ALIGNMENT};
use crate::disk::{READERS, ReadMode};

/// Windows does the reads of a synchronous handle one after another, even positional ones, so each reader needs its own.
pub(in crate::disk) const HANDLES: usize = READERS;

pub(in crate::disk) fn open(path: &Path, mode: ReadMode) -> io::Result<File> {
    let flags = if mode == ReadMode::Direct { FILE_FLAG_NO_BUFFERING } else { 0 };
    File::options().read(true).custom_flags(flags).open(path)
}

/// Reads must be aligned to the volume's sectors, which have 512 or 4,096 bytes.
pub(in crate::disk) fn direct_rules(_: &File) -> io::Result<DirectRules> {
    Ok(DirectRules { alignment: SAFE_ALIGNMENT, bypasses_cache: true })
}

/// Windows has no call that drops a range of a file from its cache.
pub(in crate::disk) fn drop_pages(_: &File, _: Range<u64>) {}

pub(in crate::disk) fn has_cached(_: &File, _: u64) -> Option<bool> {
    None
}

/// The drive's letter, or the server and share, once links have been followed.
pub(in crate::disk) fn volume(_: &File, path: &Path) -> Option<String> {
    let path = path.canonicalize().ok()?;
    let Component::Prefix(prefix) = path.components().next()? else { return None };
    let prefix = prefix.as_os_str().to_string_lossy();
    let words = prefix.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty());
    Some(format!("volume-{}", words.collect::<Vec<_>>().join("-")))
}
