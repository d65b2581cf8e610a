//! A benchmark's rows. All of one run's have the same keys, also those that could not run.

use std::time::SystemTime;

use hotseat_backend_api::DeviceKind;
use hotseat_cache_policies::MIB;
use hotseat_runner::{Counters, Engine, Options, Plan};
use serde::Serialize;
use serde_json::{Value, json};

use super::baseline::Change;
use super::input::Text;
use super::llama_bench::{Keys, ModelFacts};
use super::measure::{Samples, Test};
use super::{Args, Asked};
use crate::{session, table, tiers};

/// The keys of llama-bench that the first release wrote for a swept option, with its value as it was typed.
const RELEASED_AS_TYPED: [&str; 5] = ["flash_attn", "load_mode", "n_cpu_moe", "n_gpu_layers", "tensor_split"];

/// One point of a sweep.
pub(super) struct Point<'a> {
    /// The options that differ between points, with this one's values.
    pub(super) varied: &'a [(String, String)],
    pub(super) args: &'a Args,
    pub(super) text: &'a Text,
    pub(super) asked: Asked,
}

/// One test's result, or why it could not run.
pub(super) struct Row {
    pub(super) test: Test,
    pub(super) varied: Vec<(String, String)>,
    pub(super) asked: Asked,
    pub(super) model: String,
    /// The ids of the GPUs, or `cpu`.
    pub(super) device: String,
    pub(super) llama_bench: Keys,
    pub(super) figures: Result<Figures, String>,
    /// Its mean speed over that of the first comparable row.
    pub(super) ratio: Option<f64>,
    pub(super) change: Option<Change>,
}

/// What only a row that has run can say.
#[derive(Default, Serialize)]
pub(super) struct Figures {
    pub(super) device_name: String,
    median_ts: f64,
    pub(super) samples_ts: Vec<f64>,
    samples_ns: Vec<u64>,
    ttft_ms: f64,
    token_p50_ms: f64,
    token_p99_ms: f64,
    /// What decoding on the CPU alone reads in a second, weights and KV cache.
    pub(super) decode_gb_per_s: Option<f64>,
    /// What the CPU's threads read in a second when they do nothing else.
    pub(super) read_gb_per_s: Option<f64>,
    /// The codebook weights that the CPU holds wide, in the size that the file has them in.
    widened_mib: f64,
    device_peak_mib: f64,
    link_gb_per_s: Option<f64>,
    n_ctx: usize,
    cache_mib: f64,
    /// Present where there is a cache, as is the next.
    pub(super) policy: Option<String>,
    miss_mode: Option<String>,
    pub(super) hit_rate: Option<f64>,
    /// The same with late uploads counted as hits, as a replay counts them.
    policy_hit_rate: Option<f64>,
    /// Present where experts stay on disk, as are the next four.
    ram_cache_mib: Option<f64>,
    pub(super) ram_policy: Option<String>,
    pub(super) ram_hit_rate: Option<f64>,
    /// The disk's rate while a step needed a read that had not ended.
    pub(super) disk_awaited_gb_per_s: Option<f64>,
    /// Its rate when it does nothing else, if that has been measured.
    pub(super) disk_gb_per_s: Option<f64>,
    /// Present where drafts are on.
    pub(super) draft_n: Option<u64>,
    pub(super) draft_n_accepted: Option<u64>,
    #[serde(flatten)]
    pub(super) counters: Counters,
    warmup_tokens: usize,
    /// What keeps the figures from being those of a real model on real hardware.
    pub(super) caveats: String,
}

impl<'a> Point<'a> {
    pub(super) fn new(varied: &'a [(String, String)], args: &'a Args, text: &'a Text) -> Self {
        let mut asked = args.asked.clone();
        if let Some(digest) = &text.digest {
            asked.set("text_sha256", digest);
        }
        Self { varied, args, text, asked }
    }

    fn model_filename(&self) -> String {
        match &self.args.synthetic {
            Some(shape) => format!("synthetic {shape}"),
            None => self.args.engine.model.path().display().to_string(),
        }
    }

    pub(super) fn failed_row(&self, test: Test, error: &anyhow::Error) -> Row {
        Row {
            test,
            varied: self.varied.to_vec(),
            asked: self.asked.clone(),
            model: self.model_filename(),
            device: self.asked.get("device").unwrap_or("auto").into(),
            llama_bench: Keys::as_asked(self.model_filename(), &self.asked, test, SystemTime::now()),
            figures: Err(format!("{error:#}")),
            ratio: None,
            change: None,
        }
    }

    pub(super) fn measured_row(
        &self,
        test: Test,
        samples: &Samples,
        engine: &Engine,
        options: &Options,
        model: &ModelFacts,
    ) -> Row {
        let plan = engine.plan();
        let figures = Figures::new(engine, test, samples);
        // Several files of one repository on the hub go by the same name on the command line.
        let mut filename = self.model_filename();
        if self.args.synthetic.is_none()
            && !self.args.engine.model.path().exists()
            && !plan.model().starts_with(&filename)
        {
            filename = format!("{filename}/{}", plan.model());
        }
        let mut llama_bench = Keys::as_asked(filename, &self.asked, test, samples.started);
        llama_bench.settle(&self.asked, model, plan, options);
        let nanoseconds: Vec<f64> = figures.samples_ns.iter().map(|&sample| sample as f64).collect();
        llama_bench.avg_ns = mean(&nanoseconds) as u64;
        llama_bench.stddev_ns = standard_deviation(&nanoseconds) as u64;
        llama_bench.avg_ts = mean(&figures.samples_ts);
        llama_bench.stddev_ts = standard_deviation(&figures.samples_ts);
        Row {
            test,
            varied: self.varied.to_vec(),
            asked: self.asked.clone(),
            model: plan.model().into(),
            device: session::device_ids(plan),
            llama_bench,
            figures: Ok(figures),
            ratio: None,
            change: None,
        }
    }
}

impl Row {
    /// Every key, with llama-bench's types in llama-bench's keys.
    pub(super) fn fields(&self) -> table::Row {
        let figures = match &self.figures {
            Ok(figures) => table::row(figures),
            Err(_) => {
                let mut figures = table::row(Figures::default());
                for value in figures.values_mut().filter(|value| !value.is_array()) {
                    *value = Value::Null;
                }
                figures["caveats"] = "".into();
                figures
            }
        };
        let mut fields: table::Row = self.varied.iter().map(|(name, text)| (name.clone(), as_typed(text))).collect();
        fields.extend(table::row(json!({"model": self.model, "device": self.device, "test": self.test.to_string()})));
        fields.extend(table::row(&self.llama_bench));
        for (name, value) in figures {
            // A swept option says more than a figure of the same name that is missing.
            if !value.is_null() || !fields.contains_key(&name) {
                fields.insert(name, value);
            }
        }
        let change = self.change.as_ref();
        fields.extend(table::row(json!({
            "options": self.asked,
            "ratio": self.ratio,
            "baseline_ts": change.map(|change| change.baseline_ts),
            "change_percent": change.map(|change| change.percent),
            "change_low_percent": change.and_then(Change::low_percent),
            "change_high_percent": change.and_then(Change::high_percent),
            "error": self.figures.as_ref().err(),
        })));
        fields
    }

    /// The same for `json` and `csv`, which the first release had.
    pub(super) fn fields_as_released(&self) -> table::Row {
        let mut fields = self.fields();
        for (name, text) in self.varied.iter().filter(|(name, _)| RELEASED_AS_TYPED.contains(&name.as_str())) {
            fields.insert(name.clone(), as_typed(text));
        }
        fields
    }
}

/// A number if it is written as one, and otherwise text.
fn as_typed(text: &str) -> Value {
    text.parse::<serde_json::Number>().map_or_else(|_| text.into(), Into::into)
}

impl Figures {
    fn new(engine: &Engine, test: Test, samples: &Samples) -> Self {
        let plan = engine.plan();
        let runs = &samples.seconds;
        let counters = samples.counters;
        let run_seconds: Vec<f64> = runs.iter().map(|calls| calls.iter().sum()).collect();
        let speeds: Vec<f64> = run_seconds.iter().map(|seconds| test.tokens() as f64 / seconds).collect();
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
        Self {
            device_name: session::device_names(plan),
            median_ts: median,
            samples_ts: speeds,
            samples_ns: run_seconds.iter().map(|seconds| (1e9 * seconds).round() as u64).collect(),
            ttft_ms: 1e3 * percentile(runs.iter().map(|calls| calls[0]), 0.5),
            token_p50_ms: token_ms(0.5),
            token_p99_ms: token_ms(0.99),
            decode_gb_per_s: reads_all.then(|| median * plan.bytes_per_token(test.depth + test.steps / 2) as f64 / 1e9),
            read_gb_per_s: (!samples.bandwidths.is_empty())
                .then(|| percentile(samples.bandwidths.iter().copied(), 0.5) / 1e9),
            widened_mib: plan.widening().widened_mib,
            device_peak_mib: engine.device_peak_bytes() as f64 / MIB,
            link_gb_per_s: engine.link_speed().map(|speed| speed / 1e9),
            n_ctx: plan.context(),
            cache_mib: plan.cache().bytes() as f64 / MIB,
            policy: cached.then(|| engine.policy().to_string()),
            miss_mode: cached.then(|| plan.on_miss().to_string()),
            hit_rate: counters.hit_rate(),
            policy_hit_rate: counters.policy_hit_rate(),
            ram_cache_mib: tier.as_ref().map(|tier| tier.cache_mib),
            ram_policy: tier.as_ref().map(|tier| tier.policy.clone()),
            ram_hit_rate: counters.ram_hit_rate(),
            disk_awaited_gb_per_s: tiers::awaited_gb_per_s(&counters),
            disk_gb_per_s: tier.filter(|tier| tier.is_disk_measured).map(|tier| tier.disk_gb_per_s),
            draft_n: has_drafts.then_some(samples.drafted),
            draft_n_accepted: has_drafts.then_some(samples.accepted),
            counters,
            warmup_tokens: samples.warmup_tokens,
            caveats: caveats_of(plan).chain(samples.caveats.iter().copied()).collect::<Vec<_>>().join(", "),
        }
    }
}

/// What holds for every test of a point.
fn caveats_of(plan: &Plan) -> impl Iterator<Item = &'static str> {
    let caveats = [
        plan.devices().iter().any(|device| device.kind == DeviceKind::Software).then_some("software GPU"),
        session::has_simulated_gpu(plan).then_some("simulated GPU"),
        plan.is_simulated().then_some("simulated cache"),
        session::has_forced_acceptance(plan).then_some("forced acceptance"),
    ];
    caveats.into_iter().flatten()
}

fn mean(samples: &[f64]) -> f64 {
    samples.iter().sum::<f64>() / samples.len() as f64
}

/// That of a sample, as llama-bench's is. It is 0 for a single value.
fn standard_deviation(samples: &[f64]) -> f64 {
    let mean = mean(samples);
    let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
    (squares / (samples.len() - 1).max(1) as f64).sqrt()
}

/// Linear between the two nearest values.
fn percentile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    let place = share * (sorted.len() - 1) as f64;
    let below = sorted[place.floor() as usize];
    let above = sorted[place.ceil() as usize];
    below + (above - below) * place.fract()
}

#[cfg(test)]
mod tests {
    #[test]
    fn percentiles_interpolate() {
        let of = |share| super::percentile([4.0, 1.0, 2.0, 9.0].into_iter(), share);
        assert_eq!([of(0.0), of(0.5), of(1.0)], [1.0, 3.0, 9.0]);
    }

    #[test]
    fn the_deviation_is_that_of_a_sample() {
        // The squares about 4 are 9, 1 and 16, and there are two degrees of freedom.
        assert_eq!(super::standard_deviation(&[1.0, 3.0, 8.0]), 13f64.sqrt());
        assert_eq!(super::standard_deviation(&[5.0]), 0.0);
    }
}
