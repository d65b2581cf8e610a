//! What can go wrong in reading an expert.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

/// A tensor could not be read from its file. Cloning it lets several who wait for one read all hear the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: cannot read tensor {tensor}: {fault}", path.display())]
#[non_exhaustive]
pub struct DiskError {
    /// The file, by the path that it had when the model was opened.
    pub path: PathBuf,
    /// The tensor's name in that file.
    pub tensor: String,
    /// The cause.
    pub fault: DiskFault,
}

/// The cause of a [`DiskError`]. Its text has the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DiskFault {
    /// The file could not be opened.
    #[error("the file cannot be opened ({0}); leave it in place and readable, and load the model again")]
    Open(Arc<io::Error>),
    /// Between the reading of the header and the loading of the model, another file took this one's name.
    #[error("another file has replaced it since the model was opened; load the model again")]
    Replaced,
    /// The file's size or modification time is no longer what it was when the header was read.
    #[error("the file has changed since the model was opened; load the model again once the file is complete")]
    Changed,
    /// The file ended before the tensor did.
    #[error("the file ended early, at byte {at}; check the disk, and download the model again")]
    #[non_exhaustive]
    ShortRead {
        /// The offset of the first byte that did not come.
        at: u64,
    },
    /// The system reported an error.
    #[error("{0}; check the disk and its connection, or copy the model to another disk")]
    Io(Arc<io::Error>),
    /// [`DiskReads::Direct`](crate::DiskReads::Direct) was asked for, and the file system does not have it.
    #[error("its file system refuses direct reads ({0}); leave out --disk-reads direct, or move the model")]
    DirectRefused(Arc<io::Error>),
}

impl From<io::Error> for DiskFault {
    fn from(cause: io::Error) -> Self {
        Self::Io(Arc::new(cause))
    }
}
