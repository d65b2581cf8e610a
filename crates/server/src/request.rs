//! Reading a request, as far as that needs no model.

use std::ops::RangeInclusive;

use axum::http::StatusCode;
use hotseat_runner::Sampling;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Defaults;
use crate::messages::Conversation;
use crate::refusal::{Refusal, Result};

const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
const MOST_LOGPROBS: usize = 100;

/// Fields that would change the result and that are not supported, each with the values that change nothing.
const UNSUPPORTED: [(&str, &[&str]); 35] = [
    ("n", &["1"]),
    ("n_cmpl", &["1"]),
    ("best_of", &["1"]),
    ("echo", &[]),
    ("suffix", &[]),
    ("grammar", &[]),
    ("json_schema", &[]),
    ("response_format", &[r#"{"type":"text"}"#]),
    ("tool_choice", &[r#""auto""#, r#""none""#]),
    ("functions", &[]),
    ("function_call", &[r#""none""#]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("web_search_options", &[]),
    ("t_max_predict_ms", &["-1"]),
    ("n_indent", &[]),
    ("response_fields", &[]),
    ("adaptive_target", &["-1"]),
    ("reasoning_budget", &["-1"]),
    ("thinking_budget_tokens", &["-1"]),
    ("reasoning_format", &[r#""auto""#, r#""deepseek""#]),
    ("typical_p", &["1"]),
    ("tfs_z", &["1"]),
    ("top_a", &[]),
    ("top_n_sigma", &["-1"]),
    ("mirostat", &[]),
    ("dry_multiplier", &[]),
    ("xtc_probability", &[]),
    ("dynatemp_range", &[]),
    ("min_keep", &["1"]),
    ("min_tokens", &[]),
    ("samplers", &[r#"["penalties","dry","top_n_sigma","top_k","typ_p","top_p","min_p","xtc","temperature"]"#]),
    ("post_sampling_probs", &[]),
    ("lora", &[]),
    ("image_data", &[]),
];

/// Whose request and reply a route speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    Chat,
    Text,
    /// llama-server's own `/completion`.
    Native,
}

pub(crate) struct Fields(Map<String, Value>);

impl Fields {
    pub(crate) fn parse(body: &[u8]) -> Result<Self> {
        let malformed =
            |error| Refusal::new(StatusCode::BAD_REQUEST, format!("the body is not a valid JSON object: {error}"));
        serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)).map(Self).map_err(malformed)
    }

    pub(crate) fn raw(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.raw(name).map(|value| T::deserialize(value).map_err(|error| Refusal::field(name, error))).transpose()
    }

    pub(crate) fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| Refusal::field(name, "it is required"))
    }

    /// The first of a field's names that is present.
    fn within<T: DeserializeOwned + PartialOrd + std::fmt::Display>(
        &self,
        names: &[&str],
        range: RangeInclusive<T>,
    ) -> Result<Option<T>> {
        let Some(name) = names.iter().find(|name| self.raw(name).is_some()) else { return Ok(None) };
        let outside = || Refusal::field(name, format!("it must be from {} to {}", range.start(), range.end()));
        self.get(name)?.filter(|value| range.contains(value)).map(Some).ok_or_else(outside)
    }

    fn refuse_unsupported(&self) -> Result<()> {
        for (name, harmless) in UNSUPPORTED {
            let Some(value) = self.raw(name) else { continue };
            let text = value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string());
            let off = if name.contains("budget") { &[][..] } else { &["0", "false", "\"\"", "[]"] };
            if !off.iter().chain(harmless).any(|&known| known == text) {
                let only =
                    if harmless.is_empty() { String::new() } else { format!(", except as {}", harmless.join(" or ")) };
                return Err(Refusal::field(name, format!("it is not supported{only}")));
            }
        }
        Ok(())
    }

    /// OpenAI's object of ids, or llama-server's list of pairs, in which `false` bans a token.
    fn logit_bias(&self) -> Result<Vec<(u32, f32)>> {
        let amount = |bias: &Value| {
            if *bias == false {
                Some(f32::NEG_INFINITY)
            } else {
                bias.as_f64().map(|bias| bias.clamp(-1e9, 1e9) as f32)
            }
        };
        let biases = match self.raw("logit_bias") {
            None => Some(Vec::new()),
            Some(Value::Object(biases)) => biases.iter().map(|(id, bias)| id.parse().ok().zip(amount(bias))).collect(),
            Some(Value::Array(pairs)) => {
                pairs.iter().map(|pair| u32::try_from(pair[0].as_u64()?).ok().zip(amount(&pair[1]))).collect()
            }
            Some(_) => None,
        };
        biases.ok_or_else(|| Refusal::field("logit_bias", "it must pair token ids with numbers"))
    }
}

/// A piece of a prompt that is not a conversation.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a string, or a list of token ids and strings")]
pub(crate) enum Part {
    Text(String),
    Token(u32),
}

pub(crate) enum Prompt {
    Conversation(Conversation),
    Parts(Vec<Part>),
}

pub(crate) struct Completion {
    fields: Fields,
    pub(crate) prompt: Prompt,
    pub(crate) stream: bool,
    pub(crate) stops: Vec<String>,
    /// How many of the likeliest tokens to report beside each chosen one.
    pub(crate) logprobs: Option<usize>,
    pub(crate) reuses_prompt: bool,
}

/// Takes one value or a list of them.
fn one_or_more<T: DeserializeOwned>(fields: &Fields, name: &str) -> Result<Vec<T>> {
    if fields.raw(name).is_some_and(Value::is_array) {
        fields.require(name)
    } else {
        Ok(Vec::from_iter(fields.get(name)?))
    }
}

impl Completion {
    pub(crate) fn new(mut fields: Fields, dialect: Dialect) -> Result<Self> {
        fields.refuse_unsupported()?;
        if let Some(batch) = fields.0.get_mut("prompt").filter(|batch| batch[0].is_array() && batch.get(1).is_none()) {
            *batch = batch[0].take();
        }
        let prompt = match dialect {
            Dialect::Chat => Prompt::Conversation(Conversation::new(&fields)?),
            _ => Prompt::Parts(one_or_more(&fields, "prompt")?),
        };
        if let Prompt::Parts(parts) = &prompt
            && (parts.is_empty() || parts.len() > 1 && parts.iter().all(|part| matches!(part, Part::Text(_))))
        {
            return Err(Refusal::field("prompt", "one prompt is required, and a batch of them is not supported"));
        }
        let stops: Vec<String> =
            one_or_more(&fields, "stop")?.into_iter().filter(|stop: &String| !stop.is_empty()).collect();
        if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
            return Err(Refusal::field(
                "stop",
                format!("there may be {MOST_STOPS} strings of {LONGEST_STOP} bytes at most"),
            ));
        }
        let logprobs = match fields.raw("logprobs") {
            Some(&Value::Bool(wanted)) => {
                wanted.then_some(fields.within(&["top_logprobs"], 0..=MOST_LOGPROBS)?.unwrap_or(0))
            }
            Some(_) => fields.within(&["logprobs"], 0..=MOST_LOGPROBS)?,
            None => fields.within(&["n_probs"], 0..=MOST_LOGPROBS)?.filter(|&count| count > 0),
        };
        let (stream, reuses_prompt) =
            (fields.get("stream")?.unwrap_or(false), fields.get("cache_prompt")?.unwrap_or(true));
        let completion = Self { fields, prompt, stream, stops, logprobs, reuses_prompt };
        // So that a bad value is refused before it has waited in the queue.
        completion.settings(&Defaults::default()).map(|_| completion)
    }

    /// The model's defaults, overruled by the request.
    pub(crate) fn settings(&self, defaults: &Defaults) -> Result<Defaults> {
        let (fields, mut settings) = (&self.fields, defaults.clone());
        let Sampling {
            temperature,
            top_k,
            top_p,
            min_p,
            repeat_penalty,
            presence_penalty,
            frequency_penalty,
            penalty_window,
            bias,
            ..
        } = &mut settings.sampling;
        for (names, range, value) in [
            (&["temperature"][..], 0.0..=100.0, temperature),
            (&["top_p"], 0.0..=1.0, top_p),
            (&["min_p"], 0.0..=1.0, min_p),
            (&["repeat_penalty", "repetition_penalty"], 0.01..=100.0, repeat_penalty),
            (&["presence_penalty"], -100.0..=100.0, presence_penalty),
            (&["frequency_penalty"], -100.0..=100.0, frequency_penalty),
        ] {
            *value = fields.within(names, range)?.unwrap_or(*value);
        }
        // For each of these, −1 is no limit.
        let count =
            |names| Ok::<_, Refusal>(fields.within(names, -1..=i64::MAX)?.map(|count| usize::try_from(count).ok()));
        *top_k = count(&["top_k"])?.map_or(*top_k, |count| count.unwrap_or(0));
        *penalty_window = count(&["repeat_last_n"])?.map_or(*penalty_window, |count| count.unwrap_or(usize::MAX));
        bias.extend(fields.logit_bias()?);
        settings.most_tokens =
            count(&["n_predict", "max_completion_tokens", "max_tokens"])?.unwrap_or(settings.most_tokens);
        settings.seed = fields
            .get::<i128>("seed")?
            .map_or(settings.seed, |seed| (seed != -1 && seed != u32::MAX.into()).then_some(seed as u64));
        settings.ignore_eos = fields.get("ignore_eos")?.unwrap_or(settings.ignore_eos);
        Ok(settings)
    }
}
