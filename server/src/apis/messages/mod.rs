//! A request of Anthropic's Messages API. Its fields are those of `types/beta/message_create_params.py` in Anthropic's
//! Python SDK 2.25.

mod turns;

use serde_json::{Map, Value};

use super::node::Node;
use super::{chat_tool, forced_tool, refuse_fields, response_format};
use crate::fields::Fields;
use crate::refusal::Result;

/// The chat route's name for each field that a translation makes, and this API's.
pub(super) const OWN_NAMES: &[(&str, &str)] = &[
    ("messages", "messages"),
    ("tools", "tools"),
    ("tool_choice", "tool_choice"),
    ("parallel_tool_calls", "tool_choice.disable_parallel_tool_use"),
    ("stop", "stop_sequences"),
    ("response_format", "output_config.format"),
];

const UNSUPPORTED: &[(&str, &str)] = &[
    ("mcp_servers", "the server calls no tools itself; let the client call them"),
    ("container", "the server runs no code; leave it out"),
    ("thread", "no messages are stored; send the whole conversation"),
    ("compaction", "the server does not shorten conversations; let the client do that"),
];

/// What a request says about its reply's form.
pub(crate) struct Wishes {
    /// Whether a thought is to be in its block's `signature` alone.
    pub(crate) omits_thoughts: bool,
}

/// The tools on offer by their names, in the chat route's form.
type Tools = Map<String, Value>;

pub(super) fn translate(fields: &mut Fields) -> Result<Wishes> {
    refuse_fields(fields, UNSUPPORTED)?;
    refuse_edits(&Node::of(fields, "context_management"))?;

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
    translate_output_config(fields)?;
    translate_thinking(fields)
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

fn translate_output_config(fields: &mut Fields) -> Result<()> {
    let config = Node::of(fields, "output_config");
    config.optional_object()?;
    let effort = config.field("effort").optional_text()?.map(Value::from);
    // Older clients have the format in a field of its own.
    let format = [config.field("format"), Node::of(fields, "output_format")].into_iter().find(|node| !node.is_absent());
    if let Some(format) = format {
        fields.insert("response_format", response_format(&format)?);
    }
    if let Some(effort) = effort {
        fields.insert("reasoning_effort", effort);
    }
    Ok(())
}

/// `budget_tokens` is not read, since a thought cannot be cut short.
fn translate_thinking(fields: &mut Fields) -> Result<Wishes> {
    let thinking = Node::of(fields, "thinking");
    let wishes = Wishes { omits_thoughts: thinking.field("display").optional_text()? == Some("omitted") };
    if thinking.is_absent() {
        return Ok(wishes);
    }
    let thinks = match thinking.kind()? {
        "enabled" => true,
        "disabled" => false,
        // That leaves it to the model, and so to the server's default.
        "adaptive" => return Ok(wishes),
        _ => return Err(thinking.field("type").mismatch("`enabled`, `adaptive` or `disabled`")),
    };
    let mut variables: Map<String, Value> = fields.get("chat_template_kwargs")?.unwrap_or_default();
    variables.insert("enable_thinking".into(), thinks.into());
    fields.insert("chat_template_kwargs", variables.into());
    Ok(wishes)
}
