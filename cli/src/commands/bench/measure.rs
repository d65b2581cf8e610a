//! Timing one test.

use std::fmt;
use std::time::{Instant, SystemTime};

use anyhow::{Result, ensure};
use hotseat_runner::{Counters, Engine};

use super::input::Input;
use super::warm_up::{self, Fill, Fills};
use crate::console;

/// What is timed: a prompt, decode steps, or one after the other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Test {
    /// The prompt's tokens.
    pub(super) prompt: usize,
    /// The decode steps.
    pub(super) steps: usize,
    /// The tokens that are in the context beforehand.
    pub(super) depth: usize,
}

pub(super) struct Samples {
    pub(super) started: SystemTime,
    /// For each repetition, the seconds that each call took: one for a prompt, and one a token in decode. The tokens of a
    /// step with a draft share its time equally.
    pub(super) seconds: Vec<Vec<f64>>,
    /// Those of the decode steps, or of the prompt if there are none.
    pub(super) counters: Counters,
    /// The drafted tokens of all repetitions, and those that the text had too.
    pub(super) drafted: u64,
    pub(super) accepted: u64,
    /// The CPU's read bandwidth after each repetition of a decode test.
    pub(super) bandwidths: Vec<f64>,
    /// The tokens that were run between the depth and the first repetition.
    pub(super) warmup_tokens: usize,
    /// What keeps these timings from being those of a long run on new text.
    pub(super) caveats: Vec<&'static str>,
}

/// The times that this process has waited for a page from disk, where the system tells.
fn major_faults() -> u64 {
    let status = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    status.rsplit(") ").next().and_then(|fields| fields.split(' ').nth(9)?.parse().ok()).unwrap_or(0)
}

impl Test {
    /// All the tokens that are timed.
    pub(super) fn tokens(self) -> usize {
        self.prompt + self.steps
    }

    pub(super) fn measure(
        self,
        engine: &mut Engine,
        input: &Input,
        repetitions: usize,
        warms_up: bool,
    ) -> Result<Samples> {
        let needed = self.depth + self.tokens();
        let context = engine.plan().context();
        ensure!(needed <= context, "{needed} tokens do not fit the context of {context}; raise -c, or leave it out");

        let started = SystemTime::now();
        let runs = repetitions + usize::from(warms_up);
        let bar = console::bar(&self.to_string(), runs as u64, "run {pos} of {len}");
        let mut feed = input.feed(repetitions * self.tokens(), engine.vocabulary());
        // An earlier test was warmed up on text that this one may time, so the policies must forget it.
        engine.reset_cache()?;
        let at_reset = engine.stats().decode;
        engine.truncate(0);
        if self.depth > 0 {
            engine.prefill(&feed.untimed(self.depth))?;
            engine.snapshot()?;
        }
        let mut warmup_tokens = 0;
        if warms_up {
            warmup_tokens =
                warm_up::fill_caches(engine, self, &mut feed, input.spare_steps(self, runs))? + self.tokens();
            self.run_once(engine, &feed.untimed(self.tokens()))?;
            bar.inc(1);
        }

        let fills = Fills::of(engine, &at_reset);
        let stats_before = engine.stats();
        let faults_before = major_faults();
        let mut seconds = Vec::new();
        let mut bandwidths = Vec::new();
        for _ in 0..repetitions {
            seconds.push(self.run_once(engine, &feed.timed(self.tokens()))?);
            bar.inc(1);
            // The bandwidth is measured on the CPU's resident experts, and beside a RAM cache it has none.
            if self.prompt == 0 && engine.plan().ram_cache().is_none() {
                bandwidths.extend(engine.measure_read_bandwidth()?);
            }
        }
        let faults = major_faults() - faults_before;
        let stats = engine.stats().since(&stats_before);
        let counters = if self.steps > 0 { stats.decode } else { stats.prefill };
        drop(bar);

        let mut caveats = Vec::new();
        caveats.extend(self.paging_caveat(faults, seconds.iter().flatten().sum()));
        if !warms_up {
            caveats.push("no warm-up");
        }
        if fills.is_vram_cold(&counters) {
            caveats.push(self.cold_caveat("cold cache", fills.vram, warmup_tokens));
        }
        if fills.is_ram_cold(&counters) {
            caveats.push(self.cold_caveat("cold RAM cache", fills.ram, warmup_tokens));
        }
        caveats.extend(input.routing_caveat());
        // Under a forced routing the text matters only to drafts.
        let routing_repeats = input.does_routing_repeat(self, runs);
        let text_matters = routing_repeats.is_none() || (self.steps > 0 && engine.plan().drafts().is_some());
        if routing_repeats == Some(true) || (text_matters && feed.has_repeated()) {
            caveats.push("the input repeats");
        }
        Ok(Samples {
            started,
            seconds,
            counters,
            drafted: stats.drafted,
            accepted: stats.accepted,
            bandwidths,
            warmup_tokens,
            caveats,
        })
    }

    /// Runs the test on these tokens, and returns one repetition's [`Samples::seconds`].
    fn run_once(self, engine: &mut Engine, tokens: &[u32]) -> Result<Vec<f64>> {
        engine.truncate(self.depth);
        engine.resume()?;
        let (prompt, steps) = tokens.split_at(self.prompt);
        let mut seconds = Vec::with_capacity(1 + steps.len());
        if !prompt.is_empty() {
            let start = Instant::now();
            engine.prefill(prompt)?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        let mut rest = steps;
        while !rest.is_empty() {
            let start = Instant::now();
            let tokens = engine.decode_along(rest)?;
            seconds.extend(std::iter::repeat_n(start.elapsed().as_secs_f64() / tokens as f64, tokens));
            rest = &rest[tokens..];
        }
        Ok(seconds)
    }

    /// Warns if page faults took a share of the time that matters.
    fn paging_caveat(self, faults: u64, seconds: f64) -> Option<&'static str> {
        /// About what a read from an SSD takes.
        const SECONDS_PER_FAULT: f64 = 1e-4;
        let lost = (faults as f64 * SECONDS_PER_FAULT / seconds).min(0.99);
        if lost <= 0.01 || faults <= 100 {
            return None;
        }
        tracing::warn!(
            "{self} waited {faults} times for weights from disk, and is predicted to be {:.2} times as fast without; free some RAM, or use --load-mode none",
            (1.0 - lost).recip()
        );
        Some("paged in from disk")
    }

    /// Warns that a warm-up was not enough, unless there was none.
    fn cold_caveat(self, caveat: &'static str, fill: Fill, warmup_tokens: usize) -> &'static str {
        if warmup_tokens > 0 {
            tracing::warn!(
                "{self} was timed with a {caveat}: a warm-up of {warmup_tokens} tokens filled {} of its {} slots; a longer test, text or routing warms it further",
                fill.used,
                fill.slots
            );
        }
        caveat
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self { prompt, steps: 0, .. } => write!(f, "pp{prompt}")?,
            Self { prompt: 0, steps, .. } => write!(f, "tg{steps}")?,
            Self { prompt, steps, .. } => write!(f, "pp{prompt}+tg{steps}")?,
        }
        if self.depth > 0 { write!(f, " @ d{}", self.depth) } else { Ok(()) }
    }
}
