//! A device's results, which all have one form.

use std::time::Instant;

use anyhow::Result;
use hotseat_benches::cases::Work;
use serde::Serialize;

use crate::report::{guarded, without_own_paths};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// The back end does not run it.
    Declined,
    /// It was not tried.
    Skipped,
    Failed,
}

#[derive(Serialize)]
pub(super) struct Outcome {
    name: String,
    pub(super) status: Status,
    value: Option<f64>,
    unit: Option<&'static str>,
    /// The time for one operation or one token, from which the value follows.
    microseconds: Option<f64>,
    /// Why it failed or was skipped.
    reason: Option<String>,
}

/// What was measured.
pub(super) struct Figure {
    pub(super) value: f64,
    pub(super) unit: &'static str,
    pub(super) seconds: Option<f64>,
}

impl Figure {
    /// An operation's rate, or its time if it has too little work for one.
    pub(super) fn timed(seconds: f64, work: Option<Work>) -> Self {
        let figure = |value, unit| Self { value, unit, seconds: Some(seconds) };
        match work {
            Some(Work::Bytes(bytes)) => figure(bytes as f64 / seconds / 1e9, "GB/s"),
            Some(Work::Flops(flops)) => figure(flops as f64 / seconds / 1e12, "TFLOPS"),
            None => figure(seconds * 1e6, "us"),
        }
    }
}

/// Collects results, and says on standard error how far it has come. One that fails does not stop the next.
pub(super) struct Outcomes<'a> {
    device: &'a str,
    all: Vec<Outcome>,
    /// Why nothing more is tried, once that is so.
    why_stopped: Option<&'static str>,
    start: Instant,
}

impl<'a> Outcomes<'a> {
    pub(super) fn new(device: &'a str) -> Self {
        Self { device, all: Vec::new(), why_stopped: None, start: Instant::now() }
    }

    pub(super) fn into_vec(self) -> Vec<Outcome> {
        self.all
    }

    pub(super) fn has_failure(&self) -> bool {
        self.all.iter().any(|outcome| outcome.status == Status::Failed)
    }

    /// From now on results are listed as skipped, so that the report keeps its rows.
    pub(super) fn skip_the_rest(&mut self, reason: &'static str) {
        self.why_stopped = Some(reason);
    }

    pub(super) fn skip(&mut self, name: &str, reason: &str) {
        self.add(name, Status::Skipped, None, Some(reason.into()));
    }

    /// Runs something that has no figure.
    pub(super) fn check(&mut self, name: &str, work: impl FnOnce() -> Result<()>) {
        if self.attempt(name, &[name], work).is_some() {
            self.add(name, Status::Ok, None, None);
        }
    }

    /// Runs something that gives a figure, or none if the back end declines it.
    pub(super) fn measure(&mut self, name: &str, work: impl FnOnce() -> Result<Option<Figure>>) {
        match self.attempt(name, &[name], work) {
            Some(Some(figure)) => self.add(name, Status::Ok, Some(figure), None),
            Some(None) => self.add(name, Status::Declined, None, None),
            None => {}
        }
    }

    /// Runs something that gives several figures, which are named `GROUP/NAME`.
    pub(super) fn measure_together<const N: usize>(
        &mut self,
        group: &str,
        names: [&str; N],
        work: impl FnOnce() -> Result<[Figure; N]>,
    ) {
        let names = names.map(|name| format!("{group}/{name}"));
        let Some(figures) = self.attempt(group, &names.each_ref().map(String::as_str), work) else { return };
        for (name, figure) in names.iter().zip(figures) {
            self.add(name, Status::Ok, Some(figure), None);
        }
    }

    /// The result of some work. If there is none, each of `names` has been listed with the reason.
    fn attempt<T>(&mut self, title: &str, names: &[&str], work: impl FnOnce() -> Result<T>) -> Option<T> {
        if let Some(reason) = self.why_stopped {
            for name in names {
                self.skip(name, reason);
            }
            return None;
        }
        eprintln!("[{:4} s] {}: {title}", self.start.elapsed().as_secs(), self.device);
        let error = match guarded(work) {
            Ok(result) => return Some(result),
            Err(error) => without_own_paths(&format!("{error:#}")),
        };
        for name in names {
            self.add(name, Status::Failed, None, Some(error.clone()));
        }
        None
    }

    fn add(&mut self, name: &str, status: Status, figure: Option<Figure>, reason: Option<String>) {
        let figure = figure.as_ref();
        self.all.push(Outcome {
            name: name.into(),
            status,
            value: figure.map(|figure| rounded(figure.value)),
            unit: figure.map(|figure| figure.unit),
            microseconds: figure.and_then(|figure| figure.seconds).map(|seconds| rounded(seconds * 1e6)),
            reason,
        });
    }
}

/// To four significant digits, which is more than a timing repeats to.
fn rounded(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}
