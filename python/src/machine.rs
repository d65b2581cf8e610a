//! The machines that the clock predicts for.

use hotseat_cache_policies::MIB;
use hotseat_cache_policies::timing::{Machine, Workload};
use hotseat_lab::{PlannedMachine, Prediction, Preset};
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::errors::{OptionError, ToPython};

/// A `hotseat.Machine`, which has checked that each of its numbers is in range.
#[derive(FromPyObject)]
pub(crate) struct MachineFigures {
    preset: String,
    link_gbs: Option<f64>,
    cpu_gbs: Option<f64>,
    gpu_gbs: Option<f64>,
    ram_gbs: Option<f64>,
    rest_ms: Option<f64>,
    overlapped_ms: f64,
    logits_ms: f64,
    further_token_ms: f64,
    cpu_overhead_us: f64,
    gpu_overhead_us: f64,
    upload_overhead_us: f64,
    shared_queue: bool,
    disk_gbs: Option<f64>,
    disk_latency_us: Option<f64>,
    read_overhead_us: Option<f64>,
}

impl MachineFigures {
    fn describes_gpu(&self) -> bool {
        let has_rate = [self.link_gbs, self.gpu_gbs, self.ram_gbs].iter().any(Option::is_some);
        has_rate || self.shared_queue || self.overlapped_ms + self.gpu_overhead_us + self.upload_overhead_us > 0.0
    }

    fn describes_disk(&self) -> bool {
        self.disk_gbs.or(self.disk_latency_us).or(self.read_overhead_us).is_some()
    }

    /// The preset, with the figures that were given in place of its own.
    pub(crate) fn machine(&self) -> PyResult<Machine> {
        let Some(Preset { machine: preset, .. }) = Preset::named(&self.preset) else {
            let names: Vec<_> = Preset::all().iter().map(|preset| preset.name).collect();
            let problem = format!("there is no machine {:?}; choose from {}", self.preset, names.join(", "));
            return Err(OptionError::new_err(problem));
        };
        let rate = |given: Option<f64>, otherwise: f64| given.map_or(otherwise, |gigabytes| gigabytes * 1e9);
        if !preset.has_gpu && self.describes_gpu() {
            let problem =
                "the machine has no GPU, so leave out the figures of link and GPU, `ram_gbs` and `overlapped_ms`";
            return Err(OptionError::new_err(problem));
        }
        let mut machine = preset;
        machine.link = rate(self.link_gbs, preset.link);
        machine.cpu = rate(self.cpu_gbs, preset.cpu);
        machine.gpu = rate(self.gpu_gbs, preset.gpu);
        machine = Preset::with_changed_rates(machine);
        machine.rest = self.rest_ms.map_or(preset.rest, |milliseconds| milliseconds / 1e3);
        machine.disk = rate(self.disk_gbs, preset.disk);
        machine.disk_latency = self.disk_latency_us.map_or(preset.disk_latency, |microseconds| microseconds / 1e6);
        machine.read_overhead = self.read_overhead_us.map_or(preset.read_overhead, |microseconds| microseconds / 1e6);
        machine.ram = rate(self.ram_gbs, machine.ram);
        machine.overlapped = self.overlapped_ms / 1e3;
        machine.logits = self.logits_ms / 1e3;
        machine.further_token = self.further_token_ms / 1e3;
        machine.cpu_overhead = self.cpu_overhead_us / 1e6;
        machine.gpu_overhead = self.gpu_overhead_us / 1e6;
        machine.upload_overhead = self.upload_overhead_us / 1e6;
        machine.shares_queue = self.shared_queue;

        if machine.ram < machine.cpu.max(machine.link) {
            let problem = "`ram_gbs` is below what the CPU or the link reads alone; raise it, or lower theirs";
            return Err(OptionError::new_err(problem));
        }
        // Parts that add up to the whole in milliseconds may exceed it in seconds by a rounding error.
        if (machine.overlapped + machine.logits) as f32 > machine.rest as f32 {
            return Err(OptionError::new_err(
                "`overlapped_ms` and `logits_ms` are parts of `rest_ms`, and add up to more",
            ));
        }
        Ok(machine)
    }
}

/// Each preset's name, and its figures in words.
#[pyfunction]
pub(crate) fn presets() -> Vec<(&'static str, &'static str)> {
    Preset::all().into_iter().map(|preset| (preset.name, preset.summary)).collect()
}

/// A machine in words. Its disk is among them if any of its figures was given, or if there is no GPU.
#[pyfunction]
pub(crate) fn describe(machine: MachineFigures) -> PyResult<String> {
    let whole = machine.machine()?;
    let shown = if machine.describes_disk() || !whole.has_gpu { whole } else { Preset::without_disk(whole) };
    Ok(Preset::describe(&shown))
}

/// The `machine` of the output of `hotseat plan -o json`, as JSON, once it has been checked.
#[pyfunction]
pub(crate) fn planned_machine(plan: &str) -> PyResult<String> {
    Ok(json!(PlannedMachine::from_plan(plan).to_python()?).to_string())
}

/// The row of speeds for a hit rate, as JSON.
#[pyfunction]
pub(crate) fn predict(
    machine: MachineFigures,
    hit_rate: f64,
    token_mib: f64,
    layers: usize,
    top_k: usize,
) -> PyResult<String> {
    let expert_bytes = (token_mib * MIB).floor() / (layers * top_k) as f64;
    let machine = machine.machine()?;
    if !machine.has_gpu {
        return Err(OptionError::new_err("`hit_rate` is that of a device cache, and the machine has no GPU"));
    }
    let prediction = Prediction::new(machine, &Workload::new(layers, top_k, expert_bytes, hit_rate));
    Ok(Value::Object(prediction.row()).to_string())
}
