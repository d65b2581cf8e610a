//! A machine's figures as JSON: the key `machine` of `hotseat plan -o json`, which `compare --machine-of` reads.

use hotseat_cache_policies::timing::Machine;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Preset};

const VERSION: u64 = 1;
/// No figure is larger, in its own unit.
const MOST: f64 = 1e6;

/// The figures that a plan has measured or was given, under the names and in the units of `compare`'s options.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlannedMachine {
    version: u64,
    cpu_gbs: f64,
    rest_ms: f64,
    logits_ms: f64,
    gpu: Option<PlannedGpu>,
    disk: Option<PlannedDisk>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct PlannedGpu {
    link_gbs: f64,
    gpu_gbs: f64,
    ram_gbs: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct PlannedDisk {
    disk_gbs: f64,
    disk_latency_us: f64,
}

/// Bytes a second as GB/s, to twelve digits. A rate that was described then reads as it was given, and not as
/// 60.00000000000001.
fn gbs(rate: f64) -> f64 {
    let exact = rate / 1e9;
    format!("{exact:.11e}").parse().unwrap_or(exact)
}

impl PlannedMachine {
    /// A disk of infinite rate is one that was not measured.
    pub fn new(machine: &Machine) -> Self {
        let ram = machine.ram.min(machine.cpu + machine.link).max(machine.cpu).max(machine.link);
        let gpu = PlannedGpu { link_gbs: gbs(machine.link), gpu_gbs: gbs(machine.gpu), ram_gbs: gbs(ram) };
        let disk = PlannedDisk { disk_gbs: gbs(machine.disk), disk_latency_us: machine.disk_latency * 1e6 };
        Self {
            version: VERSION,
            cpu_gbs: gbs(machine.cpu),
            rest_ms: machine.rest * 1e3,
            logits_ms: machine.logits * 1e3,
            gpu: machine.has_gpu.then_some(gpu),
            disk: machine.disk.is_finite().then_some(disk),
        }
    }

    /// Reads the whole output of `hotseat plan -o json`.
    pub fn from_plan(json: &str) -> Result<Self, Error> {
        let refuse = |problem: String| Error::Plan { problem };
        let plan: Value = serde_json::from_str(json).map_err(|error| refuse(format!("it is not JSON ({error})")))?;
        let version = &plan["machine"]["version"];
        if version.is_null() {
            return Err(refuse("it describes no machine".into()));
        }
        if *version != VERSION {
            return Err(refuse(format!("its machine has version {version}, and this Hotseat reads only {VERSION}")));
        }
        let planned =
            Self::deserialize(&plan["machine"]).map_err(|error| refuse(format!("it is damaged ({error})")))?;
        if !planned.is_in_range() {
            return Err(refuse("a rate in it is not positive, or a time is negative, or one is far too large".into()));
        }
        Ok(planned)
    }

    fn is_in_range(&self) -> bool {
        let mut rates = vec![self.cpu_gbs];
        let mut times = vec![self.rest_ms, self.logits_ms];
        if let Some(gpu) = self.gpu {
            rates.extend([gpu.link_gbs, gpu.gpu_gbs, gpu.ram_gbs]);
        }
        if let Some(disk) = self.disk {
            rates.push(disk.disk_gbs);
            times.push(disk.disk_latency_us);
        }
        rates.iter().all(|rate| (MOST.recip()..=MOST).contains(rate))
            && times.iter().all(|time| (0.0..=MOST).contains(time))
    }

    /// Whether the plan has the disk's figures. It measures them only where experts stay there.
    pub fn has_disk(&self) -> bool {
        self.disk.is_some()
    }

    /// The machine for the clock. What the plan does not say of the disk is as in the default [`Preset`].
    pub fn machine(&self) -> Machine {
        let cpu = self.cpu_gbs * 1e9;
        let rest = self.rest_ms / 1e3;
        let mut machine = Machine::without_gpu(cpu, rest);
        if let Some(gpu) = self.gpu {
            machine = Machine::new(gpu.link_gbs * 1e9, cpu, gpu.gpu_gbs * 1e9, rest);
            machine.ram = gpu.ram_gbs * 1e9;
        }
        machine.logits = self.logits_ms / 1e3;
        machine = Preset::with_typical_disk(machine);
        if let Some(disk) = self.disk {
            machine.disk = disk.disk_gbs * 1e9;
            machine.disk_latency = disk.disk_latency_us / 1e6;
        }
        machine
    }
}
