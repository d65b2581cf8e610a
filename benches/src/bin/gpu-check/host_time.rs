//! What a decoded token costs the host: its calls to the driver, and the time in which it neither waits nor computes.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use hotseat_runner::{Options, Timeline};

use crate::model::Model;
use crate::report::{Report, figure};

pub(crate) fn report(report: &mut Report, model: &Model) -> Result<()> {
    report.paragraph(
        "The host's time is a step's, less its waits and the CPU's experts, and so less what is queued during those. \
         These runs record a time line, which itself takes some time.",
    );
    report.table(&["Placement", "Launches", "Submits", "Waits", "Step, ms", "Waiting", "CPU's experts", "Host"]);
    report.measured_row("experts on the CPU", || Ok(measure(model, model.cpu_moe.clone())?.cells()));
    report.measured_row("cache", || Ok(measure(model, model.cached())?.cells()));
    Ok(())
}

/// The means over some decoded tokens.
pub(crate) struct TokenCosts {
    pub(crate) launches: f64,
    pub(crate) submits: f64,
    pub(crate) waits: f64,
    step_seconds: f64,
    waiting_seconds: f64,
    /// In which the CPU computes experts.
    expert_seconds: f64,
    /// In which it does neither.
    pub(crate) host_seconds: f64,
}

impl TokenCosts {
    fn cells(&self) -> Vec<String> {
        let counts = [self.launches, self.submits, self.waits];
        let times = [self.step_seconds, self.waiting_seconds, self.expert_seconds, self.host_seconds];
        counts.into_iter().chain(times.map(|seconds| seconds * 1e3)).map(figure).collect()
    }
}

pub(crate) fn measure(model: &Model, mut options: Options) -> Result<TokenCosts> {
    options.timeline = Timeline::recording();
    let mut engine = model.load(&options)?;
    // The first run fills the cache.
    model.decode(&mut engine)?;
    let start = Instant::now();
    let counters = model.decode(&mut engine)?.decode;

    let mut steps = Vec::new();
    let mut waits = Vec::new();
    let mut experts = Vec::new();
    for span in options.timeline.spans().into_iter().filter(|span| span.time.start >= start) {
        match (span.track, span.name) {
            ("steps", _) => steps.push(span.time),
            ("waiting", _) => waits.push(span.time),
            ("CPU", "experts") => experts.push(span.time),
            _ => {}
        }
    }
    let step_time = covered(&steps);
    let host_time = step_time.saturating_sub(covered(&[&waits[..], &experts[..]].concat()));

    let tokens = counters.tokens as f64;
    Ok(TokenCosts {
        launches: counters.device_launches as f64 / tokens,
        submits: counters.device_submits as f64 / tokens,
        waits: counters.device_syncs as f64 / tokens,
        step_seconds: step_time.as_secs_f64() / tokens,
        waiting_seconds: covered(&waits).as_secs_f64() / tokens,
        expert_seconds: covered(&experts).as_secs_f64() / tokens,
        host_seconds: host_time.as_secs_f64() / tokens,
    })
}

/// The time that lies in at least one of the spans, which may overlap.
pub(crate) fn covered(spans: &[Range<Instant>]) -> Duration {
    let mut spans = spans.to_vec();
    spans.sort_by_key(|span| span.start);
    let Some(mut counted_until) = spans.first().map(|span| span.start) else { return Duration::ZERO };
    let mut total = Duration::ZERO;
    for span in spans {
        total += span.end.saturating_duration_since(span.start.max(counted_until));
        counted_until = counted_until.max(span.end);
    }
    total
}
