//! The two ways to read from a disk, and the option that chooses between them.

use serde::{Deserialize, Serialize};

/// How experts that RAM does not hold are read from their files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DiskReads {
    /// Direct reads, unless the file system refuses them or they measure clearly slower than ordinary ones.
    #[default]
    Auto,
    /// Reads that go from the disk to their buffers, past the system's page cache. A refusal is an error.
    Direct,
    /// Reads through the page cache, whose pages are dropped before and after each read.
    Ordinary,
}

/// What [`DiskReads`] comes to on one disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ReadMode {
    Direct,
    Ordinary,
}

impl std::fmt::Display for ReadMode {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::Direct => "direct",
            Self::Ordinary => "ordinary",
        })
    }
}
