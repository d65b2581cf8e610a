//! One plan, as Markdown, CSV or JSON.

use hotseat_cache_policies::MIB;
use hotseat_lab::PlannedMachine;
use hotseat_runner::{Alternative, MemoryBudget, Plan};
use serde_json::json;

use super::Planner;
use crate::table::{self, Format, Row};

const RAM_CACHE_ASSUMPTIONS: &str = "\nDecoding is predicted for a full RAM cache with these assumed hits, \
    and prefill for an empty one, as at a first prompt.\n";

pub(super) fn text(format: Format, plan: &Plan, planner: &Planner) -> String {
    match format {
        Format::Md => markdown(plan, planner),
        Format::Csv => table::csv(&csv_rows(plan, planner)),
        Format::Json => format!("{:#}\n", json!(fields(Some(plan), planner))),
    }
}

fn markdown(plan: &Plan, planner: &Planner) -> String {
    let memory: Vec<Row> = plan.memory().iter().rev().map(memory_row).collect();
    let has_ram_cache = plan.alternatives().iter().any(|placement| placement.ram_cache_mib.is_some());
    let placements: Vec<Row> =
        plan.alternatives().iter().map(|placement| placement_row(placement, has_ram_cache)).collect();
    format!(
        "{}{plan}\n\nMemory, in MiB:\n\n{}\n{}, with -ub {}:\n\n{}{}",
        machine_line(planner),
        table::markdown(&memory),
        speeds_heading(planner),
        plan.micro_batch(),
        table::markdown(&placements),
        if has_ram_cache { RAM_CACHE_ASSUMPTIONS } else { "" },
    )
}

/// A line that goes before the plan's own, or nothing if the plan is for this machine as it is.
pub(super) fn machine_line(planner: &Planner) -> String {
    planner.target.description().map(|description| format!("machine {description}\n")).unwrap_or_default()
}

pub(super) fn speeds_heading(planner: &Planner) -> String {
    let depth = planner.options.depth.map(|depth| format!(", at a depth of {depth}")).unwrap_or_default();
    format!("Predicted tok/s, not measured{depth}")
}

/// The JSON of a plan. Without one it has the same keys, and what only a plan could tell is null.
pub(super) fn fields(plan: Option<&Plan>, planner: &Planner) -> Row {
    table::row(json!({
        "model": plan.map(Plan::model),
        "device": plan.map(crate::session::device_ids),
        "device_mib": plan.map(device_mib),
        "context": plan.map(Plan::context),
        "micro_batch": plan.map(Plan::micro_batch),
        "memory": plan.map(Plan::memory),
        "widening": plan.map(Plan::widening),
        "disk_tier": plan.and_then(Plan::disk_tier),
        "machine": plan.map(|plan| PlannedMachine::new(&plan.machine())),
        "drafts": plan.and_then(Plan::drafts),
        "sharing": plan.and_then(Plan::sharing),
        "placements": plan.map(Plan::alternatives).unwrap_or_default(),
        "warnings": plan.map(Plan::warnings).unwrap_or_default(),
        "model_mib": plan.map(model_mib),
        "depth": plan.map(Plan::depth),
        "described_machine": planner.target.description(),
    }))
}

pub(super) fn model_mib(plan: &Plan) -> f64 {
    plan.model_bytes() as f64 / MIB
}

/// What all GPUs hold together.
fn device_mib(plan: &Plan) -> f64 {
    // An empty `sum` of floats would be printed as -0.
    plan.memory()[1..].iter().fold(0.0, |sum, gpu| sum + gpu.total_mib)
}

fn csv_rows(plan: &Plan, planner: &Planner) -> Vec<Row> {
    let mut rows: Vec<Row> = plan.alternatives().iter().map(table::row).collect();
    for row in &mut rows {
        row.extend(conditions(Some(plan), planner));
    }
    rows
}

/// Columns for what the other formats say in their summary or their warnings, for which CSV has no place.
pub(super) fn conditions(plan: Option<&Plan>, planner: &Planner) -> Row {
    let mut columns = Row::new();
    if plan.is_some_and(crate::session::has_simulated_gpu) {
        columns.insert("caveats".into(), "simulated GPU".into());
    }
    if let Some(depth) = planner.options.depth {
        columns.insert("depth".into(), depth.into());
    }
    if let Some(description) = planner.target.description() {
        columns.insert("described_machine".into(), description.into());
    }
    columns
}

pub(super) fn rounded(value: f64) -> String {
    format!("{value:.*}", usize::from(value > 0.0 && value < 100.0))
}

fn memory_row(budget: &MemoryBudget) -> Row {
    table::row(json!({
        "device": budget.device,
        "weights": rounded(budget.weights_mib),
        "KV": rounded(budget.kv_mib),
        "scratch": rounded(budget.scratch_mib),
        "cache": rounded(budget.cache_mib),
        "total": rounded(budget.total_mib),
        "usable": budget.usable_mib.map(rounded),
        "margin": rounded(budget.margin_mib),
    }))
}

/// The columns for a RAM cache are there only if some placement has one.
fn placement_row(alternative: &Alternative, has_ram_cache: bool) -> Row {
    let percentage = |rate: f64| format!("{:.0}%", 100.0 * rate);
    let mut row = table::row(json!({
        "chosen": if alternative.chosen { "*" } else { "" },
        "placement": alternative.placement,
        "decode": rounded(alternative.predicted_decode_ts),
        "prefill": rounded(alternative.predicted_prefill_ts),
        "GPU MiB": rounded(alternative.device_mib),
        "hits": alternative.assumed_hit_rate.map(percentage),
    }));
    if has_ram_cache {
        row.extend(table::row(json!({
            "RAM cache MiB": alternative.ram_cache_mib.map(rounded),
            "RAM hits": alternative.assumed_ram_hit_rate.map(percentage),
        })));
    }
    row.insert("flags".into(), format!("`{}`", alternative.flags).into());
    row
}
