//! A plan in words.

use std::fmt;

use hotseat_backend_api::DeviceKind;

use super::{ContextOrigin, HOST, Plan, mib};

impl Plan {
    fn contents(&self, device: usize) -> String {
        let layers = || self.layout.placement.layers.iter().zip(&self.layout.geometry.shape().expert_bytes);
        let attention = layers().filter(|(place, _)| place.device == device).count();
        let experts = layers().filter(|&(place, &bytes)| place.experts == device && bytes > 0).count();
        let are_on_disk = device == HOST && self.ram_cache().is_some();
        let parts = [
            (attention > 0).then(|| format!("attention of {attention} layers")),
            (experts > 0 && !are_on_disk).then(|| format!("experts of {experts} layers")),
            (self.layout.placement.output == device).then(|| "output".into()),
            (device == HOST).then(|| "embeddings".into()),
        ];
        let parts: Vec<String> = parts.into_iter().flatten().collect();
        if parts.is_empty() { "nothing".into() } else { parts.join(", ") }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (shape, layers) = (self.layout.geometry.shape(), self.layout.placement.layers.len());
        let experts = if shape.experts > 0 {
            format!("top {} of {} experts", shape.top_k, shape.experts)
        } else {
            "dense".into()
        };
        write!(f, "model   {}: {layers} layers, {experts}, context {}", self.model(), self.context())?;
        match self.context_origin {
            ContextOrigin::Given => {}
            ContextOrigin::Default => write!(f, " (the default; -c sets it)")?,
            ContextOrigin::ModelLimit => write!(f, " (the model's limit; -c sets it)")?,
            ContextOrigin::Shrunk { from } => write!(f, " (shrunk from {from} to fit; -c sets it)")?,
            ContextOrigin::Depth => write!(f, " (grown to the depth; -c sets it)")?,
        }
        for (index, (device, footprint)) in self.devices.iter().zip(&self.layout.footprints).enumerate().rev() {
            let caveat = if device.kind == DeviceKind::Software { " (software: its speed means nothing)" } else { "" };
            write!(f, "\n{:7} {}{caveat}", device.id, device.name)?;
            write!(
                f,
                "\n        {}: {} of weights, {} of KV cache",
                self.contents(index),
                mib(footprint.weights),
                mib(footprint.kv)
            )?;
        }
        if let Some(tier) = self.disk_tier() {
            write!(f, "\n{tier}")?;
        }
        if let Some(table) = self.describe_ngram_table() {
            write!(f, "\nn-grams {table}")?;
        }
        if let Some(rings) = self.describe_rings() {
            write!(f, "\nwindows {rings}")?;
        }
        if let Some(drafts) = self.drafts() {
            write!(f, "\ndrafts  {drafts}")?;
        }
        if let Some(sharing) = self.sharing() {
            write!(f, "\nserves  {sharing}")?;
        }
        let widening = self.widening();
        if widening.codebook_mib > 0.0 {
            write!(f, "\nwiden   {widening}")?;
        }
        if let Some(chosen) = self.alternatives.iter().find(|alternative| alternative.chosen && self.devices.len() > 1)
        {
            let basis = if self.described_machine.is_some() {
                ", from described speeds"
            } else if !self.speeds.iter().all(|speeds| speeds.measured) {
                ", from nominal speeds"
            } else if self.devices.iter().any(|device| device.kind == DeviceKind::Simulated) {
                ", from simulated speeds"
            } else {
                ""
            };
            write!(
                f,
                "\nplan    {} -ub {}: predicted {:.1} tok/s{basis}",
                chosen.flags,
                self.micro_batch(),
                chosen.predicted_decode_ts
            )?;
        }
        if self.layout.geometry.slots() > 0 {
            let home = if self.is_simulated() {
                "simulated".into()
            } else {
                format!("on {}", self.devices().iter().map(|gpu| &*gpu.id).collect::<Vec<_>>().join(" and "))
            };
            let all = shape.cached_layers().count() * shape.experts;
            write!(
                f,
                "\ncache   {} of {all} experts in {}, {home}",
                self.layout.geometry.slots(),
                mib(self.layout.geometry.bytes())
            )?;
        }
        Ok(())
    }
}
