//! What a plan has settled, in the terms of the options that could have asked for it.

use hotseat_backend_api::DeviceInfo;

use super::{HOST, Plan};
use crate::LoadMode;

impl Plan {
    /// The CPU, which works beside any GPU.
    pub fn host(&self) -> &DeviceInfo {
        &self.devices[HOST]
    }

    /// The layers on GPUs, with the output as one of them, as [`Options::gpu_layers`](crate::Options::gpu_layers) counts.
    pub fn gpu_layers(&self) -> usize {
        let placement = &self.layout.placement;
        let layers = placement.layers.iter().filter(|place| place.device != HOST).count();
        layers + usize::from(placement.output != HOST)
    }

    /// The [`Options::cpu_expert_layers`](crate::Options::cpu_expert_layers) that covers every layer which is on a GPU
    /// while its experts are on the CPU.
    pub fn cpu_expert_layers(&self) -> usize {
        let layers = &self.layout.placement.layers;
        layers.iter().rposition(|place| place.device != HOST && place.experts == HOST).map_or(0, |last| last + 1)
    }

    /// How the CPU's weights are held. It is never [`LoadMode::Auto`].
    pub fn load_mode(&self) -> LoadMode {
        if self.repack { LoadMode::Copied } else { LoadMode::Mapped }
    }
}
