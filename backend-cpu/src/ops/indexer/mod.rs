//! The indexer, which chooses the positions that sparse attention sees.

mod choice;
mod keys;

pub(crate) use choice::ChoiceScratch;
pub(crate) use keys::pool_keys;
