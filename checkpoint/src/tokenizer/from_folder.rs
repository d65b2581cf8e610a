//! Building a tokenizer from a folder's files, so that it splits text as transformers does.

use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::pre_tokenizer::{self, GPT2, QWEN2, QWEN35};
use super::{InfillTokens, Spelling, Tokenizer};
use crate::folder::{DeclaredTokens, Folder, GENERATION_CONFIG, MERGES, TOKENIZER, VOCABULARY};
use crate::{Error, Result, files};

/// Opens a turn of Gemma 4's, and is in no other vocabulary.
const GEMMA4_TURN: &str = "<|turn>";

impl Tokenizer {
    pub(crate) fn from_folder(folder: &Folder) -> Result<Self> {
        let declared = DeclaredTokens::read(folder)?;
        let path = folder.0.join(declared.tokenizer_file());
        let invalid = |error: tokenizers::Error| {
            Error::invalid(&path, format!("not a valid tokenizer: {}", files::with_json_limit(&error)))
        };
        let mut inner = match folder.text(declared.tokenizer_file())? {
            Some(text) => text.parse().map_err(invalid)?,
            None => from_vocabulary_and_merges(folder, &declared)?,
        };
        inner.with_padding(None).with_truncation(None).map_err(invalid)?;
        declared.add_to(&mut inner).map_err(invalid)?;

        let is_byte_level =
            serde_json::to_string(&inner.get_decoder()).is_ok_and(|decoder| decoder.contains("ByteLevel"));
        let spelling = if is_byte_level { Spelling::ByteLevel } else { Spelling::Pieces };
        let bos = bos_of(&inner, &declared).map_err(invalid)?;
        let mut ends = ends_by_id(folder)?;
        ends.extend(declared.text_of("eos_token").and_then(|text| inner.token_to_id(text)));
        let infill = InfillTokens::new(|role| role.by_spelling(|text| inner.token_to_id(text)));
        Ok(Self::new(inner, spelling, bos, &ends, infill))
    }
}

/// What a prompt starts with: the token that `tokenizer.json` puts before a text.
fn bos_of(inner: &tokenizers::Tokenizer, declared: &DeclaredTokens) -> tokenizers::Result<Option<u32>> {
    let probe = inner.encode("a", true)?;
    let is_prepended = probe.len() > 1 && probe.get_special_tokens_mask()[0] == 1;
    if is_prepended {
        return Ok(Some(probe.get_ids()[0]));
    }
    // transformers 4 also heeded `add_bos_token`, except in its generic class, and DeepSeek's files rely on that.
    let is_generic = matches!(declared.class(), "PreTrainedTokenizer" | "TokenizersBackend");
    let is_asked_for = !is_generic && declared.settings["add_bos_token"] == true;
    // Gemma 4 needs BOS, but its files for chat leave that to the template.
    if is_asked_for || inner.token_to_id(GEMMA4_TURN).is_some() {
        return Ok(declared.text_of("bos_token").and_then(|text| inner.token_to_id(text)));
    }
    Ok(None)
}

/// The ids in every `eos_token_id` of the model's two configurations.
fn ends_by_id(folder: &Folder) -> Result<Vec<u32>> {
    let mut ends = Vec::new();
    for settings in [folder.config()?, folder.json(GENERATION_CONFIG)?].into_iter().flatten() {
        for declared in [&settings["eos_token_id"], &settings["text_config"]["eos_token_id"]] {
            let declared = declared.as_array().map_or(std::slice::from_ref(declared), Vec::as_slice);
            ends.extend(declared.iter().filter_map(Value::as_u64).filter_map(|id| u32::try_from(id).ok()));
        }
    }
    Ok(ends)
}

/// A byte-level tokenizer that was saved without a `tokenizer.json`. Its steps are those of its class's `__init__`.
fn from_vocabulary_and_merges(folder: &Folder, declared: &DeclaredTokens) -> Result<tokenizers::Tokenizer> {
    let lacking = || folder.lacks(TOKENIZER);
    let pattern = match declared.class() {
        "Qwen2Tokenizer" => QWEN2,
        "Qwen3_5Tokenizer" => QWEN35,
        "GPT2Tokenizer" => GPT2,
        _ => return Err(lacking()),
    };
    if declared.settings["add_prefix_space"] == true {
        return Err(lacking());
    }
    let vocabulary: Vocab = folder.exact_json(VOCABULARY)?.ok_or_else(lacking)?;
    let merges = folder.text(MERGES)?.ok_or_else(lacking)?;
    let halves = merges.lines().filter(|line| !line.starts_with("#version")).filter_map(|line| line.split_once(' '));
    let merges = halves.map(|(left, right)| (left.into(), right.into())).collect();

    let build = || -> tokenizers::Result<_> {
        let mut tokenizer = tokenizers::Tokenizer::new(BPE::builder().vocab_and_merges(vocabulary, merges).build()?);
        if pattern != GPT2 {
            tokenizer.with_normalizer(Some(NFC))?;
        }
        tokenizer.with_pre_tokenizer(Some(pre_tokenizer::byte_level(&[pattern])?));
        tokenizer.with_decoder(Some(ByteLevel::default()));
        Ok(tokenizer)
    };
    build().map_err(|error| Error::invalid(&folder.0.join(MERGES), format!("it does not fit {VOCABULARY}: {error}")))
}
