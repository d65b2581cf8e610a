//! Anthropic's Messages and OpenAI's Responses, as translations of their requests into the chat route's fields.
//!
//! A translation changes a request in place. A field that it does not know stays, so the chat route's own, such as
//! `seed` and `logit_bias`, work in every API. The replies are written in `answer`.

pub(crate) mod errors;
pub(crate) mod messages;
mod node;
pub(crate) mod responses;
mod transcript;

use serde_json::{Map, Value, json};

use self::node::Node;
use crate::fields::Fields;
use crate::refusal::{Refusal, Result};
use crate::request::Dialect;
use crate::unsupported::is_blank;

/// The API in which a reply is to be written, with what its request says about that and the chat route has no field for.
pub(crate) enum Layout {
    Chat,
    Text,
    Native,
    Messages(messages::Wishes),
    Responses(responses::Wishes),
}

/// The chat route's name for each field that a translation has made, and the client's. See [`Refusal::renamed`].
pub(crate) type OwnNames = Vec<(&'static str, &'static str)>;

impl Layout {
    pub(crate) fn own_names(&self) -> OwnNames {
        match self {
            Self::Messages(wishes) => messages::own_names(wishes),
            Self::Responses(_) => responses::OWN_NAMES.to_vec(),
            Self::Chat | Self::Text | Self::Native => Vec::new(),
        }
    }
}

/// Turns a request of either API into one for the chat route, and leaves any other as it is.
pub(crate) fn translate(fields: &mut Fields, dialect: Dialect) -> Result<Layout> {
    Ok(match dialect {
        Dialect::Chat => Layout::Chat,
        Dialect::Text => Layout::Text,
        Dialect::Native | Dialect::Infill => Layout::Native,
        Dialect::Messages => Layout::Messages(messages::translate(fields)?),
        Dialect::Responses => Layout::Responses(responses::translate(fields)?),
    })
}

/// What starts a `signature` or an `encrypted_content` that this server has written.
const ENVELOPE: &str = "hotseat:";

/// Both APIs have a string that a client does not read and sends back, by which a thought reaches the next turn even
/// if it is not shown. A local model's thought is no secret, so here it is neither signed nor encrypted.
pub(crate) fn wrap_thought(thought: &str) -> String {
    format!("{ENVELOPE}{thought}")
}

/// The thought in such a string. Another server's has none that could be read.
fn unwrap_thought(wrapped: &str) -> &str {
    wrapped.strip_prefix(ENVELOPE).unwrap_or_default()
}

/// Refuses the first of these fields that is in use. Each comes with the reason and the remedy.
fn refuse_fields(fields: &Fields, unsupported: &[(&str, &str)]) -> Result<()> {
    for (name, why) in unsupported {
        if fields.raw(name).is_some_and(|value| !is_blank(value)) {
            return Err(Refusal::field(name, format!("it is not supported, since {why}")));
        }
    }
    Ok(())
}

fn set_template_switch(fields: &mut Fields, name: &str, is_on: bool) -> Result<()> {
    let mut variables: Map<String, Value> = fields.get("chat_template_kwargs")?.unwrap_or_default();
    variables.insert(name.into(), is_on.into());
    fields.insert("chat_template_kwargs", variables.into());
    Ok(())
}

/// A tool as the chat route takes it. Templates print it, so it gets no field that says nothing.
fn chat_tool(name: &str, description: Option<&str>, parameters: Option<&Value>, is_strict: bool) -> Value {
    let mut function = json!({"name": name});
    if let Some(description) = description {
        function["description"] = description.into();
    }
    if let Some(parameters) = parameters {
        function["parameters"] = parameters.clone();
    }
    if is_strict {
        function["strict"] = true.into();
    }
    json!({"type": "function", "function": function})
}

/// The chat route's `tool_choice` that forces a call of one tool.
fn forced_tool(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name}})
}

/// The chat route's `response_format` for a format of either API.
fn response_format(format: &Node) -> Result<Value> {
    match format.kind()? {
        kind @ ("text" | "json_object") => Ok(json!({"type": kind})),
        "json_schema" => {
            let name = format.field("name").optional_text()?.unwrap_or("reply");
            let schema = format.field("schema").object()?;
            Ok(json!({"type": "json_schema", "json_schema": {"name": name, "schema": schema}}))
        }
        other => Err(format.refusal(format!("a format of type `{other}` is not supported; use `json_schema`"))),
    }
}

#[cfg(test)]
mod tests;
