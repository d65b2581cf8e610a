//! Reading a request, as far as that needs no model.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::bias::{self, Bias};
pub(crate) use crate::fields::Fields;
use crate::messages::Conversation;
use crate::raw::infill::Infill;
use crate::raw::prompts::{self, Part};
use crate::refusal::{Refusal, Result};
use crate::samplers::Sampler;
use crate::{Defaults, apis, raw, samplers, unsupported};

const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
const MOST_LOGPROBS: usize = 100;

/// Whose request and reply a route speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    Chat,
    Text,
    /// llama-server's own `/completion`.
    Native,
    /// llama-server's `/infill`, which differs from that only in its prompt.
    Infill,
    /// Anthropic's `/v1/messages`.
    Messages,
    /// OpenAI's `/v1/responses`.
    Responses,
}

impl Dialect {
    /// Whether its prompt is no conversation.
    pub(crate) fn is_raw(self) -> bool {
        matches!(self, Self::Text | Self::Native | Self::Infill)
    }
}

pub(crate) enum Prompt {
    Conversation(Conversation),
    /// One prompt or more.
    Batch(Vec<Vec<Part>>),
    Infill(Infill),
}

pub(crate) struct Completion {
    pub(crate) dialect: Dialect,
    pub(crate) fields: Fields,
    pub(crate) prompt: Prompt,
    pub(crate) raw: raw::Options,
    pub(crate) stream: bool,
    pub(crate) stops: Vec<String>,
    pub(crate) biases: Vec<Bias>,
    /// Whether its `samplers` has `infill`.
    pub(crate) filters_for_infill: bool,
    /// How many of the likeliest tokens to report beside each chosen one.
    pub(crate) logprobs: Option<usize>,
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
        apis::translate(&mut fields, dialect)?;
        Self::from_translated(fields, dialect)
    }

    /// The same for fields that have been through [`apis::translate`].
    pub(crate) fn from_translated(mut fields: Fields, dialect: Dialect) -> Result<Self> {
        unsupported::refuse(&fields, dialect)?;
        let raw = raw::Options::of(&fields, dialect)?;
        let prompt = match dialect {
            Dialect::Chat | Dialect::Messages | Dialect::Responses => {
                Prompt::Conversation(Conversation::new(&mut fields)?)
            }
            Dialect::Text | Dialect::Native => Prompt::Batch(prompts::read(&fields, raw.copies)?),
            Dialect::Infill => Prompt::Infill(Infill::new(&fields)?),
        };
        // These may be large, and the prompt has its own copy.
        for name in ["prompt", "messages", "tools", "input_prefix", "input_suffix", "input_extra"] {
            fields.remove(name);
        }
        let stops: Vec<Option<String>> = one_or_more(&fields, "stop")?;
        let stops: Vec<String> = stops.into_iter().flatten().filter(|stop| !stop.is_empty()).collect();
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
        let stream = fields.get("stream")?.unwrap_or(false);
        let biases = bias::read(&fields)?;
        let filters_for_infill = samplers::chain(&fields)?.is_some_and(|chain| chain.contains(&Sampler::Infill));
        // So that a bad value is refused before it has waited in the queue.
        overrule(&fields, &mut Defaults::default())?;
        Ok(Self { dialect, fields, prompt, raw, stream, stops, biases, filters_for_infill, logprobs })
    }

    /// The model's defaults, overruled by the request. Its biases are not among them, since a text needs the tokenizer.
    pub(crate) fn settings(&self, defaults: &Defaults) -> Result<Defaults> {
        let mut settings = defaults.clone();
        overrule(&self.fields, &mut settings)?;
        samplers::leave_out_beside_infill(&self.fields, &mut settings.sampling)?;
        samplers::check(&self.fields, &settings.sampling)?;
        Ok(settings)
    }
}

fn overrule(fields: &Fields, settings: &mut Defaults) -> Result<()> {
    let sampling = &mut settings.sampling;
    for (names, range, value) in [
        (&["temperature"][..], 0.0..=100.0, &mut sampling.temperature),
        (&["top_p"], 0.0..=1.0, &mut sampling.top_p),
        (&["min_p"], -1.0..=1.0, &mut sampling.min_p),
        (&["repeat_penalty", "repetition_penalty"], 0.01..=100.0, &mut sampling.repeat_penalty),
        (&["presence_penalty"], -100.0..=100.0, &mut sampling.presence_penalty),
        (&["frequency_penalty"], -100.0..=100.0, &mut sampling.frequency_penalty),
    ] {
        *value = fields.within(names, range)?.unwrap_or(*value);
    }
    // A negative number turns min-p and top-k off, and lifts the limit of the counts after them.
    sampling.min_p = sampling.min_p.max(0.0);
    if let Some(count) = fields.get::<i64>("top_k")? {
        sampling.top_k = usize::try_from(count).unwrap_or(0);
    }
    if let Some(count) = fields.within(&["repeat_last_n"], -1..=i64::MAX)? {
        sampling.penalty_window = usize::try_from(count).unwrap_or(usize::MAX);
    }
    if let Some(count) = fields.within(&["n_predict", "max_completion_tokens", "max_tokens"], -1..=i64::MAX)? {
        settings.most_tokens = usize::try_from(count).ok();
    }
    if let Some(seed) = fields.get::<i128>("seed")? {
        let asks_for_any = seed == -1 || seed == i128::from(u32::MAX);
        settings.seed = (!asks_for_any).then_some(seed as u64);
    }
    settings.ignore_eos = fields.get("ignore_eos")?.unwrap_or(settings.ignore_eos);
    settings.reuses_prompt = fields.get("cache_prompt")?.or(settings.reuses_prompt);
    Ok(())
}
