//! `/infill`, as editors use it. The prompts expected are those of `format_prompt_infill` in llama.cpp's
//! `tools/server/server-common.cpp`.

use super::*;

const PLAIN: &str = "-m . -dev cpu -t 1";
/// What the model writes after its middle token: a line in the block, and one after it.
const CODE: [&str; 4] = ["ONE\n", "    TWO\n  ", "THREE\n", "FOUR"];

/// `others` are further special tokens of its vocabulary.
fn coder(others: &[&str]) -> Bench {
    replies::reciting(&[others, &["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], &CODE].concat())
}

impl Client {
    fn infill(&self, changes: Value) -> Reply {
        let mut request = json!({"input_prefix": "before\n", "prompt": "line", "input_suffix": "\nafter"});
        request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.post("/infill", &request)
    }

    fn infill_prompt(&self, changes: Value) -> String {
        let reply = self.infill(changes);
        reply.json()["prompt"].as_str().unwrap_or_else(|| panic!("{}", reply.body)).to_owned()
    }
}

#[test]
fn the_prompt_is_laid_out_as_llama_server_s() {
    const LOCAL: &str = "<|fim_prefix|>before\nline<|fim_suffix|>\nafter<|fim_middle|>";
    let extra = json!({"input_extra": [{"filename": "a.rs", "text": "first", "time": [1, 2]}, {"text": "second"}]});

    let bench = coder(&[]);
    let server = Server::start(&bench, PLAIN);
    assert_eq!(server.infill(json!({})).json()["content"], CODE.concat());
    assert_eq!(server.infill_prompt(json!({"input_prefix": ["befor", 101, "\n"]})), LOCAL);
    let want = format!("\n\n--- snippet ---\n\nfirst\n\n--- snippet ---\n\nsecond{LOCAL}");
    assert_eq!(server.infill_prompt(extra.clone()), want);

    let bench = coder(&["<|repo_name|>", "<|file_sep|>"]);
    let files = "<|repo_name|>myproject\n<|file_sep|>a.rs\nfirst<|file_sep|>tmp\nsecond<|file_sep|>filename\n";
    assert_eq!(Server::start(&bench, PLAIN).infill_prompt(extra.clone()), format!("{files}{LOCAL}"));

    bench.write("tokenizer_config.json", json!({"bos_token": "<end>", "add_bos_token": true}).to_string());
    let want = format!("{files}<end><|fim_suffix|>\nafter<|fim_prefix|>before\nline<|fim_middle|>");
    assert_eq!(Server::start(&bench, &format!("{PLAIN} --spm-infill")).infill_prompt(extra), want);
}

#[test]
fn a_file_s_text_stays_text_even_where_the_tokens_are_not_marked_special() {
    const TEXT: &str = "<|fim_middle|><end><|file_sep|>";
    let bench = coder(&["<|file_sep|>"]);
    let tokenizer = std::fs::read_to_string(bench.path("tokenizer.json")).unwrap();
    for marked in ["\"special\":true", "\"special\":false"] {
        bench.write("tokenizer.json", tokenizer.replace("\"special\":true", marked));
        bench.write("tokenizer_config.json", json!({"eos_token": "<end>"}).to_string());
        let extra = json!([{"filename": TEXT, "text": TEXT}]);
        let request = json!({"input_prefix": TEXT, "prompt": TEXT, "input_suffix": TEXT, "input_extra": extra});
        // A token for each byte, and five markers.
        let want = 5 * TEXT.len() + "\nfilename\n".len() + 5;
        assert_eq!(Server::start(&bench, PLAIN).infill(request).json()["tokens_evaluated"], want, "{marked}");
    }
}

#[test]
fn what_is_far_from_the_cursor_is_left_out() {
    let bench = coder(&[]);
    let digits = "0123456789".repeat(100_000);
    let huge = json!({"input_prefix": digits, "input_suffix": digits});
    let server = Server::start(&bench, &format!("{PLAIN} -b 32"));
    // Three quarters of the batch, and what the line and two markers leave of the last.
    let local = format!("<|fim_prefix|>{}line<|fim_suffix|>01<|fim_middle|>", &digits[6..30]);
    assert_eq!(server.infill_prompt(huge.clone()), local);

    // The other files are cut at the same place wherever the cursor is, so that they can be reused.
    let extra = json!([{"text": "dropped"}, {"text": digits}]);
    let warming = server.infill(json!({"input_extra": extra, "input_prefix": "", "n_predict": 0})).json();
    let asking = server.infill(json!({"input_extra": extra, "input_prefix": digits})).json();
    assert!(warming["truncated"] == true && asking["content"] == CODE.concat());
    assert_eq!(asking["tokens_cached"], 512 - 128 - 32 - 2 + 1);

    let reply = Server::start(&bench, PLAIN).infill(huge).json();
    assert!(reply["truncated"] == true && reply["content"] == CODE.concat(), "{reply}");
}

/// The requests are those of `llama#fim` and `s:ring_update` in llama.vim's `autoload/llama.vim`, and of
/// `createRequestPayload` in llama.vscode's `src/llama-server.ts`.
#[test]
fn editors_get_what_they_read() {
    let bench = coder(&[]);
    let server = Server::start(&bench, PLAIN);
    let vim = server.infill(json!({
        "input_extra": [], "n_predict": 128, "stop": [], "n_indent": 4, "top_k": 40, "top_p": 0.9,
        "samplers": ["top_k", "top_p", "infill"], "stream": false, "cache_prompt": true, "t_max_prompt_ms": 500,
        "t_max_predict_ms": 1e9, "response_fields": ["content", "timings/predicted_n", "truncated", "timings/absent"],
    }));
    assert_eq!(vim.json(), json!({"content": "ONE\n    TWO\n  ", "timings/predicted_n": 3, "truncated": false}));
    let warming = server.infill(json!({
        "input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "temperature": 0.0, "samplers": [],
        "t_max_prompt_ms": 1, "t_max_predict_ms": 1, "response_fields": [""],
    }));
    assert_eq!(warming.json(), json!({}));

    let replies = server.infill(json!({
        "id_slot": 0, "n_predict": 128, "n_cmpl": 3, "top_k": 40, "top_p": 0.99, "samplers": ["top_k", "top_p", "infill"],
    }));
    for index in 0..3 {
        let reply = &replies.json()[index];
        assert!(reply["content"] == CODE.concat() && reply["generation_settings"]["n_ctx"] == 512, "{reply}");
    }

    let chunks = server.infill(json!({"n_indent": 4, "stream": true})).chunks();
    assert_eq!(chunks.iter().map(|chunk| chunk["content"].as_str().unwrap()).collect::<String>(), "ONE\n    TWO\n  ");
    assert_eq!(chunks.last().unwrap()["stop_type"], "limit");
}

#[test]
fn the_infill_sampler_ends_a_reply_where_no_token_stands_out() {
    let bench = coder(&[]);
    let server = Server::start(&bench, PLAIN);
    // The model gives all letters the same logit, so each of these has a tenth.
    let reply_with = |samplers: Value, ignore_eos: bool| {
        let unsure = json!([["abcdefghij", 10_000]]);
        let request = json!({"logit_bias": unsure, "n_predict": 5, "samplers": samplers, "ignore_eos": ignore_eos});
        server.infill(request).json()["content"].as_str().unwrap().len()
    };
    assert_eq!(reply_with(Value::Null, false), 5);
    assert_eq!(reply_with(json!(["top_p", "infill"]), false), 0);
    assert_eq!(reply_with(json!(["top_p", "infill"]), true), 5);
    server.infill(json!({"samplers": ["infill", "top_k"]})).assert_refused(400, "move it to the end");
}

#[test]
fn a_bad_request_or_model_is_refused_with_the_cause() {
    let bench = coder(&[]);
    let server = Server::start(&bench, PLAIN);
    for (changes, cause) in [
        (json!({"input_prefix": null}), "`input_prefix`: it is required"),
        (json!({"input_suffix": {}}), "`input_suffix`"),
        (json!({"input_prefix": [999]}), "999"),
        (json!({"prompt": ["a"]}), "`prompt`"),
        (json!({"prompt": "a".repeat(600)}), "context of 512"),
        (json!({"input_extra": [{"filename": "a"}]}), "`input_extra`: missing field `text`"),
        (json!({"input_extra": [{"filename": 1, "text": "a"}]}), "`input_extra`"),
    ] {
        server.infill(changes).assert_refused(400, cause);
    }
    Server::start(&Bench::new(), PLAIN).infill(json!({})).assert_refused(501, "has no prefix token");
}
