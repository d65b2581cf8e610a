//! `--baseline` and `--fail-over`. The baselines' speeds are made up, and far from any real one, so no timing decides a test.

use std::process::Stdio;

use serde_json::{Value, json};

use super::{BENCH, Row, json_lines};
use crate::{Bench, Done};

const UNREACHABLE_SPEED: f64 = 1e12;

fn rows_of(bench: &Bench, options: &str) -> Vec<Row> {
    json_lines(&bench.run(&format!("{BENCH} {options} -o jsonl")).out)
}

/// Runs against the file `old`.
fn compared(bench: &Bench, options: &str) -> Done {
    bench.attempt(&format!("{BENCH} {options} --baseline old -o jsonl"), Stdio::null())
}

fn baseline_speeds(done: &Done) -> Value {
    json_lines(&done.out).iter().map(|row| row["baseline_ts"].clone()).collect()
}

fn save_with_speeds(bench: &Bench, mut rows: Vec<Row>, speeds: &[f64]) {
    assert_eq!(rows.len(), speeds.len());
    for (row, &speed) in rows.iter_mut().zip(speeds) {
        row["avg_ts"] = speed.into();
        row["stddev_ts"] = 0.0.into();
    }
    bench.write("old", serde_json::to_string(&rows).unwrap());
}

#[test]
fn only_a_slower_row_fails_and_only_with_fail_over() {
    let bench = Bench::new();
    let options = "-p 4 -n 2 -r 3";
    save_with_speeds(&bench, rows_of(&bench, options), &[1e-3, UNREACHABLE_SPEED]);
    let shown = compared(&bench, options);
    assert_eq!(shown.status, 0, "{}", shown.err);
    let slower = &json_lines(&shown.out)[1];
    let [low, change, high] =
        ["change_low_percent", "change_percent", "change_high_percent"].map(|key| slower[key].as_f64());
    assert!(low <= change && change <= high && high < Some(-99.0), "{slower:?}");

    let failed = compared(&bench, &format!("{options} --fail-over 5%"));
    let error = failed.err.lines().last().unwrap();
    assert!(
        failed.status == 1 && error.starts_with("error: tg2 is more than 5% slower") && !error.contains("pp4"),
        "{error}"
    );
    assert_eq!(failed.out.lines().count(), 2);
    assert_eq!(compared(&bench, "-p 4 -n 0 -r 3 --fail-over 5").status, 0);
    let lenient = compared(&bench, &format!("{options} --fail-over 1000"));
    assert!(lenient.status == 0 && lenient.err.contains("never fails"), "{}", lenient.err);
    assert!(bench.run(&format!("{BENCH} {options} --baseline old")).out.contains("-100.0% (-100.0 to -100.0)"));
}

#[test]
fn rows_are_matched_by_their_settings_however_the_sweep_is_written() {
    let bench = Bench::new();
    let options = "-p 0 -n 2 -r 2 --moe-cache-mib 0.3";
    let rows = rows_of(&bench, &format!("{options} -ctk f16,f32 --cache-policy lru,slru"));
    save_with_speeds(&bench, rows, &[1.0, 2.0, 3.0, 4.0]);
    let turned = compared(&bench, &format!("{options} --cache-policy slru,fifo,lru -ctk f32"));
    assert_eq!(baseline_speeds(&turned), json!([4.0, null, 3.0]));
    assert!(
        turned.err.contains("tg2 cache_policy=fifo has no baseline: in the nearest row, cache_policy is"),
        "{}",
        turned.err
    );
    // A longer test beside it changes the context that is settled, and `-ctk f16` and `-ub 512` are the defaults.
    let implied = compared(&bench, &format!("{options} -p 30 -ub 512 --cache-policy slru"));
    assert_eq!(baseline_speeds(&implied), json!([null, 2.0]));

    bench.write("text", "another text than the built-in one");
    for other in ["-ub 1", "--on-miss upload", "-f text", "-d 3", "--no-warmup"] {
        let done = compared(&bench, &format!("{options} --cache-policy lru {other} --fail-over 5"));
        assert!(done.status == 0 && done.err.contains("compared nothing"), "{other}: {}", done.err);
    }
    let strict = compared(&bench, &format!("{options} -ub 1 --fail-over 5 --strict"));
    assert!(strict.status == 1 && strict.err.contains("compared nothing"), "{}", strict.err);
}

#[test]
fn every_format_is_a_baseline_however_it_was_saved_and_the_latest_run_counts() {
    let bench = Bench::new();
    let options = "-dev wgpu77 -ot it's=CPU -ub 1,2 -p 2 -n 0 -r 2";
    for format in ["json", "jsonl", "csv", "sql"] {
        let run = || bench.run(&format!("{BENCH} {options} -o {format} -oe jsonl"));
        let earlier = run();
        let latest = run();
        let lines: Vec<&str> = latest.err.lines().filter(|line| line.starts_with('{')).collect();
        let want = json_lines(&lines.join("\n"));

        // This is what `>` and `>>` write in Windows PowerShell.
        let saved = format!("\u{feff}{}{}", earlier.out, latest.out).replace('\n', "\r\n");
        bench.write("old", saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>());
        let done = compared(&bench, options);
        let got = baseline_speeds(&done);
        for row in 0..2 {
            let ratio = got[row].as_f64().unwrap_or(0.0) / want[row]["avg_ts"].as_f64().unwrap();
            assert!((ratio - 1.0).abs() < 1e-12, "{format}: {}", done.err);
        }
        assert!(!done.err.contains("baseline"), "{format}: {}", done.err);
    }
}

/// The files are what conda-forge's llama.cpp 9222 printed for `llama-bench -m model.gguf -t 1 -p 8 -n 4 -r 3`.
#[test]
fn llama_benchs_rows_are_a_baseline() {
    let bench = Bench::new();
    let size = rows_of(&bench, "-p 1 -n 0 -r 1")[0]["model_size"].to_string();
    let save = |text: &str| bench.write("old", text.replace("model.gguf", ".").replace("1634688", &size));
    let options = "-p 8 -n 4 -r 2";

    save(include_str!("llama-bench.jsonl"));
    let done = compared(&bench, &format!("{options} --moe-cache-mib 0.3"));
    assert_eq!(baseline_speeds(&done), json!([3919.978369, 3177.756428]));
    assert!(done.err.contains("does not record moe_cache_mib") && done.err.contains("cpu_info is"), "{}", done.err);
    for other in ["-ctk f32", "-ub 4", "-t 2", "-dev paced0"] {
        let speeds = baseline_speeds(&compared(&bench, &format!("{options} {other}")));
        assert!(speeds.as_array().unwrap().last().unwrap().is_null(), "{other}");
    }

    save(include_str!("llama-bench.sql"));
    let done = compared(&bench, options);
    assert_eq!(baseline_speeds(&done), json!([3271.619095, 3594.183257]));
    assert!(done.err.contains("assume -r 5"), "{}", done.err);
    save(include_str!("llama-bench.csv"));
    assert_eq!(baseline_speeds(&compared(&bench, options)), json!([3112.580890, 2651.800920]));
}

#[test]
fn the_first_releases_rows_are_a_baseline() {
    let bench = Bench::new();
    let row = |key_type: &str, threads: &str, speed: f64| {
        json!({"cache_type_k": key_type, "model": ".", "device": "cpu", "device_name": format!("A CPU, {threads}, avx2"),
            "test": "tg2", "n_prompt": 0, "n_gen": 2, "n_depth": 0, "avg_ts": speed, "stddev_ts": 0.0,
            "samples_ts": [speed, speed], "cache_mib": 0.0, "policy": null, "caveats": ""})
    };
    let failed = json!({"cache_type_k": "q8_0", "error": "it could not run"});
    let rows = [row("f16", "1 thread", 1.0), row("f32", "1 thread", 2.0), row("f16", "2 threads", 3.0), failed];
    bench.write("old", json!(rows).to_string());
    let done = compared(&bench, "-t 2 -ctk f16,f32 -p 0 -n 2 -r 2");
    assert_eq!(baseline_speeds(&done), json!([1.0, 2.0, 3.0, null]));
    assert!(done.err.contains("from an older version"), "{}", done.err);
    assert_eq!(baseline_speeds(&compared(&bench, "-p 0 -n 2 -r 2")), json!([1.0]));
    assert_eq!(baseline_speeds(&compared(&bench, "-p 0 -n 2 -r 2 --moe-cache-mib 0.3")), json!([null]));
}

#[test]
fn a_file_that_is_no_baseline_is_refused_before_the_work() {
    let bench = Bench::new();
    for (contents, cause) in [
        ("", "it is empty"),
        ("[]", "no row that ran"),
        ("| model | tok/s |", "Markdown"),
        (r#"[{"avg_ts": 1"#, "line 1"),
        (r#"{"avg_ts": "fast"}"#, "row 1: `avg_ts` is 'fast'"),
        ("model   m: 3 layers\n{\"avg_ts\": 1}", "save only standard output"),
        ("a,b\n1,2\n", "no line is a header"),
        ("INSERT INTO llama_bench (avg_ts) VALUES ('1", "INSERT number 1"),
    ] {
        bench.write("old", contents);
        bench.assert_refused("bench -m absent.gguf --baseline old", 1, cause);
    }
    bench.assert_refused("bench -m . --fail-over 5", 2, "--baseline");
    bench.assert_refused("bench -m . --baseline old --fail-over -5", 2, "0 or more");
}
