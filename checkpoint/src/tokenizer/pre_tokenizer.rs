//! The pre-tokenizers that GGUF files name. Each pattern is that of the model's own `tokenizer.json`.

use tokenizers::SplitDelimiterBehavior;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};

use crate::gguf::Metadata;

macro_rules! pattern {
    ($($alternative:expr),+) => { concat!($($alternative, "|"),+, r"\s*[\r\n]+|\s+(?!\S)|\s+") };
}

pub(super) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)";
pub(super) const QWEN2: &str =
    pattern!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*");
pub(super) const QWEN35: &str = pattern!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
    r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    r"\p{N}",
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
);
const LLAMA3: &str =
    pattern!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*");
const GPT4O: &str = pattern!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
);
const TEKKEN: &str = pattern!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"\p{N}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
);
const DEEPSEEK3: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+",
    pattern!(r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*"),
];
const DEEPSEEK_CODER: [&str; 5] =
    [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+", r"\p{N}"];

pub(super) struct PreTokenizer {
    names: &'static [&'static str],
    /// They cut the text in turn.
    pub(super) patterns: &'static [&'static str],
    /// Whether a piece that is a token is taken whole, whatever the merges would make of it.
    pub(super) whole_pieces: bool,
    /// Whether a sequence starts with BOS where the file does not say.
    pub(super) wants_bos: bool,
}

const fn plain(names: &'static [&'static str], patterns: &'static [&'static str]) -> PreTokenizer {
    PreTokenizer { names, patterns, whole_pieces: false, wants_bos: false }
}

const KNOWN: &[PreTokenizer] = &[
    plain(&["gpt-2", "mpt", "olmo"], &[GPT2]),
    plain(&["refact", "starcoder", "smollm"], &[r"\p{N}", GPT2]),
    plain(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]),
    plain(&["qwen35"], &[QWEN35]),
    plain(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3]),
    plain(&["deepseek-v3"], &DEEPSEEK3),
    plain(&["deepseek-coder"], &DEEPSEEK_CODER),
    plain(&["gpt-4o"], &[GPT4O]),
    PreTokenizer { whole_pieces: true, ..plain(&["glm4", "glm5"], &[LLAMA3]) },
    PreTokenizer { whole_pieces: true, wants_bos: true, ..plain(&["llama-bpe", "llama3", "llama-v3"], &[LLAMA3]) },
    PreTokenizer { whole_pieces: true, wants_bos: true, ..plain(&["tekken"], &[TEKKEN]) },
];

impl PreTokenizer {
    pub(super) fn of(metadata: &Metadata) -> Result<&'static Self, String> {
        let name = metadata.string("tokenizer.ggml.pre").unwrap_or("default");
        KNOWN.iter().find(|known| known.names.contains(&name)).ok_or_else(|| {
            let known: Vec<_> = KNOWN.iter().map(|known| known.names.join(", ")).collect();
            format!(
                "its pre-tokenizer `{name}` is not supported (only {}); use the model's safetensors, whose \
                 tokenizer.json describes it, or give `score` token ids",
                known.join(", ")
            )
        })
    }
}

/// Cuts a text before and after each match.
pub(super) fn split_by(pattern: &str) -> tokenizers::Result<Split> {
    Split::new(SplitPattern::Regex(pattern.into()), SplitDelimiterBehavior::Isolated, false)
}

/// Cuts a text by each pattern in turn, and spells each byte as a printable character.
pub(super) fn byte_level(patterns: &[&str]) -> tokenizers::Result<Sequence> {
    let mut steps = Vec::new();
    for pattern in patterns {
        steps.push(split_by(pattern)?.into());
    }
    steps.push(ByteLevel::new(false, false, false).into());
    Ok(Sequence::new(steps))
}
