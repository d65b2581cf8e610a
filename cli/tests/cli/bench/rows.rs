//! The keys of a row, and the formats.

use serde_json::{Value, json};

use super::{BENCH, Row, json_lines};
use crate::Bench;

/// From `test::get_fields` and `test::get_field_type` in llama.cpp's `tools/llama-bench/llama-bench.cpp`.
const TEXTS: &str = "build_commit cpu_info gpu_info backends model_filename model_type cpu_mask type_k type_v split_mode \
    devices tensor_split tensor_buft_overrides load_mode lazy_mode test_time";
const INTEGERS: &str = "build_number model_size model_n_params n_batch n_ubatch n_threads poll n_gpu_layers n_cpu_moe \
    main_gpu flash_attn no_op_offload fit_target fit_min_ctx n_prompt n_gen n_depth avg_ns stddev_ns";
const BOOLEANS: &str = "cpu_strict no_kv_offload embeddings no_host repack";
const FLOATS: &str = "avg_ts stddev_ts";

#[track_caller]
fn assert_llama_benchs_types(row: &Row) {
    let all = |keys: &str, is_right: fn(&Value) -> bool| keys.split(' ').all(|key| is_right(&row[key]));
    assert!(all(TEXTS, Value::is_string) && all(INTEGERS, Value::is_i64), "{row:?}");
    assert!(all(BOOLEANS, Value::is_boolean) && all(FLOATS, Value::is_f64), "{row:?}");
    assert!(all("samples_ns samples_ts", Value::is_array), "{row:?}");
}

#[track_caller]
fn assert_has(row: &Row, want: &Value) {
    for (key, value) in want.as_object().unwrap() {
        assert_eq!(&row[key], value, "{key}");
    }
}

#[test]
fn a_sweep_goes_on_past_rows_that_cannot_run_and_all_have_the_same_keys() {
    let bench = Bench::new();
    let line = "bench -m . -dev wgpu77,cpu -c 20 -p 16 -n 4 -d 0,9 -r 3 -o jsonl";
    let rows = json_lines(&bench.run(line).out);
    let shape = |row: &Row| json!([row["device"], row["test"], row["tokens"]]);
    let want = json!([
        ["wgpu77", "pp16", null],
        ["wgpu77", "tg4", null],
        ["wgpu77", "pp16 @ d9", null],
        ["wgpu77", "tg4 @ d9", null],
        ["cpu", "pp16", 48],
        ["cpu", "tg4", 12],
        ["cpu", "pp16 @ d9", null],
        ["cpu", "tg4 @ d9", 12],
    ]);
    assert_eq!(rows.iter().map(shape).collect::<Value>(), want);
    for row in &rows {
        assert!(row.keys().eq(rows[0].keys()));
        assert_llama_benchs_types(row);
        assert_eq!(row["error"].is_null(), !row["tokens"].is_null());
    }
    assert!(rows[0]["error"].as_str().unwrap().contains("wgpu77"));
    assert!(rows[6]["error"].as_str().unwrap().contains("context of 20"));

    let strict = bench.attempt(&format!("{line} --strict"), std::process::Stdio::null());
    assert!(strict.status == 1 && strict.err.contains("5 of 8 rows could not run"), "{}", strict.err);
    assert_eq!(strict.out.lines().count(), 8);
    let hopeless = bench.attempt("bench -m . -dev wgpu77,wgpu78 -o csv", std::process::Stdio::null());
    assert!(hopeless.status == 1 && hopeless.out.lines().count() == 1 + 4, "{}", hopeless.out);
    let mut table = csv::Reader::from_reader(hopeless.out.as_bytes());
    let speed_column = table.headers().unwrap().iter().position(|key| key == "avg_ts").unwrap();
    assert!(table.records().all(|line| line.unwrap()[speed_column].is_empty()), "{}", hopeless.out);
}

#[test]
fn a_list_of_formats_is_refused() {
    Bench::new().assert_refused(&format!("{BENCH} -o json,csv"), 2, "json,csv");
}

#[test]
fn a_gpus_row_has_what_was_settled_and_the_cpu_beside_it() {
    let bench = Bench::new();
    let cpu =
        json_lines(&bench.run(&format!("{BENCH} -p 8 -n 0 -r 2 -ctv f32 --load-mode mmap -o jsonl")).out).remove(0);
    let want = json!({"gpu_info": "", "backends": "CPU", "devices": "none", "n_gpu_layers": 0, "n_ubatch": 512,
        "type_k": "f16", "type_v": "f32", "load_mode": "mmap", "repack": false, "model_filename": "."});
    assert_has(&cpu, &want);
    // Every weight is an f32, and the file has only a header besides.
    let file = std::fs::read(bench.path("model.safetensors")).unwrap();
    let weight_bytes = file.len() as u64 - 8 - u64::from_le_bytes(file[..8].try_into().unwrap());
    assert_has(&cpu, &json!({"model_size": weight_bytes, "model_n_params": weight_bytes / 4}));
    let nanoseconds = cpu["samples_ns"][0].as_f64().unwrap();
    assert!((cpu["samples_ts"][0].as_f64().unwrap() * nanoseconds / 8e9 - 1.0).abs() < 1e-3);

    let line = "bench -m . -dev paced0 -t 2 -ngl all -cmoe --cache-policy lru -hft secret -p 0 -n 2 -r 1 -o jsonl";
    let printed = bench.run(line).out;
    let want = json!({"cpu_info": cpu["cpu_info"], "n_threads": 2, "devices": "paced0", "n_gpu_layers": 4, "n_cpu_moe": 3,
        "load_mode": "none", "backends": "paced (cache_policy=lru)"});
    assert_has(&json_lines(&printed)[0], &want);
    assert!(printed.contains(r#""gpu_info":"simulated RTX 4070"#) && !printed.contains("secret"), "{printed}");
}

#[test]
fn json_keeps_the_first_releases_values_and_jsonl_has_llama_benchs() {
    let done = Bench::new().run(&format!("{BENCH} -fa on,off -ngl all,2 -p 2 -n 0 -r 1 -o json -oe jsonl"));
    let values =
        |rows: &[Row]| -> Value { rows.iter().map(|row| json!([row["flash_attn"], row["n_gpu_layers"]])).collect() };
    let json: Vec<Row> = serde_json::from_str(&done.out).unwrap();
    assert_eq!(values(&json), json!([["on", "all"], ["on", 2], ["off", "all"], ["off", 2]]));
    let lines: Vec<&str> = done.err.lines().filter(|line| line.starts_with('{')).collect();
    assert_eq!(values(&json_lines(&lines.join("\n"))), json!([[1, 0], [1, 2], [0, 0], [0, 2]]));
}

#[test]
fn sql_has_llama_benchs_table_and_keeps_text_as_text() {
    let bench = Bench::new();
    let sql = bench.run(&format!("{BENCH} -dev wgpu77 -ot it's=CPU -p 2 -n 0 -r 1 -o sql")).out;
    let table = sql.strip_prefix("CREATE TABLE IF NOT EXISTS llama_bench (\n").unwrap().split_once("\n);").unwrap().0;
    let mut columns: Vec<&str> = table.split(",\n").map(str::trim).collect();
    let mut want = Vec::new();
    for (keys, kind) in [(TEXTS, "TEXT"), (INTEGERS, "INTEGER"), (BOOLEANS, "INTEGER"), (FLOATS, "REAL")] {
        want.extend(keys.split(' ').map(|key| format!("{key} {kind}")));
    }
    columns.sort_unstable();
    want.sort_unstable();
    assert_eq!(columns, want);
    assert!(sql.matches("INSERT INTO").count() == 1 && sql.contains(", 'it''s=CPU', "), "{sql}");
    let last = sql.lines().last().unwrap();
    assert!(last.starts_with("-- ") && last.contains(r#""error":"#), "{last}");
}

#[test]
fn each_row_has_its_ratio_to_the_first_of_its_test() {
    let bench = Bench::new();
    let done = bench.run(&format!("{BENCH} -ub 2,4 -p 4 -n 2 -r 1 -o json -oe md"));
    let rows: Vec<Row> = serde_json::from_str(&done.out).unwrap();
    let speed = |row: usize| rows[row]["avg_ts"].as_f64().unwrap();
    let want = [1.0, 1.0, speed(2) / speed(0), speed(3) / speed(1)];
    let table = done.err.lines().filter(|line| line.starts_with('|'));
    let table: Vec<Vec<&str>> = table.map(|line| line.split('|').map(str::trim).collect()).collect();
    assert!(table.len() == 2 + 4 && table.iter().all(|line| line.len() == table[0].len()), "{}", done.err);
    let column = table[0].iter().position(|&heading| heading == "ratio").unwrap();
    for (row, want) in want.into_iter().enumerate() {
        assert!((rows[row]["ratio"].as_f64().unwrap() - want).abs() < 1e-9);
        assert_eq!(table[2 + row][column], format!("{want:.2}"));
    }
    assert!(!bench.run(&format!("{BENCH} -p 4 -n 2 -r 1")).out.contains("ratio"));
    assert!(bench.run(&format!("{BENCH} -p 0 -n 2 -d 0,4 -r 1")).out.contains("ratio"));
}

#[cfg(unix)]
#[test]
fn a_row_is_printed_as_it_finishes_and_ctrl_c_closes_the_list() {
    use std::io::{BufRead, BufReader, Read};
    use std::process::Stdio;

    let bench = Bench::new();
    let mut command = bench.command(&format!("{BENCH} -p 1-100 -n 0 -r 1 --delay 1 -o json"));
    let mut process = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut output = BufReader::new(process.stdout.take().unwrap());
    let mut printed = Vec::new();
    output.read_until(b'}', &mut printed).unwrap();
    crate::signal(&process, "INT");
    output.read_to_end(&mut printed).unwrap();
    assert_eq!(process.wait().unwrap().code(), Some(130));
    let rows: Vec<Row> = serde_json::from_slice(&printed).unwrap();
    assert!(rows[0]["test"] == "pp1" && rows.len() < 100);
}
