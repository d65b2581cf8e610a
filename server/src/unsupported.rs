//! Fields of OpenAI's and llama-server's that are not supported: refused by name, unless the value changes nothing.
//!
//! Clients send every setting that they have, most of them switched off. What switches each off is from llama.cpp's
//! `tools/server/server-schema.cpp` and `src/llama-sampler.cpp`. Fields that only tune one of these, such as
//! `mirostat_tau`, need no entry.

use serde_json::{Value, json};

use crate::constraint::AskedForm;
use crate::fields::Fields;
use crate::raw;
use crate::refusal::{Refusal, Result};
use crate::request::Dialect;
use crate::samplers::{self, Sampler};

/// The values at which a field changes nothing. Except for `Negative`, that includes `0`, `false`, `""` and `[]`.
#[derive(Clone, Copy)]
enum Off {
    Blank,
    AtMost(f64),
    AtLeast(f64),
    Negative,
    OneOf(&'static [&'static str]),
    /// Those that a function accepts, and how to say so.
    When(fn(&Value, &Fields) -> bool, &'static str),
}

/// Some routes [honour](raw::honours) a few of these.
const FIELDS: &[(&str, Off)] = &[
    ("n", Off::When(|count, _| *count == 1, "1")),
    ("n_cmpl", Off::When(|count, _| *count == 1, "1")),
    ("best_of", Off::When(|count, _| *count == 1, "1")),
    ("echo", Off::Blank),
    ("suffix", Off::Blank),
    ("functions", Off::Blank),
    ("function_call", Off::OneOf(&["auto", "none"])),
    ("modalities", Off::When(|kinds, _| *kinds == json!(["text"]), r#"["text"]"#)),
    ("web_search_options", Off::Blank),
    ("response_fields", Off::Blank),
    ("t_max_predict_ms", Off::AtMost(0.0)),
    ("n_indent", Off::AtMost(0.0)),
    ("min_tokens", Off::AtMost(0.0)),
    ("reasoning_budget", Off::Negative),
    ("thinking_budget_tokens", Off::AtMost(0.0)),
    ("reasoning_format", Off::OneOf(&["auto", "deepseek", "none"])),
    ("mirostat", Off::AtMost(0.0)),
    ("tfs_z", Off::AtLeast(1.0)),
    ("top_a", Off::AtMost(0.0)),
    ("post_sampling_probs", Off::When(|_, fields| !asks_for_probabilities(fields), "false")),
    ("lora", Off::When(adapters_are_off, "an empty list, or with scales of 0")),
];

/// These belong to a sampler, and so change nothing either if the request's `samplers` leaves that out.
const SAMPLER_FIELDS: &[(&str, Sampler, Off)] = &[
    ("typical_p", Sampler::Typical, Off::AtLeast(1.0)),
    ("top_n_sigma", Sampler::TopNSigma, Off::AtMost(0.0)),
    ("dynatemp_range", Sampler::Temperature, Off::AtMost(0.0)),
    ("adaptive_target", Sampler::Adaptive, Off::AtMost(0.0)),
    ("dry_multiplier", Sampler::Dry, Off::When(|_, fields| number(fields, "dry_penalty_last_n") == Some(0.0), "0")),
    ("xtc_probability", Sampler::Xtc, Off::When(xtc_is_off, "0")),
];

fn number(fields: &Fields, name: &str) -> Option<f64> {
    fields.raw(name)?.as_f64()
}

pub(crate) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => !flag,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(_) => false,
    }
}

fn asks_for_probabilities(fields: &Fields) -> bool {
    fields.raw("logprobs").is_some_and(|wanted| *wanted != false) || number(fields, "n_probs") > Some(0.0)
}

fn adapters_are_off(adapters: &Value, _: &Fields) -> bool {
    let is_off = |adapter: &Value| adapter.is_object() && is_blank(&adapter["scale"]);
    adapters.as_array().is_some_and(|adapters| adapters.iter().all(is_off))
}

/// XTC acts only when two tokens are above its threshold, which no two can be above a half.
fn xtc_is_off(probability: &Value, fields: &Fields) -> bool {
    probability.as_f64().is_some_and(|probability| probability < 0.0) || number(fields, "xtc_threshold") > Some(0.5)
}

impl Off {
    fn includes(self, value: &Value, fields: &Fields) -> bool {
        let number = value.as_f64();
        match self {
            Self::Negative => number.is_some_and(|number| number < 0.0),
            _ if is_blank(value) => true,
            Self::Blank => false,
            Self::AtMost(most) => number.is_some_and(|number| number <= most),
            Self::AtLeast(least) => number.is_some_and(|number| number >= least),
            Self::OneOf(words) => words.iter().any(|word| value == word),
            Self::When(is_off, _) => is_off(value, fields),
        }
    }

    fn require(self, name: &str, fields: &Fields) -> Result<()> {
        if fields.raw(name).is_none_or(|value| self.includes(value, fields)) {
            return Ok(());
        }
        let allowed = match self {
            Self::Blank => return Err(Refusal::field(name, "it is not supported; leave it out")),
            Self::AtMost(most) => format!("{most} or less"),
            Self::AtLeast(least) => format!("{least} or more"),
            Self::Negative => "-1".into(),
            Self::OneOf(words) => format!("\"{}\"", words.join("\" or \"")),
            Self::When(_, allowed) => allowed.into(),
        };
        Err(Refusal::field(name, format!("it is not supported, except as {allowed}")))
    }
}

/// Refuses the first field that asks for something that is not supported.
pub(crate) fn refuse(fields: &Fields, dialect: Dialect) -> Result<()> {
    fields.refuse_media()?;
    for (name, off) in FIELDS {
        if !raw::honours(dialect, name) {
            off.require(name, fields)?;
        }
    }
    let chain = samplers::chain(fields)?;
    if !dialect.is_raw() && chain.as_ref().is_some_and(|chain| chain.contains(&Sampler::Infill)) {
        return Err(Refusal::field("samplers", "`infill` is not supported in a conversation; leave it out"));
    }
    for (name, sampler, off) in SAMPLER_FIELDS {
        if chain.as_ref().is_none_or(|chain| chain.contains(sampler)) {
            off.require(name, fields)?;
        }
    }
    // So that a schema or a grammar that cannot be enforced is refused before it has waited in the queue.
    AskedForm::of(fields).map(drop)
}
