//! Where a conversation's messages lie in its prompt, which is where later prompts part from it.
//!
//! A template does not tell, so each message is looked for in the prompt's text. Where that errs, it errs towards the
//! start: a snapshot a little early costs a few tokens, and one a little late is of no use.

use std::ops::Range;

use hotseat_checkpoint::{ChatPrompt, Tokenizer};
pub(crate) use hotseat_runner::Boundaries;
use serde_json::Value;

/// A message is known by this many bytes of its start at most.
const LONGEST_NEEDLE: usize = 64;

/// The content of a user's message, or of a tool's. The assistant's is no guide, since a template may rewrite or drop it.
struct Found {
    is_user_s: bool,
    /// Where it is in the prompt's text. It is empty if the template has changed all but its start.
    bytes: Range<usize>,
}

pub(crate) fn find(messages: &[Value], prompt: &ChatPrompt, tokenizer: &Tokenizer) -> Boundaries {
    let found = find_in_text(messages, &prompt.text);
    let token_ends = token_ends(&prompt.ids, tokenizer);
    // The bytes that the tokenizer has normalised away, which may all lie before any offset.
    let lost = prompt.text.len().saturating_sub(token_ends.last().copied().unwrap_or(0));
    // The last token before an offset may join with whatever follows it in another prompt, so it is left out.
    let tokens_before = |offset: usize| token_ends.partition_point(|&end| end + lost <= offset).saturating_sub(1);

    let first_question = found.iter().find(|message| message.is_user_s);
    let last_question = found.iter().rfind(|message| message.is_user_s);
    let likely = [
        // The next turn, or the same one again.
        found.last().map(|message| message.bytes.end),
        // The user's next question makes templates drop the thoughts since this one.
        last_question.map(|message| message.bytes.end),
        // Another conversation with the same system prompt and tools.
        first_question.map(|message| message.bytes.start),
        // The question is edited, or was a side request on top of the conversation.
        last_question.map(|message| message.bytes.start),
    ];
    let mut boundaries = Boundaries::default();
    boundaries.likely = likely.into_iter().flatten().map(tokens_before).collect();
    boundaries.possible = found.iter().map(|message| tokens_before(message.bytes.start)).collect();
    boundaries
}

fn find_in_text(messages: &[Value], text: &str) -> Vec<Found> {
    /// Each message that is not found costs a search through all the rest of the text.
    const MOST_MISSES: usize = 64;
    let mut found = Vec::new();
    let mut searched = 0;
    let mut misses = 0;
    // A system prompt is no guide either, since some templates move it to the user's last turn.
    for message in messages.iter().filter(|message| message["role"] == "user" || message["role"] == "tool") {
        let content = message["content"].as_str().unwrap_or_default().trim();
        if content.is_empty() {
            continue;
        }
        let rest = &text[searched..];
        let mut places = rest.match_indices(content).map(|(start, _)| start..start + content.len());
        let bytes = places.find(|bytes| stands_alone(rest, bytes)).unwrap_or_else(|| {
            misses += 1;
            let start = rest.find(needle(content)).unwrap_or(0);
            start..start
        });
        found.push(Found { is_user_s: message["role"] == "user", bytes: searched + bytes.start..searched + bytes.end });
        searched += bytes.end;
        if misses > MOST_MISSES {
            break;
        }
    }
    found
}

/// Whether some text is set off as a template sets off a message. A short one, such as "go on", may also be in a sentence.
fn stands_alone(text: &str, bytes: &Range<usize>) -> bool {
    let before = text[..bytes.start].trim_end_matches(' ').chars().next_back();
    let after = text[bytes.end..].trim_start_matches(' ').chars().next();
    let ends_a_marker = |character: char| matches!(character, '>' | ']' | '\n' | ':' | '"');
    let starts_a_marker = |character: char| matches!(character, '<' | '[' | '\n' | '"' | '/');
    let is_long = bytes.len() > LONGEST_NEEDLE;
    is_long || (before.is_none_or(ends_a_marker) && after.is_none_or(starts_a_marker))
}

/// The start of a message, up to anything that a template may write as JSON's escape.
fn needle(content: &str) -> &str {
    let start = &content[..content.floor_char_boundary(LONGEST_NEEDLE)];
    start.split(|character: char| character.is_control() || matches!(character, '"' | '\\')).next().unwrap_or(start)
}

/// For each token, the length of the text up to its end. A BOS or a space that the tokenizer adds makes these too large.
fn token_ends(ids: &[u32], tokenizer: &Tokenizer) -> Vec<usize> {
    let mut ends = Vec::with_capacity(ids.len());
    let mut len = 0;
    for &id in ids {
        len += tokenizer.spelling(id).len();
        ends.push(len);
    }
    ends
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn messages_are_found_in_their_order_even_if_they_repeat_are_in_a_sentence_or_are_escaped() {
        let turns = [("user", " Go "), ("assistant", "Done"), ("tool", "six\ntwo"), ("user", "Go")];
        let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
        let found = find_in_text(&messages, r#"<s>Go far.<u>Go<a>Done<t>"six\ntwo"<u>Go<a>"#);
        let places: Vec<_> = found.into_iter().map(|message| (message.is_user_s, message.bytes)).collect();
        assert_eq!(places, [(true, 13..15), (false, 26..26), (true, 38..40)]);
    }
}
