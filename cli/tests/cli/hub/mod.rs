//! Downloads, from a mock hub on loopback.

mod cache;
mod heads;
mod library;
mod mock;
mod quants;

use std::sync::{Arc, Mutex, MutexGuard};

use mock::{Hub, OTHER_TOKEN, Reply, TOKEN};

use crate::*;

const WEIGHTS: &str = "model.safetensors";
const RUN: &str = "run -dev cpu -p hi -n 9 -s 1 -m";
const PLAN: &str = "plan -dev cpu --deterministic -o json -m";
const TOKENIZE: &str = "tokenize -f config.json -m";

/// A bench whose model is also on a hub.
struct Site {
    bench: Bench,
    hub: Arc<Mutex<Hub>>,
}

impl Site {
    fn new() -> Self {
        let bench = Bench::new();
        let names = ["config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS];
        let hub = Hub::start(names.map(|name| (name.into(), std::fs::read(bench.path(name)).unwrap())).into());
        let mut site = Self { bench, hub };
        let url = site.hub().url.clone();
        site.set("HF_ENDPOINT", url);
        site.set("NO_PROXY", "*");
        // Empty counts as unset.
        for name in [
            "HF_HUB_OFFLINE",
            "MODEL_ENDPOINT",
            "LLAMA_CACHE",
            "HUGGINGFACE_HUB_CACHE",
            "HUGGING_FACE_HUB_TOKEN",
            "HF_TOKEN_PATH",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN",
        ] {
            site.set(name, "");
        }
        site
    }

    /// With GGUF files in place of the safetensors. Only the first is a model; each other holds its own name.
    fn with_ggufs(names: &[&str]) -> Self {
        let site = Self::new();
        std::fs::copy(TinyModel::qwen3_moe(1, true).save_gguf(), site.bench.path("tiny.gguf")).unwrap();
        let mut hub = site.hub();
        hub.files = names.iter().map(|&name| (name.into(), name.into())).collect();
        hub.files.insert(names[0].into(), std::fs::read(site.bench.path("tiny.gguf")).unwrap());
        drop(hub);
        site
    }

    fn hub(&self) -> MutexGuard<'_, Hub> {
        self.hub.lock().unwrap()
    }

    fn set(&mut self, name: &'static str, value: impl Into<String>) {
        self.bench.environment.push((name, value.into()));
    }

    #[track_caller]
    fn assert_answers(&self, model: &str) {
        assert_eq!(self.bench.run(&format!("{RUN} {model}")).out, self.bench.run(&format!("{RUN} .")).out);
    }

    #[track_caller]
    fn assert_refused(&self, model: &str, cause: &str) {
        self.bench.assert_refused(&format!("{RUN} {model}"), 1, cause);
    }

    fn planned_weights(&self, model: &str) -> f64 {
        self.bench.json(&format!("{PLAN} {model}"))["memory"][0]["weights_mib"].as_f64().unwrap()
    }

    /// Opens a GGUF model, which `plan` does not download.
    #[track_caller]
    fn assert_scores(&self, model: &str) {
        self.bench.write("ids.json", "[1, 2, 3, 4]");
        let score = |model| self.bench.run(&format!("score -dev cpu --ids ids.json -m {model}")).out;
        assert_eq!(score(model), score("tiny.gguf"));
    }

    #[track_caller]
    fn assert_weights_were_sent_once(&self) {
        let hub = self.hub();
        assert_eq!(hub.sent, hub.files[WEIGHTS].len());
    }
}

#[test]
fn a_renamed_repository_is_followed_and_only_the_hub_sees_the_token() {
    let mut site = Site::new();
    site.set("HF_TOKEN", TOKEN);
    site.hub().faults.pages_elsewhere = true;
    site.assert_answers("owner/old");
    let hub = site.hub();
    for request in &hub.log {
        assert_eq!(request.token.is_none(), request.is_for_cdn, "{}", request.line);
    }
    assert_eq!(hub.log.iter().filter(|request| request.is_for_cdn).count(), 2, "a page and the weights");
}

#[test]
fn a_download_resumes_where_it_was_cut_and_is_shared_by_two_processes() {
    let site = Site::new();
    site.hub().faults.cut_at = Some(300_000);
    site.assert_refused("owner/open", "resume");
    site.hub().faults.cut_at = None;
    site.hub().faults.cut_each_after = Some(50_000);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| site.assert_answers("owner/open"));
        }
    });
    site.assert_weights_were_sent_once();
}

#[test]
fn a_model_that_is_not_downloaded_is_planned_for_an_assumed_disk() {
    let site = Site::new();
    let tier = site.bench.json("plan -dev cpu -t 1 --ram-cache-mib 0.3 -o json -m owner/open")["disk_tier"].take();
    assert!(tier["slots"] == 12 && tier["is_disk_measured"] == false, "{tier}");
}

#[test]
fn a_mirror_needs_neither_redirects_nor_ranges() {
    let site = Site::new();
    site.hub().faults.is_mirror = true;
    site.hub().faults.ignores_ranges = true;
    assert_eq!(site.planned_weights("owner/open"), site.planned_weights("."));
    site.hub().sent = 0;
    site.hub().faults.cut_each_after = Some(300_000);
    site.assert_refused("owner/open", "resume");
    site.hub().faults.cut_each_after = None;
    site.hub().sent = 0;
    site.assert_answers("owner/open");
    site.assert_weights_were_sent_once();
}

#[test]
fn passing_failures_are_waited_out_on_every_route() {
    let site = Site::new();
    site.hub().faults.once = vec![
        ("cursor=", Reply::new(503)),
        ("HEAD /owner/open/resolve/main/config.json", Reply::rate_limited(0)),
        ("GET /cdn/", Reply::new(429).with("Retry-After", 0)),
        ("GET /cdn/", Reply::new(200).body("weights").cut()),
    ];
    assert_eq!(site.planned_weights("owner/open"), site.planned_weights("."));
    assert!(site.hub().faults.once.is_empty());

    let expired_signature = Reply::new(403);
    site.hub().faults.once = vec![("GET /cdn/", expired_signature)];
    site.assert_answers("owner/open");
    assert!(site.hub().faults.once.is_empty());
}

#[test]
fn a_hub_that_misbehaves_is_given_up_on() {
    let mut site = Site::new();
    site.hub().faults.once = vec![("/tree/", Reply::rate_limited(3600))];
    site.assert_refused("owner/open", "asks for 3601 s more");
    site.hub().faults.once = vec![("/tree/", Reply::new(200).body("<html>Sign in</html>"))];
    site.assert_refused("owner/open", "no list of files");
    let in_a_circle = || ("/tree/", Reply::new(307).with("Location", "main"));
    site.hub().faults.once = std::iter::repeat_with(in_a_circle).take(21).collect();
    site.assert_refused("owner/open", "redirects over 20 times");
    site.hub().faults.corrupts = true;
    site.assert_refused("owner/open", "hash");

    site.set("HF_HUB_DOWNLOAD_TIMEOUT", "1");
    let _silenced = site.hub();
    site.assert_refused("owner/open", "does not answer");
}

#[test]
fn what_is_gated_private_or_misspelt_is_explained() {
    let mut site = Site::new();
    site.assert_refused("owner/opne", "spelling");
    site.assert_refused("owner/private", "give a token in HF_TOKEN");
    site.assert_refused("owner/gated", "it is gated; accept the terms");
    site.set("HF_TOKEN", OTHER_TOKEN);
    site.assert_refused("owner/private", "may read it");
    site.assert_refused("owner/gated", "this token has no access");
    site.set("HF_TOKEN", "hf_expired");
    site.assert_refused("owner/private", "rejects the token");

    site.set("HF_TOKEN", "");
    std::fs::create_dir_all(site.bench.path("hf")).unwrap();
    site.bench.write("hf/token", format!("{TOKEN}\r\n"));
    site.assert_answers("owner/gated");
}

#[test]
fn a_plan_reads_only_headers() {
    let site = Site::new();
    let gguf = TinyModel::qwen3_moe(1, true).save_gguf();
    site.hub().files.insert("F32/a tiny-F32.gguf".into(), std::fs::read(&gguf).unwrap());
    assert_eq!(site.planned_weights("owner/old"), site.planned_weights("."));
    assert_eq!(site.planned_weights("owner/old:f32"), site.planned_weights(gguf.path().to_str().unwrap()));
    assert_eq!(site.hub().sent, 2 * (256 << 10));
    site.bench.assert_refused("plan -m owner/open:Q4_K_M", 1, "tiny-F32");
}

#[test]
fn a_plan_ignores_a_stale_index_beside_the_weights() {
    let site = Site::new();
    let stale = r#"{"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}"#;
    site.hub().files.insert("model.safetensors.index.json".into(), stale.into());
    assert_eq!(site.planned_weights("owner/open"), site.planned_weights("."));
}

#[test]
fn the_command_line_names_a_file_and_a_token() {
    let site = Site::with_ggufs(&["special.gguf", "m-Q4_K_M.gguf"]);
    let named = format!("owner/gated -hff special.gguf --hf-token {TOKEN}");
    site.assert_refused(&format!("{named} --offline"), "without --offline");
    assert_eq!(site.planned_weights(&named), site.planned_weights("tiny.gguf"));
    site.assert_scores(&named);
    site.assert_refused("owner/open -hff absent.gguf", "special.gguf");
}

#[test]
fn the_command_line_says_that_it_waits() {
    let site = Site::new();
    site.hub().faults.once = vec![("/tree/", Reply::rate_limited(1))];
    let said = site.bench.run(&format!("{TOKENIZE} owner/open")).err;
    assert!(said.contains("rate limit") && said.contains("waiting 2 s"), "{said}");
}
