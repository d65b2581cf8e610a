//! The whole model under each placement, with a quarter of its experts on the GPU where any are.

use std::sync::Arc;

use anyhow::Result;
use hotseat_cache_policies::trace::Trace;
use hotseat_cache_policies::{MIB, OnMiss};
use hotseat_checkpoint::{Checkpoint, Config};
use hotseat_runner::{CacheBudget, Engine, Options, Plugins, Stats};

use crate::Args;

const LAYER_EXPERT_BYTES: u64 = 324 << 20;
const NARROW_LINK: f64 = 6.8e9;

pub(crate) fn report(plugins: &Plugins, device: &str, args: &Args) -> Result<()> {
    let fitting =
        plugins.devices()[0].free_memory.map_or(8, |free| (free / 2 / LAYER_EXPERT_BYTES) as usize).clamp(1, 48);
    let checkpoint = Checkpoint::synthetic(&format!("qwen3-30b-a3b:layers={}", args.layers.unwrap_or(fitting)))?;
    let Config { layers, experts, top_k, .. } = checkpoint.config()?;
    let (prompt, steps) = (usize::from(args.prompt), usize::from(args.steps));
    let mut base = Options::default();
    (base.device, base.context) = (Some(device.into()), Some(prompt + 2 * steps));
    (base.gpu_layers, base.cpu_expert_layers) = (Some(usize::MAX), Some(layers));
    base.routing = Some(Arc::new(Trace::synthetic(layers, experts, top_k, 2 * (prompt + steps), 0)?));

    let mut split = base.clone();
    (split.gpu_layers, split.cpu_expert_layers) = (Some(1 + layers / 4), None);
    let mut automatic = base.clone();
    (automatic.gpu_layers, automatic.cpu_expert_layers) = (None, None);
    let mut placements =
        vec![("-cmoe".to_owned(), base.clone()), ("a split by layers".into(), split), ("automatic".into(), automatic)];
    for link_limit in [None, Some(NARROW_LINK)] {
        for on_miss in [OnMiss::Cpu, OnMiss::Upload, OnMiss::Split(0.3)] {
            let mut cached = base.clone();
            (cached.cache, cached.on_miss, cached.link_limit) =
                (Some(CacheBudget::Bytes(layers as u64 * LAYER_EXPERT_BYTES / 4)), Some(on_miss), link_limit);
            placements.push((
                format!("cache, --on-miss {on_miss}{}", link_limit.map_or("", |_| " --link-limit 6.8")),
                cached,
            ));
        }
    }

    println!("{}, on synthetic routing.\n", checkpoint.name());
    println!(
        "| Placement | Prefill tok/s | Decode tok/s | Predicted | × -cmoe | Hits | Late | MiB up/token |\n|---|--:|--:|--:|--:|--:|--:|--:|"
    );
    let mut baseline = None;
    for (name, options) in placements {
        let run = |engine: Engine| {
            let chosen = engine.plan().alternatives().iter().find(|alternative| alternative.chosen);
            Ok((chosen.map_or(f64::NAN, |chosen| chosen.predicted_decode_ts), time(engine, prompt, steps)?))
        };
        let (predicted, [prefill, decode]) = match Engine::load(&checkpoint, plugins, &options).and_then(run) {
            Ok(stats) => stats,
            Err(error) => {
                println!("| {name} | {error} | | | | | | |");
                continue;
            }
        };
        let (speed, counters) = (decode.timings().predicted_per_second, decode.decode);
        let ratio =
            if name == "-cmoe" { *baseline.insert(speed) } else { baseline.unwrap_or(f64::NAN) }.recip() * speed;
        let [hits, late] =
            [counters.hits, counters.late].map(|count| 100.0 * count as f64 / counters.accesses.max(1) as f64);
        let (prefill, uploaded) =
            (prefill.timings().prompt_per_second, counters.upload_bytes as f64 / MIB / steps as f64);
        println!(
            "| {name} | {prefill:.1} | {speed:.1} | {predicted:.1} | {ratio:.2} | {hits:.0}% | {late:.0}% | {uploaded:.1} |"
        );
    }
    println!();
    Ok(())
}

/// Each phase runs twice, and the second run counts.
fn time(mut engine: Engine, prompt: usize, steps: usize) -> hotseat_runner::Result<[Stats; 2]> {
    let mut stats = [Stats::default(); 2];
    for _ in 0..2 {
        engine.truncate(0);
        engine.prefill(&Vec::from_iter(0..prompt as u32))?;
        stats[0] = engine.take_stats();
    }
    for _ in 0..2 {
        (0..steps as u32).try_for_each(|token| engine.decode(token).map(drop))?;
        stats[1] = engine.take_stats();
    }
    Ok(stats)
}
