//! A benchmark's rows.

use hotseat_backend_api::DeviceKind;
use hotseat_cache_policies::MIB;
use hotseat_runner::{Counters, Engine};
use serde::Serialize;
use serde_json::json;

use super::measure::{Samples, Test};
use crate::table::{self, Row};
use crate::{session, tiers};

/// One test's figures, under llama-bench's names where it has them.
#[derive(Serialize)]
pub(super) struct Measured {
    model: String,
    device: String,
    device_name: String,
    test: String,
    n_prompt: usize,
    n_gen: usize,
    n_depth: usize,
    avg_ts: f64,
    stddev_ts: f64,
    median_ts: f64,
    samples_ts: Vec<f64>,
    ttft_ms: f64,
    token_p50_ms: f64,
    token_p99_ms: f64,
    /// What decoding on the CPU alone reads in a second, weights and KV cache.
    decode_gb_per_s: Option<f64>,
    /// What the CPU's threads read in a second when they do nothing else.
    read_gb_per_s: Option<f64>,
    /// The codebook weights that the CPU holds wide, in the size that the file has them in.
    widened_mib: f64,
    device_peak_mib: f64,
    link_gb_per_s: Option<f64>,
    cache_mib: f64,
    policy: Option<String>,
    hit_rate: Option<f64>,
    /// Present where experts stay on disk, as are the next four.
    ram_cache_mib: Option<f64>,
    ram_policy: Option<String>,
    ram_hit_rate: Option<f64>,
    /// The disk's rate while a step needed a read that had not ended.
    disk_awaited_gb_per_s: Option<f64>,
    /// Its rate when it does nothing else, if that has been measured.
    disk_gb_per_s: Option<f64>,
    /// Present where drafts are on.
    draft_n: Option<u64>,
    draft_n_accepted: Option<u64>,
    #[serde(flatten)]
    counters: Counters,
    /// What keeps the figures from being those of a real model on real hardware.
    caveats: String,
}

/// Linear between the two nearest values.
fn percentile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    let place = share * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    below + (above - below) * place.fract()
}

impl Measured {
    pub(super) fn new(engine: &Engine, test: Test, samples: &Samples, input: [Option<&str>; 2]) -> Self {
        let (plan, runs) = (engine.plan(), &samples.seconds);
        let speeds: Vec<f64> = runs.iter().map(|calls| test.tokens() as f64 / calls.iter().sum::<f64>()).collect();
        let mean = speeds.iter().sum::<f64>() / speeds.len() as f64;
        let squares: f64 = speeds.iter().map(|speed| (speed - mean).powi(2)).sum();
        let token_ms = |share| match test.steps {
            0 => 1e3 * percentile(runs.iter().map(|calls| calls[0]), share) / test.prompt as f64,
            steps => 1e3 * percentile(runs.iter().flat_map(|calls| &calls[calls.len() - steps..]).copied(), share),
        };
        let median = percentile(speeds.iter().copied(), 0.5);
        let has_drafts = test.steps > 0 && plan.drafts().is_some();
        // With drafts, tokens share the reading of weights.
        let reads_all = test.prompt == 0 && !has_drafts && plan.devices()[0].kind == DeviceKind::Cpu;
        let cached = plan.cache().slots() > 0;
        let tier = plan.disk_tier();
        let has_ram_slots = tier.as_ref().is_some_and(|tier| tier.slots > 0);
        let caveats = [
            plan.devices().iter().any(|device| device.kind == DeviceKind::Software).then_some("software GPU"),
            session::has_simulated_gpu(plan).then_some("simulated GPU"),
            samples.paged_in.then_some("paged in from disk"),
            // Prefill admits nothing, so without decode steps no expert ever gets a slot.
            (has_ram_slots && test.steps == 0).then_some("empty RAM cache"),
            samples.was_ram_cache_filling.then_some("RAM cache still filling"),
            plan.is_simulated().then_some("simulated cache"),
            session::has_forced_acceptance(plan).then_some("forced acceptance"),
        ];
        Self {
            model: plan.model().into(),
            device: session::device_ids(plan),
            device_name: session::device_names(plan),
            test: test.to_string(),
            n_prompt: test.prompt,
            n_gen: test.steps,
            n_depth: test.depth,
            avg_ts: mean,
            stddev_ts: (squares / (speeds.len() - 1).max(1) as f64).sqrt(),
            median_ts: median,
            samples_ts: speeds,
            ttft_ms: 1e3 * percentile(runs.iter().map(|calls| calls[0]), 0.5),
            token_p50_ms: token_ms(0.5),
            token_p99_ms: token_ms(0.99),
            decode_gb_per_s: reads_all.then(|| median * plan.bytes_per_token(test.depth + test.steps / 2) as f64 / 1e9),
            read_gb_per_s: (!samples.bandwidths.is_empty())
                .then(|| percentile(samples.bandwidths.iter().copied(), 0.5) / 1e9),
            widened_mib: plan.widening().widened_mib,
            device_peak_mib: engine.device_peak_bytes() as f64 / MIB,
            link_gb_per_s: engine.link_speed().map(|speed| speed / 1e9),
            cache_mib: plan.cache().bytes() as f64 / MIB,
            policy: cached.then(|| engine.policy().to_string()),
            hit_rate: samples.counters.hit_rate(),
            ram_cache_mib: tier.as_ref().map(|tier| tier.cache_mib),
            ram_policy: tier.as_ref().map(|tier| tier.policy.clone()),
            ram_hit_rate: samples.counters.ram_hit_rate(),
            disk_awaited_gb_per_s: tiers::awaited_gb_per_s(&samples.counters),
            disk_gb_per_s: tier.filter(|tier| tier.is_disk_measured).map(|tier| tier.disk_gb_per_s),
            draft_n: has_drafts.then_some(samples.drafted),
            draft_n_accepted: has_drafts.then_some(samples.accepted),
            counters: samples.counters,
            caveats: caveats.into_iter().chain(input).flatten().collect::<Vec<_>>().join(", "),
        }
    }
}

/// A row, or why it could not run.
pub(super) struct Outcome<'a> {
    pub(super) varied: &'a [(String, String)],
    pub(super) result: Result<Measured, String>,
}

impl Outcome<'_> {
    fn with(&self, fields: impl Fn(&Measured) -> Row) -> Row {
        let value = |text: &str| text.parse::<serde_json::Number>().map_or_else(|_| text.into(), Into::into);
        let mut row: Row = self.varied.iter().map(|(name, text)| (name.clone(), value(text))).collect();
        row.extend(self.result.as_ref().map_or_else(|error| table::row(json!({"error": error})), fields));
        row
    }

    pub(super) fn full(&self) -> Row {
        self.with(|measured| table::row(measured))
    }

    pub(super) fn brief(&self) -> Row {
        self.with(|measured| {
            let uploads = measured.counters.upload_bytes as f64 / MIB / measured.counters.tokens as f64;
            let reads = measured.counters.disk_bytes as f64 / MIB / measured.counters.tokens as f64;
            let disk_rate = |awaited: f64| match measured.disk_gb_per_s {
                // The disk was measured in the reads of decoding, and those of prefill are larger.
                Some(limit) if measured.n_gen > 0 => {
                    format!("{awaited:.2} of {limit:.2} ({:.0}%)", 100.0 * awaited / limit)
                }
                _ => format!("{awaited:.2}"),
            };
            let mut row = table::row(json!({
                "model": measured.model,
                "device": format!("{}: {}", measured.device, measured.device_name),
                "test": measured.test,
                "tok/s": format!("{:.1} ± {:.1}", measured.avg_ts, measured.stddev_ts),
                "GB/s": measured.decode_gb_per_s.zip(measured.read_gb_per_s).map(|(used, limit)| {
                    format!("{used:.1} of {limit:.1} ({:.0}%)", 100.0 * used / limit)
                }),
                "hits": measured.hit_rate.filter(|_| measured.policy.is_some() || measured.device != "cpu").map(|rate| format!("{:.1}%", 100.0 * rate)),
                "drafts accepted": measured.draft_n_accepted.zip(measured.draft_n).map(|(accepted, all)| format!("{accepted} of {all}")),
                "MiB up/token": (uploads > 0.0).then(|| format!("{uploads:.1}")),
                "RAM hits": measured.ram_hit_rate.map(|rate| format!("{:.1}%", 100.0 * rate)),
                "MiB read/token": measured.ram_policy.is_some().then(|| format!("{reads:.1}")),
                "disk GB/s": measured.disk_awaited_gb_per_s.map(disk_rate),
                "caveats": Some(&measured.caveats).filter(|caveats| !caveats.is_empty()),
            }));
            row.retain(|_, value| !value.is_null());
            row
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn percentiles_interpolate() {
        let of = |share| super::percentile([4.0, 1.0, 2.0, 9.0].into_iter(), share);
        assert_eq!([of(0.0), of(0.5), of(1.0)], [1.0, 3.0, 9.0]);
    }
}
