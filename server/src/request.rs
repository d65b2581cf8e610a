//! Reading a request, as far as that needs no model.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Defaults;
pub(crate) use crate::fields::Fields;
use crate::messages::Conversation;
use crate::refusal::{Refusal, Result};
use crate::{apis, samplers, unsupported};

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
    /// Anthropic's `/v1/messages`.
    Messages,
    /// OpenAI's `/v1/responses`.
    Responses,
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
    pub(crate) fields: Fields,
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
        apis::translate(&mut fields, dialect)?;
        Self::from_translated(fields, dialect)
    }

    /// The same for fields that have been through [`apis::translate`].
    pub(crate) fn from_translated(mut fields: Fields, dialect: Dialect) -> Result<Self> {
        unsupported::refuse(&fields)?;
        // A batch of one list of ids is that list.
        if let Some(batch) = fields.raw_mut("prompt")
            && batch[0].is_array()
            && batch.get(1).is_none()
        {
            *batch = batch[0].take();
        }
        let prompt = match dialect {
            Dialect::Chat | Dialect::Messages | Dialect::Responses => {
                Prompt::Conversation(Conversation::new(&mut fields)?)
            }
            Dialect::Text | Dialect::Native => Prompt::Parts(one_or_more(&fields, "prompt")?),
        };
        // These may be large, and the prompt has its own copy.
        for name in ["prompt", "messages", "tools"] {
            fields.remove(name);
        }
        if let Prompt::Parts(parts) = &prompt
            && (parts.is_empty() || parts.len() > 1 && parts.iter().all(|part| matches!(part, Part::Text(_))))
        {
            return Err(Refusal::field("prompt", "one prompt is required, and a batch of them is not supported"));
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
        let reuses_prompt = fields.get("cache_prompt")?.unwrap_or(true);
        // So that a bad value is refused before it has waited in the queue.
        overrule(&fields, &mut Defaults::default())?;
        Ok(Self { fields, prompt, stream, stops, logprobs, reuses_prompt })
    }

    /// The model's defaults, overruled by the request.
    pub(crate) fn settings(&self, defaults: &Defaults) -> Result<Defaults> {
        let mut settings = defaults.clone();
        overrule(&self.fields, &mut settings)?;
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
    if let Some(biases) = fields.raw("logit_bias") {
        let malformed = || Refusal::field("logit_bias", "it must pair token ids with numbers");
        sampling.bias.extend(logit_bias(biases).ok_or_else(malformed)?);
    }
    if let Some(seed) = fields.get::<i128>("seed")? {
        let asks_for_any = seed == -1 || seed == i128::from(u32::MAX);
        settings.seed = (!asks_for_any).then_some(seed as u64);
    }
    settings.ignore_eos = fields.get("ignore_eos")?.unwrap_or(settings.ignore_eos);
    Ok(())
}

/// Reads OpenAI's object of ids, or llama-server's list of pairs, in which `false` bans a token.
fn logit_bias(biases: &Value) -> Option<Vec<(u32, f32)>> {
    let entry = |id: f64, bias: &Value| {
        let token = id as u32;
        let amount = if *bias == false { f32::NEG_INFINITY } else { bias.as_f64()?.clamp(-1e9, 1e9) as f32 };
        (f64::from(token) == id).then_some((token, amount))
    };
    match biases {
        Value::Object(biases) => biases.iter().map(|(id, bias)| entry(id.parse().ok()?, bias)).collect(),
        Value::Array(pairs) => pairs.iter().map(|pair| entry(pair[0].as_f64()?, &pair[1])).collect(),
        _ => None,
    }
}
