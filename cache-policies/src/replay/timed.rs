//! Timing a replay, in its own miss mode and in others.
//!
//! Who computes a miss changes what a policy does only if the policy can tell. So a replay runs a clock for each mode,
//! for as long as its policy cannot. If that lasts to the end, one replay has served for all. Otherwise each of the
//! other modes gets a replay of its own.

use super::run::Played;
use super::{Outcome, Replayer, Settings};
use crate::timing::{Clock, Lookups, Tiers, Timing, Workload};
use crate::trace::{Phase, Trace};
use crate::{Allowance, Error, Geometry, OnMiss, Slots};

/// The clocks of one replay: none, or that of its own mode and then those that ride along.
pub(super) struct Clocks(Vec<Clock>);

impl Clocks {
    #[inline]
    pub(super) fn event(&mut self, event: &Played) {
        if self.0.is_empty() {
            return;
        }
        let slots = event.cache.slots();
        if slots.may_depend_on_miss_mode() {
            self.0.truncate(1);
        }
        let lookups = Lookups {
            layer: event.layer,
            hits: event.cache.latest_hits(),
            misses: event.cache.latest_misses(),
            has_prefetches: event.counts.prefetches > 0,
        };
        if let Some(ram) = &event.ram {
            return self.event_over_disk(lookups, slots, ram.tiers);
        }
        for clock in &mut self.0 {
            clock.event(lookups, slots);
        }
    }

    /// `lookups` are those of the device cache's latest event, which may be another layer's.
    fn event_over_disk(&mut self, lookups: Lookups, slots: &Slots, tiers: Tiers) {
        let ram = tiers.ram.cache();
        let is_on_disk = ram.slots().geometry().shape().pools[lookups.layer].is_some();
        // A layer whose experts are neither on disk nor cached was on the run's GPU. The clock times it in passing.
        if !is_on_disk && slots.geometry().pool_of_layer(lookups.layer).is_none() {
            return;
        }
        let mut all_experts = Vec::new();
        let mut lookups = lookups;
        if tiers.device.is_none() {
            all_experts.extend(ram.latest_hits().iter().chain(ram.latest_misses()));
            all_experts.sort_unstable();
            lookups = Lookups { hits: &[], misses: &all_experts, ..lookups };
        }
        for clock in &mut self.0 {
            clock.event_over_disk(lookups, slots, tiers);
        }
    }

    pub(super) fn each(&mut self, action: impl FnMut(&mut Clock)) {
        self.0.iter_mut().for_each(action);
    }

    /// Gives an outcome its timing, and those of the other modes whose clocks lasted.
    pub(super) fn finish(self, outcome: &mut Outcome) {
        let mut timings = self.0.into_iter().map(Clock::into_timing);
        outcome.timing = timings.next();
        outcome.other_timings = timings.collect();
    }
}

impl Outcome {
    /// The timing in a miss mode, if that is the replay's own or one of [`Settings::other_modes`].
    pub fn timing_in(&self, on_miss: OnMiss) -> Option<&Timing> {
        self.timing.iter().chain(&self.other_timings).find(|timing| timing.on_miss == on_miss)
    }
}

impl Replayer<'_> {
    /// The allowance that the clock chooses for a cache, as a live run's `auto` does, in the trace's bytes. There is none
    /// where a replay would have no timing.
    pub fn automatic_allowance(&self, cache: &Geometry) -> Option<Allowance> {
        let machine = self.settings.machine?;
        let scale = self.scale()?;
        let mut workload = Workload::assumed_for(cache);
        workload.expert_bytes *= scale;
        Some(Allowance::BytesPerToken((machine.allowance(&workload) / scale) as u64))
    }

    /// How many times as large as the trace says the clock takes an expert to be, unless nothing tells its size.
    fn scale(&self) -> Option<f64> {
        match self.settings.token_bytes {
            Some(bytes) => Some(bytes as f64 / self.shared.token_bytes.get_or_init(|| mean_token_bytes(self.trace))),
            None => self.trace.header().has_sizes().then_some(1.0),
        }
    }

    pub(super) fn clocks(&self) -> Clocks {
        let (Some(machine), Some(scale)) = (self.settings.machine, self.scale()) else { return Clocks(Vec::new()) };
        let header = self.trace.header();
        let own_mode = self.settings.on_miss.unwrap_or(header.on_miss);
        let other_modes = self.other_modes().iter().copied().filter(|&mode| mode != own_mode);
        let modes = std::iter::once(own_mode).chain(other_modes);
        let ram = self.settings.ram.as_ref().map(|ram| ram.geometry.shape());
        Clocks(modes.map(|mode| Clock::new(machine, mode, &header.shape, ram, scale)).collect())
    }

    /// Without a GPU, only the CPU can compute a miss.
    fn other_modes(&self) -> &[OnMiss] {
        if self.settings.machine.is_some_and(|machine| machine.has_gpu) { &self.settings.other_modes } else { &[] }
    }

    /// Runs `replay` once more for each of the other modes that a timed outcome still lacks.
    pub(super) fn time_other_modes(
        &self,
        outcome: &mut Outcome,
        replay: impl Fn(&Replayer) -> Result<Outcome, Error>,
    ) -> Result<(), Error> {
        for &mode in self.other_modes() {
            if outcome.timing.is_some() && outcome.timing_in(mode).is_none() {
                let settings = Settings { on_miss: Some(mode), other_modes: Vec::new(), ..self.settings.clone() };
                outcome.other_timings.extend(replay(&self.with_settings(settings))?.timing);
            }
        }
        Ok(())
    }
}

/// The bytes of cacheable experts that a decoded token uses on its own, by the trace's sizes. It is positive.
fn mean_token_bytes(trace: &Trace) -> f64 {
    let shape = &trace.header().shape;
    let mut tokens = 0_usize;
    let mut bytes = 0.0;
    for row in trace.rows().filter(|row| row.phase == Phase::Decode) {
        tokens += 1;
        for (layer, experts) in row.experts().enumerate().filter(|&(layer, _)| shape.pools[layer].is_some()) {
            // A row may hold the experts of several tokens.
            bytes += experts.len().min(shape.top_k) as f64 * shape.expert_bytes[layer] as f64;
        }
    }
    if bytes > 0.0 { bytes / tokens as f64 } else { 1.0 }
}
