//! Requests as real clients send them.

use hotseat_server::Settings;

use super::embedded::Embedded;
use super::*;

#[test]
fn a_whole_number_may_be_written_as_a_float() {
    let bench = Bench::new();
    let server = Server::start(&bench, CACHED);
    let complete = |body: &str| {
        let reply = server.send("POST /completion", "", body);
        assert_eq!(reply.status, 200, "{}", reply.body);
        let reply = reply.json();
        json!([reply["tokens"], reply["completion_probabilities"]])
    };
    let integers = r#"{"prompt": [7, 80], "n_predict": 10, "seed": 1000, "top_k": 40, "n": 1, "repeat_last_n": -1,
        "repeat_penalty": 2, "n_probs": 2, "logit_bias": [[65, 3]], "cache_prompt": false}"#;
    let floats = r#"{"prompt": [7.0, 8e1], "n_predict": 1e1, "seed": 1e3, "top_k": 40.0, "n": 1.0, "repeat_last_n": -1.0,
        "repeat_penalty": 2.0, "n_probs": 2.0, "logit_bias": [[65.0, 3.0]], "cache_prompt": false}"#;
    assert_eq!(complete(floats), complete(integers));
    assert_eq!(server.post("/detokenize", &json!({"tokens": [65.0]})).json()["content"], "A");
    server.chat(json!({"top_k": 40.5})).assert_refused(400, "`top_k`");
    server.chat(json!({"seed": 1e300})).assert_refused(400, "`seed`");
    server.chat(json!({"logit_bias": [[65.5, 1]]})).assert_refused(400, "`logit_bias`");
    server.chat(json!({"logit_bias": {"-1": 1}})).assert_refused(400, "`logit_bias`");
}

#[test]
fn a_field_is_refused_only_if_its_value_would_change_the_result() {
    let bench = Bench::new();
    let server = Server::start(&bench, CACHED);
    let want = content(&server.chat(json!({})));
    for harmless in [
        // Fields that SillyTavern's public/scripts/textgen-settings.js sends to llama.cpp, each switched off.
        json!({"samplers": ["penalties", "dry", "top_n_sigma", "top_k", "tfs_z", "typical_p", "top_p", "min_p", "xtc",
            "temperature", "adaptive_p"], "dry_multiplier": 0, "dry_base": 1.75, "dry_penalty_last_n": 0, "top_a": 0,
            "dry_sequence_breakers": ["\n"], "xtc_threshold": 0.1, "xtc_probability": 0, "mirostat_mode": 0,
            "mirostat_tau": 5, "grammar": "", "json_schema": {}, "logit_bias": [], "smoothing_factor": 0, "stop": []}),
        // And those of `ChatService` in llama.cpp's web UI.
        json!({"reasoning_format": "auto", "typ_p": 1, "backend_sampling": false, "timings_per_token": true,
            "thinking_budget_tokens": -1, "reasoning_control": true, "dynatemp_range": 0, "dynatemp_exponent": 1}),
        json!({"samplers": "edskypmxt"}),
        json!({"samplers": "top-k;nucleus;MinP;temp"}),
        json!({"samplers": ["top_k", "top_p", "min_p", "temperature", "penalties"]}),
        json!({"samplers": "kpmt", "typical_p": 0.5, "dry_multiplier": 0.8, "adaptive_target": 0.5}),
        json!({"adaptive_target": -0.01, "top_n_sigma": -1.0, "typical_p": 1.5, "min_keep": 0, "n_keep": -1}),
        json!({"dry_multiplier": 0.8, "dry_penalty_last_n": 0, "xtc_probability": 0.5, "xtc_threshold": 1}),
        json!({"response_format": {"type": "text"}, "lora": [{"id": 0, "scale": 0.0}], "function_call": "auto"}),
        json!({"response_format": {}, "post_sampling_probs": true, "top_k": null, "samplers": null, "stop": [null]}),
    ] {
        let reply = server.chat(harmless.clone());
        assert_eq!(reply.status, 200, "{harmless}: {}", reply.body);
        assert_eq!(content(&reply), want, "{harmless}");
    }
    assert_eq!(
        content(&server.chat(json!({"top_k": -5, "min_p": -1, "top_p": 1, "samplers": ["temperature"]}))),
        content(&server.chat(json!({"top_k": 0, "min_p": 0, "top_p": 1})))
    );
    for (name, value) in [
        ("samplers", json!(["temperature", "top_k", "top_p", "min_p"])),
        ("samplers", json!(["top_k", "temperature"])),
        ("samplers", json!("kppmt")),
        ("samplers", json!("kpmti")),
        ("samplers", json!(7)),
        ("typical_p", json!(0.9)),
        ("dry_multiplier", json!(0.8)),
        ("xtc_probability", json!(0.5)),
        ("top_n_sigma", json!(1)),
        ("dynatemp_range", json!(0.5)),
        ("adaptive_target", json!(0.5)),
        ("mirostat", json!(2)),
        ("min_keep", json!(5)),
        ("lora", json!([{"id": 0, "scale": 1}])),
        ("thinking_budget_tokens", json!(100)),
    ] {
        server.chat(json!({name: value})).assert_refused(400, &format!("`{name}`"));
    }
}

#[test]
fn the_defaults_show_in_props_and_decide_which_samplers_matter() {
    let bench = Bench::new();
    let server = Server::start(&bench, &format!("{CACHED} --temp 1 --top-k 20 --top-p 0.9 --min-p 0"));
    let shown = server.get("/props")["default_generation_settings"]["params"].take();
    assert_eq!(json!([shown["temperature"], shown["top_k"], shown["top_p"]]), json!([1.0, 20, 0.9]));
    assert_eq!(server.chat(json!({"samplers": "tkp"})).status, 200);
    server.chat(json!({"samplers": "tkp", "temperature": 0.5})).assert_refused(400, "top_k, top_p, temperature");
}

#[test]
fn a_prefix_moves_every_route_and_the_key_still_guards_them() {
    let mut settings = Settings::default();
    settings.api_prefix = "/my/llm/".into();
    settings.api_keys = vec!["secret".into()];
    let server = Embedded::spawn(settings.clone(), &["one"], &[]);
    eventually(|| server.send("GET /my/llm/health", "", "").status == 200);
    for (path, status) in [("/my/llm", 200), ("/my/llm/", 200), ("/my/llm/v1/models", 401), ("/health", 404)] {
        assert_eq!(server.send(&format!("GET {path}"), "", "").status, status, "{path}");
    }
    assert_eq!(server.send("GET /my/llm/v1/models", "X-Api-Key: secret\r\n", "").status, 200);

    settings.api_prefix = "/{name}".into();
    assert!(matches!(Embedded::spawn(settings, &["one"], &[]).wait(), Err(hotseat_server::Error::Io(_))));
}

#[test]
fn a_thought_that_is_continued_from_the_prompt_goes_to_reasoning_content() {
    let bench = replies::reciting(&[" on", "</think>", "Yes."]);
    let template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]<think> ";
    bench.write("chat_template.jinja", template);
    let server = Server::start(&bench, "-m . -dev cpu -t 1");
    let answer = |messages: Value| {
        let reply = server.chat(json!({"messages": messages, "ignore_eos": false}));
        reply.json()["choices"][0]["message"].take()
    };
    let question = json!({"role": "user", "content": "hi"});
    let begun = json!({"role": "assistant", "content": "<think>Go"});
    assert_eq!(answer(json!([question])), json!({"role": "assistant", "content": "Yes.", "reasoning_content": "on"}));
    assert_eq!(
        answer(json!([question, begun])),
        json!({"role": "assistant", "content": "Yes.", "reasoning_content": " on"})
    );
}

/// All of its markers are special tokens, as in its `tokenizer.json`. No token can be recited twice, so the second
/// quotation mark is part of another.
#[test]
fn gemma_s_thought_and_call_are_read_from_special_tokens() {
    let call = ["<|tool_call>", "call:rain{city:", "<|\"|>", "Oslo<|\"|>,days:[1]}", "<tool_call|>"];
    let bench = replies::gemma4_reciting(&[&call[..], &["<|tool_response>", "never"]].concat());
    let server = Server::start(&bench, "-m . -dev cpu -t 1");
    let mut request = json!({"tools": [{"type": "function", "function": {"name": "rain"}}], "ignore_eos": false});
    let want = json!({"name": "rain", "arguments": r#"{"city":"Oslo","days":[1]}"#});

    let choice = server.chat(request.clone()).json()["choices"][0].take();
    assert_eq!(choice["message"]["reasoning_content"], "Hm.");
    assert_eq!(choice["message"]["tool_calls"][0]["function"], want);
    assert_eq!(choice["finish_reason"], "tool_calls");

    request["stream"] = true.into();
    let chunks = server.chat(request).chunks();
    let streamed = |pointer: &str| -> String {
        chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"].pointer(pointer)?.as_str()).collect()
    };
    assert_eq!(streamed("/reasoning_content"), "Hm.");
    assert_eq!(streamed("/content"), "");
    assert_eq!(streamed("/tool_calls/0/function/arguments"), want["arguments"]);
}

#[test]
fn every_route_refuses_an_image() {
    let bench = Bench::new();
    let server = Server::start(&bench, "-m . -dev cpu -t 1");
    let part = json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}});
    for route in ["/v1/chat/completions", "/apply-template", "/v1/completions", "/completion", "/tokenize"] {
        for (field, value) in [
            ("messages", json!([{"role": "user", "content": [part]}])),
            ("messages", json!([{"role": "user", "content": "hi", "images": ["AA=="]}])),
            ("prompt", json!({"prompt_string": "hi", "multimodal_data": ["AA=="]})),
            ("content", json!([part])),
            ("image_data", json!([{"data": "AA==", "id": 1}])),
            ("images", json!(["AA=="])),
        ] {
            let mut request = json!({"messages": [{"role": "user", "content": "hi"}], "prompt": "hi", "content": "hi"});
            request[field] = value;
            let reply = server.post(route, &request);
            reply.assert_refused(400, "Hotseat reads text only");
            assert!(reply.json()["error"]["param"].as_str().unwrap().starts_with(field), "{}", reply.body);
        }
    }
}

#[test]
fn tools_are_accepted_if_only_the_template_for_tools_has_a_place_for_them() {
    let bench = Bench::new();
    std::fs::create_dir(bench.path("additional_chat_templates")).unwrap();
    bench.write("additional_chat_templates/tool_use.jinja", "{{ tools[0].function.name }}: {{ messages[0].content }}");
    bench.write("chat_template.jinja", "{{ messages[0].content }}");
    let server = Server::start(&bench, "-m . -dev cpu -t 1");
    let tools = json!([{"type": "function", "function": {"name": "rain"}}]);
    assert_eq!(server.chat(json!({"tools": tools})).json()["usage"]["prompt_tokens"], "rain: hi".len());
    assert_eq!(server.chat(json!({})).json()["usage"]["prompt_tokens"], "hi".len());
}
