//! The results of a sweep over one trace.

use std::sync::Arc;

use hotseat_cache_policies::replay::{Outcome, Size};
use hotseat_cache_policies::timing::{Machine, Timing};
use hotseat_cache_policies::trace::Header;
use hotseat_cache_policies::{Allowance, Geometry, ModelShape};

use crate::{Prediction, text};

/// Where a trace came from. Results are labelled with it, so that they can be traced back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Source {
    /// What to call the trace, such as its file's path.
    pub name: String,
    /// The SHA-256 of its file in hexadecimal, or nothing.
    pub sha256: String,
}

impl Source {
    /// A source with no digest.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), sha256: String::new() }
    }
}

/// A cache size, and the cache that it makes for a trace's model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layout {
    /// The size, as it was given.
    pub size: Size,
    /// Its pools and slots.
    pub geometry: Geometry,
    /// The allowance that the clock chose for it, if the design asked for that.
    pub automatic_allowance: Option<Allowance>,
}

/// One policy's results at every size.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Contender {
    /// Its specification, as it was given.
    pub label: String,
    /// Its specification with every parameter spelt out.
    pub resolved: String,
    /// Whether it sees the future, and so is a bound on the others and has no rank.
    pub is_bound: bool,
    /// One for each of [`Study::layouts`].
    pub outcomes: Vec<Outcome>,
    /// Only in a study with a RAM cache.
    pub(crate) pairing: Option<Pairing>,
}

/// Which cache a study's contenders and layouts are those of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tier {
    Device,
    Ram,
}

impl Tier {
    /// Its cache, for a sentence.
    pub(crate) fn words(self) -> &'static str {
        match self {
            Self::Device => "cache",
            Self::Ram => "RAM cache",
        }
    }
}

/// A contender's policies in both tiers.
#[derive(Clone, Debug)]
pub(crate) struct Pairing {
    pub(crate) device: Specification,
    pub(crate) ram: Specification,
    /// That of the tier whose layouts are not the study's.
    pub(crate) other_layout: Layout,
}

#[derive(Clone, Debug)]
pub(crate) struct Specification {
    /// As it was given.
    pub(crate) label: String,
    /// With every parameter spelt out.
    pub(crate) resolved: String,
}

/// One trace, replayed under at least one policy at at least one size. It does not hold the trace.
///
/// With a [RAM cache](crate::Design::sweep_ram), the policies and sizes are RAM's, unless it has one of each and the
/// device has more. Either way an outcome has both tiers' counts.
#[derive(Clone, Debug)]
pub struct Study {
    pub(crate) source: Source,
    pub(crate) header: Header,
    /// How often decode steps used each expert, layer by layer.
    pub(crate) uses: Arc<[u64]>,
    pub(crate) tier: Tier,
    pub(crate) layouts: Vec<Layout>,
    pub(crate) contenders: Vec<Contender>,
    /// How the replays were run, in words.
    pub(crate) conditions: String,
    /// Whether the first steps were replayed without being counted.
    pub(crate) has_warmup: bool,
    pub(crate) machine: Machine,
    pub(crate) machine_was_given: bool,
    /// Tokens a second when the CPU computes every expert, and RAM holds them all.
    pub(crate) speed_without_cache: Option<f64>,
    /// The bytes of experts that a token uses. Without it there are no predictions.
    pub(crate) token_bytes: Option<f64>,
}

impl Study {
    /// The sizes, in the order in which they were given.
    pub fn layouts(&self) -> &[Layout] {
        &self.layouts
    }

    /// The policies, in the order in which they were given.
    pub fn contenders(&self) -> &[Contender] {
        &self.contenders
    }

    /// The machine that the outcomes' timings are for.
    pub fn machine(&self) -> Machine {
        self.machine
    }

    /// Whether the design named that machine. Otherwise it is only the default preset.
    pub fn machine_was_given(&self) -> bool {
        self.machine_was_given
    }

    /// The speeds of one of the outcomes in each miss mode, unless the size of a token's experts is unknown or the
    /// design did not [ask for them](crate::Design::predicts_all_modes). Its own mode's speed, with percentiles and
    /// where the time went, is its [`timing`](Outcome::timing).
    ///
    /// They count the tokens of the text, so a rejected draft only costs. The time to make drafts is left out.
    pub fn predict(&self, outcome: &Outcome) -> Option<Prediction> {
        let [cpu, upload, split] =
            Prediction::modes(&self.machine).map(|mode| outcome.timing_in(mode).map(Timing::tokens_per_second));
        let no_cache = self.speed_without_cache?;
        Some(Prediction { cpu: cpu?, upload: upload?, split: split?, no_cache, machine: self.machine })
    }

    /// One of the outcomes, for what they have in common: steps, requests, tokens, drafts and accesses.
    pub(crate) fn any_outcome(&self) -> &Outcome {
        &self.contenders[0].outcomes[0]
    }

    /// Whether experts are read from disk.
    pub(crate) fn has_ram_cache(&self) -> bool {
        self.any_outcome().ram.is_some()
    }

    /// What [`speed_without_cache`](Self::speed_without_cache) is the speed with.
    pub(crate) fn words_for_no_cache(&self) -> &'static str {
        if self.has_ram_cache() { "all experts in RAM and no device cache" } else { "no cache" }
    }

    /// The model, with pools for the layers of the study's tier.
    pub(crate) fn shape(&self) -> &ModelShape {
        self.layouts[0].geometry.shape()
    }

    /// The trace and the conditions of its replays, in two sentences.
    pub(crate) fn description(&self) -> String {
        let model = match self.header.model.as_str() {
            "" => String::new(),
            name => format!("{}: ", name.replace(char::is_control, " ")),
        };
        let shape = self.shape();
        let outcome = self.any_outcome();
        let drafts = match outcome.drafted {
            0 => String::new(),
            drafted => {
                format!(", yielding {} tokens, with {} of {drafted} drafts accepted", outcome.tokens, outcome.accepted)
            }
        };
        format!(
            "{model}{} layers, top {} of {} experts. {} in {}{drafts}; {}.",
            shape.cached_layers().count(),
            shape.top_k,
            shape.experts,
            text::counted(outcome.steps, "decode step"),
            text::counted(outcome.by_request.len(), "request"),
            self.conditions,
        )
    }
}
