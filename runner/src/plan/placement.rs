//! Which device holds each layer, and where its experts live.

use super::outline::Part;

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
    /// Where a prediction head goes, if there is one.
    pub(crate) head: Place,
}

/// `-ngl` and `-ncmoe`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cut {
    /// Counted as llama.cpp does: the output first, and then layers from the last.
    pub(super) gpu_layers: usize,
    pub(super) cpu_expert_layers: usize,
}

impl Placement {
    /// The GPUs take their layers in order, each in proportion to its share.
    pub(super) fn new(layers: usize, cut: Cut, shares: &[f64]) -> Self {
        let (on_gpus, total) = (cut.gpu_layers.min(layers + 1), shares.iter().sum::<f64>());
        let device_of = |layer: usize| {
            let Some(nth) = (layer + on_gpus).checked_sub(layers + 1) else { return HOST };
            let mut left = total * nth as f64 / on_gpus as f64;
            let is_reached = |share: &f64| {
                left -= share;
                left < 0.0
            };
            shares.iter().position(is_reached).map_or(shares.len(), |gpu| gpu + 1)
        };
        let place = |layer| Place {
            device: device_of(layer),
            experts: if layer < cut.cpu_expert_layers { HOST } else { device_of(layer) },
        };
        let on_host = Place { device: HOST, experts: HOST };
        Self { layers: (0..layers).map(place).collect(), output: device_of(layers), head: on_host }
    }

    pub(crate) fn device_of(&self, part: Part) -> usize {
        match part {
            Part::Dense(layer) => self.layers[layer].device,
            Part::Experts(layer) => self.layers[layer].experts,
            Part::Output => self.output,
            Part::Head => self.head.device,
            Part::HeadExperts => self.head.experts,
        }
    }

    pub(super) fn has_experts_on_host(&self) -> bool {
        self.layers.iter().any(|place| place.experts == HOST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(gpu_layers: usize, cpu_expert_layers: usize, shares: &[f64]) -> String {
        let placement = Placement::new(3, Cut { gpu_layers, cpu_expert_layers }, shares);
        let layers = placement.layers.iter().map(|place| format!("{}{} ", place.device, place.experts));
        layers.chain([placement.output.to_string()]).collect()
    }

    #[test]
    fn flags_mean_what_they_do_in_llama_cpp() {
        assert_eq!(placed(99, 99, &[1.0]), "10 10 10 1");
        assert_eq!(placed(0, 0, &[1.0]), "00 00 00 0");
        assert_eq!(placed(2, 0, &[1.0]), "00 00 11 1");
        assert_eq!(placed(99, 2, &[1.0]), "10 10 11 1");
        assert_eq!(placed(99, 0, &[]), "00 00 00 0");
        assert_eq!(placed(99, 1, &[3.0, 1.0]), "10 11 11 2");
        assert_eq!(placed(99, 0, &[1.0, 0.0, 1.0]), "11 11 33 3");
    }
}
