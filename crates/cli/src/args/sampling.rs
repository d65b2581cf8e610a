//! The options that shape a reply.

use hotseat_runner::Sampling;

use super::number;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Reply")]
pub(crate) struct SamplingArgs {
    /// The most tokens in a reply; -1 for no limit
    #[arg(short, long, alias = "predict", value_name = "N", value_parser = -2..)]
    pub(crate) n_predict: Option<i64>,
    /// The temperature; 0 always takes the likeliest token
    #[arg(long, alias = "temperature", default_value = "0.8", value_parser = |text: &str| number(text, 100f32))]
    temp: f32,
    /// Keep this many tokens; 0 keeps all
    #[arg(long, value_name = "N", default_value = "40")]
    top_k: usize,
    /// Keep the fewest tokens whose probabilities reach this
    #[arg(long, value_name = "P", default_value = "0.95", value_parser = |text: &str| number(text, 1f32))]
    top_p: f32,
    /// Keep tokens with at least this share of the likeliest's probability
    #[arg(long, value_name = "P", default_value = "0.05", value_parser = |text: &str| number(text, 1f32))]
    min_p: f32,
    /// Divide the logits of recent tokens by this
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = |text: &str| number(text, 100f32))]
    repeat_penalty: f32,
    /// Take this from the logits of recent tokens
    #[arg(long, value_name = "AMOUNT", default_value = "0", value_parser = |text: &str| number(text, 100f32))]
    presence_penalty: f32,
    /// The same for each time that one occurs
    #[arg(long, value_name = "AMOUNT", default_value = "0", value_parser = |text: &str| number(text, 100f32))]
    frequency_penalty: f32,
    /// The tokens that count as recent; -1 for all
    #[arg(long, value_name = "N", default_value = "64", value_parser = -1..)]
    repeat_last_n: i64,
    /// The seed; -1 for a random one
    #[arg(short, long, value_parser = -1..)]
    pub(crate) seed: Option<i64>,
    /// Never end a reply before its limit
    #[arg(long)]
    pub(crate) ignore_eos: bool,
}

impl SamplingArgs {
    pub(crate) fn sampling(&self) -> Sampling {
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) =
            (self.temp, self.top_k, self.top_p, self.min_p);
        (sampling.presence_penalty, sampling.frequency_penalty) = (self.presence_penalty, self.frequency_penalty);
        (sampling.repeat_penalty, sampling.penalty_window) =
            (self.repeat_penalty.max(0.01), self.repeat_last_n.try_into().unwrap_or(usize::MAX));
        sampling
    }

    pub(crate) fn seed(&self) -> Option<u64> {
        self.seed?.try_into().ok()
    }

    pub(crate) fn most_tokens(&self) -> Option<usize> {
        self.n_predict?.try_into().ok()
    }
}
