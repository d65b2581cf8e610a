//! Who computes each expert of a layer that is on a GPU while its experts live in RAM.
//!
//! [`assign`] is a pure function: it touches no device, no cache and no clock.

use std::cmp::Reverse;
use std::ops::Range;

use super::balance::Balance;
use super::demand::Demand;
use super::job::Job;
use crate::tier::{ExpertId, Residence};

/// An expert, and the slot from which the GPU reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct InSlot {
    pub(super) expert: u16,
    pub(super) slot: usize,
}

/// Awaited misses that the GPU computes together, once they have all been uploaded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Wave {
    /// Those that the policy admitted, in the cache's slots. Their uploads were reserved with their admission.
    pub(super) admitted: Vec<InSlot>,
    /// The others, in scratch slots, which the next wave overwrites.
    pub(super) in_scratch: Vec<InSlot>,
}

impl Wave {
    /// Whether an expert is in this wave of a job.
    pub(super) fn has(&self, job: &Job, id: ExpertId) -> bool {
        let mut experts = self.admitted.iter().chain(&self.in_scratch);
        id.layer == job.layer && experts.any(|placed| usize::from(placed.expert) == id.expert)
    }
}

/// Every expert that a layer needs is in exactly one of these lists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Assignment {
    /// The GPU computes these at once, from the cache.
    pub(super) hits: Vec<InSlot>,
    /// The CPU computes these meanwhile.
    pub(super) on_host: Vec<u16>,
    /// These crossed the link for this one use while the GPU was busy with the layer's dense part.
    pub(super) early: Vec<InSlot>,
    /// These cross the link for this one use, and the GPU computes each group as it arrives. The busiest are first,
    /// unless they come from a disk.
    pub(super) streamed: Vec<u16>,
    /// The GPU computes these last. One token needs one wave at most, and several may need more.
    pub(super) awaited: Vec<Wave>,
}

/// What the GPU can take beside its hits.
#[derive(Clone, Debug, Default)]
pub(super) struct Capacity<'a> {
    /// The slots that awaited misses may use.
    pub(super) scratch: Range<usize>,
    /// Present if the step has enough prompt tokens for streaming to pay.
    pub(super) streaming: Option<Balance>,
    /// What has been streamed already, whether or not any token has chosen it.
    pub(super) early: &'a [InSlot],
}

pub(super) fn assign(demands: &[Demand], capacity: &Capacity) -> Assignment {
    let mut assignment = Assignment::default();
    let mut absent = Vec::new();
    let mut admitted = Vec::new();
    let mut need_scratch = Vec::new();
    for demand in demands {
        let expert = demand.expert;
        match demand.residence {
            Residence::Hit { slot } => assignment.hits.push(InSlot { expert, slot }),
            Residence::Late => assignment.on_host.push(expert),
            Residence::Miss => absent.push(demand),
            Residence::Awaited { slot: Some(slot) } => admitted.push(InSlot { expert, slot }),
            Residence::Awaited { slot: None } if capacity.scratch.is_empty() => absent.push(demand),
            Residence::Awaited { slot: None } => need_scratch.push(expert),
        }
    }
    assignment.awaited = waves(admitted, &need_scratch, &capacity.scratch);

    for early in capacity.early {
        if let Some(at) = absent.iter().position(|demand| demand.expert == early.expert) {
            absent.remove(at);
            assignment.early.push(*early);
        }
    }
    if let Some(balance) = &capacity.streaming {
        absent.sort_by_key(|demand| Reverse(demand.tokens));
        let tokens: Vec<usize> = absent.iter().map(|demand| demand.tokens).collect();
        let busiest = absent.drain(..balance.experts_to_stream(&tokens));
        assignment.streamed = busiest.map(|demand| demand.expert).collect();
    }
    assignment.on_host.extend(absent.iter().map(|demand| demand.expert));
    assignment
}

/// As few waves as the scratch slots allow. The admitted experts go with the first.
fn waves(admitted: Vec<InSlot>, need_scratch: &[u16], scratch: &Range<usize>) -> Vec<Wave> {
    let mut waves = Vec::new();
    for experts in need_scratch.chunks(scratch.len().max(1)) {
        let in_scratch = experts.iter().zip(scratch.clone()).map(|(&expert, slot)| InSlot { expert, slot }).collect();
        waves.push(Wave { admitted: Vec::new(), in_scratch });
    }
    match waves.first_mut() {
        Some(first) => first.admitted = admitted,
        None if admitted.is_empty() => {}
        None => waves.push(Wave { admitted, in_scratch: Vec::new() }),
    }
    waves
}

#[cfg(test)]
mod tests {
    use Residence::{Awaited, Hit, Late, Miss};

    use super::*;

    /// Experts 0, 1, 2 and so on, each with its tokens and its residence.
    fn demands(experts: &[(usize, Residence)]) -> Vec<Demand> {
        let demand = |(expert, &(tokens, residence))| Demand { expert, tokens, is_decoded: true, residence };
        (0..).zip(experts).map(demand).collect()
    }

    fn in_slot(expert: u16, slot: usize) -> InSlot {
        InSlot { expert, slot }
    }

    #[test]
    fn hits_go_to_the_gpu_and_late_experts_and_misses_to_the_cpu() {
        let demands = demands(&[(1, Miss), (1, Hit { slot: 7 }), (1, Late), (1, Hit { slot: 3 })]);
        let expected =
            Assignment { hits: vec![in_slot(1, 7), in_slot(3, 3)], on_host: vec![2, 0], ..Assignment::default() };
        assert_eq!(assign(&demands, &Capacity::default()), expected);
    }

    #[test]
    fn an_awaited_miss_takes_the_slot_that_it_was_admitted_to_or_else_a_scratch_slot() {
        let demands = demands(&[(1, Awaited { slot: None }), (1, Awaited { slot: Some(4) }), (1, Miss)]);
        let wave = Wave { admitted: vec![in_slot(1, 4)], in_scratch: vec![in_slot(0, 10)] };
        let expected = Assignment { on_host: vec![2], awaited: vec![wave], ..Assignment::default() };
        assert_eq!(assign(&demands, &Capacity { scratch: 10..12, ..Capacity::default() }), expected);
    }

    #[test]
    fn more_awaited_misses_than_scratch_slots_go_in_waves() {
        let unadmitted = (2, Awaited { slot: None });
        let demands = demands(&[unadmitted, unadmitted, (1, Awaited { slot: Some(0) }), unadmitted]);
        let expected = [
            Wave { admitted: vec![in_slot(2, 0)], in_scratch: vec![in_slot(0, 10), in_slot(1, 11)] },
            Wave { admitted: vec![], in_scratch: vec![in_slot(3, 10)] },
        ];
        assert_eq!(assign(&demands, &Capacity { scratch: 10..12, ..Capacity::default() }).awaited, expected);
    }

    #[test]
    fn without_scratch_slots_the_cpu_takes_what_was_not_admitted() {
        let demands = demands(&[(1, Awaited { slot: None }), (1, Awaited { slot: Some(0) })]);
        let wave = Wave { admitted: vec![in_slot(1, 0)], in_scratch: vec![] };
        let expected = Assignment { on_host: vec![0], awaited: vec![wave], ..Assignment::default() };
        assert_eq!(assign(&demands, &Capacity::default()), expected);
    }

    #[test]
    fn the_busiest_absent_experts_are_streamed_and_resident_ones_never() {
        let demands = demands(&[(20, Miss), (500, Hit { slot: 0 }), (100, Miss), (400, Late), (10, Miss), (50, Miss)]);
        // Streaming experts 2 and 5 takes the link 40 and leaves the CPU 30. A third would take the link 60.
        let balance = Balance { link: 20.0, cpu: 1.0, gpu: 0.0, hand_over: 0.0, tokens: 500 };
        let capacity = Capacity { streaming: Some(balance), ..Capacity::default() };
        let hits = vec![in_slot(1, 0)];
        let expected = Assignment { hits, on_host: vec![3, 0, 4], streamed: vec![2, 5], ..Assignment::default() };
        assert_eq!(assign(&demands, &capacity), expected);

        // With expert 2 there already, only expert 5 is still to cross. Nobody has chosen expert 9.
        let capacity = Capacity { early: &[in_slot(9, 0), in_slot(2, 1)], ..capacity };
        let expected = Assignment { early: vec![in_slot(2, 1)], on_host: vec![3, 0, 4], streamed: vec![5], ..expected };
        assert_eq!(assign(&demands, &capacity), expected);
    }
}
