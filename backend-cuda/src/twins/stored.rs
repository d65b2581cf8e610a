//! Writing keys or values into a cache's form, and reading them back as floats.

use std::ops::Range;

use candle_core::DType::F32;
use candle_core::{D, Result, Tensor};
use hotseat_backend_api::DType;

use crate::kv_memory::{QUANT_BLOCK, Stored};
use crate::strict;

/// The elements and the scales of `[head, token, block, dimension]`, still as floats.
struct Quantised {
    elements: Tensor,
    scales: Tensor,
}

fn to_bytes(blocks: &Tensor) -> Result<Quantised> {
    let scales = (blocks.abs()?.max_keepdim(D::Minus1)? / 127.0)?;
    let elements = (blocks.broadcast_div(&scales.maximum(1e-30)?)?.round()? + 128.0)?;
    Ok(Quantised { elements, scales })
}

fn to_nibbles(blocks: &Tensor) -> Result<Quantised> {
    let is_largest = |values: &Tensor| values.broadcast_eq(&values.max_keepdim(D::Minus1)?)?.to_dtype(F32);
    // Of several with the largest magnitude the first counts.
    let earliness = (QUANT_BLOCK as f64 - Tensor::arange(0.0, QUANT_BLOCK as f32, blocks.device())?)?;
    let is_extreme = is_largest(&is_largest(&blocks.abs()?)?.broadcast_mul(&earliness)?)?;
    let scales = ((blocks * is_extreme)?.sum_keepdim(D::Minus1)? / -8.0)?;

    let divisors = (&scales + scales.eq(0.0)?.to_dtype(F32)?)?;
    let quants = (blocks.broadcast_div(&divisors)? + 8.5)?.floor()?.minimum(15.0)?;
    let places = Tensor::new(&[1f32, 16.0], blocks.device())?;
    let elements = quants.reshape((blocks.dim(0)?, blocks.dim(1)?, (), 2))?.broadcast_mul(&places)?.sum(D::Minus1)?;
    Ok(Quantised { elements, scales })
}

impl Stored {
    /// Stores `[head, token, dimension]`, whose tokens fill these runs of slots.
    pub(super) fn put(&self, runs: &[Range<usize>], values: &Tensor) -> Result<()> {
        let heads = values.dim(0)?;
        let tokens = values.dim(1)?;
        let set = |target: &Tensor, values: &Tensor| {
            let rows = values.reshape((heads, tokens, ()))?;
            let rows = rows.pad_with_zeros(2, 0, target.dim(2)? - rows.dim(2)?)?.to_dtype(target.dtype())?;
            let mut token = 0;
            for run in runs {
                target.slice_set(&rows.narrow(1, token, run.len())?.contiguous()?, 1, run.start)?;
                token += run.len();
            }
            Ok(())
        };
        let Some(scales) = &self.scales else { return set(&self.elements, values) };
        let blocks = values.reshape((heads, tokens, (), QUANT_BLOCK))?;
        let quantised = if self.dtype == DType::Q4_0 { to_nibbles(&blocks) } else { to_bytes(&blocks) }?;
        set(&self.elements, &quantised.elements)?;
        set(scales, &quantised.scales)
    }

    /// What these slots hold, as `[head, slot, dimension]`.
    pub(super) fn get(&self, slots: &[u32]) -> Result<Tensor> {
        let get = |stored: &Tensor| strict::select(stored, slots, 1)?.to_dtype(F32);
        let elements = get(&self.elements)?;
        let Some(scales) = &self.scales else { return Ok(elements) };
        let heads = elements.dim(0)?;
        let levels = if self.dtype == DType::Q4_0 {
            let high = (&elements / 16.0)?.floor()?;
            let low = (elements - (&high * 16.0)?)?;
            Tensor::stack(&[low, high], 3)? - 8.0
        } else {
            elements - 128.0
        }?;
        let blocks = levels.reshape((heads, slots.len(), (), QUANT_BLOCK))?;
        let scales = get(scales)?.narrow(2, 0, blocks.dim(2)?)?.unsqueeze(3)?;
        blocks.broadcast_mul(&scales)?.reshape((heads, slots.len(), ()))
    }
}
