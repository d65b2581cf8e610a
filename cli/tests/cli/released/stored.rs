//! What the release stored is found and used. Most of it could be made again in silence, so each test also shows that
//! it was not.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::TcpListener;
use std::time::{SystemTime, UNIX_EPOCH};

use candle_core::{Device, safetensors};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::*;

fn recorded() -> Value {
    read_json(&fixture("stored.json"))
}

/// When each file in a folder was last written.
fn times_written(folder: &Path) -> BTreeMap<PathBuf, SystemTime> {
    let files = folder.read_dir().unwrap().map(Result::unwrap);
    let kept = files.filter(|file| file.path().extension().is_none_or(|extension| extension != "lock"));
    kept.map(|file| (file.path(), file.metadata().unwrap().modified().unwrap())).collect()
}

/// How the release names a quantised file or a receipt: by the first 12 bytes of its key's SHA-256.
fn hashed(key: &str) -> String {
    Sha256::digest(key)[..12].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The release knows a file by its stamp: its path, size and time. This gives a file the time of one, in whole seconds
/// as any file system can hold them, and returns its new stamp.
fn restamp(path: &Path, released: &Value) -> Value {
    let seconds = released["modified"]["secs_since_epoch"].as_u64().unwrap();
    let file = File::options().write(true).open(path).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
    let mut stamp = released.clone();
    stamp["path"] = json!(path);
    stamp["size"] = file.metadata().unwrap().len().into();
    stamp["modified"]["nanos_since_epoch"] = 0.into();
    stamp
}

#[test]
fn a_trace_replays_to_the_counts_that_the_release_reported() {
    let bench = released_bench();
    for replay in list(&recorded()["replays"]) {
        let line = format!("compare traces/{} {} -o json", text(&replay["trace"]), text(&replay["options"]));
        let rows = bench.json(&line);
        for (name, count) in replay["counts"].as_object().unwrap() {
            assert_eq!(rows[0][name], *count, "{name} of `{line}`");
        }
    }
}

#[test]
fn cache_state_brings_back_the_same_experts_and_loses_no_step() {
    let bench = released_bench();
    let cache = "--moe-cache-mib 0.035 --cache-policy lru --cache-state traces/state.jsonl";
    let server = Server::start(&bench, &format!("{MODEL} {cache}"));
    let map: Value = serde_json::from_str(&server.send("GET", "/cache/map", "").body).unwrap();
    assert_eq!(map["resident"], recorded()["resident"]);
    server.stop();

    let steps = |path: PathBuf| -> Vec<Value> {
        let file = std::fs::read_to_string(path).unwrap();
        let lines = file.lines().skip(1).map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.map(|step| json!([step["tokens"], step["experts"], step["weights"]])).collect()
    };
    assert_eq!(steps(bench.path("traces/state.jsonl")), steps(fixture("traces/state.jsonl")));
}

#[test]
fn quantised_weights_are_what_runs() {
    let recorded = recorded();
    let bench = released_bench();
    // With zeros in place of the matrices that were quantised, only the stored file can give the release's perplexity.
    let source = bench.path("model/model.safetensors");
    let mut tensors = safetensors::load(&source, &Device::Cpu).unwrap();
    for (name, tensor) in &mut tensors {
        if tensor.rank() == 2 && !name.ends_with(".gate.weight") {
            *tensor = tensor.zeros_like().unwrap();
        }
    }
    safetensors::save(&tensors, &source).unwrap();
    let stamp = restamp(&source, &recorded["source"]);

    for (kind, released) in recorded["perplexities"].as_object().unwrap() {
        let name = |stamp: &Value| format!("quantized/{}-{kind}.gguf", hashed(&json!([stamp]).to_string()));
        place(&bench.path("cache").join(name(&stamp)), std::fs::read(fixture(&name(&recorded["source"]))).unwrap());
        let before = times_written(&bench.path("cache/quantized"));
        let printed = bench.run(&format!("score {MODEL} -f text --quantize {kind}")).out;
        assert_eq!(times_written(&bench.path("cache/quantized")), before, "{kind} was made again");
        // Processors round activations differently. Zeros would give 257, a third of it.
        let perplexity: f64 = printed.split(' ').nth(1).unwrap().parse().unwrap();
        assert!((perplexity / released.as_f64().unwrap() - 1.0).abs() < 0.01, "{kind}: {perplexity}, not {released}");
    }
}

/// What the release calls this machine's processor.
fn processor_name() -> String {
    let description = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut fields = description.lines().filter_map(|line| line.split_once(':'));
    let name = fields.find(|(key, _)| key.trim() == "model name").map(|(_, name)| name.trim());
    name.unwrap_or(std::env::consts::ARCH).into()
}

/// Stores one of the release's records as the release would have on this machine, and returns its speeds.
fn place_calibration(bench: &Bench, name: &str, adapter: &str) -> Value {
    let mut record = read_json(&fixture("calibration").join(name));
    let key = text(&record["device"]).replace("PROCESSOR", &processor_name()).replace("ADAPTER", adapter);
    let words: Vec<_> = key.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let stem: String = words.join("-").chars().take(200).collect();
    record["device"] = key.into();
    place(&bench.path("cache/calibration").join(stem + ".json"), record.to_string());
    record["speeds"].take()
}

#[test]
fn calibration_is_shown_and_not_measured_again() {
    const LINE: &str = "devices -t 1 -o json";
    let mut bench = released_bench();
    bench.environment.push(("HOTSEAT_CPU_KERNELS", "portable".into()));
    let folder = bench.path("cache/calibration");

    // A GPU's key has its driver and bus, which no command prints, so they are taken from the keys that are made today.
    place_calibration(&bench, "cpu.json", "");
    bench.run(LINE);
    let host = format!(" {}, 1 thread, portable", processor_name());
    let mut adapters = Vec::new();
    for path in times_written(&folder).into_keys() {
        let record = read_json(&path);
        let device = text(&record["device"]).split_once(' ').unwrap().1;
        adapters.extend(device.strip_suffix(&host).map(str::to_owned));
    }
    std::fs::remove_dir_all(&folder).unwrap();
    let mut speeds_of_gpus = Value::Null;
    for adapter in &adapters {
        speeds_of_gpus = place_calibration(&bench, "gpu.json", adapter);
    }
    let speeds_of_cpu = place_calibration(&bench, "cpu.json", "");

    let before = times_written(&folder);
    let devices = bench.json(LINE);
    assert_eq!(times_written(&folder), before, "a device was measured again");
    let assert_shown = |shown: &Value, stored: &Value, unit: f64, precision: f64| {
        let difference = shown.as_f64().unwrap() - stored.as_f64().unwrap() / unit;
        assert!(difference.abs() <= precision, "{stored} was stored, and {shown} is shown");
    };
    assert_shown(&devices[0]["experts_gb_per_s"], &speeds_of_cpu["read"], 1e9, 0.005);
    for gpu in list(&devices).iter().filter(|device| device["link_gb_per_s"].is_number()) {
        assert_shown(&gpu["experts_gb_per_s"], &speeds_of_gpus["read"], 1e9, 0.005);
        assert_shown(&gpu["link_gb_per_s"], &speeds_of_gpus["link"], 1e9, 0.005);
        assert_shown(&gpu["link_beside_cpu_gb_per_s"], &speeds_of_gpus["contended_link"], 1e9, 0.005);
        assert_shown(&gpu["round_trip_us"], &speeds_of_gpus["round_trip"], 1e-6, 0.5);
    }
}

/// A bench with the hub's cache as the release left it.
fn with_downloads(recorded: &Value) -> Bench {
    let bench = released_bench();
    for (name, entry) in recorded["layout"].as_object().unwrap() {
        let path = bench.path(name);
        if let Some(target) = entry["link"].as_str() {
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::os::unix::fs::symlink(target, path).unwrap();
        } else if let Some(original) = entry["copy"].as_str() {
            place(&path, std::fs::read(fixture(original)).unwrap());
        } else {
            place(&path, text(&entry["text"]));
        }
    }
    bench
}

/// A model that the release downloaded gives by its hub name what it gives by its path.
fn assert_opens(bench: &Bench, download: &Value) {
    let output = |model: &Value| bench.run(&format!("{} -m {}", text(&download["command"]), text(model))).out;
    assert_eq!(output(&download["name"]), output(&download["original"]), "{}", download["name"]);
}

#[test]
fn downloads_open_offline_without_their_receipts() {
    let recorded = recorded();
    let bench = with_downloads(&recorded);
    // Of `owner/text` only the tokenizer was fetched, and without weights the release itself needed the receipt.
    for download in list(&recorded["downloads"]).iter().filter(|download| download["name"] != "owner/text") {
        assert_opens(&bench, download);
    }
}

#[test]
fn a_receipt_spares_the_hub_and_a_second_check() {
    let recorded = recorded();
    let mut bench = with_downloads(&recorded);
    let released_root = text(&recorded["root"]);
    let root = bench.folder.path().to_str().unwrap().to_owned();
    let moved = |path: &Value| text(path).replace(released_root, &root);
    for download in list(&recorded["downloads"]) {
        let name = |root: &str| {
            let key = format!("{}\0{}\0{root}/hf/hub", text(&download["name"]), text(&download["need"]));
            format!("verified/{}.json", hashed(&key))
        };
        let mut receipt = read_json(&fixture(&name(released_root)));
        receipt["model"] = moved(&receipt["model"]).into();
        for stamp in receipt["files"].as_array_mut().unwrap() {
            *stamp = restamp(Path::new(&moved(&stamp["path"])), stamp);
        }
        place(&bench.path("cache").join(name(&root)), receipt.to_string());
    }

    let silent_hub = TcpListener::bind("127.0.0.1:0").unwrap();
    silent_hub.set_nonblocking(true).unwrap();
    bench.environment = vec![
        ("HF_ENDPOINT", format!("http://{}", silent_hub.local_addr().unwrap())),
        ("HF_HUB_OFFLINE", "0".into()),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "1".into()),
        ("NO_PROXY", "*".into()),
    ];
    let before = times_written(&bench.path("cache/verified"));
    for download in list(&recorded["downloads"]) {
        assert_opens(&bench, download);
    }
    assert!(silent_hub.accept().is_err(), "the hub was asked");
    assert_eq!(times_written(&bench.path("cache/verified")), before, "a download was checked again");
}
