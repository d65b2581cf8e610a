//! Running a recorded routing through the same cache and policies that run live.
//!
//! ```
//! use hotseat_cache_policies::Registry;
//! use hotseat_cache_policies::replay::{Replayer, Settings, Size};
//! use hotseat_cache_policies::trace::Trace;
//!
//! let trace = Trace::read("step,layer,expert\n0,0,0\n1,0,1\n2,0,2\n3,0,0\n4,0,1\n".as_bytes())?;
//! let (replayer, two_slots) = (Replayer::new(&trace, Settings::default()), "2".parse::<Size>()?.lay_out(trace.header())?);
//! for (name, misses) in [("lru", 5), ("belady", 3)] {
//!     let outcome = replayer.run(&Registry::builtin().resolve(name)?, two_slots.clone(), |_| ())?;
//!     assert_eq!(outcome.total.misses, misses);
//! }
//! # Ok::<(), hotseat_cache_policies::Error>(())
//! ```

mod future;
mod size;

use std::sync::OnceLock;

use future::Future;
pub use size::Size;

use crate::trace::{Control, Phase, Row, Trace};
use crate::{Access, Allowance, Cache, Counts, Error, Geometry, Input, OnMiss, PolicyChoice, Registry};

/// How to replay. By default the cache is treated as the run's was.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// In place of the ration that the trace recorded.
    pub allowance: Option<Allowance>,
    /// In place of the mode that the trace recorded.
    pub on_miss: Option<OnMiss>,
    /// Decode steps at the start that fill the cache, but are not counted.
    pub warmup: usize,
    /// Empty the cache, and start the policy afresh, at each request.
    pub reset_per_request: bool,
}

/// The counts of one replay, over its decode steps.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// All of them.
    pub total: Counts,
    /// The steps that were counted.
    pub steps: usize,
    /// By the event's layer.
    pub by_layer: Vec<Counts>,
    /// By request, in order.
    pub by_request: Vec<(u32, Counts)>,
    /// In at most a hundred equal stretches, each with its first step.
    pub by_time: Vec<(usize, Counts)>,
}

impl Outcome {
    /// The 95% confidence interval of the miss rate, taking requests as independent samples. It needs two.
    pub fn miss_rate_interval(&self) -> Option<(f64, f64)> {
        let freedom = self.by_request.len().checked_sub(1).filter(|&freedom| freedom > 0)?;
        let rate = self.total.miss_rate();
        let residual = |(_, counts): &(u32, Counts)| (counts.misses as f64 - rate * counts.accesses() as f64).powi(2);
        let squares = self.by_request.iter().map(residual).sum::<f64>() * (freedom + 1) as f64 / freedom as f64;
        // Student's t: exact where its expansion in 1 / freedom is poor.
        let v = freedom as f64;
        let t = [12.706, 4.303, 3.182, 2.776]
            .get(freedom - 1)
            .copied()
            .unwrap_or(1.96 + 2.372 / v + 2.823 / (v * v) + 2.556 / (v * v * v));
        let reach = t * squares.sqrt() / self.total.accesses().max(1) as f64;
        Some(((rate - reach).max(0.0), (rate + reach).min(1.0)))
    }
}

/// Replays one trace any number of times, from any number of threads.
pub struct Replayer<'a> {
    trace: &'a Trace,
    settings: Settings,
    future: OnceLock<Future>,
}

impl<'a> Replayer<'a> {
    /// Does no work yet.
    pub fn new(trace: &'a Trace, settings: Settings) -> Self {
        Self { trace, settings, future: OnceLock::new() }
    }

    /// Refuses a policy whose inputs the trace lacks.
    pub fn check(&self, policy: &PolicyChoice) -> Result<(), Error> {
        if self.trace.has_weights() { Ok(()) } else { policy.check_without(Input::Weights) }
    }

    /// Replays with one policy throughout. `progress` hears of decode steps as they pass.
    pub fn run(&self, policy: &PolicyChoice, geometry: Geometry, progress: impl Fn(u64)) -> Result<Outcome, Error> {
        self.replay(policy.clone(), None, geometry, &progress)
    }

    /// Replays with the run's own policy, swapping it wherever the run did.
    pub fn run_recorded(
        &self,
        registry: &Registry,
        geometry: Geometry,
        progress: impl Fn(u64),
    ) -> Result<Outcome, Error> {
        let no_cache = || Error::Trace("the trace records no policy, since its run had no cache".into());
        let policy = registry.resolve(self.trace.header().policy.as_deref().ok_or_else(no_cache)?)?;
        self.replay(policy, Some(registry), geometry, &progress)
    }

    /// Checks a policy, and gives it the run's profile unless it has one.
    fn equip(&self, policy: PolicyChoice) -> Result<PolicyChoice, Error> {
        self.check(&policy)?;
        Ok(match self.trace.header().profile.clone() {
            Some(profile) if policy.profile().is_none() => policy.with_profile(profile),
            _ => policy,
        })
    }

    fn replay(
        &self,
        policy: PolicyChoice,
        swaps: Option<&Registry>,
        geometry: Geometry,
        progress: &dyn Fn(u64),
    ) -> Result<Outcome, Error> {
        const REPORT_EVERY: usize = 1024;
        let (Settings { warmup, reset_per_request, .. }, steps) = (self.settings.clone(), self.trace.steps());
        let stretch = steps.saturating_sub(warmup).div_ceil(100).max(1);
        let mut outcome =
            Outcome { by_layer: vec![Counts::default(); geometry.shape().layers()], ..Outcome::default() };
        let mut run = Run::new(self, policy, geometry)?;
        let (mut controls, mut request, mut step) = (self.trace.controls().iter().peekable(), None, 0);
        for (index, row) in self.trace.rows().enumerate() {
            while let Some((_, control)) = controls.next_if(|(before, _)| *before == index) {
                run.control(control, swaps)?;
            }
            if request.replace(row.request).is_some_and(|last| last != row.request) && reset_per_request {
                run.control(&Control::Reset, None)?;
            }
            if row.phase == Phase::Prefill {
                run.cache.prefill(row.token, row.experts());
                continue;
            }
            let counts = run.decode(row, (step >= warmup).then_some(&mut outcome.by_layer));
            if step >= warmup {
                add_to_last(&mut outcome.by_request, row.request, counts);
                add_to_last(&mut outcome.by_time, step - outcome.steps % stretch, counts);
                outcome.total += counts;
                outcome.steps += 1;
            }
            step += 1;
            if step % REPORT_EVERY == 0 || step == steps {
                progress(((step - 1) % REPORT_EVERY + 1) as u64);
            }
        }
        Ok(outcome)
    }
}

fn add_to_last<K: PartialEq>(groups: &mut Vec<(K, Counts)>, key: K, counts: Counts) {
    match groups.last_mut() {
        Some((last, sum)) if *last == key => *sum += counts,
        _ => groups.push((key, counts)),
    }
}

/// One replay in progress.
struct Run<'a> {
    replayer: &'a Replayer<'a>,
    cache: Cache,
    policy: PolicyChoice,
    future: Option<&'a Future>,
    weights: Vec<f32>,
    next_uses: Vec<u32>,
}

impl<'a> Run<'a> {
    fn new(replayer: &'a Replayer<'a>, policy: PolicyChoice, geometry: Geometry) -> Result<Self, Error> {
        let header = replayer.trace.header();
        let (theirs, policy) = (geometry.shape(), replayer.equip(policy)?);
        if (theirs.layers(), theirs.experts) != (header.shape.layers(), header.shape.experts) {
            return Err(Error::Trace("the cache was laid out for another model than the trace's".into()));
        }
        let future =
            policy.kind().needs(Input::Future).then(|| replayer.future.get_or_init(|| Future::of(replayer.trace)));
        let mut run = Self {
            replayer,
            cache: Cache::new(geometry, &policy)?,
            policy,
            future,
            weights: Vec::new(),
            next_uses: Vec::new(),
        };
        run.cache.set_on_miss(replayer.settings.on_miss.unwrap_or(header.on_miss));
        run.control(&Control::Allowance(header.allowance), None).map(|()| run)
    }

    fn control(&mut self, control: &Control, swaps: Option<&Registry>) -> Result<(), Error> {
        match (control, swaps) {
            (Control::Allowance(recorded), _) if self.future.is_none() => {
                self.cache.set_allowance(self.replayer.settings.allowance.unwrap_or(*recorded));
            }
            (Control::Policy(name), Some(registry)) => {
                self.policy = self.replayer.equip(registry.resolve(name)?)?;
                self.policy.check_without(Input::Future)?;
                self.cache.set_policy(&self.policy)?;
            }
            (Control::Reset, _) => self.cache.reset(&self.policy)?,
            _ => {}
        }
        Ok(())
    }

    fn decode(&mut self, row: Row, mut by_layer: Option<&mut Vec<Counts>>) -> Counts {
        let (trace, mut sum) = (self.replayer.trace, Counts::default());
        self.cache.begin_token(row.token);
        for (layer, place) in row.places().enumerate() {
            if place.is_empty() || trace.header().shape.pools[layer].is_none() {
                continue;
            }
            self.weights.clear();
            self.weights.extend(trace.weights_at(place.clone()));
            if let Some(future) = self.future {
                self.next_uses.clear();
                self.next_uses.extend(place.clone().map(|access| future.steps_to_next_use(access)));
            }
            let access =
                Access { layer, experts: &trace.accesses()[place], weights: &self.weights, next_uses: &self.next_uses };
            let counts = self.cache.access(&access);
            sum += counts;
            if let Some(by_layer) = &mut by_layer {
                by_layer[layer] += counts;
            }
        }
        sum
    }
}
