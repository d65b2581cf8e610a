//! `hotseat plan`.

use std::io::Write;

use anyhow::Result;
use hotseat_runner::{Alternative, MemoryBudget, Plan};
use serde_json::json;

use crate::App;
use crate::args::{DraftUse, EngineArgs, SharingArgs};
use crate::table::{self, Format, Row};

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
            let placements: Vec<Row> = plan.alternatives().iter().map(placement_row).collect();
            let (memory, placements, micro_batch) =
                (table::markdown(&memory), table::markdown(&placements), plan.micro_batch());
            format!(
                "{plan}\n\nMemory, in MiB:\n\n{memory}\nPredicted tok/s, not measured, with -ub {micro_batch}:\n\n{placements}"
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

fn placement_row(alternative: &Alternative) -> Row {
    table::row(json!({
        "chosen": if alternative.chosen { "*" } else { "" },
        "placement": alternative.placement,
        "decode": rounded(alternative.predicted_decode_ts),
        "prefill": rounded(alternative.predicted_prefill_ts),
        "GPU MiB": rounded(alternative.device_mib),
        "hits": alternative.assumed_hit_rate.map(|rate| format!("{:.0}%", 100.0 * rate)),
        "flags": format!("`{}`", alternative.flags),
    }))
}
