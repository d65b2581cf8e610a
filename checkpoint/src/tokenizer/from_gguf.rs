//! Rebuilding a tokenizer from GGUF metadata, so that it splits text as llama.cpp does.

use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{self, Prepend, Replace};

use super::ends::SpeltEnds;
use super::pre_tokenizer::{self, PreTokenizer, split_by};
use super::{InfillTokens, Spelling, Tokenizer};
use crate::gguf::{Metadata, Value};

type Built<T> = tokenizers::Result<T>;

/// Finding a piece's merges takes the square of its length.
const LONGEST_PIECE: usize = 4096;

const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

/// The algorithms that `tokenizer.ggml.model` can name.
#[derive(Clone, Copy, PartialEq)]
enum Model {
    ByteLevel,
    SentencePiece,
    Gemma4,
}

impl Model {
    fn of(metadata: &Metadata) -> Built<Self> {
        match metadata.string("tokenizer.ggml.model").unwrap_or_default() {
            "gpt2" => Ok(Self::ByteLevel),
            "llama" => Ok(Self::SentencePiece),
            "gemma4" => Ok(Self::Gemma4),
            other => Err(format!("its tokenizer `{other}` is not supported, only `gpt2`, `llama` and `gemma4`").into()),
        }
    }

    /// The end token of a file that declares none. SentencePiece numbers `<unk>`, `<s>` and `</s>` from 0.
    fn default_eos(self) -> Option<u32> {
        (self == Self::SentencePiece).then_some(2)
    }

    fn wants_bos(self, metadata: &Metadata) -> Built<bool> {
        let declared = metadata.boolean("tokenizer.ggml.add_bos_token");
        Ok(match self {
            Self::ByteLevel => declared.unwrap_or(PreTokenizer::of(metadata)?.wants_bos),
            Self::SentencePiece => declared.unwrap_or(true),
            // It needs one, though its early files say otherwise.
            Self::Gemma4 => true,
        })
    }
}

impl Tokenizer {
    pub(crate) fn from_gguf(metadata: &Metadata) -> Built<Self> {
        let tokens = metadata.strings("tokenizer.ggml.tokens").ok_or("it has no tokenizer")?;
        let vocabulary: Vocab = tokens.iter().map(|&token| token.to_owned()).zip(0..).collect();
        let model = Model::of(metadata)?;
        let mut inner = match model {
            Model::ByteLevel => byte_level(metadata, vocabulary)?,
            Model::SentencePiece => sentence_piece(metadata, &tokens, vocabulary)?,
            Model::Gemma4 => gemma4(metadata, vocabulary)?,
        };
        let id_of_key = |name: &str| declared_id(metadata.0.get(&format!("tokenizer.ggml.{name}_token_id"))?, &tokens);
        let id_of_text = |text: &str| inner.token_to_id(text);

        let eos = id_of_key("eos").or(model.default_eos().filter(|&id| (id as usize) < tokens.len()));
        let mut declared_ends = Vec::from_iter([eos, id_of_key("eot"), id_of_key("eom")].into_iter().flatten());
        let listed = metadata.array("tokenizer.ggml.eos_token_ids").unwrap_or_default();
        declared_ends.extend(listed.iter().filter_map(|id| declared_id(id, &tokens)));

        // As in llama.cpp, a token that is known by its spelling is a control token, whatever type the file gives it.
        let spelt_ends = SpeltEnds::new(id_of_text, &declared_ends);
        let mut controls = spelt_ends.ids;
        let infill = InfillTokens::new(|role| {
            let declared = role.keys.iter().find_map(|name| id_of_key(name));
            declared.or_else(|| role.by_spelling(id_of_text).inspect(|&id| controls.push(id)))
        });
        let mut kinds = token_kinds(metadata, tokens.len());
        for id in controls {
            kinds[id as usize] = CONTROL;
        }
        if let Some(id) = spelt_ends.html_tag {
            kinds[id as usize] = NORMAL;
        }
        let added = tokens.iter().zip(kinds).filter(|(_, kind)| matches!(*kind, UNKNOWN | CONTROL | USER_DEFINED));
        inner
            .add_tokens(added.map(|(&token, kind)| AddedToken::from(token, kind != USER_DEFINED).normalized(false)))?;

        let bos = if model.wants_bos(metadata)? { id_of_key("bos") } else { None };
        let spelling = if model == Model::ByteLevel { Spelling::ByteLevel } else { Spelling::Pieces };
        let tokenizer = Self::new(inner, spelling, bos, &declared_ends, infill);
        Ok(Self { takes_line_breaks_whole: model == Model::Gemma4, ..tokenizer })
    }
}

/// The id that a key holds. Converters write one beyond the vocabulary, such as -1, for a token that the model lacks.
fn declared_id(value: &Value, tokens: &[&str]) -> Option<u32> {
    u32::try_from(value.integer()?).ok().filter(|&id| (id as usize) < tokens.len())
}

/// The type of each of `count` tokens.
fn token_kinds(metadata: &Metadata, count: usize) -> Vec<u64> {
    let listed = metadata.array("tokenizer.ggml.token_type").unwrap_or_default();
    (0..count).map(|id| listed.get(id).and_then(Value::integer).unwrap_or(NORMAL)).collect()
}

fn listed_merges(metadata: &Metadata) -> Built<Merges> {
    let merges = metadata.strings("tokenizer.ggml.merges").ok_or("its tokenizer has no merges")?;
    let halves = merges.iter().filter_map(|merge| merge.split_once(' '));
    Ok(halves.map(|(left, right)| (left.into(), right.into())).collect())
}

fn byte_level(metadata: &Metadata, vocabulary: Vocab) -> Built<tokenizers::Tokenizer> {
    let PreTokenizer { patterns, whole_pieces, .. } = PreTokenizer::of(metadata)?;
    let model = BPE::builder().vocab_and_merges(vocabulary, listed_merges(metadata)?).ignore_merges(*whole_pieces);
    let mut tokenizer = tokenizers::Tokenizer::new(model.build()?);
    tokenizer.with_pre_tokenizer(Some(pre_tokenizer::byte_level(patterns)?));
    Ok(tokenizer)
}

/// Gemma 4 spells text as SentencePiece does, but lists its merges, which run over whole lines.
fn gemma4(metadata: &Metadata, vocabulary: Vocab) -> Built<tokenizers::Tokenizer> {
    let model = BPE::builder().vocab_and_merges(vocabulary, listed_merges(metadata)?).byte_fallback(true);
    let mut tokenizer = tokenizers::Tokenizer::new(model.build()?);
    tokenizer.with_normalizer(Some(Replace::new(" ", "▁")?))?;
    tokenizer.with_pre_tokenizer(Some(split_by(r"\n+")?));
    Ok(tokenizer)
}

/// SentencePiece joins the neighbours that make the best-scored piece, which is BPE with every way of cutting a piece
/// in two as a merge, ranked by that piece's score.
fn sentence_piece(metadata: &Metadata, tokens: &[&str], vocabulary: Vocab) -> Built<tokenizers::Tokenizer> {
    let scores = metadata.array("tokenizer.ggml.scores").ok_or("its tokenizer has no scores")?;
    if let Some(id) = tokens.iter().position(|token| token.len() > LONGEST_PIECE) {
        return Err(format!("its tokenizer is damaged: token {id} is longer than {LONGEST_PIECE} bytes").into());
    }
    let mut merges = Vec::new();
    for (token, score) in tokens.iter().zip(scores) {
        let halves = token.char_indices().skip(1).map(|(cut, _)| token.split_at(cut));
        let known = halves.filter(|(left, right)| vocabulary.contains_key(*left) && vocabulary.contains_key(*right));
        merges.extend(known.map(|halves| (score.float().unwrap_or(0.0), halves)));
    }
    // Among equal scores SentencePiece joins the leftmost pair, so a piece keeps growing: longer left halves go first.
    merges.sort_by(|(a, (a_left, _)), (b, (b_left, _))| b.total_cmp(a).then(b_left.len().cmp(&a_left.len())));
    let merges = merges.into_iter().map(|(_, (left, right))| (left.into(), right.into())).collect();

    let mut tokenizer =
        tokenizers::Tokenizer::new(BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true).build()?);
    let mut steps = vec![Replace::new(" ", "▁")?.into()];
    if metadata.boolean("tokenizer.ggml.add_space_prefix").unwrap_or(true) {
        steps.push(Prepend::new("▁".into()).into());
    }
    tokenizer.with_normalizer(Some(normalizers::Sequence::new(steps)))?;
    Ok(tokenizer)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn metadata(model: &str, tokens: &[&str], kinds: &[i64], more: Vec<(&str, Value)>) -> Metadata {
        let entries = [
            ("model", Value::String(model.into())),
            ("tokens", strings(tokens)),
            ("token_type", Value::Array(kinds.iter().copied().map(Value::Integer).collect())),
            ("bos_token_id", Value::Integer(0)),
        ];
        Metadata(entries.into_iter().chain(more).map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect())
    }

    fn strings(strings: &[&str]) -> Value {
        Value::Array(strings.iter().map(|&string| Value::String(string.into())).collect())
    }

    fn decode(tokenizer: &Tokenizer, ids: &[u32]) -> String {
        String::from_utf8(ids.iter().flat_map(|&id| tokenizer.bytes(id)).collect()).unwrap()
    }

    #[test]
    fn byte_level_follows_its_pre_tokenizer() {
        let build = |pre: &str| {
            let more = vec![("pre", Value::String(pre.into())), ("merges", strings(&["1 2", "Ġ a"]))];
            Tokenizer::from_gguf(&metadata("gpt2", &["<|im_end|>", "1", "2", "12", "Ġ", "a", "Ġa", "Ċ"], &[3], more))
        };
        let (gpt2, refact) = (build("gpt-2").unwrap(), build("refact").unwrap());
        assert_eq!(gpt2.encode_prompt("12 a\n<|im_end|>").unwrap(), [3, 6, 7, 0]);
        assert_eq!(refact.encode("12 a").unwrap(), [1, 2, 6]);
        assert_eq!(decode(&gpt2, &[3, 6, 7, 0]), "12 a\n");
        assert_eq!(gpt2.end_tokens(), [0]);
        assert!(build("novel").err().unwrap().to_string().contains("`novel`"));
    }

    /// GLM's files name `[gMASK]` as BOS, which its template writes. Phi-3 has a `<|user|>` too.
    #[test]
    fn only_glm_ends_a_reply_by_opening_the_user_s_turn() {
        for pre in ["glm4", "glm5", "chatglm-bpe"] {
            let build = |tokens: &[&str]| {
                let more = vec![("pre", Value::String(pre.into())), ("merges", strings(&[]))];
                Tokenizer::from_gguf(&metadata("gpt2", tokens, &[3, 3, 3], more)).unwrap()
            };
            let glm = build(&["[gMASK]", "<|user|>", "<|observation|>", "a"]);
            assert_eq!(glm.end_tokens(), [1, 2]);
            assert_eq!(glm.encode_prompt("[gMASK]<|user|>a").unwrap(), [0, 1, 3]);
            assert_eq!(glm.encode_prompt("a").unwrap(), [3]);
            assert!(build(&["<s>", "<|user|>", "<|assistant|>"]).end_tokens().is_empty());
        }
    }

    #[test]
    fn pre_tokenizers_differ_in_digits_case_and_marks() {
        use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};
        const TEXT: &str = "aB's 1234e\u{301}中.x";
        for (pre, want) in [
            ("qwen2", "aB|'s| |1|2|3|4|e|\u{301}中|.x"),
            ("qwen35", "aB|'s| |1|2|3|4|e\u{301}中|.x"),
            ("llama-bpe", "aB|'s| |123|4|e|\u{301}中|.x"),
            ("gpt-4o", "a|B's| |123|4|e\u{301}中|.x"),
            ("tekken", "a|B|'s| |1|2|3|4|e\u{301}中|.x"),
            ("deepseek-v3", "aB|'s| |123|4|e\u{301}|中|.x"),
        ] {
            let more = vec![("pre", Value::String(pre.into())), ("merges", strings(&[]))];
            let tokenizer = Tokenizer::from_gguf(&metadata("gpt2", &["a"], &[], more)).unwrap();
            let mut text = PreTokenizedString::from(TEXT);
            tokenizer.inner.get_pre_tokenizer().unwrap().pre_tokenize(&mut text).unwrap();
            let pieces = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
            assert_eq!(
                pieces.iter().map(|&(_, (start, end), _)| &TEXT[start..end]).collect::<Vec<_>>().join("|"),
                want,
                "{pre}"
            );
        }
    }

    #[test]
    fn sentence_piece_prefers_the_higher_score_and_falls_back_to_bytes() {
        let scores = Value::Array([0.0, 0.0, 0.0, 0.0, -2.0, -1.0, 0.0, 0.0].map(Value::Float).into());
        let tokens = ["<s>", "▁", "a", "b", "▁a", "ab", "<0xC3>", "<0xA9>"];
        let tokenizer = Tokenizer::from_gguf(&metadata("llama", &tokens, &[3], vec![("scores", scores)])).unwrap();
        assert_eq!(tokenizer.encode_prompt("ab aé").unwrap(), [0, 1, 5, 4, 6, 7]);
        assert_eq!(tokenizer.encode_prompt("<s>a").unwrap(), [0, 4]);
        assert_eq!(decode(&tokenizer, &[5, 4, 6, 7]), "ab aé");
    }
}
