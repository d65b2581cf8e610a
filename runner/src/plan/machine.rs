//! The plan's machine as the clock takes one, so that a trace can be timed for it.

use hotseat_cache_policies::timing::Machine;

use super::layout::Layout;
use super::outline::Part;
use super::{HOST, Plan, Planner};

impl Planner<'_> {
    /// It has the figures from which a layout's decode speed is predicted, with the layers taken together.
    pub(super) fn whole_machine(&self, layout: &Layout) -> Machine {
        let logits = self.ends(layout);
        let mut rest = logits;
        let mut expert_bytes = 0.0;
        let mut expert_seconds = 0.0;
        for (index, place) in layout.placement.layers.iter().enumerate() {
            rest += self.dense(layout, index, place.device, 1, self.decode_depth());
            let bytes = self.outline.layers[index].expert.bytes;
            if place.experts == HOST && bytes > 0 {
                expert_bytes += bytes as f64;
                expert_seconds += self.cost(layout, Part::Experts(index), HOST).seconds(1.0);
                if place.device != HOST {
                    rest += self.speeds[place.device].round_trip;
                }
            }
        }

        let cpu = if expert_seconds > 0.0 { expert_bytes / expert_seconds } else { self.speeds[HOST].read };
        let has_gpu = layout.placement.layers.iter().any(|place| place.device != HOST);
        let mut machine = if has_gpu { self.narrowest_gpu().beside_cpu(cpu) } else { Machine::without_gpu(cpu, 0.0) };
        machine.rest = rest;
        machine.logits = logits;
        let disk = &self.devices[HOST].disk;
        if disk.is_measured || disk.is_described { self.with_disk(machine) } else { machine }
    }
}

impl Plan {
    /// The plan's machine with this model and placement, for [the clock](hotseat_cache_policies::timing). Its disk has an
    /// infinite rate unless that is described or was measured, which it is only where experts may stay on disk.
    pub fn machine(&self) -> Machine {
        self.machine
    }

    /// The name of the machine, if the plan is [for one that is described](Self::for_machine).
    pub fn described_machine(&self) -> Option<&str> {
        self.described_machine.as_deref()
    }
}
