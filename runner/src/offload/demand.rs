//! What one layer of a step asks of the experts, and how that is counted.

use std::ops::Range;

use crate::Stats;
use crate::routing::Routing;
use crate::tier::Residence;

/// An expert that at least one of a step's tokens has chosen in a layer. Each is one *access*.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Demand {
    pub(super) expert: u16,
    /// How many tokens chose it.
    pub(super) tokens: usize,
    /// Whether any of them is being decoded. The access then counts as decoding, and the policy hears of it.
    pub(super) is_decoded: bool,
    pub(super) residence: Residence,
}

/// The experts that some rows chose in a layer, in ascending order, all as yet taken to be misses.
pub(super) fn demands(routing: &Routing, layer: usize, rows: &Range<usize>, decoded: &Range<usize>) -> Vec<Demand> {
    let unused = |expert| Demand { expert: expert as u16, tokens: 0, is_decoded: false, residence: Residence::Miss };
    let mut demands: Vec<Demand> = (0..routing.shape().experts).map(unused).collect();
    for row in rows.clone() {
        for &expert in routing.experts(row, layer) {
            let demand = &mut demands[usize::from(expert)];
            demand.tokens += 1;
            demand.is_decoded |= decoded.contains(&row);
        }
    }
    demands.retain(|demand| demand.tokens > 0);
    demands
}

/// Counts each demand as a hit, a late access or a miss.
pub(super) fn count_accesses(demands: &[Demand], stats: &mut Stats) {
    for demand in demands {
        let counters = if demand.is_decoded { &mut stats.decode } else { &mut stats.prefill };
        counters.accesses += 1;
        match demand.residence {
            Residence::Hit { .. } => counters.hits += 1,
            Residence::Late => counters.late += 1,
            Residence::Miss | Residence::Awaited { .. } => counters.misses += 1,
        }
    }
}
