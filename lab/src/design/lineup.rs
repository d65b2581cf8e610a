//! The replays that a design comes to on one trace.

use hotseat_cache_policies::replay::{Outcome, RamSettings};
use hotseat_cache_policies::trace::Header;
use hotseat_cache_policies::{Input, PolicyChoice};

use crate::study::{Pairing, Specification, Tier};
use crate::{Contender, Layout};

/// Every entrant is replayed at every layout.
pub(super) struct Lineup {
    /// Whose policies and sizes these are.
    pub(super) tier: Tier,
    pub(super) entrants: Vec<Entrant>,
    pub(super) layouts: Vec<Layout>,
}

pub(super) struct Entrant {
    pub(super) entry: Entry,
    /// In a replay of two tiers, the other one.
    pub(super) partner: Option<Partner>,
}

/// A tier whose policy and size are the same in all of an entrant's replays.
#[derive(Clone)]
pub(super) struct Partner {
    pub(super) entry: Entry,
    pub(super) layout: Layout,
}

/// A policy that is entered in a study.
#[derive(Clone)]
pub(super) struct Entry {
    /// Its specification, as it was given.
    pub(super) label: String,
    pub(super) policy: Policy,
}

#[derive(Clone)]
pub(super) enum Policy {
    /// The same policy throughout.
    Fixed(PolicyChoice),
    /// The policy of the run that the trace records, swapped wherever the run swapped it.
    Recorded,
    /// One that stands in where a cache has no slots, and so has nothing to decide.
    Idle(PolicyChoice),
}

/// The caches of one replay.
pub(super) struct Replay<'a> {
    pub(super) policy: &'a Policy,
    pub(super) layout: &'a Layout,
    pub(super) ram: Option<RamSettings>,
}

impl Lineup {
    pub(super) fn replays(&self) -> usize {
        self.entrants.len() * self.layouts.len()
    }

    /// The first entrant's at every layout come first, then those of the second, and so on.
    pub(super) fn replay(&self, nth: usize) -> Replay<'_> {
        let Entrant { entry, partner } = &self.entrants[nth / self.layouts.len()];
        let layout = &self.layouts[nth % self.layouts.len()];
        let ram =
            |entry: &Entry, layout: &Layout| Some(RamSettings::new(entry.fixed()?.clone(), layout.geometry.clone()));
        match (partner, self.tier) {
            (None, _) => Replay { policy: &entry.policy, layout, ram: None },
            (Some(below), Tier::Device) => {
                Replay { policy: &entry.policy, layout, ram: ram(&below.entry, &below.layout) }
            }
            (Some(above), Tier::Ram) => {
                Replay { policy: &above.entry.policy, layout: &above.layout, ram: ram(entry, layout) }
            }
        }
    }

    /// The other tier, if all entrants have the same.
    pub(super) fn only_partner(&self) -> Option<&Partner> {
        let first = self.entrants[0].partner.as_ref()?;
        let is_first =
            |partner: &Partner| partner.entry.label == first.entry.label && partner.layout.size == first.layout.size;
        self.entrants.iter().flat_map(|entrant| &entrant.partner).all(is_first).then_some(first)
    }

    /// The device's layouts, each once.
    pub(super) fn device_layouts(&self) -> Vec<Layout> {
        if self.tier == Tier::Device {
            return self.layouts.clone();
        }
        let mut layouts: Vec<Layout> = Vec::new();
        for partner in self.entrants.iter().flat_map(|entrant| &entrant.partner) {
            if !layouts.iter().any(|layout| layout.size == partner.layout.size) {
                layouts.push(partner.layout.clone());
            }
        }
        layouts
    }

    /// `outcomes` are in the order of [`replay`](Self::replay).
    pub(super) fn contenders(&self, header: &Header, outcomes: Vec<Outcome>) -> Vec<Contender> {
        let have_same_partner = self.only_partner().is_some();
        let mut outcomes = outcomes.into_iter();
        let mut contenders = Vec::new();
        for Entrant { entry, partner } in &self.entrants {
            let own = entry.specification(header);
            let mut contender = Contender {
                label: own.label.clone(),
                resolved: own.resolved.clone(),
                is_bound: entry.is_bound(),
                outcomes: outcomes.by_ref().take(self.layouts.len()).collect(),
                pairing: None,
            };
            if let Some(partner) = partner {
                let other = partner.entry.specification(header);
                if !have_same_partner {
                    let size = &partner.layout.size;
                    contender.label += &format!(" below {} at {size}", other.label);
                    contender.resolved += &format!(" below {} at {size}", other.resolved);
                    contender.is_bound |= partner.entry.is_bound();
                }
                let other_layout = partner.layout.clone();
                contender.pairing = Some(match self.tier {
                    Tier::Device => Pairing { device: own, ram: other, other_layout },
                    Tier::Ram => Pairing { device: other, ram: own, other_layout },
                });
            }
            contenders.push(contender);
        }
        contenders
    }
}

impl Entry {
    pub(super) fn fixed(&self) -> Option<&PolicyChoice> {
        match &self.policy {
            Policy::Fixed(policy) => Some(policy),
            Policy::Recorded | Policy::Idle(_) => None,
        }
    }

    fn is_bound(&self) -> bool {
        self.fixed().is_some_and(|policy| policy.kind().needs(Input::Future))
    }

    fn specification(&self, header: &Header) -> Specification {
        let resolved = match &self.policy {
            Policy::Fixed(policy) => policy.to_string(),
            Policy::Recorded => header.policy.clone().unwrap_or_default(),
            Policy::Idle(_) => self.label.clone(),
        };
        Specification { label: self.label.clone(), resolved }
    }
}
