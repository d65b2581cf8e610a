//! Whether two rows have the same settings.
//!
//! They do if they are of one test and model, and agree on every option that either of them asked for. What both left to
//! the planner may differ: a worse plan is a regression too.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::read::Record;
use crate::commands::bench::Asked;
use crate::commands::bench::llama_bench::{DEFAULT_BATCH, DEFAULT_MICRO_BATCH, Processor};
use crate::commands::bench::measure::Test;

/// An option, and the key that has what it came to. So `-ctk f16` agrees with leaving `-ctk` out.
struct Settled {
    option: &'static str,
    key: &'static str,
}

const SETTLED: [Settled; 19] = [
    Settled { option: "batch_size", key: "n_batch" },
    Settled { option: "cache_policy", key: "policy" },
    Settled { option: "cache_type_k", key: "type_k" },
    Settled { option: "cache_type_v", key: "type_v" },
    Settled { option: "cpu_moe", key: "n_cpu_moe" },
    Settled { option: "device", key: "device" },
    Settled { option: "load_mode", key: "load_mode" },
    Settled { option: "main_gpu", key: "main_gpu" },
    Settled { option: "moe_cache_mib", key: "cache_mib" },
    Settled { option: "n_cpu_moe", key: "n_cpu_moe" },
    Settled { option: "n_gpu_layers", key: "n_gpu_layers" },
    Settled { option: "no_mmap", key: "load_mode" },
    Settled { option: "no_op_offload", key: "no_op_offload" },
    Settled { option: "override_tensor", key: "tensor_buft_overrides" },
    Settled { option: "ram_cache_policy", key: "ram_policy" },
    Settled { option: "split_mode", key: "split_mode" },
    Settled { option: "tensor_split", key: "tensor_split" },
    Settled { option: "threads", key: "n_threads" },
    Settled { option: "ubatch_size", key: "n_ubatch" },
];

/// Values that may come to something else in each run or version, so that two rows agree by both having them.
const OPEN_VALUES: [&str; 4] = ["auto", "default", "all", "-1"];

/// The options that could be swept in the first release, which then gave each a key of its name.
const SWEPT_IN_FIRST_RELEASE: [&str; 22] = [
    "batch_size",
    "cache_policy",
    "cache_type_k",
    "cache_type_v",
    "ctx_size",
    "flash_attn",
    "link_limit",
    "load_mode",
    "moe_cache_mib",
    "n_cpu_moe",
    "n_gpu_layers",
    "on_miss",
    "override_tensor",
    "profile",
    "quantize",
    "routing",
    "stream_from",
    "tensor_split",
    "threads",
    "ubatch_size",
    "upload_mib",
    "vram_mib",
];

/// What printed a row, which decides how much it says of its options.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// It lists them all.
    Hotseat,
    /// It has those that were swept, the device and the cache.
    FirstRelease,
    /// It has llama-bench's keys, as does a row of ours that has been through a database.
    LlamaBench,
}

pub(super) struct Settings {
    pub(super) test: Test,
    pub(super) origin: Origin,
    pub(super) record: Record,
    /// Its file's name or its folder's, without the folders above, which differ between machines.
    model: String,
    asked: Asked,
}

impl Settings {
    pub(super) fn of(mut record: Record) -> Result<Self> {
        let test = Test {
            prompt: record.number("n_prompt")? as usize,
            steps: record.number("n_gen")? as usize,
            // llama-bench's older rows have no depth.
            depth: if record.has("n_depth") { record.number("n_depth")? as usize } else { 0 },
        };
        let path = record.text("model").or(record.text("model_filename")).context("it has no `model`")?;
        let model = path.rsplit(['/', '\\']).find(|name| !name.is_empty()).unwrap_or(path).to_owned();
        let origin;
        let asked;
        if let Some(options) = record.text("options") {
            origin = Origin::Hotseat;
            asked = serde_json::from_str(options).context("`options` is not an object of texts")?;
        } else if record.has("build_commit") {
            origin = Origin::LlamaBench;
            asked = asked_of_llama_bench(&record);
        } else {
            origin = Origin::FirstRelease;
            asked = asked_of_first_release(&mut record);
        }
        Ok(Self { test, origin, record, model, asked })
    }

    /// How an earlier row of the same test differs from this one, in words.
    pub(super) fn differences(&self, earlier: &Self) -> Vec<String> {
        let mut differences = Vec::new();
        if self.model != earlier.model {
            differences.push(format!("the model is {}", earlier.model));
        } else if let Some(size) = earlier.record.text("model_size")
            && !is_same(Some(size), self.record.text("model_size"))
        {
            differences.push(format!("the model has {size} bytes"));
        }
        // llama-bench's ids for GPUs are not ours, so of its device only this much is known.
        if earlier.origin == Origin::LlamaBench && self.is_on_cpu() != earlier.is_on_cpu() {
            differences.push(format!("the device is {}", if earlier.is_on_cpu() { "the CPU" } else { "a GPU" }));
        }
        for option in self.options_with(earlier) {
            if self.agrees_on(option, earlier) == Some(false) {
                let then = earlier.shown(option);
                differences.push(format!("{option} is {then} where this row has {}", self.shown(option)));
            }
        }
        differences
    }

    /// The options that this row asked for, and of which an earlier one says nothing either way.
    pub(super) fn unrecorded_in<'a>(&'a self, earlier: &'a Self) -> Vec<&'a str> {
        self.options_with(earlier).filter(|option| self.agrees_on(option, earlier).is_none()).collect()
    }

    /// Orders the earlier rows that have no differences: it is greater for one that was typed more like this one.
    pub(super) fn likeness(&self, earlier: &Self) -> usize {
        let same_options = self.asked.iter().filter(|&(option, value)| earlier.asked.get(option) == Some(value));
        let is_same_key = |key: &&str| self.record.text(key) == earlier.record.text(key);
        same_options.count() + ["model_filename", "backends", "flash_attn"].into_iter().filter(is_same_key).count()
    }

    /// The options that either row asked for, but for `-fa`, which has no effect here.
    fn options_with<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a str> {
        let options: BTreeSet<&str> = self.asked.iter().chain(earlier.asked.iter()).map(|(option, _)| option).collect();
        options.into_iter().filter(|&option| option != "flash_attn")
    }

    /// `None` if the earlier row does not tell.
    fn agrees_on(&self, option: &str, earlier: &Self) -> Option<bool> {
        let now = self.asked.get(option);
        let then = earlier.asked.get(option);
        let is_typed_alike = is_same(now, then);
        if is_typed_alike && now.is_some_and(|value| OPEN_VALUES.contains(&value)) {
            return Some(true);
        }
        if let Some(key) = key_of(option).filter(|key| earlier.record.has(key)) {
            // A later version may spell a policy's parameters out differently, or round a size otherwise.
            let is_spelt_out = ["policy", "ram_policy", "cache_mib"].contains(&key);
            return Some((is_typed_alike && is_spelt_out) || is_same(self.record.text(key), earlier.record.text(key)));
        }
        if option == "device" && earlier.origin == Origin::LlamaBench {
            return Some(true);
        }
        (then.is_some() || earlier.origin == Origin::Hotseat).then_some(is_typed_alike)
    }

    fn shown(&self, option: &str) -> &str {
        let settled = key_of(option).and_then(|key| self.record.text(key));
        settled.or(self.asked.get(option)).unwrap_or("its default")
    }

    fn is_on_cpu(&self) -> bool {
        let text = |key| self.record.text(key);
        text("gpu_info").is_none() || text("devices") == Some("none") || text("n_gpu_layers") == Some("0")
    }
}

fn key_of(option: &str) -> Option<&'static str> {
    SETTLED.iter().find(|settled| settled.option == option).map(|settled| settled.key)
}

/// As numbers if both are, and otherwise as text in any case.
fn is_same(one: Option<&str>, other: Option<&str>) -> bool {
    let one = one.unwrap_or_default();
    let other = other.unwrap_or_default();
    match (one.parse::<f64>(), other.parse::<f64>()) {
        // A spreadsheet keeps 15 digits.
        (Ok(one), Ok(other)) => (one - other).abs() <= 1e-12 * one.abs(),
        _ => one.eq_ignore_ascii_case(other),
    }
}

/// llama-bench has a key for every option, so those that are not at their defaults were asked for.
fn asked_of_llama_bench(record: &Record) -> Asked {
    let batch = DEFAULT_BATCH.to_string();
    let micro_batch = DEFAULT_MICRO_BATCH.to_string();
    let defaults: [(&str, &[&str]); 12] = [
        ("batch_size", &[&batch]),
        ("cache_type_k", &[]),
        ("cache_type_v", &[]),
        ("main_gpu", &["0"]),
        ("n_cpu_moe", &["0"]),
        // It was 99 before it was -1.
        ("n_gpu_layers", &["-1", "99"]),
        ("no_op_offload", &["0"]),
        ("override_tensor", &["none"]),
        ("split_mode", &["layer"]),
        ("tensor_split", &["0.00", "0"]),
        ("threads", &[]),
        ("ubatch_size", &[&micro_batch]),
    ];
    let mut asked = Asked::default();
    for (option, defaults) in defaults {
        if let Some(value) = key_of(option).and_then(|key| record.text(key))
            && !defaults.contains(&value)
        {
            asked.set(option, value);
        }
    }
    asked
}

fn asked_of_first_release(record: &mut Record) -> Asked {
    let mut asked = Asked::default();
    let swept: Vec<String> =
        record.keys().filter(|key| SWEPT_IN_FIRST_RELEASE.contains(key)).map(String::from).collect();
    for option in swept {
        let value = record.text(&option).unwrap_or_default().to_owned();
        if let Some(key) = key_of(&option).filter(|key| !record.has(key)) {
            record.set(key, &value);
        }
        asked.set(&option, value);
    }
    // Only a row of the CPU alone names the CPU.
    let device_name = record.text("device_name").unwrap_or_default().to_owned();
    if let Some(processor) = Processor::of(&device_name) {
        record.set("cpu_info", processor.name);
        record.set("n_threads", processor.threads.to_string());
        asked.set("threads", processor.threads.to_string());
    }
    for option in ["device", "cache_policy"] {
        if let Some(value) = key_of(option).and_then(|key| record.text(key)).filter(|_| !asked.has(option)) {
            asked.set(option, value);
        }
    }
    asked
}
