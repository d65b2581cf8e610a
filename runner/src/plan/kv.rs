//! The form that each layer's KV cache takes on its device, and the memory that sequences then need.

use hotseat_backend_api::op::KvCache;
use hotseat_backend_api::{DType, DeviceInfo};

use super::layout::Layout;
use super::placement::Placement;
use super::{Outline, Plan, Planner, mib, sharing};
use crate::model::{Memory, with_context};
use crate::{Error, Options, Result};

impl Outline {
    /// Gives every KV cache the types that the options ask for.
    pub(super) fn set_kv_types(&mut self, options: &Options) -> Result<()> {
        for cache in self.layers_and_head_mut().flat_map(|layer| &mut layer.memory.kv_caches) {
            cache.key_type = options.key_type;
            cache.value_type = options.value_type;
            cache.check()?;
        }
        Ok(())
    }

    pub(crate) fn kv_caches(&self) -> impl Iterator<Item = &KvCache> {
        self.layers.iter().flat_map(|layer| &layer.memory.kv_caches)
    }
}

impl Planner<'_> {
    /// What a layer remembers of a sequence, in the smallest form that a device and the options allow. The layer
    /// after the last is the prediction head's.
    pub(super) fn memory(&self, layer: usize, device: usize) -> Memory {
        let device = &self.devices[device];
        let mut memory = match self.outline.layers.get(layer) {
            Some(layer) => Memory { kept_rows: self.outline.trial_rows(self.micro_batch), ..layer.memory.clone() },
            None => self.outline.head().memory.clone(),
        };
        if !device.info.extensions.compact_kv {
            return memory;
        }
        for cache in &mut memory.kv_caches {
            if cache.latent.is_some() {
                cache.values_in_keys = true;
                cache.value_type = cache.key_type;
            }
            if let Some(window) = cache.window
                && !self.options.swa_full
                && !device.cannot_save
            {
                // A ring as long as the context would save nothing, and still need snapshots.
                let ring = KvCache::ring_for(window, self.micro_batch);
                cache.ring = (ring < self.context).then_some(ring);
            }
        }
        memory
    }

    /// The bytes that all sequences take on a device, where the context has this length.
    pub(super) fn kv_bytes(&self, placement: &Placement, device: usize, context: usize) -> u64 {
        let layers = self.outline.placed_layers(placement).enumerate().filter(|(_, (_, place))| place.device == device);
        let memories: Vec<Memory> = layers.map(|(layer, _)| self.memory(layer, device)).collect();
        let of_one = |context| memories.iter().map(|memory| memory.bytes(context)).fold(0, u64::saturating_add);
        sharing::planned_bytes(self.options, context, of_one)
    }

    /// The longest context, up to the present one, whose sequences fit in so many bytes of a device. It may be 0.
    /// Rings and recurrent states do not shrink with the context, so this is no matter of proportion.
    pub(super) fn longest_context(&self, layout: &Layout, device: usize, bytes: u64) -> usize {
        longest_fitting(self.context, |context| self.kv_bytes(&layout.placement, device, context) <= bytes)
    }

    /// The outline with every layer's memory in the form that its device will hold, unless a device cannot.
    pub(super) fn outline_as_placed(&self, placement: &Placement) -> Result<Outline> {
        let mut outline = self.outline.clone();
        let places = self.outline.placed_layers(placement).map(|(_, place)| place);
        for (index, (layer, place)) in outline.layers_and_head_mut().zip(places).enumerate() {
            layer.memory = self.memory(index, place.device);
            for cache in &layer.memory.kv_caches {
                check_claims(&self.devices[place.device].info, cache)?;
            }
        }
        Ok(outline)
    }

    /// A warning if `-ctv` has no effect on some layer.
    pub(super) fn value_type_unused(&self, layout: &Layout) -> Option<String> {
        let Options { key_type, value_type, .. } = *self.options;
        let mut places = layout.placement.layers.iter().enumerate();
        let has_other_type = |cache: &KvCache| cache.value_type != value_type;
        places.any(|(layer, place)| self.memory(layer, place.device).kv_caches.iter().any(has_other_type)).then(|| {
            let [keys, values] = [key_type, value_type].map(|dtype| dtype.to_string().to_lowercase());
            format!(
                "latent attention reads its values from its keys, so they are {keys} and not {values}; -ctk sets both"
            )
        })
    }
}

/// The longest context up to `most` that fits, or 0, where every shorter one fits too.
pub(super) fn longest_fitting(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    let mut fitting = 0;
    let mut too_long = most + 1;
    while fitting + 1 < too_long {
        let middle = fitting.midpoint(too_long);
        if fits(middle) {
            fitting = middle;
        } else {
            too_long = middle;
        }
    }
    fitting
}

/// A back end that does not know of a setting would compute something else without a word.
fn check_claims(device: &DeviceInfo, cache: &KvCache) -> Result<()> {
    let id = &device.id;
    if [cache.key_type, cache.value_type].contains(&DType::Q4_0) && !device.extensions.compact_kv {
        return Err(Error::Options(format!("{id} has no q4_0 KV cache; use q8_0 for -ctk and -ctv, or another -dev")));
    }
    if cache.sparse && !device.extensions.sparse_attention {
        return Err(Error::Options(format!("{id} has no sparse attention, which this model needs; use another -dev")));
    }
    Ok(())
}

impl Plan {
    /// What the rings save, in words, if there are any.
    pub(super) fn describe_rings(&self) -> Option<String> {
        let rings = self.outline.kv_caches().filter(|cache| cache.ring.is_some());
        let rings: Vec<KvCache> = rings.map(|&ring| with_context(ring, self.context)).collect();
        let slots = rings.iter().map(KvCache::slots).max()?;
        let saved_bytes = |ring: &KvCache| (ring.bytes() / ring.slots()) as u64 * (self.context - ring.slots()) as u64;
        Some(format!(
            "{} sliding layers keep {slots} positions, which saves {} a sequence; --swa-full keeps all",
            rings.len(),
            mib(rings.iter().map(saved_bytes).sum()),
        ))
    }
}
