//! The tokens that end a reply. Many checkpoints declare only one of them, and converters give them any type, even that
//! of ordinary text. So they are also known by their spelling.
//!
//! The rules are those of `llama_vocab::impl::load` in llama.cpp's `src/llama-vocab.cpp`, with GLM's and Gemma 3's added.

use super::InfillTokens;

/// After this token of GLM's comes a tool's result.
const GLM_RESULT: &str = "<|observation|>";
/// After its calls, Gemma 4 writes this first token of their results, and waits for the rest.
const GEMMA4_RESULT: &str = "<|tool_response>";
/// Ends a turn of Phi's, but only one of the messages in a turn of gpt-oss's or Solar's.
const MESSAGE_END: &str = "<|end|>";
/// Ends a text in SentencePiece's convention, but is HTML's tag in Gemma's vocabularies and PLaMo's.
const SENTENCE_END: &str = "</s>";

/// These end a reply in every vocabulary that has them.
const ALWAYS: [&str; 21] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<｜end▁of▁sentence｜>",
    "<EOT>",
    "_<EOT>",
    "<end_of_utterance>",
    GLM_RESULT,
    // gpt-oss and Solar
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    // Gemma
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    GEMMA4_RESULT,
    // Kimi and MiniMax
    "[EOT]",
    "[EOS]",
    "[e~[",
];

/// What a vocabulary's spellings say about its ends.
pub(super) struct SpeltEnds {
    /// The tokens that end a reply, whether or not the files declare them.
    pub(super) ids: Vec<u32>,
    /// `<|end|>`, where a turn goes on after it.
    message_end: Option<u32>,
    /// `</s>`, where it is ordinary text.
    pub(super) html_tag: Option<u32>,
}

impl SpeltEnds {
    /// `id_of` finds a token of any type by its text. `declared` are the ends that the files name.
    pub(super) fn new(id_of: impl Fn(&str) -> Option<u32>, declared: &[u32]) -> Self {
        let has = |text: &str| id_of(text).is_some();
        let ids = ALWAYS.into_iter().filter_map(&id_of).collect();
        let mut ends = Self { ids, message_end: None, html_tag: None };

        // GLM has no token that closes a turn: it opens the user's. Other families have that token, and do not end with it.
        if has(GLM_RESULT) {
            ends.ids.extend(id_of("<|user|>"));
        }

        let ends_calls = has("<|call|>") || has("<|calls|>");
        let ends_answers = has("<|return|>") || has("<|flush|>");
        if ends_calls && ends_answers {
            ends.message_end = id_of(MESSAGE_END);
        } else {
            ends.ids.extend(id_of(MESSAGE_END));
        }

        let is_plamo = id_of("<|plamo:eos|>").is_some_and(|id| declared.contains(&id));
        // Gemma 3 has the same tag as Gemma 4. llama.cpp spares only Gemma 4's, and so cuts Gemma 3's HTML short.
        let is_gemma3 = has("<start_of_turn>");
        if has(GEMMA4_RESULT) || is_plamo {
            ends.html_tag = id_of(SENTENCE_END);
        } else if !is_gemma3 {
            ends.ids.extend(id_of(SENTENCE_END));
        }
        ends
    }

    /// All the ends of a reply, in ascending order. The two exceptions hold even against a file that declares them.
    pub(super) fn with(self, declared: &[u32], infill: &InfillTokens) -> Vec<u32> {
        let mut ends = self.ids;
        ends.extend(declared);
        ends.extend(infill.ends());
        ends.retain(|&id| Some(id) != self.message_end && Some(id) != self.html_tag);
        ends.sort_unstable();
        ends.dedup();
        ends
    }
}

#[cfg(test)]
mod tests {
    use crate::Tokenizer;
    use crate::gguf::{Metadata, Value};

    /// A GGUF vocabulary of ordinary tokens, with each of `keys` as a `tokenizer.ggml.NAME_token_id`.
    fn vocabulary(tokens: &str, keys: &[(&str, i64)]) -> Tokenizer {
        let entries = [
            ("model", Value::String("gpt2".into())),
            ("pre", Value::String("gpt-2".into())),
            ("tokens", Value::Array(tokens.split(' ').map(|token| Value::String(token.into())).collect())),
            ("merges", Value::Array(Vec::new())),
        ];
        let entries = entries.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
        let ids = keys.iter().map(|&(name, id)| (format!("tokenizer.ggml.{name}_token_id"), Value::Integer(id)));
        Tokenizer::from_gguf(&Metadata(entries.chain(ids).collect())).unwrap()
    }

    #[test]
    fn an_end_is_known_by_its_spelling_whatever_its_type() {
        let spellings = "<|eot_id|> <|end|> </s> <EOT> _<EOT> [EOT] [EOS] [e~[ <end_of_utterance> <|flush|> \
                         <|file_sep|> <|repo_name|> <reponame> <|fim_pad|> [PAD]";
        for spelling in spellings.split(' ') {
            let tokenizer = vocabulary(&format!("a <|fim_prefix|> {spelling}"), &[]);
            assert_eq!(tokenizer.end_tokens(), [2], "{spelling}");
            assert_eq!(tokenizer.encode(&format!("a{spelling}")).unwrap(), [0, 2], "{spelling}");
            assert!(tokenizer.bytes(2).is_empty(), "{spelling}");
        }
    }

    #[test]
    fn a_turn_of_messages_goes_on_after_each_even_if_the_file_declares_its_end() {
        assert_eq!(vocabulary("<|end|> <|return|> <|call|>", &[("eot", 0)]).end_tokens(), [1, 2]);
        assert_eq!(vocabulary("<|end|> <|flush|> <|calls|>", &[]).end_tokens(), [1, 2]);
        assert_eq!(vocabulary("<|end|> <|return|>", &[]).end_tokens(), [0, 1]);
    }

    #[test]
    fn html_s_tag_ends_no_reply_of_gemma_s() {
        for tokens in ["</s> <|tool_response>", "</s> <end_of_turn> <start_of_turn>"] {
            let tokenizer = vocabulary(tokens, &[]);
            assert_eq!(tokenizer.end_tokens(), [1]);
            assert_eq!(tokenizer.bytes(0), b"</s>");
        }
        assert_eq!(vocabulary("</s> <|plamo:eos|>", &[("eos", 1)]).end_tokens(), [1]);
    }

    #[test]
    fn a_key_goes_before_a_spelling_unless_it_is_beyond_the_vocabulary() {
        let keys = [("prefix", 0), ("fim_pre", 1), ("fim_suf", 1), ("fim_sep", 2), ("fim_mid", 99), ("eos", 99)];
        let tokenizer = vocabulary("a b c <|file_sep|> <|fim_prefix|> <|fim_middle|>", &keys);
        let infill = tokenizer.infill_tokens();
        assert_eq!([infill.prefix, infill.suffix, infill.middle, infill.pad], [Some(0), Some(1), Some(5), None]);
        assert_eq!(tokenizer.end_tokens(), [2]);
    }
}
