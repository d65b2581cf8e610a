//! Prefill that uses the GPU.
//!
//! In a large batch the busiest experts cost the CPU more than they cost the link. Those that are not resident then
//! cross it once, through a double buffer: one half fills while the GPU computes from the other, and the CPU takes the
//! experts with the fewest tokens meanwhile. The cache's own slots are not touched.

use hotseat_backend_api::{ExpertStore, PoolId, SlotWriter};

use super::{Job, Link};
use crate::device::Device;
use crate::plan::{HOST, LEAST_STREAMED_BATCH, Plan, StreamBuffer};
use crate::timeline::Track;
use crate::{Options, Result, Timeline};

/// With fewer tokens the CPU is bound by reading an expert, and takes as long as for this many.
const MEMORY_BOUND_TOKENS: usize = 4;
/// The busiest experts get about this many times the average.
const SKEW: f64 = 4.0;
/// Seconds for a byte of activations to reach the CPU's experts and come back as their sum. One thread copies it
/// several times on the way, so it costs far more than its two crossings of the link. This is an estimate, from seven
/// such copies at 10 to 20 GB/s.
const HAND_OVER: f64 = 0.5e-9;

/// Seconds for a byte of an expert: to cross the link, and to meet one token.
#[derive(Clone, Copy, Debug)]
struct Costs {
    link: f64,
    cpu: f64,
    gpu: f64,
}

impl Costs {
    /// How many experts to stream, given each one's tokens in descending order, so that both sides finish soonest.
    /// `hand_over` is what it costs that the CPU takes any at all.
    fn balance(&self, tokens: impl Iterator<Item = usize> + Clone, hand_over: f64) -> usize {
        let experts = tokens.clone().count();
        let on_cpu = |tokens: usize| tokens.max(MEMORY_BOUND_TOKENS) as f64 * self.cpu;
        let (mut cpu, mut gpu) = (tokens.clone().map(on_cpu).sum::<f64>(), 0.0);
        let mut best = (cpu + hand_over, 0);
        for (count, tokens) in (1..).zip(tokens) {
            (cpu, gpu) = (cpu - on_cpu(tokens), gpu + tokens as f64 * self.gpu);
            let computing = cpu.max(count as f64 * self.link).max(self.link + gpu);
            let time = if count < experts { computing + hand_over } else { computing };
            if time < best.0 {
                best = (time, count);
            }
        }
        best.1
    }
}

pub(super) struct Streamer {
    pub(super) from_batch: usize,
    costs: Costs,
    pool: PoolId,
    half: usize,
    writer: Box<dyn SlotWriter>,
    stores: Vec<Option<ExpertStore>>,
    link: Option<Link>,
    timeline: Timeline,
    /// The half that is filled next.
    turn: usize,
}

impl Streamer {
    /// `None` where streaming is not planned.
    pub(super) fn new(
        plan: &Plan,
        (index, gpu): (usize, &mut Device),
        stores: &[Option<ExpertStore>],
        link: Option<Link>,
        options: &Options,
    ) -> Result<Option<Self>> {
        let (Some(StreamBuffer { half, slot_bytes }), Some(layer)) =
            (plan.layout.streams[index], plan.layout.cached_layers(index).next())
        else {
            return Ok(None);
        };
        let (pool, writer) = gpu.backend.create_slots(2 * half, slot_bytes)?;
        let (shape, expert, speeds) = (plan.cache().shape(), plan.outline.layers[layer].expert, &plan.speeds[index]);
        let work = expert.work / expert.bytes as f64;
        let costs = Costs {
            link: speeds.contended_link.recip(),
            cpu: work / plan.speeds[HOST].batch,
            gpu: work / speeds.batch,
        };
        let worthwhile = costs.link / costs.cpu / SKEW * shape.experts as f64 / shape.top_k as f64;
        let from_batch = options.stream_from.unwrap_or((worthwhile.ceil() as usize).max(LEAST_STREAMED_BATCH));
        let (stores, timeline) = (stores.to_vec(), options.timeline.clone());
        Ok(Some(Self { from_batch, costs, pool, half, writer, stores, link, timeline, turn: 0 }))
    }

    /// Puts the misses that are to be streamed first, and returns their number.
    pub(super) fn choose(&self, job: &Job, misses: &mut [u16], tokens_of: &[usize]) -> usize {
        misses.sort_by_key(|&expert| std::cmp::Reverse(tokens_of[usize::from(expert)]));
        let activation_bytes = job.tokens.len() * job.shape.hidden * size_of::<f32>();
        let hand_over = HAND_OVER * activation_bytes as f64 / job.shape.bytes() as f64;
        self.costs.balance(misses.iter().map(|&expert| tokens_of[usize::from(expert)]), hand_over)
    }

    /// Adds these experts to the residual stream.
    pub(super) fn run(&mut self, job: &Job, gpu: &mut Device, experts: &[u16]) -> Result<()> {
        let Some(store) = &self.stores[job.layer] else { return Ok(()) };
        let (mut table, mut scratch) = (vec![None; store.experts()], Vec::new());
        for group in experts.chunks(self.half) {
            table.fill(None);
            self.timeline.time(Track::Uploads, "streamed experts", || -> Result<()> {
                for (slot, &expert) in (self.turn * self.half..).zip(group) {
                    let bytes = store.slot_bytes(expert.into(), &mut scratch);
                    self.link.iter().for_each(|link| link.charge(bytes.len()));
                    self.writer.write(slot, 0, bytes)?;
                    table[usize::from(expert)] = Some(slot as u32);
                }
                self.link.iter().for_each(Link::wait_until_idle);
                Ok(())
            })?;
            job.run_cached(gpu, self.pool, &table)?;
            self.turn ^= 1;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_busiest_experts_cross_until_both_sides_take_as_long() {
        let balance = |link, gpu| Costs { link, cpu: 1.0, gpu }.balance([100, 50, 20, 10, 1].into_iter(), 0.0);
        // Two take the link 40 and leave the CPU 34; a third would take the link 60.
        assert_eq!([balance(20.0, 0.0), balance(0.1, 0.0), balance(200.0, 0.0), balance(1.0, 2.0)], [2, 5, 0, 0]);
    }

    #[test]
    fn all_cross_if_handing_the_activations_over_costs_more_than_the_cpu_saves() {
        let costs = Costs { link: 20.0, cpu: 1.0, gpu: 0.0 };
        // With two streamed the layer takes 40 and the hand-over. With all five it takes 100.
        assert_eq!([59.0, 61.0].map(|hand_over| costs.balance([100, 50, 20, 10, 1].into_iter(), hand_over)), [2, 5]);
    }
}
