//! The part of a design that replays a RAM cache, and how its policies and sizes meet the device's.
//!
//! A study compares the policies of one tier over that tier's sizes. That is RAM, unless RAM has one policy and one size
//! while the device has more. If both have several, each RAM policy competes once below each device cache.

use hotseat_cache_policies::replay::{Replayer, Size};
use hotseat_cache_policies::trace::{Header, Trace};
use hotseat_cache_policies::{PolicyChoice, Registry};

use super::{Axis, DEFAULT_SIZES, Design, Entrant, Entry, Lineup, MOST_REPLAYS, Partner, Policy, RECORDED};
use crate::study::Tier;
use crate::{Error, Layout, Progress, ranges, signals};

/// The name in results for the policy of a device cache that has no slots, unless one was asked for.
const NO_POLICY: &str = "none";

#[derive(Clone)]
pub(super) struct RamAxes {
    pub(super) policies: Axis<Entry>,
    sizes: Axis<RamSize>,
}

#[derive(Clone)]
enum RamSize {
    Given(Size),
    /// That of the run that the trace records.
    Recorded,
}

impl Design {
    /// Puts a RAM cache below the device's, so that the experts which neither holds are read from disk.
    ///
    /// The lists are as for [`new`](Self::new), but `default` is RAM's own default, and `recorded` is a size too.
    /// What is not named depends on the trace:
    ///
    /// | | Default |
    /// |---|---|
    /// | RAM's sizes | The run's own, or else six from 10% to 75%. |
    /// | The device's sizes | 0 if the machine has no GPU, or if the run had no device cache and no device policy is named. |
    /// | The device's policy | The run's own, or else the default. |
    /// | RAM's policies | All, if there is no device cache and no device policy is named. Otherwise as the device's. |
    pub fn sweep_ram(&mut self, policies: Option<&str>, sizes: Option<&str>) -> Result<(), Error> {
        let registry = &self.registry;
        let entries = super::parse_policies(registry, policies, Registry::resolve_for_ram)?;
        let keep_or_expand =
            |item: &str| if item == RECORDED { Ok(vec![item.to_owned()]) } else { ranges::expand(item) };
        let mut items = Vec::new();
        for text in ranges::expand_list(sizes.unwrap_or(DEFAULT_SIZES), ',', keep_or_expand)? {
            items.push(if text == RECORDED { RamSize::Recorded } else { RamSize::Given(text.parse()?) });
        }
        let axes = RamAxes {
            policies: Axis { items: entries, are_named: policies.is_some() },
            sizes: Axis { items, are_named: sizes.is_some() },
        };
        let named = [self.policies.named(), axes.policies.named()].map(<[_]>::len);
        let replays = [named[0], named[1], self.sizes.named().len(), axes.sizes.items.len()];
        if replays.into_iter().fold(1, |product: usize, count| product.saturating_mul(count.max(1))) > MOST_REPLAYS {
            return Err(Error::TooManyReplays);
        }
        self.ram = Some(axes);
        Ok(())
    }

    pub(super) fn line_up_two_tiers(
        &self,
        axes: &RamAxes,
        trace: &Trace,
        replayer: &Replayer,
        tell: &impl Fn(Progress),
    ) -> Result<Lineup, Error> {
        let header = trace.header();
        let device_layouts = self.usable_layouts(&self.device_sizes(header)?, header, replayer, tell)?;
        let has_device_cache = device_layouts.iter().any(|layout| layout.geometry.slots() > 0);
        let device_entries = self.usable_entries(&self.device_policies(header, has_device_cache)?, replayer, tell)?;
        let ram_layouts = axes.usable_layouts(header, tell)?;
        let ram_entries =
            self.usable_entries(&self.ram_policies(axes, trace, has_device_cache, tell)?, replayer, tell)?;

        let device_caches = device_entries.len() * device_layouts.len();
        if device_caches * ram_entries.len() * ram_layouts.len() > MOST_REPLAYS {
            return Err(Error::TooManyReplays);
        }
        for policy in ram_entries.iter().filter_map(Entry::fixed) {
            for layout in &device_layouts {
                replayer.check_for_ram(policy, &layout.geometry)?;
            }
        }

        if device_caches > 1
            && let ([entry], [layout]) = (&ram_entries[..], &ram_layouts[..])
        {
            let ram = Partner { entry: entry.clone(), layout: layout.clone() };
            let entrants = device_entries.into_iter().map(|entry| Entrant { entry, partner: Some(ram.clone()) });
            return Ok(Lineup { tier: Tier::Device, entrants: entrants.collect(), layouts: device_layouts });
        }
        let mut entrants = Vec::new();
        for device_entry in &device_entries {
            for layout in &device_layouts {
                let device = Partner { entry: device_entry.clone(), layout: layout.clone() };
                let below = |entry: &Entry| Entrant { entry: entry.clone(), partner: Some(device.clone()) };
                entrants.extend(ram_entries.iter().map(below));
            }
        }
        Ok(Lineup { tier: Tier::Ram, entrants, layouts: ram_layouts })
    }

    fn device_sizes(&self, header: &Header) -> Result<Axis<Size>, Error> {
        let may_have_cache = self.machine_or_default().has_gpu && (header.policy.is_some() || self.policies.are_named);
        Ok(if self.sizes.are_named || may_have_cache { self.sizes.clone() } else { Axis::only("0".parse()?) })
    }

    fn device_policies(&self, header: &Header, has_device_cache: bool) -> Result<Axis<Entry>, Error> {
        if self.policies.are_named {
            return Ok(self.policies.clone());
        }
        let entry = if !has_device_cache {
            Entry { label: NO_POLICY.to_owned(), policy: Policy::Idle(Registry::builtin().resolve("lru")?) }
        } else if header.policy.is_some() {
            Entry { label: RECORDED.to_owned(), policy: Policy::Recorded }
        } else {
            Entry { label: "default".to_owned(), policy: Policy::Fixed(self.registry.resolve("default")?) }
        };
        Ok(Axis::only(entry))
    }

    /// RAM's policy is never swapped, so a recorded one is fixed too.
    fn ram_policies(
        &self,
        axes: &RamAxes,
        trace: &Trace,
        has_device_cache: bool,
        tell: &impl Fn(Progress),
    ) -> Result<Axis<Entry>, Error> {
        let recorded = trace.header().ram.as_ref().map(|ram| &ram.policy);
        let mut policies = axes.policies.clone();
        if !policies.are_named && (has_device_cache || self.policies.are_named) {
            let label = if recorded.is_some() { RECORDED } else { "default" };
            policies.items = super::parse_policies(&self.registry, Some(label), Registry::resolve_for_ram)?;
            policies.are_named = true;
        }
        for entry in &mut policies.items {
            if let Policy::Recorded = entry.policy {
                entry.policy = Policy::Fixed(self.registry.resolve_for_ram(recorded.ok_or(Error::NoRecordedRam)?)?);
            }
        }
        // The default stays in, if need be without its signal.
        let cannot_run = |policy: &PolicyChoice| signals::lacks_essential(policy, trace);
        Ok(policies.without_those_lacking_signals(trace, cannot_run, tell))
    }
}

impl RamAxes {
    fn usable_layouts(&self, header: &Header, tell: &impl Fn(Progress)) -> Result<Vec<Layout>, Error> {
        let recorded = Size::recorded_ram(header);
        let mut sizes = Axis { items: Vec::new(), are_named: self.sizes.are_named };
        for size in &self.sizes.items {
            sizes.items.push(match size {
                RamSize::Given(size) => size.clone(),
                RamSize::Recorded => recorded.clone().ok_or(Error::NoRecordedRam)?,
            });
        }
        if !sizes.are_named
            && let Some(recorded) = recorded
        {
            sizes = Axis::only(recorded);
        }
        let lay_out = |size: &Size| {
            Ok(Layout { size: size.clone(), geometry: size.lay_out_ram(header)?, automatic_allowance: None })
        };
        let layouts = sizes.fit(lay_out, tell)?;
        if layouts.is_empty() {
            return Err(Error::NoUsableRamSize);
        }
        super::tell_of_uncached_layers(&layouts, tell);
        Ok(layouts)
    }
}
