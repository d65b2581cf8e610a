//! `hotseat plan`.

use std::io::Write;

use anyhow::Result;
use hotseat_lab::PlannedMachine;
use hotseat_runner::{Alternative, MemoryBudget, Plan};
use serde_json::json;

use crate::App;
use crate::args::{DraftUse, EngineArgs, SharingArgs};
use crate::table::{self, Format, Row};

const RAM_CACHE_ASSUMPTIONS: &str = "\nDecoding is predicted for a full RAM cache with these assumed hits, \
    and prefill for an empty one, as at a first prompt.\n";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The form of the plan; CSV has only the placements
    #[arg(short, long, ignore_case = true, default_value = "md")]
    output: Format,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    sharing: SharingArgs,
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    let mut options = args.engine.options(app)?;
    // The plan is that of `run`, unless an option shows that a server is meant.
    if args.sharing.are_given() {
        args.sharing.apply(&mut options);
    }
    let outline = args.engine.outline()?;
    options.drafts = args.engine.drafts(DraftUse::Planning, &outline)?;
    let plan = Plan::new(&outline, &app.plugins, &options)?;
    for warning in plan.warnings() {
        tracing::warn!("{warning}");
    }
    let text = match args.output {
        Format::Md => {
            let memory: Vec<Row> = plan.memory().iter().rev().map(memory_row).collect();
            let has_ram_cache = plan.alternatives().iter().any(|placement| placement.ram_cache_mib.is_some());
            let placements: Vec<Row> =
                plan.alternatives().iter().map(|placement| placement_row(placement, has_ram_cache)).collect();
            let (memory, placements, micro_batch) =
                (table::markdown(&memory), table::markdown(&placements), plan.micro_batch());
            let assumptions = if has_ram_cache { RAM_CACHE_ASSUMPTIONS } else { "" };
            format!(
                "{plan}\n\nMemory, in MiB:\n\n{memory}\nPredicted tok/s, not measured, with -ub {micro_batch}:\n\n{placements}{assumptions}"
            )
        }
        Format::Csv => table::csv(&csv_rows(&plan)),
        Format::Json => {
            let memory = plan.memory();
            let report = json!({
                "model": plan.model(),
                "device": crate::session::device_ids(&plan),
                "device_mib": memory[1..].iter().fold(0.0, |sum, gpu| sum + gpu.total_mib),
                "context": plan.context(),
                "micro_batch": plan.micro_batch(),
                "memory": memory,
                "widening": plan.widening(),
                "disk_tier": plan.disk_tier(),
                "machine": PlannedMachine::new(&plan.machine()),
                "drafts": plan.drafts(),
                "sharing": plan.sharing(),
                "placements": plan.alternatives(),
                "warnings": plan.warnings(),
            });
            format!("{report:#}\n")
        }
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// The other formats say that a GPU is simulated in the summary or the warnings, for which CSV has no place.
fn csv_rows(plan: &Plan) -> Vec<Row> {
    let mut rows: Vec<Row> = plan.alternatives().iter().map(table::row).collect();
    if crate::session::has_simulated_gpu(plan) {
        for row in &mut rows {
            row.insert("caveats".into(), "simulated GPU".into());
        }
    }
    rows
}

fn rounded(value: f64) -> String {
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
