//! The built-in policies, one to a file. Each file starts with its rule for a whole event.
//!
//! In the rules, a *use* is one token's choice of an expert. So an expert that three tokens of a joint step chose is
//! one hit or one miss, but three uses. An event of a joint step may have more experts than its pool has slots. A
//! policy that never evicts an expert of the event then leaves the remaining misses out.

mod arc;
mod belady;
mod class_lru;
mod decayed;
mod fifo;
mod forecasting;
mod foresight;
mod hybrimoe;
mod lfu;
mod lru;
mod mixtral_offloading;
mod moe_infinity;
mod pinned;
mod precedent;
mod random;
mod read_ahead;
mod router_score;
mod s3_fifo;
mod sieve;
mod slru;

use crate::PolicyKind;

pub(crate) const DEFAULT: &str = "foresight";
/// The default of a [`RamCache`](crate::RamCache).
pub(crate) const RAM_DEFAULT: &str = "read-ahead";

pub(crate) fn builtin() -> Vec<PolicyKind> {
    vec![
        foresight::kind(),
        precedent::kind(),
        read_ahead::kind(),
        lru::kind(),
        slru::kind(),
        class_lru::kind(),
        pinned::kind(),
        fifo::kind(),
        random::kind(),
        lfu::kind(),
        s3_fifo::kind(),
        arc::kind(),
        sieve::kind(),
        decayed::kind(),
        router_score::kind(),
        hybrimoe::kind(),
        mixtral_offloading::kind(),
        moe_infinity::kind(),
        belady::kind(),
    ]
}
