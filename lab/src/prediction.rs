//! Predicted speeds, and the machines that they are predicted for.

use hotseat_cache_policies::OnMiss;
use hotseat_cache_policies::timing::{Machine, Traffic};
use serde_json::json;

use crate::table::{self, Row};

/// Round figures for a kind of machine. They are not measurements.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Preset {
    /// The name that selects it.
    pub name: &'static str,
    /// Its figures, in words.
    pub summary: &'static str,
    /// Its figures.
    pub machine: Machine,
}

impl Default for Preset {
    /// The desktop.
    fn default() -> Self {
        Self {
            name: "desktop",
            summary: "PCIe 4 x16: link 22, CPU 50 and GPU 400 GB/s, rest 10 ms",
            machine: Machine::new(22e9, 50e9, 400e9, 10e-3),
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
                machine: Machine::new(6.8e9, 50e9, 400e9, 10e-3),
            },
            Self {
                name: "laptop",
                summary: "PCIe 4 x8: link 11, CPU 35 and GPU 200 GB/s, rest 15 ms",
                machine: Machine::new(11e9, 35e9, 200e9, 15e-3),
            },
            Self {
                name: "workstation",
                summary: "PCIe 5 x16: link 45, CPU 150 and GPU 1200 GB/s, rest 5 ms",
                machine: Machine::new(45e9, 150e9, 1200e9, 5e-3),
            },
        ]
    }

    /// The preset of this name, in any case.
    pub fn named(name: &str) -> Option<Self> {
        Self::all().into_iter().find(|preset| preset.name.eq_ignore_ascii_case(name))
    }
}

/// Tokens a second that a machine is predicted to decode, for each way to treat a miss.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Prediction {
    /// If the CPU computes the misses.
    pub cpu: f64,
    /// If the token waits for every miss to be uploaded.
    pub upload: f64,
    /// If the misses are split so that link and CPU finish together.
    pub split: f64,
    /// If there is no cache, and the CPU computes every expert.
    pub no_cache: f64,
    /// The machine that this is for.
    pub machine: Machine,
}

impl Prediction {
    /// The speeds for an average token's hits, misses and uploads.
    pub fn new(machine: Machine, traffic: &Traffic) -> Self {
        let speed = |on_miss| machine.seconds(traffic, on_miss).recip();
        Self {
            cpu: speed(OnMiss::Cpu),
            upload: speed(OnMiss::Upload),
            split: speed(machine.best_split()),
            no_cache: speed_without_cache(&machine, traffic.hits + traffic.misses),
            machine,
        }
    }

    /// The speeds to three decimals, the hit rate at which waiting for uploads breaks even, and the machine in words.
    pub fn row(&self) -> Row {
        let rounded = |value: f64| (value * 1e3).round() / 1e3;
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

/// Tokens a second when the CPU computes all of a token's `token_bytes` of experts.
pub(crate) fn speed_without_cache(machine: &Machine, token_bytes: f64) -> f64 {
    machine.seconds(&Traffic::new(token_bytes, 0.0), OnMiss::Cpu).recip()
}

/// A machine's figures in words. They pass through `f32`, which hides the rounding error of a change of unit.
pub(crate) fn describe(machine: &Machine) -> String {
    let gigabytes = |bytes: f64| (bytes / 1e9) as f32;
    let link = gigabytes(machine.link);
    let cpu = gigabytes(machine.cpu);
    let gpu = gigabytes(machine.gpu);
    let rest_ms = (machine.rest * 1e3) as f32;
    format!("link {link}, CPU {cpu} and GPU {gpu} GB/s, rest {rest_ms} ms")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn speeds_are_those_worked_out_on_paper() {
        // A token has 1 GB of hits and 1 GB of misses, and the rest of it takes 10 ms. The misses take the CPU 25 ms.
        // They take the link 100 ms, and the GPU then needs 5 ms for both halves. Split, a fifth of them take the link
        // 20 ms, and the GPU needs 3 ms. With no cache, the CPU needs 50 ms.
        let machine = Machine::new(10e9, 40e9, 400e9, 10e-3);
        let row = Prediction::new(machine, &Traffic::new(2e9, 0.5)).row();
        let want = json!({
            "predicted_ts_cpu": 28.571,      // 1 / 35 ms
            "predicted_ts_upload": 8.696,    // 1 / 115 ms
            "predicted_ts_split": 30.303,    // 1 / 33 ms
            "predicted_ts_no_cache": 16.667, // 1 / 60 ms
            "break_even_hit_rate": 0.775,    // 1 − 10 × (1/40 − 1/400)
            "machine": "link 10, CPU 40 and GPU 400 GB/s, rest 10 ms",
        });
        assert_eq!(row, table::row(want));
    }
}
