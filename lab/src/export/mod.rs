//! A trace in the formats of other tools.

mod numpy;
mod oracle_general;

pub use numpy::numpy;
pub use oracle_general::oracle_general;
