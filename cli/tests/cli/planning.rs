//! `plan`, for a machine that is described.

use serde_json::json;

use crate::*;

/// The tiny model goes on a GPU only if it is told to.
const ON_GPU: &str = "plan -m . -ngl 99 -cmoe -o json";

fn chosen(plan: &Value) -> &Value {
    plan["placements"].as_array().unwrap().iter().find(|placement| placement["chosen"] == true).unwrap()
}

fn seconds_a_token(plan: &Value) -> f64 {
    chosen(plan)["predicted_decode_ts"].as_f64().unwrap().recip()
}

#[test]
fn a_described_machine_has_compares_speeds_and_typical_memory_unless_they_are_overruled() {
    let bench = Bench::new();
    let plan = bench.json(&format!("{ON_GPU} --machine Laptop"));
    assert_eq!(plan["device"], "gpu0");
    assert_eq!(plan["memory"][0]["usable_mib"], 12.0 * 1024.0);
    assert_eq!(plan["memory"][1]["usable_mib"], 8.0 * 1024.0 - 768.0);
    assert_eq!(plan["machine"]["cpu_gbs"], 35.0);
    assert_eq!(plan["machine"]["gpu"], json!({"link_gbs": 11.0, "gpu_gbs": 200.0, "ram_gbs": 42.0}));

    let plan = bench.json(&format!("{ON_GPU} --machine laptop --vram-mib 100 --ram-mib 300 --cpu-gbs 20 --disk-gbs 2"));
    assert!(plan["memory"][0]["usable_mib"] == 300.0 && plan["memory"][1]["usable_mib"] == 100.0, "{plan}");
    assert_eq!(plan["machine"]["gpu"]["ram_gbs"], 24.0);
    assert_eq!(plan["machine"]["disk"]["disk_gbs"], 2.0);
    bench.assert_refused(&format!("{ON_GPU} --machine desktop --vram-mib 0.01"), 1, "gpu0 has 0.01 MiB");
}

#[test]
fn a_described_machine_owes_nothing_to_this_one() {
    let bench = Bench::new();
    let line = format!("{ON_GPU} --machine desktop --ram-cache-mib 0.3");
    let plan = bench.json(&line);
    assert!(!bench.path("cache").exists(), "something was measured");
    assert!(plan["disk_tier"]["disk_gb_per_s"] == 5.0 && plan["disk_tier"]["is_disk_measured"] == false, "{plan}");
    // This leaves records of the CPU and the disk.
    bench.run("plan -m . -dev cpu --ram-cache-mib 0.3");
    assert_eq!(bench.json(&line), plan);
    // Here that name is lavapipe's, or nothing's.
    assert_eq!(bench.json(&format!("{line} -dev Vulkan0"))["device"], "vulkan0");
}

#[test]
fn every_format_says_that_the_machine_is_described() {
    let bench = Bench::new();
    for format in ["md", "csv", "json"] {
        let text = bench.run(&format!("plan -m . --link-gbs 3 -o {format}")).out;
        let label = "desktop, described and not measured: 11520 MiB of VRAM, 28672 of RAM; link 3, CPU 50,";
        assert!(text.contains(label) && text.to_lowercase().contains("predicted"), "{text}");
    }
    assert_eq!(bench.json("plan -m . -dev cpu --deterministic -o json")["described_machine"], Value::Null);
}

#[test]
fn dev_says_how_many_described_gpus_there_are() {
    let bench = Bench::new();
    let plan = bench.json(&format!("{ON_GPU} --machine desktop -dev gpu0,gpu1 -ts 1,1 --vram-mib 500"));
    for gpu in [1, 2] {
        assert!(plan["memory"][gpu]["usable_mib"] == 500.0 && plan["memory"][gpu]["weights_mib"] != 0.0, "{plan}");
    }
    assert_eq!(bench.json("plan -m . --machine desktop -dev cpu -o json")["device"], "cpu");
    bench.assert_refused("plan -m . --machine desktop -dev paced0", 1, "no device `paced0`");
    bench.assert_refused("plan -m . --machine cpu-only -dev cuda0", 1, "has no GPU");
    bench.assert_refused("plan -m . --machine cpu-only --link-gbs 8", 2, "has no GPU");
    bench.assert_refused("plan -m . --ram-gbs 8", 2, "below the 50 GB/s");
}

#[test]
fn vram_alone_caps_a_gpu_that_is_there_and_otherwise_describes_a_desktop() {
    let bench = Bench::new();
    let devices = bench.json("devices -o json");
    let is_real = |device: &Value| device["kind"] == "discrete" || device["kind"] == "integrated";
    let plan = bench.json(&format!("{ON_GPU} --vram-mib 400 --deterministic"));
    assert_eq!(plan["memory"][1]["usable_mib"], 400.0);
    if devices.as_array().unwrap().iter().any(is_real) {
        assert_eq!(plan["described_machine"], Value::Null);
    } else {
        assert_eq!(plan, bench.json(&format!("{ON_GPU} --vram-mib 400 --deterministic --machine desktop")));
    }
    let capped = bench.json(&format!("{ON_GPU} --vram-mib 400 --deterministic -dev paced0"));
    assert!(capped["memory"][1]["usable_mib"] == 400.0 && capped["described_machine"].is_null(), "{capped}");
}

#[test]
fn ram_alone_changes_only_this_machines_ram() {
    let plan = Bench::new().json("plan -m . -dev cpu --deterministic --ram-mib 777 -o json");
    assert_eq!(plan["memory"][0]["usable_mib"], 777.0);
    assert_eq!(plan["described_machine"], "this one, with its RAM described as 777 MiB");
}

#[test]
fn an_option_without_effect_gets_a_warning() {
    let bench = Bench::new();
    for (line, warning) in [
        ("run -m . -dev cpu -p hi -n 1 --vram-mib 500", "--vram-mib has no effect"),
        ("plan -m . -dev cpu --deterministic --vram-mib 500", "--vram-mib has no effect"),
        ("plan -m . --machine cpu-only --vram-mib 500", "--vram-mib has no effect"),
        ("plan -m . --machine desktop -t 4", "-t has no effect"),
        ("plan -m . --machine desktop --recalibrate", "--recalibrate has no effect"),
        ("plan -m . --disk-gbs 2", "no placement has experts on disk"),
        ("plan -m . --machine desktop --stats s.json", "does not write s.json"),
    ] {
        let said = bench.run(line).err;
        assert!(said.contains(warning), "{line}: {said}");
    }
    assert_eq!(bench.run("plan -m . --machine cpu-only").err, "");
}

#[test]
fn depth_adds_the_time_to_attend_and_must_fit_the_context() {
    let bench = Bench::new();
    let at = |options: &str| bench.json(&format!("plan -m . --machine cpu-only --cpu-gbs 1 -o json {options}"));
    let empty = at("-c 500 -d 0");
    let deep = at("-c 500 -d 400");
    assert_eq!(json!([empty["depth"], deep["depth"], at("-c 500")["depth"]]), json!([0, 400, 256]));
    // Each layer has keys and values of two heads of 16 halves for each position, and reads them at 1 GB/s.
    let reading = (LAYERS * 2 * 2 * 16 * 2 * 400) as f64 / 1e9;
    let added = seconds_a_token(&deep) - seconds_a_token(&empty);
    assert!((added / reading - 1.0).abs() < 1e-9, "{added} is not {reading}");
    assert!(chosen(&deep)["predicted_prefill_ts"].as_f64() < chosen(&empty)["predicted_prefill_ts"].as_f64());

    assert_eq!(at("-d 40000")["context"], 40_000);
    bench.assert_refused("plan -m . --machine desktop -c 100 -d 101", 1, "a depth of 101 is beyond the context of 100");
}

#[test]
fn each_of_compares_figures_is_taken_or_refused_with_the_cause() {
    let bench = Bench::new();
    let help = bench.run("compare -h").out;
    let (_, of_speed) = help.split_once("Predicted speed:").unwrap();
    let section = of_speed.split("\n\n").next().unwrap();
    let options = section.lines().filter_map(|line| line.split_whitespace().next());
    let is_figure =
        |option: &&str| option.starts_with("--") && ["-gbs", "-ms", "-us"].iter().any(|unit| option.ends_with(unit));
    let figures: Vec<&str> = options.filter(is_figure).collect();
    assert!(figures.contains(&"--link-gbs") && figures.contains(&"--read-overhead-us"), "{help}");
    for option in figures.into_iter().chain(["--machine-of", "--shared-queue"]) {
        let done = bench.attempt(&format!("plan -m . {option} 55"), Stdio::null());
        let is_explained = done.status == 2 && done.err.contains(&format!("{option} is for `compare`: "));
        assert!(done.status == 0 || is_explained, "{option}: {}", done.err);
    }
}

#[test]
fn dense_weights_on_the_cpu_get_a_warning_only_if_its_advice_is_faster() {
    const WARNING: &str = "layers are on the CPU";
    let bench = Bench::new();
    // At these rates a token's time is that of the weights which the CPU reads, and most weights are experts.
    let said = |layers: usize| bench.run(&format!("plan -m . --cpu-gbs 0.001 -ngl {layers} -d 0")).err;
    assert!(said(1).contains(WARNING), "{}", said(1));
    assert!(!said(LAYERS).contains(WARNING), "{}", said(LAYERS));
}

#[test]
fn compare_takes_the_machine_of_a_described_plan() {
    let bench = Bench::new();
    bench.write("plan.json", bench.run(&format!("{ON_GPU} --machine narrow-link")).out);
    let rows = bench.run("compare --hit-rate 0.5 --token-mib 500 --machine-of plan.json -o json").out;
    assert!(rows.contains("link 6.8, CPU 50 and GPU 400 GB/s") && rows.contains("RAM 56.8 GB/s"), "{rows}");
}
