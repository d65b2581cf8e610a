//! Small vocabularies with the habits of Gemma's. The tokens expected of GGUF files are those that llama.cpp, through
//! llama-cpp-python 0.3.36, gives for the same vocabularies.

use serde_json::json;

use super::*;
use crate::folder::Folder;
use crate::gguf::{Metadata, Value};

const NORMAL: i64 = 1;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const BYTE: i64 = 6;

/// BOS and EOS come first. Some ordinary pieces and the bytes are added, and earlier tokens score higher.
fn from_gguf(model: &str, groups: &[(i64, &[&str])], more: (&str, Value)) -> Tokenizer {
    let mut tokens = Vec::new();
    let mut kinds = Vec::new();
    let bytes: Vec<String> = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>")).collect();
    let bytes: Vec<&str> = bytes.iter().map(String::as_str).collect();
    for &(kind, texts) in groups.iter().chain(&[(NORMAL, &["ab", "▁a", "▁", "a", "b"][..]), (BYTE, &bytes)]) {
        tokens.extend(texts.iter().map(|&text| Value::String(text.into())));
        kinds.resize(tokens.len(), Value::Integer(kind));
    }
    let entries = [
        ("model", Value::String(model.into())),
        ("scores", Value::Array((0..tokens.len()).map(|id| Value::Float(-(id as f64))).collect())),
        ("tokens", Value::Array(tokens)),
        ("token_type", Value::Array(kinds)),
        ("bos_token_id", Value::Integer(0)),
        ("eos_token_id", Value::Integer(1)),
        ("add_space_prefix", Value::Bool(false)),
        ("add_bos_token", Value::Bool(model == "llama")),
        more,
    ];
    let entries = entries.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
    Tokenizer::from_gguf(&Metadata(entries.collect())).unwrap()
}

/// The tokens have the types that real files give them.
pub(crate) fn gemma4() -> Tokenizer {
    let groups: [(i64, &[&str]); 4] = [
        (CONTROL, &["<bos>", "<turn|>", "<|turn>", "<|think|>"]),
        (NORMAL, &["<eos>"]),
        (USER_DEFINED, &["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<|\"|>"]),
        (NORMAL, &["\n", "\n\n", "\n\n\n", "▁▁"]),
    ];
    let merges = ["\n \n", "▁ ▁", "a b", "▁ a"].map(|merge| Value::String(merge.into()));
    from_gguf("gemma4", &groups, ("merges", Value::Array(merges.into())))
}

fn texts_of(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<String> {
    ids.iter().map(|&id| tokenizer.inner.id_to_token(id).unwrap()).collect()
}

/// Also checks that the tokens spell the text again.
#[track_caller]
fn assert_encodes(tokenizer: &Tokenizer, text: &str, want: &[&str]) {
    let ids = tokenizer.encode(text).unwrap();
    assert_eq!(texts_of(tokenizer, &ids), want);
    let mut stream = TextStream::default();
    assert_eq!(ids.iter().map(|&id| stream.push(&tokenizer.spelling(id))).collect::<String>(), text);
}

#[track_caller]
fn assert_has_one_bos(tokenizer: &Tokenizer) {
    for prompt in ["a", "<bos>a"] {
        assert_eq!(texts_of(tokenizer, &tokenizer.encode_prompt(prompt).unwrap()), ["<bos>", "a"]);
    }
}

#[test]
fn gemma3_adds_no_space_and_takes_runs_of_space_whole() {
    let groups: [(i64, &[&str]); 2] = [
        (CONTROL, &["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"]),
        (USER_DEFINED, &["\n", "\n\n", "  ", "<td>"]),
    ];
    let tokenizer = from_gguf("llama", &groups, ("pre", Value::String("default".into())));
    assert_encodes(&tokenizer, "ab a", &["ab", "▁a"]);
    assert_encodes(&tokenizer, "a   ab\n\n\n<td>é", &["a", "  ", "▁", "ab", "\n\n", "\n", "<td>", "<0xC3>", "<0xA9>"]);
    assert_encodes(&tokenizer, "<start_of_turn>a<end_of_turn>\n", &["<start_of_turn>", "a", "<end_of_turn>", "\n"]);
    assert_eq!(texts_of(&tokenizer, tokenizer.end_tokens()), ["<eos>", "<end_of_turn>"]);
    assert_has_one_bos(&tokenizer);
}

#[test]
fn gemma4_merges_within_lines_and_ends_before_a_tool_s_result() {
    let tokenizer = gemma4();
    assert_encodes(&tokenizer, "ab a", &["ab", "▁a"]);
    assert_encodes(&tokenizer, "a   ab\n\n\né", &["a", "▁▁", "▁", "ab", "\n\n\n", "<0xC3>", "<0xA9>"]);
    assert_encodes(&tokenizer, "a\n\n\n\nb", &["a", "\n\n", "\n\n", "b"]);
    let markers = ["<|turn>", "<|channel>", "a", "<channel|>", "<|\"|>", "<|tool_response>", "<eos>"];
    assert_encodes(&tokenizer, &markers.concat(), &markers);
    assert_eq!(texts_of(&tokenizer, tokenizer.end_tokens()), ["<turn|>", "<eos>", "<|tool_response>"]);
    assert_has_one_bos(&tokenizer);
}

/// The steps are those of `GemmaTokenizer` in transformers, whose decoder turns every `▁` into a space.
#[test]
fn gemma_s_tokenizer_json_spells_its_added_spaces_and_gets_bos() {
    let added = |id: u32, content: &str| {
        json!({"id": id, "content": content, "special": content.starts_with('<'), "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false})
    };
    let description = json!({
        "added_tokens": [added(0, "<bos>"), added(1, "<|turn>"), added(2, "<turn|>"), added(3, "▁▁")],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "model": {"type": "BPE", "byte_fallback": true, "merges": [["▁", "▁"]],
            "vocab": {"<bos>": 0, "<|turn>": 1, "<turn|>": 2, "▁▁": 3, "▁": 4, "a": 5}},
    });
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), description.to_string()).unwrap();
    std::fs::write(folder.path().join("tokenizer_config.json"), r#"{"bos_token": "<bos>"}"#).unwrap();
    let tokenizer = Tokenizer::from_folder(&Folder(folder.path().into())).unwrap();
    assert_encodes(&tokenizer, "a   a", &["a", "▁▁", "▁", "a"]);
    assert_eq!(texts_of(&tokenizer, tokenizer.end_tokens()), ["<turn|>"]);
    assert_has_one_bos(&tokenizer);
}
