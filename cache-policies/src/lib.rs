//! Who stays in the expert cache.
//!
//! A [`Policy`] sees one [`Event`] at a time, in logical time, and asks [`Slots`] to admit experts. The [`Cache`]
//! owns the slots and enforces their invariants, so a wrong policy can be slow but never corrupts an answer. Nothing
//! here touches a tensor, a thread or a clock.
//!
//! An event is one layer of one decode step. A *joint* step decodes several tokens, and each of its events is over the
//! union of their experts: see [`Cache::begin_step`]. A *verifying* step is a joint step in which some tokens are
//! drafts: see [`Cache::begin_verifying_step`].
//!
//! Where the host's experts do not fit in RAM, a [`RamCache`] below the device's decides which of them stay there.
//!
//! ```
//! use hotseat_cache_policies::{Access, Cache, CacheSize, Geometry, ModelShape, Registry};
//!
//! let shape = ModelShape::new(8, 2, vec![1000]);
//! let geometry = Geometry::new(&shape, CacheSize::Slots(2));
//! let policy = Registry::builtin().resolve("lru")?;
//! let mut cache = Cache::new(geometry, &policy)?;
//! for experts in [[0, 1], [1, 2]] {
//!     cache.begin_token(None);
//!     cache.access(&Access::new(0, &experts));
//! }
//! assert_eq!((cache.counts().hits, cache.counts().misses), (1, 3));
//! # Ok::<(), hotseat_cache_policies::Error>(())
//! ```

mod allowance;
mod cache;
mod counts;
mod drafts;
mod error;
mod geometry;
mod joint;
mod lists;
mod lookup;
mod on_miss;
mod pacing;
mod per_layer;
mod policies;
mod policy;
mod ram;
mod ranking;
mod registry;
pub mod replay;
mod requests;
mod signals;
mod slots;
pub mod testing;
pub mod timing;
pub mod trace;

pub use allowance::Allowance;
pub use cache::{Access, Cache};
pub use counts::Counts;
pub use error::Error;
pub use geometry::{CacheSize, Geometry, Key, MIB, ModelShape, Pool};
pub use lists::Lists;
pub use on_miss::OnMiss;
pub use pacing::Pacing;
pub use policy::{DecodeToken, Event, Policy, PrefillToken};
pub use ram::{RamCache, RamCounts};
pub use ranking::Ranking;
pub use registry::{Input, Parameter, PolicyChoice, PolicyKind, Registry, Setup};
pub use slots::{Admission, Refusal, Slots};

#[cfg(test)]
mod tests;
