//! Several models, some of which cannot be loaded, and stopping in the middle of work.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use hotseat_server::{Error, Settings};

use super::embedded::Embedded;
use super::*;

fn outliving() -> Settings {
    let mut settings = Settings::default();
    settings.outlives_load_failure = true;
    settings
}

fn ask(server: &Client, model: &str) -> Reply {
    server.chat(json!({"model": model, "max_tokens": 1}))
}

fn state(server: &Client, nth: usize) -> Value {
    server.get("/v1/models")["data"][nth]["status"].take()
}

#[test]
fn a_model_that_cannot_be_loaded_stops_no_other() {
    let server = Embedded::start(outliving(), &["cut", "good", "misspelt", "spare"], &["cut"]);
    assert_eq!(server.loads(), ["cut", "good"]);
    let causes = ["cannot load `cut`: its file is cut short", "cannot load `misspelt`: its section is wrong"];
    assert_eq!(*server.controls.reports.lock().unwrap(), causes);
    assert_eq!(state(&server, 0), json!({"value": "unloaded", "failed": true, "exit_code": 1, "error": causes[0]}));
    assert_eq!(state(&server, 1), json!({"value": "loaded"}));
    assert_eq!(state(&server, 2)["error"], causes[1]);
    assert_eq!(state(&server, 3), json!({"value": "unloaded"}));
    assert_eq!(server.get("/v1/models")["data"][1]["aliases"], json!(["GOOD"]));

    // A fault that is known beforehand costs the loaded model nothing.
    ask(&server, "misspelt").assert_refused(500, causes[1]);
    assert_eq!(ask(&server, "GOOD").json()["model"], "good");
    assert_eq!(server.loads(), ["cut", "good"]);

    ask(&server, "cut").assert_refused(500, causes[0]);
    assert_eq!(server.send("GET /health", "", "").status, 200);
    eventually(|| state(&server, 1)["value"] == "loaded");
    server.controls.broken.lock().unwrap().clear();
    assert_eq!(ask(&server, "cut").json()["model"], "cut");
    assert_eq!(state(&server, 0), json!({"value": "loaded"}));
}

#[test]
fn with_no_model_every_route_answers_and_a_request_tries_again() {
    let server = Embedded::start(outliving(), &["one", "two"], &["one", "two"]);
    assert!(server.controls.reports.lock().unwrap()[2].contains("no model could be loaded"));
    assert_eq!(server.send("GET /", "", "").status, 200);
    assert_eq!(server.get("/props")["default_generation_settings"]["n_ctx"], 0);
    server.wait_for_metric("hotseat_model_loaded 0");
    server.send("GET /props?model=two", "", "").assert_refused(400, "cut short");
    server.send("GET /v1/cache", "", "").assert_refused(503, "cut short");
    server.send("GET /v1/cache/map", "", "").assert_refused(503, "cut short");
    server.post("/v1/cache", &json!({"policy": "lru"})).assert_refused(503, "cut short");
    server.post("/tokenize", &json!({"content": "a"})).assert_refused(500, "`one`: its file is cut short");
    server.chat(json!({})).assert_refused(500, "`one`: its file is cut short");

    *server.controls.broken.lock().unwrap() = vec!["one"];
    assert_eq!(ask(&server, "two").status, 200);

    // The model that last worked cannot come back either. It is tried once, not again and again.
    server.controls.broken.lock().unwrap().push("two");
    server.controls.loads.lock().unwrap().clear();
    ask(&server, "one").assert_refused(500, "cut short");
    eventually(|| server.send("GET /v1/cache", "", "").status == 503);
    assert_eq!(server.send("GET /health", "", "").status, 200);
    ask(&server, "one").assert_refused(500, "cut short");
    assert_eq!(server.loads(), ["one", "two", "one"]);
}

#[test]
fn by_default_a_first_model_that_cannot_be_loaded_is_an_error() {
    let served = Embedded::spawn(Settings::default(), &["cut", "good"], &["cut"]).wait();
    assert!(matches!(served, Err(Error::Model(cause)) if cause.to_string() == "its file is cut short"));
}

#[test]
fn stopping_shows_during_a_load_and_the_request_in_hand_is_answered() {
    let settings = outliving();
    let stopping = Arc::clone(&settings.stopping);
    let server = Embedded::start(settings, &["one", "two"], &[]);
    let gate = server.controls.gate.lock().unwrap();
    let in_hand = server.open("POST /completion", "", r#"{"model": "two", "prompt": "a", "n_predict": 1}"#);
    eventually(|| state(&server, 1)["value"] == "loading");
    assert_eq!(server.send("GET /health", "", "").status, 200);

    stopping.store(true, Ordering::Relaxed);
    server.send("GET /health", "", "").assert_refused(503, "stopping");
    ask(&server, "one").assert_refused(503, "stopping");
    drop(gate);
    assert_eq!(Reply::read(in_hand).json()["tokens_predicted"], 1);
    server.wait().unwrap();
}

#[test]
fn should_stop_is_asked_during_a_reply_and_turns_away_those_who_wait() {
    const ENDLESS: &str = r#"{"prompt": "a", "ignore_eos": true}"#;
    let server = Embedded::start(Settings::default(), &["one"], &[]);
    let in_hand = server.open("POST /completion", "", ENDLESS);
    server.wait_for_metric("llamacpp:requests_processing 1");
    let waiting = server.open("POST /completion", "", ENDLESS);
    server.wait_for_metric("llamacpp:requests_deferred 1");

    server.controls.should_stop.store(true, Ordering::Relaxed);
    Reply::read(waiting).assert_refused(503, "stopping");
    server.send("GET /health", "", "").assert_refused(503, "stopping");
    drop(in_hand);
    server.wait().unwrap();
}

#[test]
fn an_engine_is_given_back_able_to_run_however_its_last_request_ended() {
    let server = Embedded::start(Settings::default(), &["one", "two"], &[]);
    assert_eq!(ask(&server, "one").status, 200);
    let abandoned =
        server.open("POST /completion", "", r#"{"model": "two", "prompt": "a", "ignore_eos": true, "stream": true}"#);
    abandoned.peek(&mut [0]).unwrap();
    drop(abandoned);
    assert_eq!(ask(&server, "one").status, 200);
    assert_eq!(server.loads(), ["one", "two", "one"]);
    assert_eq!(*server.controls.reports.lock().unwrap(), Vec::<String>::new());

    server.controls.should_stop.store(true, Ordering::Relaxed);
    server.wait().unwrap();
}
