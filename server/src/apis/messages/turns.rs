//! The system prompt and the messages of Anthropic's API, with their blocks.

use serde_json::Value;

use super::{Tools, add_tool};
use crate::apis::node::Node;
use crate::apis::transcript::Transcript;
use crate::apis::unwrap_thought;
use crate::refusal::Result;

/// Claude Code starts its system prompt with a line for Anthropic's servers, with a hash that changes. Left in, it would
/// keep a prompt from sharing any prefix with an earlier one.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// Gives the chat route's messages. A system message may change the tools on offer.
pub(super) fn translate(system: &Node, messages: &Node, tools: &mut Tools) -> Result<Value> {
    let mut transcript = Transcript::default();
    let system = system.joined_text(text_of_block)?;
    let instructions = without_billing_line(&system);
    if !instructions.is_empty() {
        transcript.add_text("system", instructions);
    }

    let turns = messages.items()?;
    if turns.is_empty() {
        return Err(messages.mismatch("a list of one message or more"));
    }
    let last_of_user = turns.iter().rposition(|turn| turn.value["role"] == "user");
    for (index, turn) in turns.iter().enumerate() {
        turn.object()?;
        let content = turn.field("content");
        match turn.field("role").text()? {
            "user" => add_user_s(&mut transcript, &content)?,
            "assistant" => add_assistant_s(&mut transcript, &content)?,
            "system" => {
                let text = read_system_s(&content, tools)?;
                let is_cleared = turn.value["clear_at"] == "next_user_message" && Some(index) < last_of_user;
                if !text.is_empty() && !is_cleared {
                    transcript.add_reminder(&text);
                }
            }
            _ => return Err(turn.field("role").mismatch("`user`, `assistant` or `system`")),
        }
    }
    Ok(transcript.into_messages())
}

fn without_billing_line(system: &str) -> &str {
    if system.starts_with(BILLING_LINE) { system.split_once('\n').map_or("", |(_, rest)| rest) } else { system }
}

fn blocks_of<'a>(content: &Node<'a>) -> Result<Vec<Node<'a>>> {
    if content.value.is_array() { content.items() } else { Err(content.mismatch("a string or a list of blocks")) }
}

/// Each result becomes a message of the tool's, and the rest one of the user's after those.
fn add_user_s(transcript: &mut Transcript, content: &Node) -> Result<()> {
    if let Value::String(text) = content.value {
        transcript.add_text("user", text);
        return Ok(());
    }
    let blocks = blocks_of(content)?;
    let mut texts = Vec::new();
    for block in &blocks {
        if block.kind()? == "tool_result" {
            transcript.add_result(block.field("tool_use_id").text()?, &text_of_result(block)?);
        } else {
            texts.push(text_of_block(block)?);
        }
    }
    if !texts.is_empty() || blocks.is_empty() {
        transcript.add_text("user", &texts.join("\n"));
    }
    Ok(())
}

fn add_assistant_s(transcript: &mut Transcript, content: &Node) -> Result<()> {
    if let Value::String(text) = content.value {
        transcript.add_text("assistant", text);
        return Ok(());
    }
    for block in blocks_of(content)? {
        match block.kind()? {
            "thinking" => {
                let shown = block.field("thinking").text()?;
                let signature = block.field("signature").optional_text()?.unwrap_or_default();
                transcript.add_thought(if shown.is_empty() { unwrap_thought(signature) } else { shown });
            }
            // Only Anthropic can read it.
            "redacted_thinking" => {}
            "tool_use" => {
                let arguments = block.field("input").object()?.to_string();
                transcript.add_call(block.field("id").text()?, block.field("name").text()?, &arguments);
            }
            _ => transcript.add_text("assistant", &text_of_block(&block)?),
        }
    }
    Ok(())
}

/// Gives the text of a system message within the conversation, and carries out its changes to the tools.
fn read_system_s(content: &Node, tools: &mut Tools) -> Result<String> {
    if !content.value.is_array() {
        return content.joined_text(text_of_block);
    }
    let mut texts = Vec::new();
    for block in content.items()? {
        let tool = block.field("tool");
        match block.kind()? {
            "tool_addition" if tool.kind()? == "tool_definition" => add_tool(tools, &tool.field("definition"))?,
            "tool_addition" => texts.push(announcement(tool.field("name").text()?)),
            "tool_removal" => _ = tools.shift_remove(tool.field("name").text()?),
            _ => texts.push(text_of_block(&block)?),
        }
    }
    Ok(texts.join("\n"))
}

/// Templates have no flag for a call that failed, so the text has to say it.
fn text_of_result(result: &Node) -> Result<String> {
    let text = result.field("content").joined_text(text_of_block)?;
    Ok(if result.field("is_error").is_set()? { format!("Error: {text}") } else { text })
}

fn text_of_block(block: &Node) -> Result<String> {
    match block.kind()? {
        "text" => Ok(block.field("text").text()?.to_owned()),
        "tool_reference" => Ok(announcement(block.field("tool_name").text()?)),
        "document" => with_headings(block, &["title", "context"], text_of_source(&block.field("source"))?),
        "search_result" => {
            with_headings(block, &["title", "source"], block.field("content").joined_text(text_of_block)?)
        }
        other => {
            Err(block.refusal(format!("a block of type `{other}` is not supported here: Hotseat reads text only")))
        }
    }
}

/// What stands for a reference to a deferred tool, which has been on offer all along.
fn announcement(tool_name: &str) -> String {
    format!("The tool {tool_name} is available.")
}

fn text_of_source(source: &Node) -> Result<String> {
    match source.kind()? {
        "text" => Ok(source.field("data").text()?.to_owned()),
        "content" => source.field("content").joined_text(text_of_block),
        other => Err(source.refusal(format!("a document of type `{other}` is not supported: Hotseat reads text only"))),
    }
}

/// The text of a document or a search result, under a line for each of these fields that its block has.
fn with_headings(block: &Node, headings: &[&str], text: String) -> Result<String> {
    let citations = block.field("citations");
    if citations.field("enabled").is_set()? {
        return Err(citations.refusal("they are not supported; leave them out"));
    }
    let mut lines = Vec::new();
    for name in headings {
        lines.extend(block.field(name).optional_text()?);
    }
    lines.push(&text);
    Ok(lines.join("\n"))
}
