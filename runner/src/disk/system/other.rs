//! Any other Unix has only ordinary reads, and keeps their pages.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use super::DirectRules;
use crate::disk::ReadMode;

pub(in crate::disk) const HANDLES: usize = 1;

pub(in crate::disk) fn open(path: &Path, _: ReadMode) -> io::Result<File> {
    File::open(path)
}

pub(in crate::disk) fn direct_rules(_: &File) -> io::Result<DirectRules> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "Hotseat has them only on Linux, macOS and Windows"))
}

pub(in crate::disk) fn drop_pages(_: &File, _: Range<u64>) {}

pub(in crate::disk) fn has_cached(_: &File, _: u64) -> Option<bool> {
    None
}

pub(in crate::disk) fn volume(file: &File, _: &Path) -> Option<String> {
    super::unix_volume(file)
}
