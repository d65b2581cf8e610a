//! Predicted speeds, and the machines that they are predicted for.

use hotseat_cache_policies::OnMiss;
use hotseat_cache_policies::timing::{Machine, Timing, Workload};
use serde_json::json;

use crate::table::{self, Row};

/// What the CPU and the link can read from RAM together, over what the CPU computes alone. Decoding on the CPU reaches
/// about four fifths of a machine's read bandwidth.
const RAM_OVER_CPU: f64 = 1.2;

/// Bytes a second that an NVMe disk on PCIe 4 is assumed to reach in reads of an expert's matrices.
const TYPICAL_DISK: f64 = 5e9;
/// The seconds that it is assumed to need for the first byte.
const TYPICAL_DISK_LATENCY: f64 = 100e-6;
/// The seconds that the CPU is assumed to need for the system call, and to pin the buffer's pages.
const TYPICAL_READ_OVERHEAD: f64 = 30e-6;

/// What a card's driver and the desktop take of its memory, in bytes. A plan leaves a real card as much.
const VRAM_IN_USE: u64 = 768 << 20;
/// What the system and other programs are assumed to take of the RAM, in bytes.
const RAM_IN_USE: u64 = 4 << 30;

/// The bytes that a model may use on a card of this size.
const fn usable_vram(gib: u64) -> u64 {
    (gib << 30) - VRAM_IN_USE
}

/// The bytes that a model may use of this much RAM.
const fn usable_ram(gib: u64) -> u64 {
    (gib << 30) - RAM_IN_USE
}

/// Round figures for a kind of machine. They are not measurements. All have [the same disk](Self::with_typical_disk).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Preset {
    /// The name that selects it.
    pub name: &'static str,
    /// Its figures, in words.
    pub summary: &'static str,
    /// Its figures.
    pub machine: Machine,
    /// The memory that a model may use on the GPU of a typical such machine; 0 if it has none.
    pub vram_bytes: u64,
    /// The RAM that a model may use there.
    pub ram_bytes: u64,
}

impl Default for Preset {
    /// The desktop.
    fn default() -> Self {
        Self {
            name: "desktop",
            summary: "PCIe 4 x16: link 22, CPU 50, GPU 400 and RAM 60 GB/s, rest 10 ms",
            machine: Self::typical(Machine::new(22e9, 50e9, 400e9, 10e-3)),
            vram_bytes: usable_vram(12),
            ram_bytes: usable_ram(32),
        }
    }
}

impl Preset {
    /// Every preset, the default first.
    pub fn all() -> Vec<Self> {
        vec![
            Self::default(),
            Self {
                name: "narrow-link",
                summary: "The same on PCIe 4 x4: link 6.8 GB/s",
                machine: Self::typical(Machine::new(6.8e9, 50e9, 400e9, 10e-3)),
                vram_bytes: usable_vram(12),
                ram_bytes: usable_ram(32),
            },
            Self {
                name: "laptop",
                summary: "PCIe 4 x8: link 11, CPU 35, GPU 200 and RAM 42 GB/s, rest 15 ms",
                machine: Self::typical(Machine::new(11e9, 35e9, 200e9, 15e-3)),
                vram_bytes: usable_vram(8),
                ram_bytes: usable_ram(16),
            },
            Self {
                name: "workstation",
                summary: "PCIe 5 x16: link 45, CPU 150, GPU 1200 and RAM 180 GB/s, rest 5 ms",
                machine: Self::typical(Machine::new(45e9, 150e9, 1200e9, 5e-3)),
                vram_bytes: usable_vram(32),
                ram_bytes: usable_ram(128),
            },
            Self {
                name: "cpu-only",
                summary: "No GPU: CPU 50 GB/s, rest 25 ms",
                machine: Self::with_typical_disk(Machine::without_gpu(50e9, 25e-3)),
                vram_bytes: 0,
                ram_bytes: usable_ram(32),
            },
        ]
    }

    /// Makes the figures that follow from the rates of CPU and link follow them again, after either has been changed.
    pub fn with_changed_rates(mut machine: Machine) -> Machine {
        if machine.has_gpu {
            return Self::with_typical_ram(machine);
        }
        machine.link = machine.cpu;
        machine.gpu = machine.cpu;
        machine
    }

    fn typical(machine: Machine) -> Machine {
        Self::with_typical_disk(Self::with_typical_ram(machine))
    }

    /// A machine with the NVMe disk that the presets assume: 5 GB/s, a latency of 100 µs, and 30 µs of the CPU's time
    /// for each piece.
    pub fn with_typical_disk(mut machine: Machine) -> Machine {
        machine.disk = TYPICAL_DISK;
        machine.disk_latency = TYPICAL_DISK_LATENCY;
        machine.read_overhead = TYPICAL_READ_OVERHEAD;
        machine
    }

    /// A machine with the RAM bandwidth that the presets assume for its CPU: 1.2 times that rate, and no less than its
    /// link's.
    pub fn with_typical_ram(mut machine: Machine) -> Machine {
        machine.ram = (RAM_OVER_CPU * machine.cpu).max(machine.link);
        machine
    }

    /// A machine for predictions in which nothing is read from disk, so that its description names none.
    pub fn without_disk(mut machine: Machine) -> Machine {
        machine.disk = f64::INFINITY;
        machine.disk_latency = 0.0;
        machine.read_overhead = 0.0;
        machine
    }

    /// Any machine's figures in words, as results give them.
    pub fn describe(machine: &Machine) -> String {
        describe(machine)
    }

    /// The preset of this name, in any case.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().into_iter().find(|preset| preset.name.eq_ignore_ascii_case(name))
    }
}

/// Tokens a second that a machine is predicted to decode, for each way to treat a miss. None depends on which way
/// was asked for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Prediction {
    /// If the CPU computes the misses.
    pub cpu: f64,
    /// If the token waits for every miss to be uploaded.
    pub upload: f64,
    /// If the misses are split so that link and CPU finish together.
    pub split: f64,
    /// If there is no cache, and the CPU computes every expert from RAM.
    pub no_cache: f64,
    /// The machine that this is for.
    pub machine: Machine,
}

impl Prediction {
    /// The modes of [`cpu`](Self::cpu), [`upload`](Self::upload) and [`split`](Self::split).
    pub(crate) fn modes(machine: &Machine) -> [OnMiss; 3] {
        [OnMiss::Cpu, OnMiss::Upload, machine.best_split()]
    }

    /// The speeds for a hit rate, where there is no trace. All experts are in RAM, and the machine must have a GPU.
    pub fn new(machine: Machine, workload: &Workload) -> Self {
        let machine = Preset::without_disk(machine);
        let [cpu, upload, split] = Self::modes(&machine).map(|mode| machine.mean_seconds(workload, mode).recip());
        let all_miss = Workload::new(workload.layers, workload.top_k, workload.expert_bytes, 0.0);
        Self { cpu, upload, split, no_cache: machine.mean_seconds(&all_miss, OnMiss::Cpu).recip(), machine }
    }

    /// The speeds to three decimals, the hit rate at which waiting for uploads breaks even, and the machine in words.
    pub fn row(&self) -> Row {
        table::row(json!({
            "predicted_ts_cpu": rounded(self.cpu),
            "predicted_ts_upload": rounded(self.upload),
            "predicted_ts_split": rounded(self.split),
            "predicted_ts_no_cache": rounded(self.no_cache),
            "break_even_hit_rate": rounded(self.machine.break_even_hit_rate()),
            "machine": describe(&self.machine),
        }))
    }
}

/// The clock's figures for the mode that was asked for. Times are in milliseconds: the percentiles for a step, and
/// where the time went for a token.
pub(crate) fn timing_row(timing: &Timing) -> Row {
    let (low, high) = timing.interval().unzip();
    let ms = |seconds: f64| rounded(1e3 * seconds);
    let ms_a_token = |seconds: f64| ms(seconds / timing.tokens.max(1) as f64);
    table::row(json!({
        "predicted_ts": rounded(timing.tokens_per_second()),
        "predicted_ts_low": low.map(rounded),
        "predicted_ts_high": high.map(rounded),
        "predicted_p50_ms": ms(timing.step.p50),
        "predicted_p90_ms": ms(timing.step.p90),
        "predicted_p99_ms": ms(timing.step.p99),
        "predicted_rest_ms": ms_a_token(timing.spent.rest),
        "predicted_cpu_ms": ms_a_token(timing.spent.cpu),
        "predicted_gpu_ms": ms_a_token(timing.spent.gpu),
        "predicted_link_ms": ms_a_token(timing.spent.link),
        "predicted_contention_ms": ms_a_token(timing.spent.contention),
        "predicted_late": timing.late,
        "predicted_cancelled": timing.cancelled,
    }))
}

/// The same for what only a replay with a RAM cache has.
pub(crate) fn disk_timing_row(timing: &Timing) -> Row {
    table::row(json!({
        "predicted_disk_ms": rounded(1e3 * timing.spent.disk / timing.tokens.max(1) as f64),
        "predicted_cancelled_reads": timing.cancelled_reads,
    }))
}

fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}

/// A machine's figures in words, without those that it does not use. They pass through `f32`, which hides the rounding
/// error of a change of unit.
pub(crate) fn describe(machine: &Machine) -> String {
    let gigabytes = |bytes: f64| (bytes / 1e9) as f32;
    let link = gigabytes(machine.link);
    let cpu = gigabytes(machine.cpu);
    let gpu = gigabytes(machine.gpu);
    let rest_ms = (machine.rest * 1e3) as f32;
    let mut words = if machine.has_gpu {
        format!("link {link}, CPU {cpu} and GPU {gpu} GB/s, rest {rest_ms} ms")
    } else {
        format!("no GPU, CPU {cpu} GB/s, rest {rest_ms} ms")
    };
    if machine.has_gpu && machine.ram.is_finite() {
        words += &format!(", RAM {} GB/s", gigabytes(machine.ram));
    }
    if machine.disk.is_finite() {
        let remark = if machine.disk == TYPICAL_DISK { " (assumed)" } else { "" };
        words += &format!(", disk {} GB/s{remark}", gigabytes(machine.disk));
    }
    let costs = [
        ("disk latency", machine.disk_latency * 1e6, "µs"),
        ("read overhead", machine.read_overhead * 1e6, "µs"),
        ("overlapped", machine.overlapped * 1e3, "ms"),
        ("logits", machine.logits * 1e3, "ms"),
        ("a further token", machine.further_token * 1e3, "ms"),
        ("CPU overhead", machine.cpu_overhead * 1e6, "µs"),
        ("GPU overhead", machine.gpu_overhead * 1e6, "µs"),
        ("upload overhead", machine.upload_overhead * 1e6, "µs"),
    ];
    for (name, value, unit) in costs {
        if value > 0.0 {
            words += &format!(", {name} {} {unit}", value as f32);
        }
    }
    if machine.shares_queue {
        words += ", one queue";
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn speeds_are_those_worked_out_on_paper() {
        // A token has one layer of two experts of 1 GB, and the rest of it takes 10 ms. An expert takes the CPU 25 ms,
        // the link 100 ms and the GPU 2.5 ms. A quarter of the tokens hit twice, half of them once, and a quarter never.
        // With the CPU that takes 5, 25 and 50 ms, and with the link 5, 102.5 and 205 ms. The link's share of a split is
        // a fifth, which never comes to a whole expert.
        let machine = Machine::new(10e9, 40e9, 400e9, 10e-3);
        let row = Prediction::new(machine, &Workload::new(1, 2, 1e9, 0.5)).row();
        let want = json!({
            "predicted_ts_cpu": 27.586,      // 1 / 36.25 ms
            "predicted_ts_upload": 8.791,    // 1 / 113.75 ms
            "predicted_ts_split": 27.586,
            "predicted_ts_no_cache": 16.667, // 1 / 60 ms
            "break_even_hit_rate": 0.775,    // 1 − 10 × (1/40 − 1/400)
            "machine": "link 10, CPU 40 and GPU 400 GB/s, rest 10 ms",
        });
        assert_eq!(row, table::row(want));
    }
}
