//! The options that shape a reply.

use anyhow::Result;
use clap::ValueEnum;
use hotseat_checkpoint::{Checkpoint, RecommendedSampling};
use hotseat_runner::Sampling;

use super::values::{count_or_zero, logit_bias, number, signed};
use crate::console::note;

/// The samplers, in the order in which they run.
#[derive(Clone, Copy, PartialEq, PartialOrd, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(super) enum Stage {
    Penalties,
    TopK,
    TopP,
    MinP,
    Temperature,
}

impl Stage {
    pub(super) fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Reply")]
pub(crate) struct SamplingArgs {
    /// The most tokens in a reply; -1 for no limit
    #[arg(short, long, value_name = "N", value_parser = -2..)]
    pub(crate) n_predict: Option<i64>,
    /// The temperature; 0 always takes the likeliest token [default: the model's, else 0.8]
    #[arg(long, value_parser = |text: &str| signed(text, 100.0))]
    temp: Option<f32>,
    /// Keep this many tokens; 0 keeps all [default: the model's, else 40]
    #[arg(long, value_name = "N", value_parser = count_or_zero)]
    top_k: Option<usize>,
    /// Keep the fewest tokens whose probabilities reach this [default: the model's, else 0.95]
    #[arg(long, value_name = "P", value_parser = |text: &str| number(text, 1f32))]
    top_p: Option<f32>,
    /// Keep tokens with at least this share of the likeliest's probability [default: the model's, else 0.05]
    #[arg(long, value_name = "P", value_parser = |text: &str| number(text, 1f32))]
    min_p: Option<f32>,
    /// Divide the logits of recent tokens by this [default: the model's, else 1]
    #[arg(long, value_name = "FACTOR", value_parser = |text: &str| number(text, 100f32))]
    repeat_penalty: Option<f32>,
    /// Take this from the logits of recent tokens
    #[arg(long, value_name = "AMOUNT", default_value = "0", value_parser = |text: &str| signed(text, 100.0))]
    presence_penalty: f32,
    /// Take this from a recent token's logit for each time that it occurs
    #[arg(long, value_name = "AMOUNT", default_value = "0", value_parser = |text: &str| signed(text, 100.0))]
    frequency_penalty: f32,
    /// The tokens that count as recent; -1 for all [default: the model's, else 64]
    #[arg(long, value_name = "N", value_parser = -1..)]
    repeat_last_n: Option<i64>,
    /// Add to a token's logit, as in 15043+1 or 15043-inf. It may be repeated
    #[arg(short, long, value_name = "TOKEN+BIAS", value_parser = logit_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// The samplers to run, joined by ; and in this order [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ';', action = clap::ArgAction::Set)]
    samplers: Option<Vec<Stage>>,
    /// End a reply at this text. It may be repeated
    #[arg(short, long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(crate) reverse_prompt: Vec<String>,
    /// The seed; -1 for a random one
    #[arg(short, long, value_parser = -1..)]
    pub(crate) seed: Option<i64>,
    /// Never end a reply before its limit
    #[arg(long)]
    pub(crate) ignore_eos: bool,
    /// [-sp] Write special tokens out as they are spelt
    #[arg(long)]
    pub(crate) special: bool,
}

/// Chooses between an option and the model's recommendation, and keeps a list of the recommendations that it took.
#[derive(Default)]
struct Taken(Vec<String>);

impl Taken {
    fn choose<T: std::fmt::Display>(&mut self, option: &str, given: Option<T>, recommended: Option<T>) -> Option<T> {
        if let (None, Some(value)) = (&given, &recommended) {
            self.0.push(format!("{option} {value}"));
        }
        given.or(recommended)
    }
}

impl SamplingArgs {
    /// What was given, and for the rest what the model's files recommend. It says which of that it took.
    pub(crate) fn sampling(&self, checkpoint: &Checkpoint) -> Result<Sampling> {
        let recommended = checkpoint.recommended_sampling()?;
        for unused in &recommended.unused {
            tracing::warn!("the model recommends {unused}, which Hotseat cannot use");
        }
        let mut taken = Taken::default();
        let sampling = self.over(&recommended, &mut taken);
        if !taken.0.is_empty() {
            note!("sample  {}, as the model recommends", taken.0.join(" "));
        }
        Ok(sampling)
    }

    fn over(&self, model: &RecommendedSampling, taken: &mut Taken) -> Sampling {
        let usual = Sampling::default();
        let temperature = taken.choose("--temp", self.temp, model.temperature);
        let top_k = taken.choose("--top-k", self.top_k, model.top_k);
        let top_p = taken.choose("--top-p", self.top_p, model.top_p);
        let min_p = taken.choose("--min-p", self.min_p, model.min_p);
        let repeat_penalty = taken.choose("--repeat-penalty", self.repeat_penalty, model.repeat_penalty);
        let window = taken.choose("--repeat-last-n", self.repeat_last_n, model.repeat_last_n);

        let mut sampling = usual.clone();
        sampling.temperature = temperature.unwrap_or(usual.temperature).max(0.0);
        sampling.top_k = top_k.unwrap_or(usual.top_k);
        sampling.top_p = top_p.unwrap_or(usual.top_p);
        sampling.min_p = min_p.unwrap_or(usual.min_p);
        // Logits are divided by it.
        sampling.repeat_penalty = repeat_penalty.unwrap_or(usual.repeat_penalty).max(0.01);
        sampling.penalty_window = window.map_or(usual.penalty_window, |tokens| tokens.try_into().unwrap_or(usize::MAX));
        sampling.presence_penalty = self.presence_penalty;
        sampling.frequency_penalty = self.frequency_penalty;
        sampling.banned = model.suppressed_tokens.clone();
        sampling.bias = self.logit_bias.clone();
        if let Some(stages) = &self.samplers {
            for &stage in Stage::value_variants().iter().filter(|stage| !stages.contains(stage)) {
                leave_out(stage, &mut sampling);
            }
        }
        sampling
    }

    pub(crate) fn seed(&self) -> Option<u64> {
        self.seed?.try_into().ok()
    }

    pub(crate) fn most_tokens(&self) -> Option<usize> {
        self.n_predict?.try_into().ok()
    }
}

/// Gives a sampler the value with which it changes nothing.
fn leave_out(stage: Stage, sampling: &mut Sampling) {
    match stage {
        Stage::Penalties => sampling.penalty_window = 0,
        Stage::TopK => sampling.top_k = 0,
        Stage::TopP => sampling.top_p = 1.0,
        Stage::MinP => sampling.min_p = 0.0,
        Stage::Temperature => sampling.temperature = 1.0,
    }
}
