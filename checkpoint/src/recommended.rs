//! How a model's makers say that it should be sampled.

use std::ops::RangeInclusive;

use serde_json::Value as Json;

use crate::folder::GENERATION_CONFIG;
use crate::gguf::{Metadata, Value};
use crate::{Checkpoint, Result, Source};

/// The settings in a GGUF file's `general.sampling.*`, or in a folder's `generation_config.json`. A folder without
/// that file may have them in `config.json`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RecommendedSampling {
    /// 0 where the file turns sampling off.
    pub temperature: Option<f32>,
    /// 0 keeps all tokens.
    pub top_k: Option<usize>,
    /// From 0 to 1.
    pub top_p: Option<f32>,
    /// From 0 to 1.
    pub min_p: Option<f32>,
    /// What the logits of recent tokens are divided by.
    pub repeat_penalty: Option<f32>,
    /// The tokens that count as recent; -1 for all.
    pub repeat_last_n: Option<i64>,
    /// Tokens that must never be chosen, such as those that stand for a picture. In GGUF they are
    /// `tokenizer.ggml.suppress_tokens`.
    pub suppressed_tokens: Vec<u32>,
    /// Each setting that is out of range, or that turns on another sampler, as `name = value`.
    pub unused: Vec<String>,
}

impl Checkpoint {
    /// How its files say that it should be sampled.
    pub fn recommended_sampling(&self) -> Result<RecommendedSampling> {
        Ok(match &self.source {
            Source::Gguf(metadata) => RecommendedSampling::from_gguf(metadata),
            Source::Folder(folder) => match folder.json(GENERATION_CONFIG)? {
                Some(config) => RecommendedSampling::from_json(&config),
                None => RecommendedSampling::from_model_config(&folder.config()?.unwrap_or_default()),
            },
        })
    }
}

impl RecommendedSampling {
    /// The keys are those of llama.cpp's `src/llama-arch.cpp`.
    fn from_gguf(metadata: &Metadata) -> Self {
        let mut sampling = Self::default();
        for (key, value) in &metadata.0 {
            if let Some(name) = key.strip_prefix("general.sampling.") {
                // A 32-bit float that was widened would print as 0.949999988.
                let shown =
                    if let Value::Float(number) = value { (*number as f32).to_string() } else { value.to_string() };
                sampling.take(name, value.float(), &shown);
            }
        }
        let suppressed = metadata.array("tokenizer.ggml.suppress_tokens").unwrap_or_default();
        sampling.suppressed_tokens = token_ids(suppressed.iter().filter_map(Value::integer));
        sampling.unused.sort();
        sampling
    }

    /// The keys are those of transformers' `GenerationConfig`.
    fn from_json(config: &Json) -> Self {
        let mut sampling = Self::default();
        for (name, value) in config.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            sampling.take(name, value.as_f64(), &value.to_string());
        }
        let suppressed = config["suppress_tokens"].as_array().into_iter().flatten();
        sampling.suppressed_tokens = token_ids(suppressed.filter_map(Json::as_u64));
        if config["do_sample"] == false {
            sampling.temperature = Some(0.0);
        }
        sampling
    }

    /// As in `GenerationConfig.from_model_config`, the language model's own settings fill in for the outer ones.
    fn from_model_config(config: &Json) -> Self {
        let layers = [&config["text_config"], config].into_iter().filter_map(Json::as_object);
        let settings = layers.flatten().filter(|(_, value)| !value.is_null());
        Self::from_json(&settings.map(|(name, value)| (name.clone(), value.clone())).collect())
    }

    /// Notes one setting, under either format's name for it. `number` is `None` if its value is no number.
    fn take(&mut self, name: &str, number: Option<f64>, shown: &str) {
        let within = |range: RangeInclusive<f64>| number.filter(|number| range.contains(number));
        let float = |range| within(range).map(|number| number as f32);
        let is_usable = match name {
            "temp" | "temperature" => keep(&mut self.temperature, float(0.0..=100.0)),
            "top_k" => keep(&mut self.top_k, within(-1.0..=1e9).map(|count| count.max(0.0) as usize)),
            "top_p" => keep(&mut self.top_p, float(0.0..=1.0)),
            "min_p" => keep(&mut self.min_p, float(0.0..=1.0)),
            "penalty_repeat" | "repetition_penalty" => keep(&mut self.repeat_penalty, float(0.01..=100.0)),
            "penalty_last_n" => keep(&mut self.repeat_last_n, within(-1.0..=1e9).map(|tokens| tokens as i64)),
            "mirostat" | "xtc_probability" | "no_repeat_ngram_size" => number == Some(0.0),
            "typical_p" => number == Some(1.0),
            "sequence" => false,
            "stop_strings" | "bad_words_ids" | "sequence_bias" => shown == "[]",
            // The rest are token ids, lengths, and the parameters of samplers that one of the above turns on.
            _ => true,
        };
        if !is_usable {
            self.unused.push(format!("{name} = {shown}"));
        }
    }
}

/// A number that is too large for an id names no token, and so can be left out.
fn token_ids(numbers: impl Iterator<Item = u64>) -> Vec<u32> {
    numbers.filter_map(|number| number.try_into().ok()).collect()
}

/// Stores a value, and tells whether there was one.
fn keep<T>(field: &mut Option<T>, value: Option<T>) -> bool {
    *field = value;
    field.is_some()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_formats_say_the_same_and_name_what_cannot_be_used() {
        let keys = [
            ("temp", Value::Float(0.6)),
            ("top_k", Value::Integer(20)),
            ("top_p", Value::Float(9.5)),
            ("penalty_repeat", Value::Float(1.05)),
            ("mirostat", Value::Integer(0)),
        ];
        let mut metadata =
            Metadata(keys.into_iter().map(|(key, value)| (format!("general.sampling.{key}"), value)).collect());
        let suppressed = Value::Array([7, 9].map(Value::Integer).into());
        metadata.0.insert("tokenizer.ggml.suppress_tokens".into(), suppressed);
        let config = json!({
            "do_sample": true, "eos_token_id": [1, 2], "min_p": null, "suppress_tokens": [7, 9],
            "temperature": 0.6, "top_k": 20, "top_p": 9.5, "repetition_penalty": 1.05,
        });
        let expected = RecommendedSampling {
            temperature: Some(0.6),
            top_k: Some(20),
            repeat_penalty: Some(1.05),
            suppressed_tokens: vec![7, 9],
            unused: vec!["top_p = 9.5".into()],
            ..Default::default()
        };
        assert_eq!(RecommendedSampling::from_gguf(&metadata), expected);
        assert_eq!(RecommendedSampling::from_json(&config), expected);
    }

    #[test]
    fn the_model_s_own_configuration_stands_in() {
        let config =
            json!({"top_p": 0.5, "top_k": null, "text_config": {"top_p": 0.9, "top_k": 7, "stop_strings": ["Q:"]}});
        let sampling = RecommendedSampling::from_model_config(&config);
        assert_eq!(sampling.top_p, Some(0.5));
        assert_eq!(sampling.top_k, Some(7));
        assert_eq!(sampling.unused, [r#"stop_strings = ["Q:"]"#]);
    }

    #[test]
    fn a_model_that_does_not_sample_is_greedy() {
        let config = json!({"do_sample": false, "temperature": 0.7});
        assert_eq!(RecommendedSampling::from_json(&config).temperature, Some(0.0));
    }
}
