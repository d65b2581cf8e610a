//! Refusing JSON that would be costly to parse, without parsing it.
//!
//! Two bytes of a body, `1,`, become a `serde_json::Value` of 72, and the smallest list or object allocates room for
//! about four. So a limit on bytes does not bound memory, and the values are counted first, by their punctuation.

use crate::refusal::{Refusal, Result};

/// The values that any body may have, whatever the model.
const BASE: usize = 1 << 17;
/// The values that it may have besides for each token of the context. Messages of one word each need about three.
const PER_TOKEN: usize = 4;
/// What a list or an object counts as.
const CONTAINER: usize = 4;
/// What `[id, bias],` counts as.
const PER_BIAS: usize = CONTAINER + 2;

/// The sizes of a model, in tokens, that bound what a request to it can need.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub(crate) context: usize,
    pub(crate) vocabulary: usize,
}

/// The index just past the quote that closes the string whose contents start at `at`.
fn end_of_string(json: &[u8], mut at: usize) -> usize {
    while at < json.len() {
        match json[at] {
            b'"' => return at + 1,
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
    json.len()
}

/// Counts JSON that is written in a string. Punctuation in its own strings counts too, as it does in the context.
fn values_in_text(text: &[u8]) -> usize {
    let count = |byte: &u8| match byte {
        b'[' | b'{' => CONTAINER,
        b',' | b':' => 1,
        _ => 0,
    };
    text.iter().map(count).sum()
}

/// Stops at the first value that is too many. Malformed JSON is left for the parser to refuse.
pub(crate) fn check(json: &[u8], capacity: Capacity) -> Result<()> {
    let most_values = capacity.context.saturating_mul(PER_TOKEN).saturating_add(BASE);
    let longest_list = capacity.context.saturating_add(BASE);
    // `logit_bias` takes no context, and may name every token.
    let mut free_for_biases = capacity.vocabulary.saturating_mul(PER_BIAS);
    let mut is_in_biases = false;
    let mut last_string: &[u8] = b"";
    let mut depth = 0usize;
    let mut values = 0;
    // The items since the last bracket, which is how a list of token ids is told from many messages.
    let mut list_length = 0;
    let mut at = 0;
    while at < json.len() {
        let byte = json[at];
        at += 1;
        let count = match byte {
            b'"' => {
                let start = at;
                at = end_of_string(json, start);
                let string = json[start..at].strip_suffix(b"\"").unwrap_or_default();
                if depth == 1 {
                    is_in_biases = string == b"logit_bias";
                }
                // A tool call's arguments are JSON in a string, which is parsed too.
                let is_arguments = last_string == b"arguments";
                last_string = string;
                if is_arguments { values_in_text(string) } else { 0 }
            }
            b'[' | b'{' => {
                depth += 1;
                list_length = 0;
                CONTAINER
            }
            b']' | b'}' => {
                depth = depth.saturating_sub(1);
                list_length = 0;
                continue;
            }
            b',' | b':' => 1,
            _ => continue,
        };
        if is_in_biases && free_for_biases >= count {
            free_for_biases -= count;
            continue;
        }
        values += count;
        list_length += usize::from(byte == b',');
        if list_length >= longest_list {
            return Err(Refusal::beyond_context(format!(
                "a list in it has more than {longest_list} items; shorten it, or raise -c"
            )));
        }
        if values > most_values {
            return Err(Refusal::beyond_context(format!(
                "it has more than {most_values} JSON values, a list or an object counting as {CONTAINER}; \
                 shorten it, or raise -c"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const CAPACITY: Capacity = Capacity { context: 32_768, vocabulary: 150_000 };

    fn passes(body: Value) -> bool {
        check(body.to_string().as_bytes(), CAPACITY).is_ok()
    }

    #[test]
    fn what_can_fit_the_context_passes() {
        assert!(passes(json!({"prompt": vec![1; CAPACITY.context]})));
        let shortest_turn = json!({"role": "user", "content": [{"type": "text", "text": "a"}]});
        assert!(passes(json!({"messages": vec![shortest_turn; CAPACITY.context / 3]})));
        assert!(passes(json!({"logit_bias": vec![json!([1, false]); CAPACITY.vocabulary], "prompt": "a"})));
    }

    #[test]
    fn punctuation_counts_only_outside_strings() {
        assert!(passes(json!({"prompt": "\"[{,:\\".repeat(200_000)})));
        assert!(!passes(json!({"prompt": "\\", "other": vec![json!([]); 60_000]})));
    }

    #[test]
    fn a_call_s_arguments_count_though_they_are_a_string() {
        let call = |items: usize| json!({"function": {"arguments": json!({"a": vec![1; items]}).to_string()}});
        assert!(passes(call(CAPACITY.context)));
        assert!(!passes(call(1_000_000)));
    }

    #[test]
    fn only_logit_bias_itself_has_the_vocabulary_to_spend() {
        assert!(!passes(json!({"logit_bias": [], "prompt": vec![1; 170_000]})));
        assert!(!passes(json!({"prompt": ["logit_bias", vec![1; 170_000]]})));
        assert!(!passes(json!({"logit_bias": vec![1; 1_100_000]})));
    }
}
