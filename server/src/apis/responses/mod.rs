//! A request of OpenAI's Responses API. Its fields are those of `types/responses/response_create_params.py` in OpenAI's
//! Python SDK 3.77.

mod input;
mod tools;

use serde_json::{Value, json};

use self::tools::Offer;
pub(crate) use self::tools::{CUSTOM_INPUT, Callee, Callees, Kind};
use super::node::Node;
use super::{refuse_fields, response_format, set_template_switch};
use crate::fields::Fields;
use crate::refusal::Result;

/// The chat route's name for each field that a translation makes, and this API's.
pub(super) const OWN_NAMES: &[(&str, &str)] = &[
    ("messages", "input"),
    ("tools", "tools"),
    ("tool_choice", "tool_choice"),
    ("max_completion_tokens", "max_output_tokens"),
    ("response_format", "text.format"),
];

const NOT_STORED: &str = "no responses are stored; send the whole conversation in `input`";
const NO_LOGPROBS: &str = "this route gives no log-probabilities; use /v1/chat/completions";

const UNSUPPORTED: &[(&str, &str)] = &[
    ("previous_response_id", NOT_STORED),
    ("conversation", NOT_STORED),
    ("background", "no responses are stored; wait for the reply, or stream it"),
    ("prompt", "no prompts are stored; send the text in `instructions`"),
    ("context_management", "the server does not shorten conversations; let the client do that"),
    ("moderation", "the server has no model for it; leave it out"),
    ("top_logprobs", NO_LOGPROBS),
];

/// What a request says about its reply's form.
pub(crate) struct Wishes {
    /// The fields of the request that a response repeats. They are JSON text, which is smaller while the request waits.
    pub(crate) repeated: String,
    pub(crate) callees: Callees,
    /// Whether a thought goes in its item's `summary`, and not in its `content`.
    pub(crate) summarises: bool,
    /// Whether a thought's item is to have `encrypted_content`.
    pub(crate) wraps_thoughts: bool,
}

pub(super) fn translate(fields: &mut Fields) -> Result<Wishes> {
    refuse_fields(fields, UNSUPPORTED)?;
    let repeated = repeated_fields(fields).to_string();
    let wraps_thoughts = includes_thoughts(&Node::of(fields, "include"))?;

    let mut offer = Offer::default();
    offer.add_all(&Node::of(fields, "tools"))?;
    let input = Node::of(fields, "input");
    let messages = input::translate(&Node::of(fields, "instructions"), &input, &mut offer)?;
    let ends_in_finished_reply = input::ends_in_finished_reply(input.value);
    let tool_choice = offer.choose(&Node::of(fields, "tool_choice"))?;
    // `image` only tunes how images are read, and would be taken for one.
    for name in ["input", "instructions", "image"] {
        fields.remove(name);
    }
    fields.insert("messages", messages);
    fields.insert("tools", offer.tools.into_values().collect());
    fields.insert("tool_choice", tool_choice);
    if ends_in_finished_reply {
        fields.insert("continue_final_message", false.into());
    }

    if let Some(count) = fields.get::<u64>("max_output_tokens")? {
        fields.insert("max_completion_tokens", count.into());
    }
    if Node::of(fields, "prompt_cache_options").field("prewarm").is_set()? {
        fields.insert("max_completion_tokens", 0.into());
    }
    translate_text(fields)?;
    translate_reasoning_context(fields)?;
    let summarises = translate_reasoning(fields)?;
    Ok(Wishes { repeated, callees: offer.callees, summarises, wraps_thoughts })
}

fn repeated_fields(fields: &Fields) -> Value {
    let mut repeated = json!({
        "instructions": null,
        "max_output_tokens": null,
        "metadata": {},
        "parallel_tool_calls": true,
        "reasoning": null,
        "temperature": null,
        "text": {"format": {"type": "text"}},
        "tool_choice": "auto",
        "tools": [],
        "top_p": null,
    });
    for (name, value) in repeated.as_object_mut().into_iter().flatten() {
        if let Some(given) = fields.raw(name) {
            *value = given.clone();
        }
    }
    repeated
}

/// All else that can be included belongs to tools and images, which a response never has.
fn includes_thoughts(include: &Node) -> Result<bool> {
    let mut has_thoughts = false;
    for item in include.items()? {
        match item.text()? {
            "reasoning.encrypted_content" => has_thoughts = true,
            "message.output_text.logprobs" => return Err(item.refusal(NO_LOGPROBS)),
            _ => {}
        }
    }
    Ok(has_thoughts)
}

fn translate_text(fields: &mut Fields) -> Result<()> {
    let text = Node::of(fields, "text");
    text.optional_object()?;
    let format = text.field("format");
    if !format.is_absent() {
        fields.insert("response_format", response_format(&format)?);
    }
    Ok(())
}

/// Which earlier thoughts a model is shown is up to its template, so this sets the switch of those that have one. A
/// refusal for the others would shut out Codex, which asks for `all_turns` under most of the model names that it knows.
fn translate_reasoning_context(fields: &mut Fields) -> Result<()> {
    let context = Node::of(fields, "reasoning").field("context");
    let keeps_thoughts = match context.optional_text()? {
        None | Some("auto") => return Ok(()),
        Some("all_turns") => true,
        Some("current_turn") => false,
        Some(_) => return Err(context.mismatch("`auto`, `current_turn` or `all_turns`")),
    };
    // The first is Qwen's, from 3.6 on, and the second GLM's, from 4.7 on.
    set_template_switch(fields, "preserve_thinking", keeps_thoughts)?;
    set_template_switch(fields, "clear_thinking", !keeps_thoughts)
}

/// Returns whether a summary of the thought is asked for.
fn translate_reasoning(fields: &mut Fields) -> Result<bool> {
    let reasoning = Node::of(fields, "reasoning");
    reasoning.optional_object()?;
    let mode = reasoning.field("mode");
    if mode.optional_text()?.is_some_and(|mode| mode != "standard") {
        return Err(mode.refusal("it is not supported, except as `standard`; use `reasoning.effort`"));
    }
    let summarises = reasoning.field("summary").optional_text()?.is_some_and(|summary| summary != "none");
    if let Some(effort) = reasoning.field("effort").optional_text()? {
        fields.insert("reasoning_effort", effort.into());
    }
    Ok(summarises)
}
