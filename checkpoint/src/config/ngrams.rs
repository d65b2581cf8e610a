//! The settings of n-gram embeddings, which files call PLE (per-layer embeddings).

use super::Parsed;
use super::settings::Settings;
use crate::gguf::Value;

/// A layer that looks the latest few tokens up in a table. Each length of n-gram, from 2 up, has several *heads*, and
/// each head hashes the n-gram into a range of rows of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ngrams {
    /// The layer, counted from 0.
    pub layer: usize,
    /// The tokens in the longest n-gram, at most [`LONGEST`](Self::LONGEST).
    pub longest: usize,
    /// The heads for each length.
    pub heads_per_length: usize,
    /// The taps of the layer's convolution, which lie `longest` tokens apart.
    pub taps: usize,
    /// The token after which n-grams start anew, and which stands for all that came before it.
    pub boundary_token: u32,
    /// The hash's constants. Safetensors have them as tensors, and not here.
    pub hash: Option<NgramHash>,
}

/// The constants that turn an n-gram into a row for each head.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NgramHash {
    /// A factor for each token of an n-gram, the latest first.
    pub multipliers: Vec<u64>,
    /// Each head's first row.
    pub first_rows: Vec<u64>,
    /// Each head's number of rows.
    pub row_counts: Vec<u64>,
}

impl NgramHash {
    /// Gathers the constants.
    pub fn new(multipliers: Vec<u64>, first_rows: Vec<u64>, row_counts: Vec<u64>) -> Self {
        Self { multipliers, first_rows, row_counts }
    }

    fn read(settings: &Settings) -> Parsed<Self> {
        let list = |key| settings.required_list((key, &[]), Value::integer);
        Ok(Self::new(list("ple.layer_multipliers")?, list("ple.head_offsets")?, list("ple.head_vocab_sizes")?))
    }
}

impl Ngrams {
    /// The most tokens in an n-gram.
    pub const LONGEST: usize = 8;

    /// The heads of all lengths.
    pub fn heads(&self) -> usize {
        (self.longest - 1) * self.heads_per_length
    }

    pub(super) fn read(settings: &Settings, layers: usize) -> Parsed<Option<Self>> {
        const MOST_TAPS: usize = 8;
        const MOST_HEADS_PER_LENGTH: usize = 256;
        let key = if settings.is_gguf() { "ple.layers" } else { "ple_layer_ids" };
        let first = u64::from(!settings.is_gguf());
        let listed = settings.list(("ple.layers", &["ple_layer_ids"]), Value::integer)?.unwrap_or_default();
        let layer = match listed[..] {
            [] => return Ok(None),
            [layer] if (first..first + layers as u64).contains(&layer) => (layer - first) as usize,
            _ => return Err(format!("{key} is {listed:?}, and only one of the model's {layers} layers is supported")),
        };

        // Of several end tokens, the first counts.
        let token = |value: &Value| u32::try_from(value.integer()?).ok();
        let end_tokens = settings.required_list(("ple.eos_token_id", &["eos_token_id"]), token)?;
        let heads_per_length = ("ple.heads_per_ngram", &["heads_per_ngram"][..]);
        Ok(Some(Self {
            layer,
            longest: settings.size_within(("ple.ngram_size", &["ngram_size"]), 2..=Self::LONGEST)?,
            heads_per_length: settings.size_within(heads_per_length, 1..=MOST_HEADS_PER_LENGTH)?,
            taps: settings.size_within(("ple.conv_kernel", &["ple_conv_kernel_size"]), 2..=MOST_TAPS)?,
            boundary_token: end_tokens[0],
            hash: settings.is_gguf().then(|| NgramHash::read(settings)).transpose()?,
        }))
    }
}
