//! From a request to the runner's terms: prompts' tokens, samplers and the rules of the replies. It needs no engine.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use hotseat_runner::constraint::Constraint;
use hotseat_runner::reply::Rules;
use hotseat_runner::{Sampler, Sampling};
use serde_json::Value;

use crate::boundaries::{self, Boundaries};
use crate::raw::offsets::PromptText;
use crate::raw::prompts::{self, Part};
use crate::refusal::{Refusal, Result};
use crate::request::{Completion, Dialect, Prompt};
use crate::status::Status;
use crate::{Defaults, Text, bias, constraint, raw};

/// The most tokens in the prompts of all of a request's replies, unless the context has more. With `echo` each of a
/// token's alternatives counts too, since the response is built in memory.
const MOST_PROMPT_TOKENS: usize = 1 << 21;
/// The most log-probabilities that the replies to one request may come to, if there are several and they are not
/// streamed. Each takes over a kilobyte until the response is sent.
const MOST_HELD_LOGPROBS: usize = 1 << 20;

/// All that is left of a request once it is prepared. Its parsed body, which may be very large, is gone.
pub(crate) struct Prepared {
    pub(crate) prompts: Vec<PreparedPrompt>,
    pub(crate) samplers: Samplers,
    pub(crate) rules: Rules,
    pub(crate) raw: raw::Options,
    pub(crate) reuses_prompt: bool,
    pub(crate) is_stream: bool,
    /// If the request asks for log-probabilities, of how many of the likeliest tokens.
    pub(crate) top_logprobs: Option<usize>,
    /// The settings that apply, if the response repeats them.
    pub(crate) generation_settings: Option<Value>,
}

impl Prepared {
    /// Whether a reply has this token written out even if it is special.
    pub(crate) fn shows(&self, token: u32) -> bool {
        self.rules.shows_special || self.rules.preserved.contains(&token)
    }
}

#[derive(Default)]
pub(crate) struct PreparedPrompt {
    pub(crate) ids: Vec<u32>,
    pub(crate) boundaries: Boundaries,
    /// Present if the response shows the prompt, or counts offsets from its start.
    pub(crate) text: Option<PromptText>,
    /// Whether some was left out for lack of context.
    pub(crate) is_truncated: bool,
}

/// Makes a sampler for each reply.
pub(crate) struct Samplers {
    model: Arc<Text>,
    sampling: Sampling,
    seed: Option<u64>,
    constraint: Option<Constraint>,
    /// Present if the request's `samplers` has `infill`.
    token_texts: Option<Arc<[Vec<u8>]>>,
}

impl Samplers {
    /// `copy` counts the replies to one prompt. The first has the request's own seed, so a prompt gets the same reply in
    /// a batch as alone.
    pub(crate) fn make(&self, copy: usize) -> Sampler {
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        let mut sampler = Sampler::new(self.sampling.clone(), seed.wrapping_add(copy as u64));
        if let Some(constraint) = &self.constraint {
            sampler.constrain(constraint.clone());
        }
        if let Some(texts) = &self.token_texts {
            sampler.filter_for_infill(Arc::clone(texts), self.model.tokenizer.end_tokens());
        }
        sampler
    }
}

/// Refuses a request that this model cannot answer, before any of its prompts is begun.
pub(crate) fn prepare(model: &Status, request: Completion) -> Result<Prepared> {
    let text = &model.text;
    let settings = request.settings(&text.defaults)?;
    let mut rules = rules(&request, &settings, text);

    let constraint;
    let prompts = match &request.prompt {
        Prompt::Batch(batch) => {
            constraint = constraint::of_completion(&request.fields, text)?;
            encode_batch(batch, &request, model)?
        }
        Prompt::Infill(infill) => {
            constraint = constraint::of_completion(&request.fields, text)?;
            let prompt = infill.encode(&text.tokenizer, &text.defaults, model.context)?;
            let shown = Some(PromptText::spelt(&prompt.ids, &text.tokenizer));
            vec![PreparedPrompt {
                ids: prompt.ids,
                text: shown,
                is_truncated: prompt.is_truncated,
                ..Default::default()
            }]
        }
        Prompt::Conversation(conversation) => {
            let prompt = conversation.encode(text, model.context)?;
            let turn = conversation.turn(&prompt.text, &text.defaults);
            constraint = constraint::of_chat(&request.fields, text, conversation.reply(&prompt.text, &turn, text)?)?;
            rules.turn = Some(turn);
            let boundaries = boundaries::find(conversation.messages(), &prompt, &text.tokenizer);
            vec![PreparedPrompt { ids: prompt.ids, boundaries, ..Default::default() }]
        }
    };
    check_held_logprobs(&request, &prompts, rules.most_tokens, model.context)?;

    let repeats_settings = matches!(request.dialect, Dialect::Native | Dialect::Infill);
    Ok(Prepared {
        prompts,
        generation_settings: repeats_settings.then(|| generation_settings(&settings, &rules, model.context)),
        reuses_prompt: settings.reuses_prompt.unwrap_or(true),
        samplers: samplers(&request, settings, constraint, model)?,
        rules,
        raw: request.raw,
        is_stream: request.stream,
        top_logprobs: request.logprobs,
    })
}

/// Refuses replies that could fill the memory if each ran to `most_tokens`, or to the end of the context.
fn check_held_logprobs(
    request: &Completion,
    prompts: &[PreparedPrompt],
    most_tokens: Option<usize>,
    context: usize,
) -> Result<()> {
    let Some(alternatives) = request.logprobs else { return Ok(()) };
    let replies = prompts.len() * request.raw.copies;
    if request.stream || replies == 1 {
        return Ok(());
    }
    let shortest_prompt = prompts.iter().map(|prompt| prompt.ids.len()).min().unwrap_or(0);
    // A reply's last token takes no context.
    let room = (context + 1).saturating_sub(shortest_prompt);
    let longest_reply = most_tokens.unwrap_or(room).min(room);
    let allowed_tokens = MOST_HELD_LOGPROBS / replies / (1 + alternatives);
    if longest_reply > allowed_tokens {
        let problem = format!(
            "with this `logprobs`, each of {replies} replies may have {allowed_tokens} tokens; set it to that or less, \
             ask for fewer replies at once, or use `stream`"
        );
        return Err(Refusal::field("max_tokens", problem));
    }
    Ok(())
}

fn rules(request: &Completion, settings: &Defaults, text: &Text) -> Rules {
    let mut rules = Rules::default();
    rules.most_tokens = settings.most_tokens;
    rules.stops = if request.stops.is_empty() { settings.stops.clone() } else { request.stops.clone() };
    rules.stops.retain(|stop| !stop.is_empty());
    if request.dialect.is_raw() {
        rules.shows_special = settings.shows_special;
        rules.preserved = request.raw.preserved_tokens(&text.tokenizer);
    } else {
        rules.stops_skip_thoughts = true;
    }
    rules
}

fn generation_settings(settings: &Defaults, rules: &Rules, context: usize) -> Value {
    let mut report = settings.report();
    report["stop"] = rules.stops.clone().into();
    report["n_ctx"] = context.into();
    report
}

fn samplers(
    request: &Completion,
    settings: Defaults,
    constraint: Option<Constraint>,
    model: &Status,
) -> Result<Samplers> {
    let text = &model.text;
    let mut sampling = settings.sampling;
    sampling.bias.extend(bias::by_token(&request.biases, &text.tokenizer)?);
    if let Some((token, _)) = sampling.bias.iter().find(|(token, _)| *token as usize >= model.vocabulary) {
        return Err(Refusal::field("logit_bias", format!("there is no token {token}")));
    }
    if settings.ignore_eos {
        sampling.banned.extend(text.tokenizer.end_tokens());
    }
    let all_texts = || (0..model.vocabulary as u32).map(|token| text.tokenizer.bytes(token)).collect();
    let token_texts = request.filters_for_infill.then(|| Arc::clone(text.token_texts.get_or_init(all_texts)));
    Ok(Samplers { model: Arc::clone(text), sampling, seed: settings.seed, constraint, token_texts })
}

/// The tokens of each prompt of a raw route. One that is bad refuses them all.
pub(crate) fn encode_batch(batch: &[Vec<Part>], request: &Completion, model: &Status) -> Result<Vec<PreparedPrompt>> {
    let alternatives = if request.raw.echoes { request.logprobs.unwrap_or(0) } else { 0 };
    let most_tokens = MOST_PROMPT_TOKENS.max(model.context) / request.raw.copies / (1 + alternatives);
    let mut tokens = 0;
    let mut prompts = Vec::new();
    for (index, parts) in batch.iter().enumerate() {
        let prompt = encode_one(parts, request, model).map_err(|refusal| refusal.about_prompt(index, batch.len()))?;
        tokens += prompt.ids.len();
        if tokens > most_tokens {
            let problem = format!(
                "with this `n`, `echo` and `logprobs`, the prompts may have {most_tokens} tokens in all; send fewer at \
                 once, or lower those"
            );
            return Err(Refusal::field("prompt", problem));
        }
        prompts.push(prompt);
    }
    Ok(prompts)
}

fn encode_one(parts: &[Part], request: &Completion, model: &Status) -> Result<PreparedPrompt> {
    let tokenizer = &model.text.tokenizer;
    let ids = prompts::encode(parts, tokenizer, model.context)?;
    if ids.is_empty() {
        return Err(Refusal::field("prompt", "it is empty; give at least one token"));
    }
    if let Some(id) = ids.iter().find(|&&id| id as usize >= model.vocabulary) {
        return Err(Refusal::field(
            "prompt",
            format!("there is no token {id} in a vocabulary of {}", model.vocabulary),
        ));
    }
    let text = match (request.dialect, parts) {
        (Dialect::Text, _) if !request.raw.echoes && request.logprobs.is_none() => None,
        (Dialect::Text, [Part::Text(given)]) => Some(PromptText::given(given, &ids, tokenizer)),
        _ => Some(PromptText::spelt(&ids, tokenizer)),
    };
    Ok(PreparedPrompt { ids, text, ..Default::default() })
}
