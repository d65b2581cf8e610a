//! Lines that were written for llama-server, and what befalls a server that runs for long.

use super::*;

#[test]
fn a_bad_first_section_stops_no_other_and_a_folder_adds_its_models() {
    let bench = Bench::new();
    let other = TinyModel::qwen3_moe(1, true).save();
    std::fs::create_dir(bench.path("models")).unwrap();
    std::os::unix::fs::symlink(other.path(), bench.path("models/qwen")).unwrap();
    for name in ["cut-00001-of-00002", "cut-00002-of-00002", "mmproj-F16", "mtp-cut"] {
        bench.write(&format!("models/{name}.gguf"), "GGUF");
    }
    bench.write("models.ini", "[odd]\nalias = strange\nctk = turbo3\n[good]\nm = .\nalias = coder\n[qwen]\nc = 99\n");
    let server = Server::start(&bench, "--models-preset models.ini --models-dir models --models-max 2 -dev cpu");

    let listed = server.get("/v1/models");
    let names: Vec<&Value> = listed["data"].as_array().unwrap().iter().map(|model| &model["id"]).collect();
    assert_eq!(names, ["odd", "good", "qwen", "cut"]);
    let ask = |model: &str| server.chat(json!({"model": model}));
    ask("strange").assert_refused(500, "turbo3");
    ask("cut").assert_refused(500, "cut-00001-of-00002.gguf");
    assert_ne!(content(&ask("coder")), content(&ask("qwen")));
    assert_eq!(server.get("/props")["default_generation_settings"]["n_ctx"], 99);
    assert!(server.stop().contains("one model is loaded at a time"));
}

#[test]
fn keys_come_from_a_file_as_windows_saves_it() {
    let bench = Bench::new();
    bench.write("keys", "\u{feff}first\r\n# a remark\r\n\r\nsecond \r\n");
    let server = Server::start(&bench, "-m . -dev cpu --api-key-file keys --api-key third");
    let status = |key: &str| server.send("GET /props", &format!("Authorization: Bearer {key}\r\n"), "").status;
    assert_eq!(["first", "second", "third", "# a remark", ""].map(status), [200, 200, 200, 401, 401]);

    bench.write("keys", "# none yet\n");
    bench.assert_refused("serve -m . --port 0 --api-key-file keys", 2, "has no API key");
}

#[test]
fn reasoning_is_turned_off_by_any_of_its_spellings() {
    let bench = Bench::new();
    bench.write("t.jinja", "{{ messages[0].content }} {{ 'at once' if enable_thinking is false else 'think' }}");
    for (option, prompt) in [
        ("--reasoning auto", "hi think"),
        ("-rea false", "hi at once"),
        ("--reasoning-budget 0", "hi at once"),
        ("--reasoning-effort none", "hi at once"),
    ] {
        let server = Server::start(&bench, &format!("-m . -dev cpu --chat-template-file t.jinja {option}"));
        let reply = server.post("/apply-template", &json!({"messages": [{"role": "user", "content": "hi"}]}));
        assert_eq!(reply.json()["prompt"], prompt, "{option}");
    }
}

#[test]
fn a_full_disk_ends_the_trace_with_one_warning_and_not_the_server() {
    let bench = Bench::new();
    let line = "trap '' XFSZ; ulimit -f 16; exec \"$0\" serve -m . -dev cpu --port 0 --trace t.jsonl";
    let mut limited = Command::new("sh");
    limited.args(["-c", line, env!("CARGO_BIN_EXE_hotseat")]);
    limited.current_dir(bench.path("")).env("HOTSEAT_CACHE", bench.path("cache"));
    let server = Server::spawn(limited);
    for _ in 0..6 {
        assert_eq!(server.chat(json!({})).status, 200);
    }
    assert_eq!(server.stop().matches("the trace ends here").count(), 1);
    assert!(bench.json("compare t.jsonl --policies lru --sizes 9 -o json")[0]["steps"].as_u64() > Some(5));
}

#[test]
fn a_second_signal_ends_a_server_that_is_still_answering() {
    for second in ["TERM", "INT"] {
        let bench = Bench::new();
        let mut server = Server::start(&bench, "-m . -dev cpu -t 1 -c 1000000");
        let mut endless = server.open("POST /completion", "", r#"{"prompt": "a", "ignore_eos": true, "stream": true}"#);
        endless.read_exact(&mut [0; 400]).unwrap();
        signal(&server.process, "TERM");
        server.wait_for_health(503);
        signal(&server.process, second);
        assert!(!server.process.wait().unwrap().success());
    }
}
