//! The program, as a user's script sees it.

mod bench;
#[cfg(unix)]
mod chat;
mod clock;
mod compare;
mod disk;
mod drafts;
mod figures;
mod folders;
mod hub;
mod importing;
mod kv;
mod losses;
#[cfg(unix)]
mod mishaps;
mod paced;
mod pasted;
mod planning;
mod prompts;
#[cfg(unix)]
mod released;
mod replies;
mod rope;
mod score;
#[cfg(unix)]
mod serve;
mod signals;
mod two_tiers;
mod widening;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use hotseat_test_models::{LAYERS, TOP_K, TinyModel, VOCABULARY};
use serde_json::Value;
use tempfile::TempDir;

/// A folder with a tiny model in it, in which commands run.
struct Bench {
    folder: TempDir,
    environment: Vec<(&'static str, String)>,
}

struct Done {
    status: i32,
    out: String,
    err: String,
}

impl Bench {
    fn new() -> Self {
        Self { folder: TinyModel::mixtral().save(), environment: Vec::new() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hotseat"));
        command
            .args(line.split(' '))
            .current_dir(self.folder.path())
            .env("HOTSEAT_CACHE", self.path("cache"))
            .env("HF_HOME", self.path("hf"))
            .env("HF_HUB_OFFLINE", "1");
        for name in ["HF_HUB_CACHE", "HF_TOKEN", "HOTSEAT_API_KEY", "LLAMA_API_KEY"] {
            command.env_remove(name);
        }
        command.envs(self.environment.iter().cloned());
        command
    }

    fn attempt(&self, line: &str, input: impl Into<Stdio>) -> Done {
        let done = self.command(line).stdin(input).output().unwrap();
        let [out, err] = [done.stdout, done.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Done { status: done.status.code().unwrap(), out, err }
    }

    fn run(&self, line: &str) -> Done {
        let done = self.attempt(line, Stdio::null());
        assert_eq!(done.status, 0, "{line}: {}", done.err);
        done
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(line).out).unwrap()
    }

    #[track_caller]
    fn assert_refused(&self, line: &str, status: i32, cause: &str) {
        let done = self.attempt(line, Stdio::null());
        assert!(
            done.status == status && done.err.contains(cause) && done.out.is_empty(),
            "{line}: {}, {}",
            done.status,
            done.err
        );
    }
}

#[cfg(unix)]
fn signal(process: &std::process::Child, name: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {}", process.id())]).status().unwrap().success());
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn run_says_what_is_where_repeats_with_a_seed_and_counts() {
    let bench = Bench::new();
    let line = "run -m . -dev CPU -p hi -n 30 -s 4 --ignore-eos --moe-cache-mib 0.3 --cache-policy lru --upload-mib unlimited --spec-type none --stats s.json";
    let done = bench.run(line);
    assert!(
        done.out.len() > 20 && done.out == bench.run(line).out && done.out != bench.run(&format!("{line} -s 5")).out
    );
    assert!(
        ["attention of 3 layers", "simulated", "tok/s", "% hits"].iter().all(|part| done.err.contains(part)),
        "{}",
        done.err
    );
    let stats = read_json(&bench.path("s.json"));
    assert_eq!(stats["timings"]["prompt_n"], "user: hi".len() + 1 + "assistant: ".len());
    assert_eq!(stats["timings"]["predicted_n"], 30);
    assert_eq!(stats["decode"]["accesses"], 29 * LAYERS * TOP_K);
    assert_eq!(stats["decode"]["uploads"], stats["decode"]["misses"]);
}

#[test]
fn a_chat_keeps_its_turns_and_a_prompt_list_does_not() {
    let bench = Bench::new();
    bench.write("lines", "one\n\ntwo\n");
    let prompt_tokens = |more: &str| {
        let input = std::fs::File::open(bench.path("lines")).unwrap();
        assert_eq!(bench.attempt(&format!("run -m . -dev cpu -n 0 --stats s.json{more}"), input).status, 0);
        let timings = &read_json(&bench.path("s.json"))["timings"];
        [timings["cache_n"].clone(), timings["prompt_n"].clone()]
    };
    assert_eq!(prompt_tokens(""), [21, 21 + 22]);
    assert_eq!(prompt_tokens(" --prompts lines"), ["user: ".len(), 21 + 15]);
}

#[test]
fn score_prints_the_perplexity_of_the_logits_that_it_saves() {
    let bench = Bench::new();
    bench.write("text", "\u{feff}a short text");
    let ids: Vec<u32> = "a short text".bytes().map(u32::from).collect();
    bench.write("ids", format!("{ids:?}"));
    let done = bench.run("score -m . -dev cpu --ids ids -ub 5 --save-logits logits");
    assert_eq!(done.out, bench.run("score -m . -dev cpu -f text -ub 5").out);
    let logits = &candle_core::safetensors::load(bench.path("logits"), &candle_core::Device::Cpu).unwrap()["logits"];
    assert_eq!(logits.dims(), [ids.len(), VOCABULARY]);
    let targets = candle_core::Tensor::new(&ids[1..], logits.device()).unwrap();
    let loss: f32 = candle_nn::loss::cross_entropy(&logits.narrow(0, 0, ids.len() - 1).unwrap(), &targets)
        .unwrap()
        .to_scalar()
        .unwrap();
    let printed: f32 = done.out.split(' ').nth(1).unwrap().parse().unwrap();
    assert!((printed / loss.exp() - 1.0).abs() < 1e-4, "{printed} is not {}", loss.exp());
}

#[test]
fn tokenize_and_devices_print_json() {
    let bench = Bench::new();
    bench.write("text", "é\r\n<end>");
    assert_eq!(bench.json("tokenize -m . -f text"), serde_json::json!([195, 169, 13, 10, 256]));
    assert_eq!(bench.json("tokenize -m . -f text --no-parse-special").as_array().unwrap().len(), 9);
    assert_eq!(bench.json("devices -o json")[0]["kind"], "cpu");
}

#[test]
fn a_plan_is_what_runs_and_speeds_are_measured_once() {
    let bench = Bench::new();
    let plan = bench.json("plan -m . -dev cpu -t 1 -c 64 --quantize q8_0 -o json");
    // Three layers of keys and values, for two heads of 16 halves.
    assert_eq!(plan["memory"][0]["kv_mib"], (3 * 2 * 64 * 2 * 16 * 2) as f64 / 1048576.0);
    assert!(
        plan["placements"][0]["predicted_decode_ts"].as_f64() > Some(0.0) && !bench.path("cache/quantized").exists()
    );
    let record = bench.path("cache/calibration").read_dir().unwrap().next().unwrap().unwrap().path();
    let mut slowed = read_json(&record);
    slowed["speeds"]["read"] = 1.into();
    std::fs::write(&record, slowed.to_string()).unwrap();
    let speed = |more: &str| {
        bench.json(&format!("plan -m . -dev cpu -t 1 -o json{more}"))["placements"][0]["predicted_decode_ts"]
            .as_f64()
            .unwrap()
    };
    assert!(speed("") < 1e-4 && speed(" --recalibrate") > 1e-2);
    bench.assert_refused("plan -m . -dev cpu -ot exps", 2, "REGEX=DEVICE");
}

#[test]
fn a_configuration_reads_the_same_however_it_was_saved() {
    let (bench, line) = (Bench::new(), "run -m . -dev cpu -p hi -n 9 -s 1");
    let (want, config) = (bench.run(line).out, format!("{:#}", read_json(&bench.path("config.json"))));
    let saved = format!("\u{feff}{}", config.replace('\n', "\r\n").replace("rope_theta", "Rope_Theta"));
    for bytes in [saved.encode_utf16().flat_map(u16::to_le_bytes).collect(), saved.into_bytes()] {
        bench.write("config.json", bytes);
        assert_eq!(bench.run(line).out, want);
    }
    bench.write("config.json", config.replace('}', ",}"));
    bench.assert_refused(line, 1, "trailing comma at line");
}

#[test]
fn completions_and_help_know_the_options() {
    let bench = Bench::new();
    assert!(
        bench.run("completions zsh").out.contains("--moe-cache-mib")
            && bench.run("serve --help").out.contains("Examples:")
    );
}

#[test]
fn template_prints_the_prompt_and_nothing_more() {
    let bench = Bench::new();
    bench.write("request", r#"{"messages": [{"role": "user", "content": "hi"}]}"#);
    assert_eq!(bench.run("template -m . -f request").out, "user: hi<end>assistant: ");
    bench.assert_refused("template -m . -f config.json", 1, "`messages`");
}

#[test]
fn a_mistake_gets_its_cause_and_a_status() {
    let bench = Bench::new();
    bench.write("ids", "[1, 2]");
    bench.write("page.gguf", "<html>");
    for (line, status, cause) in [
        ("run -m absent.gguf -p a", 1, "absent.gguf"),
        ("run -m page.gguf -p a", 1, "web page"),
        ("run -m . -p a -dev wgpu77", 1, "wgpu77"),
        ("run -m . -p abcdefgh -c 8 -dev cpu", 1, "context of 8"),
        ("run -m . -p a --stats absent/s.json", 1, "absent/s.json"),
        ("run -m . -p a --cache-policy lur", 2, "pinned"),
        ("run -m . -p a --moe-cache-mib -3", 2, "MiB"),
        ("score -m . --ids ids --save-logits ./ids", 1, "already an input"),
        ("score -m . --ids config.json", 1, "list of token ids"),
    ] {
        bench.assert_refused(line, status, cause);
    }
}
