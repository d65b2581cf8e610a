//! The machine that an expert cache runs on, and how much the cache may upload in the background.

use hotseat_cache_policies::Geometry;
use hotseat_cache_policies::timing::{Machine, Workload};

use super::cost::Cost;
use super::layout::Layout;
use super::outline::Part;
use super::{HOST, Planner};
use crate::{Speeds, Uploads};

impl Speeds {
    /// This GPU beside a CPU that computes so many bytes of experts a second, with no time for the rest of a token.
    pub(super) fn beside_cpu(&self, cpu: f64) -> Machine {
        let mut machine = Machine::new(self.link, cpu, self.read, 0.0);
        machine.ram = self.contended_link + self.host_share * cpu;
        machine
    }
}

impl Uploads {
    /// The bytes that may be uploaded in the background for each decoded token, unless there is no limit.
    pub(crate) fn allowance(self, machine: &Machine, cache: &Geometry) -> Option<u64> {
        match self {
            Self::Auto => Some(machine.allowance(&Workload::assumed_for(cache)) as u64),
            Self::Bytes(bytes) => Some(bytes),
            Self::Unlimited => None,
        }
    }
}

impl Planner<'_> {
    /// The machine as the cache's layers meet it, taken together. The rest of a token is taken to run on the GPU.
    pub(super) fn cache_machine(&self, layout: &Layout) -> Machine {
        let gpu = self.narrowest_gpu();
        let mut machine = gpu.beside_cpu(self.host_expert_rate(layout));
        let reading = |part| Cost::on_gpu(self.outline.load(part), &gpu).decode;
        machine.rest = reading(Part::Output);
        for (index, layer) in self.outline.layers.iter().enumerate() {
            machine.rest += reading(Part::Dense(index)) + layer.operations as f64 * gpu.operation + gpu.round_trip;
        }
        machine
    }

    /// One thread uploads to all GPUs, so the one with the narrowest link counts. A simulated cache gets a nominal GPU.
    pub(super) fn narrowest_gpu(&self) -> Speeds {
        let gpus = &self.speeds[HOST + 1..];
        match gpus.iter().min_by(|a, b| a.contended_link.total_cmp(&b.contended_link)) {
            Some(&narrowest) => narrowest,
            None => Speeds::GPU.limited(self.options.link_limit.unwrap_or(f64::MAX)),
        }
    }

    /// The bytes of uploadable experts, as a slot holds them, that the CPU computes for one token in a second.
    fn host_expert_rate(&self, layout: &Layout) -> f64 {
        let speeds = &self.speeds[HOST];
        let layers = || layout.geometry.shape().cached_layers();
        let bytes: u64 = layers().map(|layer| self.outline.layers[layer].expert.bytes).sum();
        // Round figures make a run repeat, so they are the same however the experts are held.
        if !speeds.measured || bytes == 0 {
            return speeds.read;
        }
        bytes as f64 / layers().map(|layer| self.cost(layout, Part::Experts(layer), HOST).decode).sum::<f64>()
    }
}
