//! What the policies that forecast their experts' uses have in common: a memory of earlier tokens, a forecast of how
//! soon each expert is due, and the way in which values and chances become admissions and prefetches.

mod associations;
mod evidence;
mod history;
mod residents;
mod soonness;
mod trader;

pub(super) use associations::{Associations, Cues, chance};
pub(super) use evidence::Evidence;
pub(super) use history::{History, NewToken};
pub(super) use residents::Residents;
pub(super) use soonness::{Soonness, for_step};
pub(super) use trader::{Price, Terms, Trader};
