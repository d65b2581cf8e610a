//! A request of Anthropic's Messages API. Its fields are those of `types/beta/message_create_params.py` in Anthropic's
//! Python SDK 2.25.

mod turns;

use serde_json::{Map, Value};

use super::node::Node;
use super::{OwnNames, chat_tool, forced_tool, refuse_fields, response_format, set_template_switch};
use crate::fields::Fields;
use crate::refusal::Result;

pub(super) fn own_names(wishes: &Wishes) -> OwnNames {
    vec![
        ("messages", "messages"),
        ("tools", "tools"),
        ("tool_choice", "tool_choice"),
        ("parallel_tool_calls", "tool_choice.disable_parallel_tool_use"),
        ("stop", "stop_sequences"),
        ("response_format", wishes.format_field),
    ]
}

const UNSUPPORTED: &[(&str, &str)] = &[
    ("mcp_servers", "the server calls no tools itself; let the client call them"),
    ("container", "the server runs no code; leave it out"),
    ("compaction", "the server does not shorten conversations; let the client do that"),
];

/// What a request says about its reply's form.
pub(crate) struct Wishes {
    /// Whether a thought is to be in its block's `signature` alone.
    pub(crate) omits_thoughts: bool,
    /// Which of its two names the reply's format has been given by.
    format_field: &'static str,
}

/// The tools on offer by their names, in the chat route's form.
type Tools = Map<String, Value>;

pub(super) fn translate(fields: &mut Fields) -> Result<Wishes> {
    refuse_fields(fields, UNSUPPORTED)?;
    refuse_thread(fields)?;
    refuse_resumption(&Node::of(fields, "resumption"))?;
    refuse_edits(&Node::of(fields, "context_management"))?;
    let effort = latest_effort(fields)?;

    let mut tools = Tools::new();
    for tool in Node::of(fields, "tools").items()? {
        add_tool(&mut tools, &tool)?;
    }
    let messages = turns::translate(&Node::of(fields, "system"), &Node::of(fields, "messages"), &mut tools)?;
    fields.remove("system");
    fields.insert("messages", messages);
    fields.insert("tools", tools.into_values().collect());

    if let Some(stops) = fields.get::<Vec<String>>("stop_sequences")? {
        fields.insert("stop", stops.into());
    }
    translate_tool_choice(fields)?;
    if let Some(effort) = effort {
        fields.insert("reasoning_effort", effort.into());
    }
    let format_field = translate_format(fields)?;
    let omits_thoughts = Node::of(fields, "thinking").field("display").optional_text()? == Some("omitted");
    translate_thinking(fields)?;
    Ok(Wishes { omits_thoughts, format_field })
}

/// The SDK's tool runner asks for a thread by default, and goes on without one if the error has this code
/// (`lib/threads/_thread_state.py`).
fn refuse_thread(fields: &Fields) -> Result<()> {
    refuse_fields(fields, &[("thread", "no messages are stored; send the whole conversation")])
        .map_err(|refusal| refusal.with_error_code("thread_unsupported_request"))
}

fn refuse_resumption(resumption: &Node) -> Result<()> {
    if resumption.is_absent() || resumption.kind()? == "disabled" {
        return Ok(());
    }
    Err(resumption
        .refusal("it is not supported, since no replies are stored; send the reply back to have it continued"))
}

/// Which old thoughts a model is shown is up to its template, so an edit that clears them changes nothing.
fn refuse_edits(context_management: &Node) -> Result<()> {
    for edit in context_management.field("edits").items()? {
        let kind = edit.kind()?;
        if !kind.starts_with("clear_thinking") {
            return Err(edit.refusal(format!("`{kind}` is not supported; let the client shorten the conversation")));
        }
    }
    Ok(())
}

/// A tool with `defer_loading` is offered at once, like any other.
fn add_tool(tools: &mut Tools, tool: &Node) -> Result<()> {
    tool.object()?;
    if let Some(kind) = tool.field("type").optional_text()?
        && kind != "custom"
    {
        return Err(tool.refusal(format!("`{kind}` is not supported; offer only tools that have an `input_schema`")));
    }
    let name = tool.field("name").text()?;
    let description = tool.field("description").optional_text()?;
    let schema = tool.field("input_schema").object()?;
    tools.insert(name.to_owned(), chat_tool(name, description, Some(schema), tool.field("strict").is_set()?));
    Ok(())
}

fn translate_tool_choice(fields: &mut Fields) -> Result<()> {
    let choice = Node::of(fields, "tool_choice");
    if choice.is_absent() {
        return Ok(());
    }
    let translated = match choice.kind()? {
        kind @ ("auto" | "none") => kind.into(),
        "any" => "required".into(),
        "tool" => forced_tool(choice.field("name").text()?),
        _ => return Err(choice.field("type").mismatch("`auto`, `any`, `tool` or `none`")),
    };
    if choice.field("disable_parallel_tool_use").is_set()? {
        fields.insert("parallel_tool_calls", false.into());
    }
    fields.insert("tool_choice", translated);
    Ok(())
}

/// A prompt has one level of effort. A system message's takes the place of the request's, and of any earlier message's.
fn latest_effort(fields: &Fields) -> Result<Option<String>> {
    let messages = Node::of(fields, "messages").items()?;
    let of_messages = messages.iter().map(|message| message.field("output_config"));
    let mut effort = None;
    for config in std::iter::once(Node::of(fields, "output_config")).chain(of_messages) {
        config.optional_object()?;
        let budget = config.field("task_budget");
        if !budget.is_absent() {
            return Err(budget.refusal("it is not supported, since a model cannot pace itself by it; use `max_tokens`"));
        }
        effort = config.field("effort").optional_text()?.or(effort);
    }
    Ok(effort.map(String::from))
}

/// Returns the name of the field that has the format. Older clients have it in a field of its own.
fn translate_format(fields: &mut Fields) -> Result<&'static str> {
    let newer = Node::of(fields, "output_config").field("format");
    let older = Node::of(fields, "output_format");
    let (format, name) = if newer.is_absent() { (older, "output_format") } else { (newer, "output_config.format") };
    if !format.is_absent() {
        fields.insert("response_format", response_format(&format)?);
    }
    Ok(name)
}

/// `budget_tokens` is not read, since a thought cannot be cut short.
fn translate_thinking(fields: &mut Fields) -> Result<()> {
    let thinking = Node::of(fields, "thinking");
    if thinking.is_absent() {
        return Ok(());
    }
    let thinks = match thinking.kind()? {
        "enabled" => true,
        "disabled" => false,
        // That leaves it to the model, and so to the server's default.
        "adaptive" => return Ok(()),
        _ => return Err(thinking.field("type").mismatch("`enabled`, `adaptive` or `disabled`")),
    };
    set_template_switch(fields, "enable_thinking", thinks)
}
