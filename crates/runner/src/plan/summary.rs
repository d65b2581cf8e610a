//! A plan in words.

use std::fmt;

use hotseat_backend_api::DeviceKind;

use super::{HOST, Plan, mib};

impl Plan {
    fn contents(&self, device: usize) -> String {
        let layers = || self.placement.layers.iter().zip(&self.geometry.shape().expert_bytes);
        let attention = layers().filter(|(place, _)| place.device == device).count();
        let experts = layers().filter(|&(place, &bytes)| place.experts == device && bytes > 0).count();
        let parts = [
            (attention > 0).then(|| format!("attention of {attention} layers")),
            (experts > 0).then(|| format!("experts of {experts} layers")),
            (self.placement.output == device).then(|| "output".into()),
            (device == HOST).then(|| "embeddings".into()),
        ];
        let parts: Vec<String> = parts.into_iter().flatten().collect();
        if parts.is_empty() { "nothing".into() } else { parts.join(", ") }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (shape, layers) = (self.geometry.shape(), self.placement.layers.len());
        let experts = if shape.experts > 0 {
            format!("top {} of {} experts", shape.top_k, shape.experts)
        } else {
            "dense".into()
        };
        write!(f, "model   {}: {layers} layers, {experts}, context {}", self.model, self.context())?;
        for (index, (device, footprint)) in self.devices.iter().zip(&self.footprints).enumerate().rev() {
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
        if self.geometry.slots() > 0 {
            let home = if self.is_simulated() { "simulated".into() } else { format!("on {}", self.device().id) };
            let all = shape.cached_layers().count() * shape.experts;
            write!(
                f,
                "\ncache   {} of {all} experts in {}, {home}",
                self.geometry.slots(),
                mib(self.geometry.bytes())
            )?;
        }
        Ok(())
    }
}
