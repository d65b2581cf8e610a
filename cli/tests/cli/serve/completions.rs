//! The raw routes, as evaluation harnesses use them: batches of prompts, `echo`, and biases and tokens by their text.

use super::*;

const PLAIN: &str = "-m . -dev cpu -t 1";

fn with(mut request: Value, changes: Value) -> Value {
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request
}

impl Client {
    fn complete(&self, request: &Value) -> Value {
        let reply = self.post("/v1/completions", request);
        assert_eq!(reply.status, 200, "{}", reply.body);
        reply.json()
    }

    fn first_choice(&self, request: &Value) -> Value {
        self.complete(request)["choices"][0].take()
    }
}

fn column(rows: &Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[test]
fn a_batch_gives_what_its_prompts_do_alone_whole_or_streamed() {
    let bench = Bench::new();
    let server = Server::start(&bench, &format!("{PLAIN} -np 2"));
    let prompts = json!(["a long prompt, which ends last", [7, 8], ["mixed", 9], "b", "c"]);
    let request = json!({"prompt": prompts, "max_tokens": 6, "seed": 4, "ignore_eos": true, "cache_prompt": false});
    let alone = |prompt: &Value| server.first_choice(&with(request.clone(), json!({"prompt": prompt})))["text"].take();
    let want: Value = prompts.as_array().unwrap().iter().map(alone).collect();

    let whole = server.complete(&request);
    assert_eq!(column(&whole["choices"], "text"), want);
    assert_eq!(column(&whole["choices"], "index"), json!([0, 1, 2, 3, 4]));
    // The model has a token for each byte.
    assert_eq!(whole["usage"]["prompt_tokens"], 30 + 2 + 6 + 1 + 1);
    assert_eq!(whole["usage"]["completion_tokens"], 5 * 6);
    assert_eq!(column(&server.post("/completion", &request).json(), "content"), want);

    let streamed = with(request, json!({"stream": true, "stream_options": {"include_usage": true}}));
    let reply = server.post("/v1/completions", &streamed);
    let mut chunks = reply.chunks();
    assert_eq!(chunks.pop().unwrap()["usage"], whole["usage"]);
    assert!(reply.body.matches("[DONE]").count() == 1 && reply.body.ends_with("data: [DONE]\n\n"));
    let choices: Vec<Value> = chunks.iter().map(|chunk| chunk["choices"][0].clone()).collect();
    let native = server.post("/completion", &streamed).chunks();
    for index in 0..5 {
        for (pieces, text_key, end_key) in [(&choices, "text", "finish_reason"), (&native, "content", "stop_type")] {
            let own: Vec<&Value> = pieces.iter().filter(|piece| piece["index"] == index).collect();
            assert_eq!(own.iter().map(|piece| piece[text_key].as_str().unwrap()).collect::<String>(), want[index]);
            assert_eq!(own.iter().position(|piece| piece[end_key].is_string()), Some(own.len() - 1));
        }
    }
}

#[test]
fn further_replies_to_a_prompt_take_the_next_seeds_and_reuse_it() {
    let bench = Bench::new();
    let server = Server::start(&bench, PLAIN);
    let request = json!({"prompt": "abcdefgh", "max_tokens": 6, "seed": 4, "ignore_eos": true});
    let replies = server.post("/completion", &with(request.clone(), json!({"n_cmpl": 3}))).json();
    assert_eq!(column(&replies, "tokens_cached"), json!([0, 7, 7]));
    let with_seed = |seed: u64| server.first_choice(&with(request.clone(), json!({"seed": seed})))["text"].take();
    assert_eq!(column(&replies, "content"), json!([4, 5, 6].map(with_seed)));

    let usage = server.complete(&with(request, json!({"prompt": ["ab", "c"], "n": 2})))["usage"].take();
    assert_eq!(json!([usage["prompt_tokens"], usage["completion_tokens"]]), json!([3, 24]));
}

#[test]
fn a_batch_leaves_room_for_another_client_and_ends_with_its_connection() {
    let bench = Bench::new();
    let server = Server::start(&bench, &format!("{PLAIN} -np 2"));
    let batch = json!({"prompt": vec!["a"; 2048], "max_tokens": 100, "ignore_eos": true});
    let connection = server.open("POST /v1/completions", "", &batch.to_string());
    server.wait_for_metric("llamacpp:requests_processing 1");
    assert_eq!(server.chat(json!({"max_tokens": 2})).status, 200);
    server.wait_for_metric("llamacpp:requests_processing 1");
    drop(connection);
    server.wait_for_metric("llamacpp:requests_processing 0");
    assert!(server.get("/v1/cache")["decode"]["tokens"].as_u64().unwrap() < 2048 * 99);
}

#[test]
fn a_bad_prompt_in_a_batch_is_named_before_any_is_begun() {
    let bench = Bench::new();
    let server = Server::start(&bench, PLAIN);
    for (request, cause) in [
        (json!({"prompt": ["a", "b".repeat(600)]}), "context of 512; raise -c or shorten the prompt (in `prompt[1]`)"),
        (json!({"prompt": [[1], [2], [999]]}), "no token 999 in a vocabulary of 257 (in `prompt[2]`)"),
        (json!({"prompt": ["a", []]}), "empty; give at least one token (in `prompt[1]`)"),
        (json!({"prompt": ["a", true]}), "(in `prompt[1]`)"),
        (json!({"prompt": []}), "`prompt`"),
        (json!({"prompt": vec!["a"; 1025], "n": 2}), "the limit is 2048"),
        (json!({"prompt": "a", "n": 129}), "`n`"),
        (json!({"prompt": vec!["a".repeat(500); 42], "echo": true, "logprobs": 100}), "20763 tokens in all"),
        (json!({"prompt": vec!["a"; 16], "n": 2, "logprobs": 100}), "each of 32 replies may have 324 tokens"),
        (json!({"prompt": "a", "n": 32, "logprobs": 100, "max_tokens": 325}), "`max_tokens`"),
    ] {
        server.post("/v1/completions", &request).assert_refused(400, cause);
    }
    assert_eq!(server.get("/v1/cache")["prefill"]["tokens"], 0);
    server.chat(json!({"echo": true})).assert_refused(400, "`echo`");
}

#[test]
fn many_replies_with_log_probabilities_may_be_short_or_streamed() {
    let bench = Bench::new();
    let server = Server::start(&bench, PLAIN);
    let request = json!({"prompt": "a", "n": 32, "logprobs": 100, "logit_bias": {"256": 99}});
    let short = server.complete(&with(request.clone(), json!({"max_tokens": 324})));
    assert_eq!(short["choices"].as_array().unwrap().len(), 32);
    let chunks = server.post("/v1/completions", &with(request, json!({"stream": true}))).chunks();
    assert_eq!(chunks.iter().filter(|chunk| chunk["choices"][0]["finish_reason"] == "stop").count(), 32);
}

/// The request is that of `LocalCompletionsAPI._create_payload` in lm-evaluation-harness's
/// `lm_eval/models/openai_completions.py`.
#[test]
fn an_echoed_prompt_has_the_log_probabilities_that_score_gives() {
    let bench = Bench::new();
    let ids: Vec<u32> = (0..40).map(|at| 32 + at * at % 90).collect();
    bench.write("ids", json!(ids).to_string());
    let perplexity: f64 = bench.run("score -m . -dev cpu --ids ids").out.split(' ').nth(1).unwrap().parse().unwrap();
    let server = Server::start(&bench, &format!("{PLAIN} -ub 16"));
    let request = json!({"prompt": [ids, ids], "temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": true});

    // The second time, a whole conversation is there to be reused.
    for most_tokens in [1, 0] {
        let choices = server.complete(&with(request.clone(), json!({"max_tokens": most_tokens})))["choices"].take();
        assert_eq!(choices[0]["logprobs"], choices[1]["logprobs"]);
        let logprobs = &choices[0]["logprobs"];
        for list in ["tokens", "token_logprobs", "top_logprobs", "text_offset"] {
            assert_eq!(logprobs[list].as_array().unwrap().len(), 40 + most_tokens, "{list}");
        }
        assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
        let sum: f64 = (1..40).map(|at| logprobs["token_logprobs"][at].as_f64().unwrap()).sum();
        assert!((sum / 39.0 + perplexity.ln()).abs() < 1e-4, "{sum}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn scoring_a_prompt_does_not_hold_a_step_s_logits() {
    use candle_core::Tensor;

    const COPIES: usize = 256;
    let mut model = TinyModel::mixtral();
    model.config["vocab_size"] = (COPIES * VOCABULARY).into();
    for name in ["model.embed_tokens.weight", "lm_head.weight"] {
        let repeated = Tensor::cat(&[&model.tensors[name]; COPIES], 0).unwrap();
        model.tensors.insert(name.into(), repeated);
    }
    let bench = Bench { folder: model.save(), environment: Vec::new() };
    let server = Server::start(&bench, &format!("{PLAIN} -ub 512"));
    let request = json!({"prompt": "a".repeat(500), "max_tokens": 0, "echo": true});
    server.complete(&request);
    let before = server.memory_kib("VmHWM");
    let scored = server.first_choice(&with(request, json!({"logprobs": 1})));
    assert!(scored["logprobs"]["token_logprobs"][499].is_number());
    // The prompt's logits take 125 MiB.
    assert!(server.memory_kib("VmHWM") - before < 48 << 10);
}

/// That harness drops the last entry of each list, as the generated token's.
#[test]
fn an_echo_lists_an_end_token_and_counts_offsets_in_characters() {
    let bench = Bench::new();
    let server = Server::start(&bench, PLAIN);
    let request =
        json!({"prompt": "aé<end>b", "echo": true, "logprobs": 0, "max_tokens": 2, "logit_bias": {"256": 99}});
    let choice = server.first_choice(&request);
    assert_eq!(choice["text"], "aé<end>b");
    assert_eq!(choice["logprobs"]["tokens"], json!(["a", r"bytes:\xc3", r"bytes:\xa9", "<end>", "b", "<end>"]));
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 1, 1, 2, 7, 8]));
    let by_ids = server.first_choice(&with(request.clone(), json!({"prompt": [97, 0xc3, 0xa9, 256, 98]})));
    assert_eq!(by_ids, choice);

    let going_on = with(request, json!({"logit_bias": {"z": 99}}));
    let whole = server.first_choice(&going_on);
    assert_eq!(whole["text"], "aé<end>bzz");
    let chunks = server.post("/v1/completions", &with(going_on.clone(), json!({"stream": true}))).chunks();
    let choices = || chunks.iter().map(|chunk| &chunk["choices"][0]);
    assert_eq!(choices().map(|choice| choice["text"].as_str().unwrap()).collect::<String>(), whole["text"]);
    for list in ["token_logprobs", "text_offset"] {
        let joined: Value =
            choices().filter_map(|choice| choice["logprobs"][list].as_array().cloned()).flatten().collect();
        assert_eq!(joined, whole["logprobs"][list]);
    }
    let unechoed = server.first_choice(&with(going_on.clone(), json!({"echo": false})));
    assert_eq!(unechoed["logprobs"]["text_offset"], json!([8, 9]));
    let unscored = server.first_choice(&with(going_on, json!({"logprobs": null})));
    assert!(unscored["text"] == whole["text"] && unscored["logprobs"].is_null());
}

#[test]
fn alternatives_that_are_parts_of_characters_keep_their_own_keys() {
    let bench = Bench::new();
    let server = Server::start(&bench, PLAIN);
    let logprobs =
        server.first_choice(&json!({"prompt": "a", "logprobs": 100, "max_tokens": 1, "ignore_eos": true}))["logprobs"]
            .take();
    let by_key = logprobs["top_logprobs"][0].as_object().unwrap();
    assert_eq!(by_key.len(), 100);
    for listed in logprobs["content"][0]["top_logprobs"].as_array().unwrap() {
        if let Some(byte @ 0x80..=0xff) = listed["id"].as_u64() {
            assert_eq!(by_key[&format!(r"bytes:\x{byte:02x}")], listed["logprob"]);
        }
    }
}

#[test]
fn a_bias_on_a_text_is_one_on_each_of_its_tokens() {
    let bench = Bench::new();
    let server = Server::start(&bench, PLAIN);
    let reply_with = |biases: Value| {
        let request = json!({"prompt": "a", "n_predict": 30, "seed": 4, "logit_bias": biases, "cache_prompt": false});
        server.post("/completion", &request).json()["tokens"].take()
    };
    let want = reply_with(json!([[120, 30], [121, 30], [122, 30]]));
    assert!(want.as_array().unwrap().iter().all(|token| (120..=122).contains(&token.as_u64().unwrap())));
    assert_eq!(reply_with(json!([["xyz", 30]])), want);
    assert_eq!(reply_with(json!({"xy": 30, "122": 30})), want);
    assert_eq!(reply_with(json!([["xyz", 30], ["xz", false]])), json!(vec![121; 30]));
    assert_eq!(reply_with(json!({"1.": 30})), reply_with(json!([[49, 30], [46, 30]])));
    assert_eq!(reply_with(json!({"1e2": 30})), reply_with(json!([["1e2", 30]])));
    // As in llama-server, the spelling of a special token is text here.
    assert_eq!(reply_with(json!([["<end>", 30]])), reply_with(json!([["<", 30], ["end", 30], [">", 30]])));
    assert_eq!(content(&server.chat(json!({"max_tokens": 3, "logit_bias": {"z": 99}}))), "zzz");
    server.chat(json!({"logit_bias": [["z", "much"]]})).assert_refused(400, "`logit_bias`");
}

#[test]
fn special_tokens_are_shown_if_they_are_preserved_or_all_are() {
    let bench = replies::reciting(&["<one>", "Aa", "<two>", "Bb"]);
    let request = json!({"prompt": "x", "max_tokens": 4, "logprobs": 0});
    let server = Server::start(&bench, PLAIN);
    assert_eq!(server.first_choice(&request)["text"], "AaBb");
    let preserving = with(request.clone(), json!({"preserved_tokens": ["<two>", "no token", "<one><two>"]}));
    let choice = server.first_choice(&preserving);
    assert_eq!(choice["text"], "Aa<two>Bb");
    assert_eq!(choice["logprobs"]["text_offset"], json!([1, 1, 3, 8]));
    assert_eq!(server.post("/completion", &with(preserving, json!({"stop": "<two>"}))).json()["stop_type"], "word");

    let server = Server::start(&bench, &format!("{PLAIN} --special"));
    assert_eq!(server.first_choice(&request)["text"], "<one>Aa<two>Bb");
    assert_eq!(content(&server.chat(json!({"max_tokens": 4}))), "AaBb");
}

#[test]
fn an_end_token_that_is_written_out_has_its_log_probability() {
    let bench = Bench::new();
    let server = Server::start(&bench, PLAIN);
    let request = json!({"prompt": "a", "logprobs": 0, "logit_bias": {"256": 99}});
    assert_eq!(server.first_choice(&request)["logprobs"]["tokens"], json!([]));
    let choice = server.first_choice(&with(request, json!({"preserved_tokens": ["<end>"]})));
    assert_eq!(choice["text"], "<end>");
    assert_eq!(choice["logprobs"]["tokens"], json!(["<end>"]));
}

#[test]
fn in_every_chat_api_a_stop_string_ends_the_answer_and_not_the_thought() {
    let bench = replies::reciting(&["<think>", "Say Done.", "</think>", "Nine. Done", " twice"]);
    bench.write("chat_template.jinja", "{# <think></think> #}{% for m in messages %}{{ m.content }}{% endfor %}");
    let server = Server::start(&bench, PLAIN);
    let messages = json!([{"role": "user", "content": "hi"}]);
    for (route, request, answer) in [
        ("/v1/chat/completions", json!({"messages": messages, "stop": "Done"}), "/choices/0/message/content"),
        ("/v1/messages", json!({"messages": messages, "stop_sequences": ["Done"], "max_tokens": 9}), "/content/1/text"),
        ("/v1/responses", json!({"input": "hi", "stop": "Done"}), "/output/1/content/0/text"),
    ] {
        let reply = server.post(route, &request).json();
        assert_eq!(reply.pointer(answer), Some(&json!("Nine. ")), "{reply}");
    }
    assert_eq!(server.first_choice(&json!({"prompt": "hi", "stop": "Done"}))["text"], "Say ");
}

#[test]
fn without_reuse_a_repeated_request_repeats_every_bit() {
    let bench = Bench::new();
    let server = Server::start(&bench, &format!("{PLAIN} --no-cache-prompt"));
    let request = json!({"prompt": "Some words. ".repeat(30), "max_tokens": 5, "temperature": 0, "logprobs": 3});
    let cached = |reply: &Value| reply["usage"]["prompt_tokens_details"]["cached_tokens"].clone();
    let first = server.complete(&request);
    let again = server.complete(&request);
    assert!(cached(&again) == 0 && again["choices"] == first["choices"]);
    assert_eq!(cached(&server.complete(&with(request, json!({"cache_prompt": true})))), 359);
}

/// The requests are those of `RemoteTokenizer` in lm-evaluation-harness's `lm_eval/utils.py`.
#[test]
fn a_harness_can_use_the_server_s_tokenizer() {
    let bench = Bench::new();
    let settings = json!({"bos_token": "<end>", "eos_token": {"content": "<end>"}, "add_bos_token": true});
    bench.write("tokenizer_config.json", settings.to_string());
    let server = Server::start(&bench, PLAIN);
    assert_eq!(
        server.get("/tokenizer_info"),
        json!({"bos_token": "<end>", "eos_token": "<end>", "chat_template": null})
    );
    let tokens = |request: Value| server.post("/tokenize", &request).json()["tokens"].take();
    assert_eq!(tokens(json!({"prompt": "a<end>", "add_special_tokens": false})), json!([97, 256]));
    assert_eq!(tokens(json!({"prompt": "a"})), json!([256, 97]));
    assert_eq!(server.post("/detokenize", &json!({"tokens": [97, 256]})).json()["prompt"], "a<end>");

    let choice = server.first_choice(&json!({"prompt": "ab", "echo": true, "logprobs": 0, "max_tokens": 0}));
    assert_eq!(json!([choice["text"], choice["logprobs"]["text_offset"]]), json!(["ab", [0, 0, 1]]));
}
