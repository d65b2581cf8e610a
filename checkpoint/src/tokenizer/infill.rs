//! The tokens with which a model is asked to fill in the middle of a file.
//!
//! The keys and spellings are those of `llama_vocab::impl::load` in llama.cpp's `src/llama-vocab.cpp`.

/// A model's fill-in-the-middle tokens. One that it lacks is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct InfillTokens {
    /// Opens the text before the gap.
    pub prefix: Option<u32>,
    /// Opens the text after the gap.
    pub suffix: Option<u32>,
    /// Asks for the text in the gap.
    pub middle: Option<u32>,
    /// Padding, which ends a reply.
    pub pad: Option<u32>,
    /// Opens a repository's name, and ends a reply.
    pub repository: Option<u32>,
    /// Opens each file of a repository, and ends a reply.
    pub separator: Option<u32>,
}

/// The ways in which one of the tokens is known.
pub(super) struct Role {
    /// The `NAME` of each GGUF key `tokenizer.ggml.NAME_token_id` that declares it. The first that a file has counts.
    pub(super) keys: &'static [&'static str],
    /// Its texts in the vocabularies that do not declare it.
    pub(super) spellings: &'static [&'static str],
}

const PREFIX: Role = Role {
    keys: &["prefix", "fim_pre"],
    spellings: &[
        "<|fim_prefix|>",
        "<fim-prefix>",
        "<fim_prefix>",
        "<｜fim▁begin｜>",
        "<PRE>",
        "▁<PRE>",
        "<|code_prefix|>",
        "<|prefix|>",
    ],
};
const SUFFIX: Role = Role {
    keys: &["suffix", "fim_suf"],
    spellings: &[
        "<|fim_suffix|>",
        "<fim-suffix>",
        "<fim_suffix>",
        "<｜fim▁hole｜>",
        "<SUF>",
        "▁<SUF>",
        "<|code_suffix|>",
        "<|suffix|>",
    ],
};
const MIDDLE: Role = Role {
    keys: &["middle", "fim_mid"],
    spellings: &[
        "<|fim_middle|>",
        "<fim-middle>",
        "<fim_middle>",
        "<｜fim▁end｜>",
        "<MID>",
        "▁<MID>",
        "<|code_middle|>",
        "<|middle|>",
    ],
};
const PAD: Role = Role { keys: &["fim_pad"], spellings: &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"] };
const REPOSITORY: Role =
    Role { keys: &["fim_rep"], spellings: &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"] };
const SEPARATOR: Role = Role { keys: &["fim_sep"], spellings: &["<|file_sep|>"] };

impl Role {
    /// The first of its spellings that a vocabulary has. `id_of` finds a token of any type by its text.
    pub(super) fn by_spelling(&self, id_of: impl Fn(&str) -> Option<u32>) -> Option<u32> {
        self.spellings.iter().find_map(|text| id_of(text))
    }
}

impl InfillTokens {
    /// Asks `find` for each token.
    pub(super) fn new(mut find: impl FnMut(&Role) -> Option<u32>) -> Self {
        Self {
            prefix: find(&PREFIX),
            suffix: find(&SUFFIX),
            middle: find(&MIDDLE),
            pad: find(&PAD),
            repository: find(&REPOSITORY),
            separator: find(&SEPARATOR),
        }
    }

    /// Those that end a reply: a model that writes one has finished the file that it was filling in.
    pub(super) fn ends(&self) -> impl Iterator<Item = u32> {
        [self.pad, self.repository, self.separator].into_iter().flatten()
    }
}
