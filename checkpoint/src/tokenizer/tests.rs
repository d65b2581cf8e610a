//! Long texts, against the `tokenizers` crate's encoding of the whole; and small tokenizers for other tests.

use super::*;
use crate::gguf::{self, Metadata};

/// Their ids are their places here. The last three are not special, as in Qwen's vocabulary.
pub(crate) const ADDED: [&str; 6] = ["<s>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "</tool_response>"];

/// With these, the tokens of a run depend on where it starts, and text can merge into `<s>`. `_` stands for a space.
const MERGES: [&str; 10] = ["_ _", "__ __", "____ ____", "a a", "aa aa", "_ a", "1 1", "11 1", "< s", "<s >"];

fn tokenizer(model: &str, space: &str, alphabet: Vec<String>) -> Tokenizer {
    let merges = MERGES.map(|merge| merge.replace('_', space));
    let mut tokens: Vec<String> = ADDED.map(str::to_owned).into();
    tokens.extend(alphabet);
    tokens.extend(merges.iter().map(|merge| merge.replace(' ', "")).filter(|token| token != "<s>"));
    let strings = |strings: &[String]| gguf::Value::Array(strings.iter().cloned().map(gguf::Value::String).collect());
    let entries = [
        ("model", gguf::Value::String(model.into())),
        ("pre", gguf::Value::String("llama-bpe".into())),
        ("tokens", strings(&tokens)),
        ("merges", strings(&merges)),
        ("scores", gguf::Value::Array((0..tokens.len()).map(|id| gguf::Value::Float(-(id as f64))).collect())),
        ("token_type", gguf::Value::Array([3, 3, 3, 4, 4, 4].map(gguf::Value::Integer).into())),
    ];
    let entries = entries.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
    Tokenizer::from_gguf(&Metadata(entries.collect())).unwrap()
}

/// A byte-level tokenizer and a SentencePiece one.
pub(crate) fn both_kinds() -> [Tokenizer; 2] {
    let spelt_bytes = ('!'..'\u{144}').filter(|&character| byte_spelt_as(character).is_some()).map(String::from);
    let characters = ('!'..='~').chain(['▁']).map(String::from);
    let pieces = characters.chain((0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>")));
    [tokenizer("gpt2", "Ġ", spelt_bytes.collect()), tokenizer("llama", "▁", pieces.collect())]
}

#[test]
fn windows_give_the_ids_of_the_whole() {
    for tokenizer in both_kinds() {
        for unit in ["aa a  1111, é<|im_end|>\n", "a", " ", "1", "歪んだ"] {
            let text = format!("x{}y", unit.repeat(200_000 / unit.len()));
            let whole = tokenizer.inner.encode_fast(text.as_str(), false).unwrap();
            assert!(tokenizer.encode(&text).unwrap() == whole.get_ids(), "{unit:?}");
        }
    }
}

#[test]
fn space_that_a_token_strips_may_be_longer_than_a_window() {
    let [mut tokenizer, _] = both_kinds();
    let added = tokenizers::AddedToken::from;
    tokenizer.inner.add_tokens([added("<l>", true).lstrip(true), added("<r>", true).rstrip(true)]).unwrap();
    let space = " \n".repeat(40_000);
    let text = format!("a{space}<l>{space}a<r>{space}a");
    let whole = tokenizer.inner.encode_fast(text.as_str(), false).unwrap();
    assert!(tokenizer.encode(&text).unwrap() == whole.get_ids());
}

/// This vocabulary has a token of 2,048 bytes, and none for `b`.
#[test]
fn windows_stop_growing_among_long_tokens_and_unknown_characters() {
    let runs: Vec<String> = (0..12).map(|power| "a".repeat(1 << power)).collect();
    let merges = runs[..11].iter().map(|half| (half.clone(), half.clone())).collect();
    let vocabulary: tokenizers::models::bpe::Vocab = runs.into_iter().zip(0..).collect();
    let model = tokenizers::models::bpe::BPE::builder().vocab_and_merges(vocabulary, merges).build().unwrap();
    let inner = tokenizers::Tokenizer::new(model);
    let tokenizer = Tokenizer::new(inner, Spelling::Pieces, None, &[], InfillTokens::default());

    let mut want = vec![11; 300];
    want.push(0);
    assert_eq!(tokenizer.encode(&"a".repeat(300 * 2048 + 1)).unwrap(), want);
    // An estimate shows that a text was left after a window. An exact count would be 1.
    let refusal = tokenizer.check_length(&format!("a{}", "b".repeat(1 << 20)), 0);
    assert!(matches!(refusal, Err(Error::TooLong { tokens: 4, .. })), "{refusal:?}");
}

#[test]
fn the_limit_is_exact_and_a_huge_text_is_not_read_to_its_end() {
    let [tokenizer, _] = both_kinds();
    // Eight spaces make a token.
    let spaces = " ".repeat(160_000);
    assert!(tokenizer.check_length(&spaces, 20_000).is_ok());
    assert!(matches!(tokenizer.check_length(&spaces, 19_999), Err(Error::TooLong { tokens: 20_000, .. })));

    // The count is that of a text which goes on as it began, a token to a byte.
    let huge = "x".repeat(100_000) + &" ".repeat(9_900_000);
    assert!(matches!(tokenizer.check_length(&huge, 100), Err(Error::TooLong { tokens: 10_000_000, .. })));
}
