//! Timing one test.

use std::fmt;
use std::time::Instant;

use anyhow::{Result, ensure};
use hotseat_runner::{Counters, Engine};

use crate::console;

/// Token ids that start again when they run out.
pub(super) struct Text(Vec<u32>);

impl Text {
    pub(super) fn new(ids: Vec<u32>) -> Result<Self> {
        ensure!(!ids.is_empty(), "the text is empty");
        Ok(Self(ids))
    }

    /// For a model without a tokenizer: an id for each distinct word, so that ids recur as words do.
    pub(super) fn of_words(text: &str) -> Result<Self> {
        let mut ids = std::collections::HashMap::new();
        let mut id_of = |word| {
            let next = ids.len() as u32;
            *ids.entry(word).or_insert(next)
        };
        Self::new(text.split_whitespace().map(&mut id_of).collect())
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    fn stretch(&self, first: usize, len: usize, vocabulary: usize) -> Vec<u32> {
        (first..first + len).map(|at| self.0[at % self.0.len()] % vocabulary as u32).collect()
    }
}

/// What is timed: a prompt, decode steps, or one after the other.
#[derive(Clone, Copy)]
pub(super) struct Test {
    /// The prompt's tokens.
    pub(super) prompt: usize,
    /// The decode steps.
    pub(super) steps: usize,
    /// The tokens that are in the context beforehand.
    pub(super) depth: usize,
}

pub(super) struct Samples {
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
    pub(super) paged_in: bool,
    /// Whether the warm-up left slots of a RAM cache empty, so that the repetitions had misses that a long run has not.
    pub(super) was_ram_cache_filling: bool,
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

    pub(super) fn measure(self, engine: &mut Engine, text: &Text, repetitions: usize) -> Result<Samples> {
        let bar = console::bar(&self.to_string(), repetitions as u64 + 1, "run {pos} of {len}");
        engine.reset_cache()?;
        engine.truncate(0);
        if self.depth > 0 {
            engine.prefill(&text.stretch(0, self.depth, engine.vocabulary()))?;
            engine.snapshot()?;
        }
        let repeat = |engine: &mut Engine, repetition: usize| -> Result<Vec<f64>> {
            let tokens = text.stretch(self.depth + repetition * self.tokens(), self.tokens(), engine.vocabulary());
            engine.truncate(self.depth);
            engine.resume()?;
            bar.set_position(repetition as u64);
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
        };
        let stats_at_reset = engine.stats();
        let _warm_up = repeat(engine, 0)?;
        let stats_before = engine.stats();
        let ram_slots = engine.plan().ram_cache().map(|cache| cache.slots() as u64);
        let warming_reads = stats_before.since(&stats_at_reset).decode.disk_reads;
        let faults_before = major_faults();
        let (mut seconds, mut bandwidths) = (Vec::new(), Vec::new());
        for repetition in 1..=repetitions {
            seconds.push(repeat(engine, repetition)?);
            // The bandwidth is measured on the CPU's resident experts, and beside a RAM cache it has none.
            if self.prompt == 0 && ram_slots.is_none() {
                bandwidths.extend(engine.measure_read_bandwidth()?);
            }
        }
        // A read from an SSD takes about a tenth of a millisecond.
        let (faults, total) = (major_faults() - faults_before, seconds.iter().flatten().sum::<f64>());
        let lost = (faults as f64 * 1e-4 / total).min(0.99);
        let paged_in = lost > 0.01 && faults > 100;
        if paged_in {
            tracing::warn!(
                "{self} waited {faults} times for weights from disk, and is predicted to be {:.2} times as fast without; free some RAM, or use --load-mode none",
                (1.0 - lost).recip()
            );
        }
        let unfilled_slots = ram_slots.filter(|&slots| self.steps > 0 && warming_reads < slots);
        if let Some(slots) = unfilled_slots {
            tracing::warn!(
                "{self} was timed while the RAM cache filled: its warm-up read {warming_reads} experts, and there are {slots} slots; for the speed of a long run, raise -n"
            );
        }
        let stats = engine.stats().since(&stats_before);
        let counters = if self.steps > 0 { stats.decode } else { stats.prefill };
        Ok(Samples {
            seconds,
            counters,
            drafted: stats.drafted,
            accepted: stats.accepted,
            bandwidths,
            paged_in,
            was_ram_cache_filling: unfilled_slots.is_some(),
        })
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
