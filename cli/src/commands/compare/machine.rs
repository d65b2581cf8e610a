//! The machine for which speeds are predicted.

use hotseat_cache_policies::timing::{Machine, Traffic};
use hotseat_cache_policies::{MIB, OnMiss};
use serde_json::json;

use crate::args::{gigabytes_per_second, mebibytes, number};
use crate::table::{self, Row};

/// Round figures for each kind of machine, not measurements.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Preset {
    /// PCIe 4 x16: link 22, CPU 50 and GPU 400 GB/s, rest 10 ms
    Desktop,
    /// The same on PCIe 4 x4: link 6.8 GB/s
    NarrowLink,
    /// PCIe 4 x8: link 11, CPU 35 and GPU 200 GB/s, rest 15 ms
    Laptop,
    /// PCIe 5 x16: link 45, CPU 150 and GPU 1200 GB/s, rest 5 ms
    Workstation,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Predicted speed")]
pub(super) struct MachineArgs {
    /// Typical figures, which the next four options overrule
    #[arg(long, ignore_case = true, default_value = "desktop")]
    machine: Preset,
    /// The link's bandwidth
    #[arg(long, value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    link_gbs: Option<f64>,
    /// The rate at which the CPU computes experts
    #[arg(long, value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    cpu_gbs: Option<f64>,
    /// The rate at which the GPU computes experts
    #[arg(long, value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    gpu_gbs: Option<f64>,
    /// The time for all of a token but its routed experts
    #[arg(long, value_name = "MS", value_parser = |text: &str| number(text, 1e6))]
    rest_ms: Option<f64>,
    /// The size of one token's experts [default: the trace's]
    #[arg(long, value_name = "MIB", value_parser = mebibytes)]
    pub(super) token_mib: Option<u64>,
    /// Predict for this hit rate, from 0 to 1, in place of a trace
    #[arg(long, value_name = "RATE", requires = "token_mib", conflicts_with = "traces", value_parser = |text: &str| number(text, 1.0))]
    hit_rate: Option<f64>,
}

/// Predicted tokens a second with misses on the CPU, uploaded, and split at best.
pub(super) fn speeds(machine: &Machine, traffic: &Traffic) -> [f64; 3] {
    [OnMiss::Cpu, OnMiss::Upload, machine.best_split()].map(|mode| machine.seconds(traffic, mode).recip())
}

pub(super) fn speed_without_cache(machine: &Machine, token_bytes: f64) -> f64 {
    speeds(machine, &Traffic::new(token_bytes, 0.0))[0]
}

pub(super) fn prediction(machine: &Machine, traffic: &Traffic) -> Row {
    let rounded = |value: f64| (value * 1e3).round() / 1e3;
    let [cpu, upload, split] = speeds(machine, traffic).map(rounded);
    table::row(json!({
        "predicted_ts_cpu": cpu,
        "predicted_ts_upload": upload,
        "predicted_ts_split": split,
        "predicted_ts_no_cache": rounded(speed_without_cache(machine, traffic.hits + traffic.misses)),
        "break_even_hit_rate": rounded(machine.break_even_hit_rate()),
        "machine": describe(machine),
    }))
}

pub(super) fn describe(machine: &Machine) -> String {
    let [link, cpu, gpu] = [machine.link, machine.cpu, machine.gpu].map(|rate| (rate / 1e9) as f32);
    format!("link {link}, CPU {cpu} and GPU {gpu} GB/s, rest {} ms", (machine.rest * 1e3) as f32)
}

impl MachineArgs {
    pub(super) fn machine(&self) -> Machine {
        let (link, cpu, gpu, rest_ms) = match self.machine {
            Preset::Desktop => (22e9, 50e9, 400e9, 10.0),
            Preset::NarrowLink => (6.8e9, 50e9, 400e9, 10.0),
            Preset::Laptop => (11e9, 35e9, 200e9, 15.0),
            Preset::Workstation => (45e9, 150e9, 1200e9, 5.0),
        };
        let rest = self.rest_ms.unwrap_or(rest_ms) / 1e3;
        Machine::new(self.link_gbs.unwrap_or(link), self.cpu_gbs.unwrap_or(cpu), self.gpu_gbs.unwrap_or(gpu), rest)
    }

    /// The prediction for a hit rate that was given, if one was.
    pub(super) fn hypothetical(&self) -> Option<Row> {
        let (bytes, hit_rate) = (self.token_mib? as f64, self.hit_rate?);
        let mut row = table::row(json!({"token_mib": bytes / MIB, "hit_rate": hit_rate}));
        row.extend(prediction(&self.machine(), &Traffic::new(bytes, hit_rate)));
        Some(row)
    }
}
