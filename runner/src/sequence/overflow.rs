//! Telling an overflow of the KV cache from damaged weights, once a step's results are not finite.
//!
//! A number beyond 65,504 becomes an infinity when it is stored as a half, which is how an `F16` cache stores every
//! number and a `Q4_0` cache its scales. A NaN stays a NaN. So caches without an infinite half have not overflowed.
//! The converse can fail, since quants may have the same bits by chance; a run with an `F32` cache then settles it.

use hotseat_backend_api::{DType, DeviceKind};

use super::SequenceMemory;
use super::memory::KvState;
use crate::Error;
use crate::device::Device;

/// A half's bits without its sign.
const MAGNITUDE: u16 = 0x7fff;
const INFINITY: u16 = 0x7c00;

impl SequenceMemory {
    /// Turns [`Error::NotFinite`] into [`Error::KvOverflow`] if the first `tokens` positions show an overflow. Any other
    /// error comes back as it is.
    pub(crate) fn explain(&self, error: Error, tokens: usize, devices: &mut [Device]) -> Error {
        if !matches!(error, Error::NotFinite) {
            return error;
        }
        for layer in &self.layers {
            for cache in &layer.kv_caches {
                if may_have_overflowed(cache, tokens.min(self.context), &mut devices[layer.device]) {
                    return Error::KvOverflow;
                }
            }
        }
        error
    }
}

fn may_have_overflowed(cache: &KvState, tokens: usize, device: &mut Device) -> bool {
    let types = [cache.shape.key_type, cache.shape.value_type];
    // Tensor cores widen `Q8_0` to halves as they read it, and an overflow there leaves no trace in the cache.
    let is_real_gpu = matches!(device.backend.device().kind, DeviceKind::Discrete | DeviceKind::Integrated);
    if is_real_gpu && types.contains(&DType::Q8_0) {
        return true;
    }
    if !types.contains(&DType::F16) && !types.contains(&DType::Q4_0) {
        return false;
    }
    // One read gives only a window of a ring, so it takes several, from the latest position backwards.
    let oldest = tokens.saturating_sub(cache.shape.slots());
    let mut end = tokens;
    while end > oldest {
        // A cache that cannot be read rules nothing out.
        let Ok(bytes) = device.backend.read_state(cache.id, end) else { return true };
        if bytes.as_chunks().0.iter().any(|&half| u16::from_le_bytes(half) & MAGNITUDE == INFINITY) {
            return true;
        }
        end = cache.shape.saved_positions(end).start.min(end - 1);
    }
    false
}
