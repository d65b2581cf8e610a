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
mod interval;
mod ram;
mod requests;
mod run;
mod shares;
mod size;
mod timed;

use std::sync::{Arc, OnceLock};

use future::Future;
pub(crate) use interval::ratio_interval;
pub use ram::{RamOutcome, RamSettings};
use requests::Requests;
use run::{Played, Run};
pub use size::Size;

use crate::timing::{Clock, Machine, Timing};
use crate::trace::{Control, Phase, Trace, Verdict};
use crate::{Allowance, Counts, Error, Geometry, Input, OnMiss, Pacing, PolicyChoice, RamCounts, Registry};

/// The most entries of [`Outcome::by_time`].
const STRETCHES: usize = 100;
/// The decode steps between two reports of progress.
const REPORT_EVERY: usize = 1024;

/// How to replay. By default the cache is treated as the run's was.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// In place of the allowance that the trace recorded. To have it spread over the layers, as a live run and
    /// `--upload-mib` do, set [`pacing`](Self::pacing) too.
    pub allowance: Option<Allowance>,
    /// In place of the pacing that the trace recorded.
    pub pacing: Option<Pacing>,
    /// In place of the mode that the trace recorded.
    pub on_miss: Option<OnMiss>,
    /// Decode steps at the start that fill the cache, but are not counted.
    pub warmup: usize,
    /// Empty the cache, and start the policy afresh, before each request's first step, even if others are running.
    pub reset_per_request: bool,
    /// The machine to time the replay for. Timing also needs the experts' sizes, from the trace or from `token_bytes`.
    pub machine: Option<Machine>,
    /// The bytes of experts that a token uses on its own. The clock scales the trace's sizes to them; the cache's
    /// layout, its counts and its allowance keep the trace's.
    pub token_bytes: Option<u64>,
    /// Further miss modes to time, for [`Outcome::timing_in`]. Each gets the timing that a replay in that mode has. That
    /// takes a replay for each if there is an allowance, or if the policy asks which misses are awaited.
    pub other_modes: Vec<OnMiss>,
    /// A RAM cache below the device's, for [`Outcome::ram`]. Without one, all of the host's experts are in RAM. It is
    /// emptied whenever the device cache is, and is shown the same prompts.
    pub ram: Option<RamSettings>,
}

/// The counts of one replay, over its decode steps.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// All of them.
    pub total: Counts,
    /// The steps that were counted.
    pub steps: usize,
    /// The tokens that those steps yielded, which are more than `steps` where some steps were joint. A rejected draft
    /// yields none.
    pub tokens: usize,
    /// The draft tokens that those steps verified.
    pub drafted: usize,
    /// The drafts that were accepted. They are among `tokens`.
    pub accepted: usize,
    /// By the event's layer.
    pub by_layer: Vec<Counts>,
    /// By request, in the order of their first counted steps. They add up to `total`: the tokens of a joint step take
    /// turns to be charged with its uploads, and with an expert that several of them chose.
    pub by_request: Vec<(u32, Counts)>,
    /// In at most a hundred equal stretches, each with its first step.
    pub by_time: Vec<(usize, Counts)>,
    /// The counts of [`Settings::ram`]. All others here are the device cache's.
    pub ram: Option<RamOutcome>,
    /// How long the steps would take on [`Settings::machine`].
    pub timing: Option<Timing>,
    /// The same in the other miss modes.
    pub(crate) other_timings: Vec<Timing>,
}

impl Outcome {
    /// The 95% confidence interval of the miss rate, taking requests as independent samples. It needs two.
    pub fn miss_rate_interval(&self) -> Option<(f64, f64)> {
        let samples = self.by_request.iter().map(|(_, counts)| (counts.misses as f64, counts.accesses() as f64));
        let (low, high) = ratio_interval(samples)?;
        Some((low.max(0.0), high.min(1.0)))
    }
}

/// Replays one trace any number of times, from any number of threads.
pub struct Replayer<'a> {
    trace: &'a Trace,
    settings: Settings,
    shared: Arc<Shared>,
}

/// What is worked out from a trace once, when a replay first needs it.
#[derive(Default)]
struct Shared {
    future: OnceLock<Future>,
    /// The bytes of experts that a token uses.
    token_bytes: OnceLock<f64>,
}

impl<'a> Replayer<'a> {
    /// Does no work yet.
    pub fn new(trace: &'a Trace, settings: Settings) -> Self {
        Self { trace, settings, shared: Arc::default() }
    }

    /// A replayer of the same trace, which shares what this one has worked out from it.
    pub fn with_settings(&self, settings: Settings) -> Self {
        Self { trace: self.trace, settings, shared: Arc::clone(&self.shared) }
    }

    /// Refuses a policy whose inputs the trace lacks.
    pub fn check(&self, policy: &PolicyChoice) -> Result<(), Error> {
        policy.check_inputs(|input| self.trace.provides(input))
    }

    /// Replays with one policy throughout. `progress` hears of decode steps as they pass.
    pub fn run(&self, policy: &PolicyChoice, geometry: Geometry, progress: impl Fn(u64)) -> Result<Outcome, Error> {
        self.replay_in_all_modes(policy, None, geometry, &progress)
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
        self.replay_in_all_modes(&policy, Some(registry), geometry, &progress)
    }

    /// Checks a policy, and gives it the run's profile unless it has one.
    fn equip(&self, policy: PolicyChoice) -> Result<PolicyChoice, Error> {
        self.check(&policy)?;
        Ok(match self.trace.header().profile.clone() {
            Some(profile) if policy.profile().is_none() => policy.with_profile(profile),
            _ => policy,
        })
    }

    fn check_laid_out(&self, geometry: &Geometry) -> Result<(), Error> {
        let laid_out_for = geometry.shape();
        let shape = &self.trace.header().shape;
        if laid_out_for.layers() != shape.layers() || laid_out_for.experts != shape.experts {
            return Err(Error::Trace("the cache was laid out for another model than the trace's".into()));
        }
        Ok(())
    }

    /// When each expert is next used, if a policy needs that.
    fn future_for(&self, policy: &PolicyChoice) -> Option<&Future> {
        policy.kind().needs(Input::Future).then(|| self.shared.future.get_or_init(|| Future::of(self.trace)))
    }

    fn replay_in_all_modes(
        &self,
        policy: &PolicyChoice,
        swaps: Option<&Registry>,
        geometry: Geometry,
        progress: &dyn Fn(u64),
    ) -> Result<Outcome, Error> {
        let mut outcome = self.replay(policy.clone(), swaps, geometry.clone(), progress)?;
        self.time_other_modes(&mut outcome, |other| other.replay(policy.clone(), swaps, geometry.clone(), &|_| ()))?;
        Ok(outcome)
    }

    fn replay(
        &self,
        policy: PolicyChoice,
        swaps: Option<&Registry>,
        geometry: Geometry,
        progress: &dyn Fn(u64),
    ) -> Result<Outcome, Error> {
        let trace = self.trace;
        let Settings { warmup, reset_per_request, .. } = self.settings;
        let steps = trace.steps();
        let stretch = steps.saturating_sub(warmup).div_ceil(STRETCHES).max(1);
        let mut outcome =
            Outcome { by_layer: vec![Counts::default(); geometry.shape().layers()], ..Outcome::default() };
        let mut uncounted_layers = outcome.by_layer.clone();
        if self.settings.ram.is_some() {
            let by_layer = vec![RamCounts::default(); outcome.by_layer.len()];
            outcome.ram = Some(RamOutcome { by_layer, ..RamOutcome::default() });
        }
        let mut run = Run::new(self, policy, geometry)?;
        let mut clocks = self.clocks();
        let mut requests = Requests::new(trace);
        let mut controls = trace.controls().iter().peekable();
        let mut step = 0;
        for rows in trace.all_steps() {
            while let Some((_, control)) = controls.next_if(|(before, _)| *before == rows.start) {
                run.control(control, swaps)?;
                if *control == Control::Reset {
                    clocks.each(Clock::drain);
                }
            }
            if reset_per_request && requests.any_starts_in(rows.clone()) {
                run.control(&Control::Reset, None)?;
                clocks.each(Clock::drain);
            }
            let first_row = trace.row(rows.start);
            if first_row.phase == Phase::Prefill {
                run.prefill(first_row);
                clocks.each(Clock::drain);
                continue;
            }

            let is_counted = step >= warmup;
            let by_layer = if is_counted { &mut outcome.by_layer } else { &mut uncounted_layers };
            let mut ram_by_layer = outcome.ram.as_mut().map(|ram| &mut ram.by_layer);
            clocks.each(|clock| clock.begin_step(rows.len()));
            let on_event = |event: Played| {
                by_layer[event.layer] += event.counts;
                if is_counted && let (Some(by_layer), Some(ram)) = (&mut ram_by_layer, &event.ram) {
                    by_layer[event.layer] += ram.counts;
                }
                clocks.event(&event);
            };
            let shares;
            let (by_token, ram_by_token): (&[Counts], &[RamCounts]) = if rows.len() == 1 && self.settings.ram.is_none()
            {
                (&[run.decode_token(first_row, on_event)], &[])
            } else {
                shares = run.decode_step(rows.clone(), step, on_event);
                (&shares.by_token, &shares.ram_by_token)
            };
            clocks.each(Clock::end_step);
            if is_counted {
                clocks.each(Clock::count_step);
                if outcome.steps.is_multiple_of(stretch) {
                    outcome.by_time.push((step, Counts::default()));
                }
                for (token, (row, &counts)) in rows.zip(by_token).enumerate() {
                    let row = trace.row(row);
                    let entry = requests.charge(row.request, counts);
                    clocks.each(|clock| clock.count_token(entry, row.verdict.is_kept()));
                    outcome.by_time[outcome.steps / stretch].1 += counts;
                    outcome.total += counts;
                    if let Some(ram) = &mut outcome.ram {
                        ram.charge(entry, outcome.steps / stretch, ram_by_token[token]);
                    }
                    outcome.tokens += usize::from(row.verdict.is_kept());
                    outcome.drafted += usize::from(row.verdict.is_draft());
                    outcome.accepted += usize::from(row.verdict == Verdict::Accepted);
                }
                outcome.steps += 1;
            }
            step += 1;
            if step % REPORT_EVERY == 0 || step == steps {
                progress(((step - 1) % REPORT_EVERY + 1) as u64);
            }
        }
        outcome.by_request = requests.into_counts();
        clocks.finish(&mut outcome);
        Ok(outcome)
    }
}
