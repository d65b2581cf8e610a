//! What a RAM cache's events ask of the clock's disk, and when a layer's experts are therefore in RAM.

use super::Machine;
use super::clock::Lookups;
use super::disk::Disk;
use super::layer::{Arrivals, ExpertCost};
use super::link::Link;
use crate::{Cache, Key, ModelShape, RamCache};

/// Both caches, just after an event.
#[derive(Clone, Copy)]
pub(crate) struct Tiers<'a> {
    /// The device cache, if it had an event for the layer.
    pub(crate) device: Option<&'a Cache>,
    pub(crate) ram: &'a RamCache,
}

pub(super) struct Reads {
    disk: Disk,
    /// By layer.
    costs: Vec<ExpertCost>,
    /// The number of experts in a layer.
    experts: usize,
    /// The seconds of the current step that have passed on the disk.
    passed: f64,
    /// Those of the latest event.
    pub(super) arrivals: Arrivals,
}

impl Reads {
    pub(super) fn new(machine: &Machine, shape: &ModelShape, costs: Vec<ExpertCost>) -> Self {
        Self {
            disk: Disk::new(machine, shape.layers() * shape.experts),
            costs,
            experts: shape.experts,
            passed: 0.0,
            arrivals: Arrivals::default(),
        }
    }

    pub(super) fn drain(&mut self) {
        self.disk.drain();
    }

    /// Lets the disk work until so many seconds into the step.
    pub(super) fn catch_up(&mut self, seconds_into_step: f64) {
        self.disk.advance(seconds_into_step - self.passed);
        self.passed = seconds_into_step;
    }

    /// Lets it work to the end of a step of so many seconds.
    pub(super) fn end_step(&mut self, seconds: f64) {
        self.catch_up(seconds);
        self.passed = 0.0;
    }

    /// The pieces that the CPU has asked for since this was last called.
    pub(super) fn take_pieces_begun(&mut self) -> u32 {
        self.disk.take_pieces_begun()
    }

    /// Whether an expert has been in RAM for at least so many seconds.
    pub(super) fn has_arrived(&self, key: Key, seconds_ago: f64) -> bool {
        self.disk.until_read(key) <= -seconds_ago
    }

    /// Reads what an event waits for, and notes when that arrives. The first `awaited` misses of `lookups` are uploaded.
    /// `link` is as it was before the event.
    pub(super) fn read_needed(&mut self, lookups: Lookups, awaited: usize, link: &Link, tiers: Tiers) {
        let cost = &self.costs[lookups.layer];
        let ram = tiers.ram.cache();
        let late_hits = || lookups.hits.iter().copied().filter(|&key| link.is_on_its_way(key));
        let is_on_disk = ram.slots().geometry().shape().pools[lookups.layer].is_some();
        // Reads that are under way come first, since they end soonest.
        for key in late_hits() {
            self.disk.hurry(key, cost);
        }
        if is_on_disk {
            for &key in ram.latest_hits() {
                self.disk.hurry(key, cost);
            }
            for &key in ram.latest_misses() {
                self.disk.read_awaited(key, cost);
            }
        }

        let (uploaded, computed) = lookups.misses.split_at(awaited);
        let arrival = |key: Key| self.disk.until_read(key).max(0.0);
        self.arrivals.awaited.clear();
        self.arrivals.awaited.extend(uploaded.iter().copied().map(arrival));
        self.arrivals.on_cpu.clear();
        self.arrivals.on_cpu.extend(computed.iter().copied().chain(late_hits()).map(arrival));
        self.arrivals.pieces = self.disk.take_pieces_begun();
    }

    /// Cancels the reads that an event's evictions leave without a purpose, and queues its prefetches. Returns how many
    /// it cancelled.
    pub(super) fn read_ahead(&mut self, layer: usize, link: &Link, tiers: Tiers) -> u64 {
        let ram = tiers.ram.cache();
        let mut cancelled = 0;
        if let Some(device) = tiers.device {
            for victim in device.slots().admissions().iter().filter_map(|admission| admission.victim) {
                if !ram.slots().contains(victim) {
                    cancelled += u64::from(self.disk.cancel(victim));
                }
            }
        }
        if ram.slots().geometry().shape().pools[layer].is_none() {
            return cancelled;
        }
        for admission in ram.slots().admissions() {
            if let Some(victim) = admission.victim
                && !link.is_on_its_way(victim)
            {
                cancelled += u64::from(self.disk.cancel(victim));
            }
            if ram.latest_misses().binary_search(&admission.key).is_err() {
                self.prefetch(admission.key);
            }
        }
        if let Some(device) = tiers.device {
            for key in tiers.ram.passing_through(device) {
                self.prefetch(key);
            }
        }
        cancelled
    }

    fn prefetch(&mut self, key: Key) {
        self.disk.prefetch(key, &self.costs[key.index() / self.experts]);
    }
}
