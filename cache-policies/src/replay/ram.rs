//! The RAM cache of a replay of two tiers, and its counts.

use super::Replayer;
use super::future::Future;
use crate::{Error, Geometry, Input, PolicyChoice, RamCache, RamCounts};

/// The RAM cache to replay below the device's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RamSettings {
    /// Its policy. One that needs the future is refused below a device cache that has slots.
    pub policy: PolicyChoice,
    /// Its pools, as [`Size::lay_out_ram`](super::Size::lay_out_ram) gives them.
    pub geometry: Geometry,
}

impl RamSettings {
    /// A cache under one policy throughout.
    pub fn new(policy: PolicyChoice, geometry: Geometry) -> Self {
        Self { policy, geometry }
    }
}

/// The counts of a replay's RAM cache, over the same steps as its [`Outcome`](super::Outcome)'s.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RamOutcome {
    /// All of them.
    pub total: RamCounts,
    /// By the event's layer.
    pub by_layer: Vec<RamCounts>,
    /// Parallel to [`Outcome::by_request`](super::Outcome::by_request). The tokens of a joint step take turns to be
    /// charged with a whole event.
    pub by_request: Vec<RamCounts>,
    /// Parallel to [`Outcome::by_time`](super::Outcome::by_time).
    pub by_time: Vec<RamCounts>,
}

impl RamOutcome {
    /// Adds a token's counts to its entries of `by_request` and `by_time`, either of which may be the next new one.
    pub(super) fn charge(&mut self, request_entry: usize, stretch: usize, counts: RamCounts) {
        for (parts, index) in [(&mut self.by_request, request_entry), (&mut self.by_time, stretch)] {
            if index == parts.len() {
                parts.push(RamCounts::default());
            }
            parts[index] += counts;
        }
        self.total += counts;
    }
}

/// The RAM cache of a replay in progress.
pub(super) struct RamRun<'a> {
    pub(super) cache: RamCache,
    pub(super) policy: PolicyChoice,
    /// Only for a policy that needs it.
    pub(super) future: Option<&'a Future>,
}

impl<'a> RamRun<'a> {
    pub(super) fn new(replayer: &'a Replayer<'a>, settings: &RamSettings, device: &Geometry) -> Result<Self, Error> {
        replayer.check_for_ram(&settings.policy, device)?;
        replayer.check_laid_out(&settings.geometry)?;
        let mut policy = settings.policy.clone();
        if policy.profile().is_none()
            && let Some(profile) = replayer.trace.header().ram.as_ref().and_then(|ram| ram.profile.clone())
        {
            policy = policy.with_profile(profile);
        }
        let cache = RamCache::new(settings.geometry.clone(), &policy)?;
        Ok(Self { cache, future: replayer.future_for(&policy), policy })
    }

    /// Whether a layer's experts are on disk.
    pub(super) fn serves(&self, layer: usize) -> bool {
        self.cache.cache().slots().geometry().shape().pools[layer].is_some()
    }
}

impl Replayer<'_> {
    /// Refuses a RAM policy whose inputs the trace lacks, or that cannot run below this device cache.
    pub fn check_for_ram(&self, policy: &PolicyChoice, device: &Geometry) -> Result<(), Error> {
        if policy.kind().needs(Input::Future) && device.slots() > 0 {
            let problem = "it cannot be RAM's policy below a device cache, since the trace does not say which later \
                           uses that cache will leave to RAM; replay it with `--sizes 0`";
            return Err(Error::Unusable { policy: policy.name().to_owned(), problem: problem.to_owned() });
        }
        self.check(policy)
    }
}
