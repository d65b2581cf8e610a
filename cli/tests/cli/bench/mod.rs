//! `bench`: its text, its rows and its baselines.

mod baselines;
mod fairness;
mod rows;

use serde_json::{Map, Value};

type Row = Map<String, Value>;

const BENCH: &str = "bench -m . -dev cpu -t 1";

fn json_lines(text: &str) -> Vec<Row> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
