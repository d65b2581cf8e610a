//! The tensors of a KV cache, which kernels and twins share.

use std::ops::Range;

use candle_core::{Device, Result, Tensor};
use hotseat_backend_api::DType;
use hotseat_backend_api::op::KvCache;

/// The dimensions that share a scale.
pub(crate) const QUANT_BLOCK: usize = 32;

/// Keys or values, as `[head, slot, dimension]`, in one of the forms that `stored.cuh` describes.
pub(crate) struct Stored {
    pub(crate) dtype: DType,
    pub(crate) elements: Tensor,
    /// For the quantised types.
    pub(crate) scales: Option<Tensor>,
}

impl Stored {
    fn new(shape: &KvCache, dtype: DType, dims: usize, device: &Device) -> Result<Self> {
        use candle_core::DType::{F16, F32, U8};
        let zeros = |width: usize, element| Tensor::zeros((shape.kv_heads, shape.slots(), width), element, device);
        let elements = match dtype {
            DType::Q4_0 => zeros(dims / 2, U8),
            DType::Q8_0 => zeros(dims, U8),
            DType::F16 => zeros(dims, F16),
            _ => zeros(dims, F32),
        }?;
        let scales = match dtype {
            DType::Q4_0 => Some(zeros((dims / QUANT_BLOCK).next_multiple_of(2), F16)?),
            DType::Q8_0 => Some(zeros(dims / QUANT_BLOCK, F32)?),
            _ => None,
        };
        Ok(Self { dtype, elements, scales })
    }
}

pub(crate) struct KvMemory {
    pub(crate) shape: KvCache,
    pub(crate) keys: Stored,
    /// `None` if they lie in the keys.
    pub(crate) values: Option<Stored>,
}

impl KvMemory {
    pub(crate) fn new(shape: KvCache, device: &Device) -> Result<Self> {
        let keys = Stored::new(&shape, shape.key_type, shape.head_dim, device)?;
        if shape.values_in_keys {
            return Ok(Self { shape, keys, values: None });
        }
        Ok(Self { shape, keys, values: Some(Stored::new(&shape, shape.value_type, shape.value_dim(), device)?) })
    }

    /// The rows that end in the values.
    pub(crate) fn value_rows(&self) -> &Stored {
        self.values.as_ref().unwrap_or(&self.keys)
    }

    /// The slots of consecutive positions that the cache can hold at once: one run, or two if they pass a ring's end.
    pub(crate) fn slot_runs(&self, positions: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let start = self.shape.slot_of(positions.start);
        let before_the_end = positions.len().min(self.shape.slots() - start);
        [start..start + before_the_end, 0..positions.len() - before_the_end].into_iter().filter(|run| !run.is_empty())
    }
}
