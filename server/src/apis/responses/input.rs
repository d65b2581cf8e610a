//! The items of a request's `input`.

use serde_json::{Value, json};

use super::NOT_STORED;
use super::tools::{CUSTOM_INPUT, Offer, SEARCH_NAME, flat_name_of};
use crate::apis::node::Node;
use crate::apis::transcript::Transcript;
use crate::apis::unwrap_thought;
use crate::refusal::Result;

/// Gives the chat route's messages. Some items add to the tools on offer.
pub(super) fn translate(instructions: &Node, input: &Node, offer: &mut Offer) -> Result<Value> {
    let mut transcript = Transcript::default();
    if let Some(instructions) = instructions.optional_text()?
        && !instructions.is_empty()
    {
        transcript.add_text("system", instructions);
    }
    match input.value {
        Value::String(text) => transcript.add_text("user", text),
        Value::Array(_) => {
            for item in input.items()? {
                add_item(&mut transcript, &item, offer)?;
            }
        }
        _ => return Err(input.mismatch("a string or a list of items")),
    }
    Ok(transcript.into_messages())
}

/// Whether the last item is a whole message from an earlier response, which calls for a new turn. Codex sends such an
/// input when it tries again after a stream has failed. Any other last message of the assistant's is continued.
pub(super) fn ends_in_finished_reply(input: &Value) -> bool {
    let Some(last) = input.as_array().and_then(|items| items.last()) else { return false };
    last["content"][0]["type"] == "output_text" && (last["status"].is_null() || last["status"] == "completed")
}

fn add_item(transcript: &mut Transcript, item: &Node, offer: &mut Offer) -> Result<()> {
    item.object()?;
    let call_id = || item.field("call_id").text();
    match item.field("type").optional_text()?.unwrap_or("message") {
        "message" => add_message(transcript, item)?,
        "reasoning" => transcript.add_thought(&thought_of(item)?),
        "function_call" => transcript.add_call(call_id()?, &flat_name_of(item)?, item.field("arguments").text()?),
        "custom_tool_call" => {
            let arguments = json!({CUSTOM_INPUT: item.field("input").text()?});
            transcript.add_call(call_id()?, &flat_name_of(item)?, &arguments.to_string());
        }
        "tool_search_call" => transcript.add_call(call_id()?, SEARCH_NAME, &item.value["arguments"].to_string()),
        "function_call_output" | "custom_tool_call_output" => {
            transcript.add_result(call_id()?, &item.field("output").joined_text(text_of_part)?);
        }
        "tool_search_output" => {
            let found = offer.add_all(&item.field("tools"))?;
            transcript.add_result(call_id()?, &json!({"tools": found}).to_string());
        }
        "additional_tools" => _ = offer.add_all(&item.field("tools"))?,
        "item_reference" => return Err(item.refusal(format!("`item_reference` is not supported, since {NOT_STORED}"))),
        other => return Err(item.refusal(format!("an item of type `{other}` is not supported; leave it out"))),
    }
    Ok(())
}

fn add_message(transcript: &mut Transcript, message: &Node) -> Result<()> {
    let role = message.field("role").text()?;
    if !["user", "assistant", "system", "developer"].contains(&role) {
        return Err(message.field("role").mismatch("`user`, `assistant`, `system` or `developer`"));
    }
    let content = message.field("content");
    if content.is_absent() {
        return Err(content.refusal("it is required"));
    }
    transcript.add_text(role, &content.joined_text(text_of_part)?);
    Ok(())
}

/// Clients differ in which of the three places of a thought they send back. A summary is the last resort, since
/// another server's is not the thought itself.
fn thought_of(item: &Node) -> Result<String> {
    let content = item.field("content").joined_text(text_of_part)?;
    if !content.is_empty() {
        return Ok(content);
    }
    match unwrap_thought(item.field("encrypted_content").optional_text()?.unwrap_or_default()) {
        "" => item.field("summary").joined_text(text_of_part),
        thought => Ok(thought.to_owned()),
    }
}

fn text_of_part(part: &Node) -> Result<String> {
    let text = match part.kind()? {
        "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => part.field("text"),
        "refusal" => part.field("refusal"),
        other => {
            return Err(part.refusal(format!("a part of type `{other}` is not supported: Hotseat reads text only")));
        }
    };
    Ok(text.text()?.to_owned())
}
