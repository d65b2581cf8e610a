//! Small reads from a table that stays in its file, such as the rows of n-grams.
//!
//! They go through the page cache, which suits a few bytes that are often wanted again. Through a mapping, a file that
//! is cut short or a disk that fails would end the process.

use std::fs::File;

use hotseat_checkpoint::location::Location;

use super::file::fill;
use super::{DiskError, DiskFault, ReadMode, system};

pub(crate) struct TableFile {
    location: Location,
    file: File,
}

impl TableFile {
    pub(crate) fn open(location: &Location) -> Result<Self, DiskError> {
        let source = &location.start.file;
        let file = system::open(source.path(), ReadMode::Ordinary);
        let file = file.map_err(|cause| error(location, DiskFault::Open(cause.into())))?;
        let metadata = file.metadata().map_err(|cause| error(location, cause.into()))?;
        if !source.is_same_file(&metadata) {
            return Err(error(location, DiskFault::Replaced));
        }
        Ok(Self { location: location.clone(), file })
    }

    /// Fills `out` from this many bytes into the table. Call [`check_unchanged`](Self::check_unchanged) before using it.
    pub(crate) fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), DiskError> {
        let start = self.location.start.offset + offset as u64;
        let read_at = |out: &mut [u8], offset| system::read_at(&self.file, out, offset);
        fill(read_at, start..start + out.len() as u64, 1, out).map_err(|failed| error(&self.location, failed.fault))
    }

    pub(crate) fn check_unchanged(&self) -> Result<(), DiskError> {
        match self.file.metadata() {
            Ok(now) if self.location.start.file.is_unchanged(&now) => Ok(()),
            Ok(_) => Err(error(&self.location, DiskFault::Changed)),
            Err(cause) => Err(error(&self.location, cause.into())),
        }
    }
}

fn error(location: &Location, fault: DiskFault) -> DiskError {
    DiskError { path: location.start.file.path().into(), tensor: location.name.clone(), fault }
}
