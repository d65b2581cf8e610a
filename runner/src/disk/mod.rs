//! Reading experts from a model's files, past the system's page cache. `docs/disk-reads.md` is the manual.
//!
//! Nothing here keeps an expert or owns a reader thread. A [`DiskLayer`] says which reads some experts take, does one
//! when asked, and makes matrices of the filled buffers.

mod fault;
mod file;
mod files;
mod layer;
mod measure;
mod mode;
mod part;
mod reorder;
mod stored;
mod system;
mod table;
#[cfg(test)]
mod tests;

pub use fault::{DiskError, DiskFault};
pub(crate) use files::Files;
pub(crate) use layer::{DiskLayer, Piece};
pub(crate) use measure::{DiskSpeed, identity, measure};
pub use mode::DiskReads;
pub(crate) use mode::ReadMode;
pub(crate) use reorder::Scratch;
pub(crate) use stored::{Role, StoredExperts, StoredPart, not_in_files};
pub(crate) use table::TableFile;

/// The threads that read at once. A few large reads at a time are enough to keep a disk busy.
pub(crate) const READERS: usize = 4;
