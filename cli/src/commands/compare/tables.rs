//! A study's results as tables: every figure for a program, and a ranking for a reader.

use anyhow::Result;
use hotseat_cache_policies::replay::Outcome;
use hotseat_cache_policies::{Counts, Input, MIB, PolicyKind, Registry};
use serde_json::json;

use super::machine;
use super::study::Study;
use crate::table::{self, Format, Row};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Breakdown {
    Layer,
    Request,
    Time,
}

const PROVENANCE: [&str; 5] = ["resolved_policy", "conditions", "model", "version", "trace_sha256"];

pub(super) fn without_provenance(row: &Row) -> Row {
    row.iter()
        .filter(|(name, _)| !PROVENANCE.contains(&name.as_str()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

fn figures(study: &Study, counts: &Counts) -> Row {
    let mut row = table::row(json!({"accesses": counts.accesses(), "miss_rate": counts.miss_rate()}));
    row.extend(table::row(counts));
    row.iter_mut()
        .filter(|(name, _)| name.ends_with("_bytes") && !study.header.has_sizes())
        .for_each(|(_, bytes)| *bytes = json!(null));
    row
}

fn parts(study: &Study, outcome: &Outcome, by: Option<Breakdown>) -> Vec<Row> {
    let part = |name: &str, at: usize, counts| {
        [(name.to_owned(), at.into())].into_iter().chain(figures(study, counts)).collect()
    };
    match by {
        Some(Breakdown::Layer) => {
            study.header.shape.cached_layers().map(|layer| part("layer", layer, &outcome.by_layer[layer])).collect()
        }
        Some(Breakdown::Request) => {
            outcome.by_request.iter().map(|(request, counts)| part("request", *request as usize, counts)).collect()
        }
        Some(Breakdown::Time) => {
            outcome.by_time.iter().map(|(step, counts)| part("first_step", *step, counts)).collect()
        }
        None => {
            let ((low, high), mut row) = (outcome.miss_rate_interval().unzip(), figures(study, &outcome.total));
            row.extend(table::row(json!({"miss_rate_low": low, "miss_rate_high": high, "steps": outcome.steps})));
            row.extend(
                study.traffic(outcome).into_iter().flat_map(|traffic| machine::prediction(&study.machine, &traffic)),
            );
            vec![row]
        }
    }
}

/// A row for each policy and size, or for each part of those.
pub(super) fn rows(study: &Study, by: Option<Breakdown>) -> Vec<Row> {
    let mut rows = Vec::new();
    for contender in &study.contenders {
        for ((size, geometry), outcome) in study.sizes.iter().zip(&contender.outcomes) {
            let head = table::row(
                json!({"trace": study.name, "policy": contender.label, "size": size.to_string(), "slots": geometry.slots()}),
            );
            let provenance = [
                &*contender.resolved,
                &study.conditions,
                &study.header.model,
                env!("CARGO_PKG_VERSION"),
                &study.sha256,
            ];
            let tail = PROVENANCE.iter().zip(provenance).map(|(&name, value)| (name.to_owned(), value.into()));
            rows.extend(
                parts(study, outcome, by)
                    .into_iter()
                    .map(|part| head.clone().into_iter().chain(part).chain(tail.clone()).collect()),
            );
        }
    }
    rows
}

/// Policies down, best first, and sizes across.
fn pivot(study: &Study, cell: impl Fn(&Outcome) -> String) -> Vec<Row> {
    let row = |(rank, contender): (usize, &super::study::Contender)| {
        let mut row = table::row(json!({"#": (!contender.is_bound).then_some(rank), "policy": contender.label}));
        row.extend(
            study
                .sizes
                .iter()
                .zip(&contender.outcomes)
                .map(|((size, _), outcome)| (size.to_string(), cell(outcome).into())),
        );
        row
    };
    (1..).zip(study.ranked()).map(row).collect()
}

/// The tables for a reader, each after its caption.
pub(super) fn captioned(study: &Study) -> Vec<(String, Vec<Row>)> {
    let misses = pivot(study, |outcome| {
        let (total, reach) =
            (outcome.total, outcome.miss_rate_interval().map(|(low, high)| format!(" ±{:.1}", 50.0 * (high - low))));
        let uploads = 100.0 * total.uploads as f64 / total.accesses().max(1) as f64;
        format!("{:.1}{} ({uploads:.0})", 100.0 * total.miss_rate(), reach.unwrap_or_default())
    });
    let caption = "Misses in % of accesses, by cache size, with the 95% interval over requests, and uploads in brackets. \
                   Belady bounds the policies that start empty and do not prefetch.";
    let mut tables = vec![(caption.to_owned(), misses)];
    if let Some(bytes) = study.token_bytes {
        let speeds =
            |outcome: &Outcome| study.traffic(outcome).map(|traffic| machine::speeds(&study.machine, &traffic));
        let caption = format!(
            "Predicted tok/s, not measured, with --on-miss cpu / upload / split, for {} and {:.0} MiB of experts a token. \
             With no cache: {:.1}. Waiting for uploads breaks even at {:.0}% hits.",
            machine::describe(&study.machine),
            bytes / MIB,
            machine::speed_without_cache(&study.machine, bytes),
            100.0 * study.machine.break_even_hit_rate(),
        );
        let cell = |speed: f64| format!("{speed:.*}", usize::from(speed < 20.0));
        tables.push((caption, pivot(study, |outcome| speeds(outcome).unwrap_or_default().map(cell).join(" / "))));
    }
    tables
}

pub(super) fn markdown(study: &Study) -> String {
    let tables =
        captioned(study).into_iter().map(|(caption, rows)| format!("\n{caption}\n\n{}", table::markdown(&rows)));
    [format!("## {}\n\n{}\n", study.name, study.description())].into_iter().chain(tables).collect()
}

pub(super) fn list_policies(registry: &Registry, format: Format) -> Result<()> {
    let default = registry.resolve("default")?.name();
    let full = |kind: &PolicyKind| {
        let parameters = kind.parameters().iter().map(|p| json!({"name": p.name, "default": p.default, "min": p.range.start(), "max": p.range.end(), "help": p.help}));
        table::row(json!({
            "policy": kind.name(), "summary": kind.summary(), "default": kind.name() == default,
            "replay_only": kind.needs(Input::Future), "parameters": parameters.collect::<Vec<_>>(),
        }))
    };
    if format != Format::Md {
        return table::print(format, registry.kinds(), full, full);
    }
    let mut text = String::new();
    for kind in registry.kinds() {
        let note = if kind.name() == default {
            " The default."
        } else if kind.needs(Input::Future) {
            " Replay only."
        } else {
            ""
        };
        text += &format!("{:13} {}{note}\n", kind.name(), kind.summary());
        text.extend(
            kind.parameters()
                .iter()
                .map(|p| format!("{:15} {:15} {}\n", "", format!("{}={}", p.name, p.default), p.help)),
        );
    }
    text += "\nEvery policy also takes per-layer=1, which divides the slots evenly among the layers.\n";
    Ok(std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes())?)
}
