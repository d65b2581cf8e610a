//! The whole model under each placement, beside what its plan predicted.

use anyhow::{Context, Result};
use hotseat_cache_policies::{MIB, OnMiss};
use hotseat_runner::Options;

use crate::model::{Model, Timed};
use crate::report::{Report, figure, share};

/// PCIe 4 with four lanes, in bytes a second.
const NARROW_LINK: f64 = 6.8e9;

struct Placement {
    name: String,
    options: Options,
}

impl Placement {
    fn new(name: impl Into<String>, options: Options) -> Self {
        Self { name: name.into(), options }
    }
}

/// The first is the one that the others are compared with.
fn placements(model: &Model, is_quick: bool) -> Vec<Placement> {
    let mut automatic = model.cpu_moe.clone();
    automatic.cpu_expert_layers = None;
    let mut placements = vec![
        Placement::new("experts on the CPU", model.cpu_moe.clone()),
        Placement::new("cache", model.cached()),
        Placement::new("automatic", automatic.clone()),
    ];
    if is_quick {
        return placements;
    }

    let whole_layers = (model.gpu_expert_bytes / model.layer_expert_bytes.max(1)) as usize;
    let mut split = automatic.clone();
    // `-ngl` counts the output as a layer.
    split.gpu_layers = Some(1 + whole_layers);
    placements.push(Placement::new("split by layers", split));
    let mut some_experts = automatic;
    some_experts.cpu_expert_layers = Some(model.layers - whole_layers);
    placements.push(Placement::new("some experts on the CPU", some_experts));

    for link_limit in [None, Some(NARROW_LINK)] {
        let link = link_limit.map_or_else(String::new, |limit| format!(", link of {} GB/s", limit / 1e9));
        for on_miss in [OnMiss::Cpu, OnMiss::Upload, OnMiss::Split(0.3)] {
            let mut cached = model.cached();
            cached.on_miss = Some(on_miss);
            cached.link_limit = link_limit;
            placements.push(Placement::new(format!("cache, on a miss {on_miss}{link}"), cached));
        }
    }
    placements
}

pub(crate) fn report(report: &mut Report, model: &Model, is_quick: bool) -> Result<()> {
    report.paragraph("Speeds are in tokens a second. A prediction is the plan's, with the hit rate that it assumes.");
    report.table(&[
        "Placement",
        "Flags",
        "Prefill",
        "Predicted",
        "Decode",
        "Predicted",
        "Of the first row",
        "Hits",
        "Assumed",
        "Late",
        "MiB up a token",
    ]);
    let mut baseline = None;
    for (index, placement) in placements(model, is_quick).iter().enumerate() {
        report.measured_row(&placement.name, || {
            let mut engine = model.load(&placement.options)?;
            let Timed { prefill_ts: prefill, decode_ts: decode, counters } = model.time(&mut engine)?;
            if index == 0 {
                baseline = Some(decode);
            }
            let chosen = engine.plan().alternatives().iter().find(|alternative| alternative.chosen);
            let chosen = chosen.context("the plan has no prediction")?;
            // Without a cache there is nothing to hit, and those cells stay empty.
            let accesses = chosen.assumed_hit_rate.map(|_| counters.accesses.max(1) as f64);
            Ok(vec![
                format!("`{}`", chosen.flags),
                figure(prefill),
                figure(chosen.predicted_prefill_ts),
                figure(decode),
                figure(chosen.predicted_decode_ts),
                share(decode, baseline),
                share(counters.hits as f64, accesses),
                chosen.assumed_hit_rate.map_or_else(String::new, |rate| share(rate, Some(1.0))),
                share(counters.late as f64, accesses),
                figure(counters.upload_bytes as f64 / MIB / counters.tokens as f64),
            ])
        });
    }
    Ok(())
}
