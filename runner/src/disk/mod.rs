//! Reading experts from a model's files, past the system's page cache.
#![allow(dead_code, unused_imports)]

mod mode;

pub use mode::DiskReads;
pub(crate) use mode::ReadMode;
