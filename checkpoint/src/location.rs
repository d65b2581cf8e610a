//! Where a tensor's bytes lie in its file, for a runner that reads them itself. This is no part of the API.

use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

pub use crate::reorder::{NIBBLE_BYTES, join_mxfp4_blocks};

/// A file of weights, as it was when its header was read.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct SourceFile {
    path: PathBuf,
    len: u64,
    /// Absent where the system keeps no such time.
    modified: Option<SystemTime>,
    inode: Option<Inode>,
}

/// What tells one file from another that has taken its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Inode {
    device: u64,
    number: u64,
}

impl Inode {
    #[cfg(unix)]
    fn of(metadata: &Metadata) -> Option<Self> {
        use std::os::unix::fs::MetadataExt;
        Some(Self { device: metadata.dev(), number: metadata.ino() })
    }

    #[cfg(not(unix))]
    fn of(_: &Metadata) -> Option<Self> {
        None
    }
}

impl SourceFile {
    /// `metadata` must come from the open file, since its path may already name another.
    pub(crate) fn new(path: &Path, metadata: &Metadata) -> Self {
        Self {
            // The file is opened again later, perhaps from another working directory.
            path: std::path::absolute(path).unwrap_or_else(|_| path.into()),
            len: metadata.len(),
            modified: metadata.modified().ok(),
            inode: Inode::of(metadata),
        }
    }

    /// The path by which it was opened, made absolute.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether an open file has this one's size and modification time.
    pub fn is_unchanged(&self, now: &Metadata) -> bool {
        now.len() == self.len && now.modified().ok() == self.modified
    }

    /// Whether an open file is this one, and no other under its name. Only Unix can tell.
    pub fn is_same_file(&self, now: &Metadata) -> bool {
        Inode::of(now) == self.inode
    }
}

/// A position in a file of weights.
#[derive(Clone, Debug)]
pub struct Place {
    /// The file.
    pub file: Arc<SourceFile>,
    /// Bytes from the file's start.
    pub offset: u64,
}

/// How a file has a tensor, compared with the rows that [`Tensor::matrix`](crate::Tensor::matrix) gives.
#[derive(Clone, Debug)]
pub enum Order {
    /// As those rows.
    Rows,
    /// As floats whose last two dimensions have changed places.
    Transposed,
    /// As MXFP4 in two tensors, which [`join_mxfp4_blocks`] joins. The first has the weights.
    Nibbles {
        /// The name of the second, which has a byte for each block.
        exponents_name: String,
        /// Where the second starts.
        exponents: Place,
    },
}

/// Where and how a file has a tensor.
#[derive(Clone, Debug)]
pub struct Location {
    /// The tensor's name in the file.
    pub name: String,
    /// Where it starts.
    pub start: Place,
    /// The order of its bytes.
    pub order: Order,
}
