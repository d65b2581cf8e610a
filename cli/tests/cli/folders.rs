//! Which of a folder's files are read, and the limits on models and texts.
//!
//! The ids and prompts that are expected here are those of `AutoTokenizer` in transformers 5.27.1 for the same files.

use std::collections::HashMap;

use candle_core::Tensor;
use serde_json::json;

use crate::*;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const SETTINGS: &str = "tokenizer_config.json";
const EMBEDDING: &str = "model.embed_tokens.weight";
const OUTPUT: &str = "lm_head.weight";

type Tensors = HashMap<String, Tensor>;

/// The weights of the bench's model after some training.
fn tuned() -> Tensors {
    TinyModel::mixtral().tensors.into_iter().map(|(name, tensor)| (name, (tensor * 1.1).unwrap())).collect()
}

fn save(bench: &Bench, name: &str, tensors: &Tensors) {
    candle_core::safetensors::save(tensors, bench.path(name)).unwrap();
}

/// Saves two shards whose names start with `stem`, and returns their index.
fn save_shards(bench: &Bench, stem: &str, tensors: &Tensors) -> String {
    let (first, second): (Tensors, Tensors) =
        tensors.clone().into_iter().partition(|(name, _)| name.contains("expert"));
    let mut weight_map = json!({});
    for (number, shard) in [(1, first), (2, second)] {
        let file = format!("{stem}-0000{number}-of-00002.safetensors");
        save(bench, &file, &shard);
        for name in shard.keys() {
            weight_map[name] = file.clone().into();
        }
    }
    json!({"weight_map": weight_map}).to_string()
}

fn remove(bench: &Bench, name: &str) {
    std::fs::remove_file(bench.path(name)).unwrap();
}

/// Sets some keys of a JSON file, which need not exist.
fn set(bench: &Bench, name: &str, changes: Value) {
    let mut json = if bench.path(name).exists() { read_json(&bench.path(name)) } else { json!({}) };
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    bench.write(name, json.to_string());
}

const SCORE: &str = "score -dev cpu --ids ids.json -m";

fn score(bench: &Bench, model: &str) -> String {
    bench.write("ids.json", "[1, 2, 3, 4, 5, 6]");
    bench.run(&format!("{SCORE} {model}")).out
}

/// The score of a folder that has these weights and no others.
fn score_alone(tensors: &Tensors, options: &str) -> String {
    let bench = Bench::new();
    save(&bench, SINGLE, tensors);
    score(&bench, &format!(".{options}"))
}

#[test]
fn a_named_file_is_run_and_quantised_in_place_of_the_one_beside_it() {
    let bench = Bench::new();
    save(&bench, "tuned.safetensors", &tuned());
    for options in ["", " --quantize q8_0"] {
        let base = score(&bench, &format!(".{options}"));
        let named = score(&bench, &format!("tuned.safetensors{options}"));
        assert_eq!(named, score_alone(&tuned(), options));
        assert_ne!(named, base);
    }
    remove(&bench, SINGLE);
    bench.assert_refused(&format!("{SCORE} ."), 1, "such as its tuned.safetensors");
}

#[test]
fn the_configuration_goes_before_the_single_file_and_that_before_the_index() {
    let bench = Bench::new();
    let base = score(&bench, ".");
    let tuned_score = score_alone(&tuned(), "");
    bench.write(INDEX, save_shards(&bench, "model", &tuned()));
    assert_eq!(score(&bench, "."), base);
    for named in ["model-00002-of-00002.safetensors", INDEX] {
        assert_eq!(score(&bench, named), tuned_score);
    }

    set(&bench, "config.json", json!({"transformers_weights": INDEX}));
    assert_eq!(score(&bench, "."), tuned_score);
    assert_eq!(score(&bench, SINGLE), base);
    set(&bench, "config.json", json!({"transformers_weights": "../model.safetensors"}));
    bench.assert_refused(&format!("{SCORE} ."), 1, "transformers_weights");

    set(&bench, "config.json", json!({"transformers_weights": null}));
    remove(&bench, SINGLE);
    assert_eq!(score(&bench, "."), tuned_score);
}

#[test]
fn a_stale_index_is_passed_over_and_a_missing_shard_is_named() {
    let bench = Bench::new();
    let base = score(&bench, ".");
    bench.write(INDEX, r#"{"weight_map": {"lm_head.weight": "gone.safetensors"}}"#);
    assert_eq!(score(&bench, "."), base);

    let index = save_shards(&bench, "tuned", &tuned());
    let shard = "tuned-00001-of-00002.safetensors";
    assert_eq!(score(&bench, shard), score_alone(&tuned(), ""));
    remove(&bench, "tuned-00002-of-00002.safetensors");
    bench.assert_refused(&format!("{SCORE} {shard}"), 1, "one of 2 shards, and the folder has 1");
    bench.write("model.safetensors.index.tuned.json", index);
    bench.assert_refused(&format!("{SCORE} {shard}"), 1, "has no tuned-00002-of-00002.safetensors");
}

#[test]
fn tied_weights_are_found_under_either_name() {
    let mut both = tuned();
    both.insert(OUTPUT.into(), both[EMBEDDING].clone());
    let want = score_alone(&both, "");
    let without = |name: &str| both.clone().into_iter().filter(|(own, _)| own != name).collect::<Tensors>();
    let base_class = without(OUTPUT).into_iter().map(|(name, tensor)| (name.replacen("model.", "", 1), tensor));
    let nested = |(name, tensor): (String, Tensor)| (name.replacen("model.", "language_model.model.", 1), tensor);
    let multimodal = without(EMBEDDING).into_iter().map(nested);

    let bench = Bench::new();
    set(&bench, "config.json", json!({"tie_word_embeddings": true}));
    for tensors in [base_class.collect(), multimodal.collect(), without(OUTPUT), without(EMBEDDING)] {
        save(&bench, SINGLE, &tensors);
        assert_eq!(score(&bench, "."), want);
    }
    // Mixtral's weights are not tied unless the configuration says so.
    for tied in [json!(false), Value::Null] {
        set(&bench, "config.json", json!({"tie_word_embeddings": tied}));
        bench.assert_refused(&format!("{SCORE} ."), 1, EMBEDDING);
    }
}

/// The bench's tokenizer has a token for each byte, and `<end>` as 256.
fn ids(bench: &Bench, text: &str, options: &str) -> Value {
    bench.write("text", text);
    bench.json(&format!("tokenize -m . -f text{options}"))
}

#[test]
fn the_settings_declare_tokens_and_hide_the_older_files() {
    let bench = Bench::new();
    let decoder = json!({"258": {"content": "<b>", "lstrip": true}, "257": {"content": "<a>", "special": true}});
    let settings = json!({"added_tokens_decoder": decoder, "additional_special_tokens": ["<e>"], "pad_token": "<c>", "image_token": "<d>"});
    set(&bench, SETTINGS, settings);
    set(&bench, "added_tokens.json", json!({"<f>": 262}));
    assert_eq!(ids(&bench, "<a> <b><c><d><e><f>", ""), json!([257, 258, 259, 260, 261, 60, 102, 62]));
    assert_eq!(ids(&bench, "<a><b>", " --no-parse-special"), json!([60, 97, 62, 258]));
}

#[test]
fn the_older_files_declare_tokens_too() {
    let bench = Bench::new();
    set(&bench, "added_tokens.json", json!({"<B>": 258, "<A>": 257}));
    let special_tokens = json!({"eos_token": {"content": "<A>"}, "additional_special_tokens": ["<C>"]});
    set(&bench, "special_tokens_map.json", special_tokens);
    assert_eq!(ids(&bench, "<A><B><C>", ""), json!([257, 258, 259]));
    assert_eq!(ids(&bench, "<A><B>", " --no-parse-special"), json!([60, 65, 62, 258]));
}

#[test]
fn a_token_that_is_declared_twice_is_described_as_transformers_describes_it() {
    let bench = Bench::new();
    let stripping = json!({"__type": "AddedToken", "content": "<a>", "lstrip": true});
    set(&bench, SETTINGS, json!({"eos_token": "<a>", "pad_token": stripping, "additional_special_tokens": ["<a>"]}));
    assert_eq!(ids(&bench, " <a>", ""), json!([257]));

    let bench = Bench::new();
    set(&bench, SETTINGS, json!({"extra_special_tokens": {"eot": "<a>"}, "additional_special_tokens": ["<b>"]}));
    set(&bench, "special_tokens_map.json", json!({"additional_special_tokens": ["<c>"]}));
    assert_eq!(ids(&bench, "<a><b><c>", ""), json!([257, 60, 98, 62, 258]));
}

#[test]
fn a_vocabulary_and_its_merges_stand_in_for_the_tokenizer() {
    let bench = Bench::new();
    remove(&bench, "tokenizer.json");
    set(&bench, "vocab.json", json!({"a": 0, "A": 1, "Ġ": 2, "Ġa": 3, "1": 4, "11": 5}));
    bench.write("merges.txt", "#version: 0.2\nĠ a\n1 1\n");
    bench.write("text", "a");
    bench.assert_refused("tokenize -m . -f text", 1, "has no tokenizer.json");
    for (class, want) in [("Qwen2Tokenizer", json!([1, 3, 4, 4, 6])), ("GPT2Tokenizer", json!([1, 3, 5, 6]))] {
        set(&bench, SETTINGS, json!({"tokenizer_class": class}));
        assert_eq!(ids(&bench, "A a11<|endoftext|>", ""), want);
    }
}

#[test]
fn the_tokenizer_s_own_file_decides_on_bos() {
    let bench = Bench::new();
    let prompt_tokens = || {
        bench.run("run -m . -dev cpu --raw -p a -n 1 --stats s.json");
        read_json(&bench.path("s.json"))["timings"]["prompt_n"].clone()
    };
    let settings = json!({"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<end>", "add_bos_token": true});
    set(&bench, SETTINGS, settings);
    assert_eq!(prompt_tokens(), 1);

    let parts = json!([{"SpecialToken": {"id": "<end>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let special_tokens = json!({"<end>": {"id": "<end>", "ids": [256], "tokens": ["<end>"]}});
    let processor =
        json!({"type": "TemplateProcessing", "single": parts, "pair": parts, "special_tokens": special_tokens});
    set(&bench, "tokenizer.json", json!({"post_processor": processor}));
    set(&bench, SETTINGS, json!({"add_bos_token": false}));
    assert_eq!(prompt_tokens(), 2);
}

fn prompt(bench: &Bench, tools: Value) -> String {
    bench.write("chat.json", json!({"messages": [{"role": "user", "content": "Hi"}], "tools": tools}).to_string());
    bench.run("template -m . -f chat.json").out
}

#[test]
fn every_named_token_reaches_the_template() {
    let bench = Bench::new();
    let settings = json!({
        "chat_template": "{{ bos_token }} {{ eos_token }} {{ pad_token }} {{ boi_token }} {{ eot }} {{ unk_token is defined }}",
        "bos_token": "<old>",
        "pad_token": {"__type": "AddedToken", "content": "<pad>"},
        "boi_token": "<boi>",
        "extra_special_tokens": {"eot": "<eot>"},
    });
    set(&bench, SETTINGS, settings);
    set(&bench, "special_tokens_map.json", json!({"bos_token": "<bos>", "eos_token": {"content": "<end>"}}));
    assert_eq!(prompt(&bench, Value::Null), "<bos> <end> <pad> <boi> <eot> False");
}

#[test]
fn templates_are_found_in_each_place_and_tools_choose_theirs() {
    let bench = Bench::new();
    let prompts = || [Value::Null, json!([{"name": "look"}])].map(|tools| prompt(&bench, tools));
    // These two are read by `AutoProcessor`.
    set(&bench, SETTINGS, json!({"chat_template": null}));
    set(&bench, "chat_template.json", json!({"chat_template": "json"}));
    assert_eq!(prompts(), ["json", "json"]);
    set(&bench, "processor_config.json", json!({"chat_template": "processor"}));
    assert_eq!(prompts(), ["processor", "processor"]);

    let named =
        json!([{"name": "tool_use", "template": "{{ tools[0].name }}"}, {"name": "default", "template": "listed"}]);
    set(&bench, SETTINGS, json!({"chat_template": named}));
    assert_eq!(prompts(), ["listed", "look"]);
    bench.write("chat_template.jinja", "file");
    assert_eq!(prompts(), ["file", "file"]);
    std::fs::create_dir(bench.path("additional_chat_templates")).unwrap();
    bench.write("additional_chat_templates/tool_use.jinja", "tools");
    assert_eq!(prompts(), ["file", "tools"]);
}

#[test]
fn a_limit_is_named_when_it_is_hit() {
    let bench = Bench::new();
    bench.write("ids.json", "[1, 2]");
    bench.write(SINGLE, (101u64 << 20).to_le_bytes());
    bench.assert_refused(&format!("{SCORE} ."), 1, "limit of 100 MiB");

    std::fs::File::create(bench.path("huge")).unwrap().set_len(257 << 20).unwrap();
    bench.assert_refused("tokenize -m . -f huge", 1, "limit of 256 MiB");

    let deep = format!(r#"{{"a": {}{}}}"#, "[".repeat(200), "]".repeat(200));
    bench.write("deep.json", &deep);
    bench.assert_refused("template -m . -f deep.json", 1, "limit of 128 levels");
    bench.write(SETTINGS, &deep);
    bench.assert_refused("tokenize -m . -f ids.json", 1, "limit of 128 levels");
}
