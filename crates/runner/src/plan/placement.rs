//! Which device holds each layer, and where its experts live.

use crate::Options;

/// The host's index among a plan's devices.
pub(crate) const HOST: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    /// Where attention, the router and everything else that is dense runs.
    pub(crate) device: usize,
    /// That same device, or the host.
    pub(crate) experts: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub(crate) layers: Vec<Place>,
    pub(crate) output: usize,
}

impl Placement {
    /// Counts `-ngl` as llama.cpp does: the output first, and then layers from the last.
    pub(crate) fn new(layers: usize, gpu: Option<usize>, options: &Options) -> Self {
        let on_gpu = options.gpu_layers.unwrap_or(usize::MAX);
        let device_of = |layer: usize| gpu.filter(|_| layers - layer < on_gpu).unwrap_or(HOST);
        let host_experts = options.cpu_expert_layers.unwrap_or(if options.gpu_layers.is_some() { 0 } else { layers });
        let place = |layer| Place {
            device: device_of(layer),
            experts: if layer < host_experts { HOST } else { device_of(layer) },
        };
        Self { layers: (0..layers).map(place).collect(), output: device_of(layers) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(gpu_layers: Option<usize>, cpu_expert_layers: Option<usize>) -> String {
        let placement = Placement::new(3, Some(1), &Options { gpu_layers, cpu_expert_layers, ..Options::default() });
        let layers = placement.layers.iter().map(|place| format!("{}{} ", place.device, place.experts));
        layers.chain([placement.output.to_string()]).collect()
    }

    #[test]
    fn flags_mean_what_they_do_in_llama_cpp() {
        assert_eq!(placed(None, None), "10 10 10 1");
        assert_eq!(placed(Some(0), None), "00 00 00 0");
        assert_eq!(placed(Some(2), None), "00 00 11 1");
        assert_eq!(placed(Some(99), Some(2)), "10 10 11 1");
        assert_eq!(placed(None, Some(0)), "11 11 11 1");
    }
}
