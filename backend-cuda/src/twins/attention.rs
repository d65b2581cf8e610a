//! The KV cache, and attention in tiles of a fixed size with a running softmax.

use candle_core::{D, Device, Result, Tensor};
use hotseat_backend_api::DType;
use hotseat_backend_api::op::{Attention, KvCache, RopePairs};

use crate::strict::{self, Bound};

const TILE_TOKENS: usize = 64;
const TILE_POSITIONS: usize = 512;
const QUANT_BLOCK: usize = 32;

/// Keys or values, as `[head, position, dimension]`.
pub(crate) struct Stored {
    pub(crate) elements: Tensor,
    /// For `Q8_0`, one for each 32 dimensions; the elements are then offset by 128.
    pub(crate) scales: Option<Tensor>,
}

impl Stored {
    fn new(shape: &KvCache, dtype: DType, dims: usize, device: &Device) -> Result<Self> {
        let zeros = |dims: usize, dtype| Tensor::zeros((shape.kv_heads, shape.context, dims), dtype, device);
        let element = match dtype {
            DType::Q8_0 => candle_core::DType::U8,
            DType::F16 => candle_core::DType::F16,
            _ => candle_core::DType::F32,
        };
        let scales = (dtype == DType::Q8_0).then(|| zeros(dims / QUANT_BLOCK, candle_core::DType::F32)).transpose()?;
        Ok(Self { elements: zeros(dims, element)?, scales })
    }

    fn put(&self, position: usize, values: &Tensor) -> Result<()> {
        let set = |target: &Tensor, values: &Tensor| {
            target.slice_set(&values.to_dtype(target.dtype())?.contiguous()?, 1, position)
        };
        let Some(scales) = &self.scales else { return set(&self.elements, values) };
        let (heads, tokens, _) = values.dims3()?;
        let blocks = values.reshape((heads, tokens, (), QUANT_BLOCK))?;
        let steps = (blocks.abs()?.max_keepdim(D::Minus1)? / 127.0)?;
        set(
            &self.elements,
            &(blocks.broadcast_div(&steps.maximum(1e-30)?)?.round()? + 128.0)?.reshape(values.shape())?,
        )?;
        set(scales, &steps.squeeze(D::Minus1)?)
    }

    fn get(&self, first: usize, len: usize) -> Result<Tensor> {
        let get = |stored: &Tensor| stored.narrow(1, first, len)?.contiguous()?.to_dtype(candle_core::DType::F32);
        let values = get(&self.elements)?;
        let Some(scales) = &self.scales else { return Ok(values) };
        let blocks = (values.reshape((values.dim(0)?, len, (), QUANT_BLOCK))? - 128.0)?;
        blocks.broadcast_mul(&get(scales)?.unsqueeze(D::Minus1)?)?.reshape(values.shape())
    }
}

pub(crate) struct KvMemory {
    pub(crate) shape: KvCache,
    pub(crate) keys: Stored,
    pub(crate) values: Stored,
}

/// Rotates `[token, head, dimension]`: each dimension times a cosine, plus its partner times a signed sine.
fn rotate(heads: &Tensor, rotation: &Tensor, pairs: RopePairs) -> Result<Tensor> {
    let ((tokens, rotated), dims) = (rotation.dims2()?, heads.dim(2)? as u32);
    let half = rotated as u32 / 2;
    // For each dimension its partner, and its two factors among the cosines, sines, negated sines, a 1 and a 0.
    let plan = |dim: u32| match pairs {
        _ if dim >= 2 * half => [dim, 3 * half, 3 * half + 1],
        RopePairs::Adjacent => [dim ^ 1, dim / 2, dim / 2 + (2 - dim % 2) * half],
        RopePairs::Halves => [(dim + half) % (2 * half), dim % half, dim % half + (2 - dim / half) * half],
    };
    let [partners, cosines, sines] = [0, 1, 2].map(|part| (0..dims).map(|dim| plan(dim)[part]).collect::<Vec<_>>());
    let constants = Tensor::new(&[[1f32, 0.0]], rotation.device())?.broadcast_as((tokens, 2))?;
    let factors =
        Tensor::cat(&[rotation, &rotation.narrow(1, rotated / 2, rotated / 2)?.neg()?, &constants], 1)?.contiguous()?;
    let times =
        |values: &Tensor, which: &[u32]| values.broadcast_mul(&strict::select(&factors, which, 1)?.unsqueeze(1)?);
    times(heads, &cosines)? + times(&strict::select(heads, &partners, 2)?, &sines)?
}

impl KvMemory {
    pub(crate) fn new(shape: KvCache, device: &Device) -> Result<Self> {
        Ok(Self {
            shape,
            keys: Stored::new(&shape, shape.key_type, shape.head_dim, device)?,
            values: Stored::new(&shape, shape.value_type, shape.value_dim(), device)?,
        })
    }

    pub(crate) fn attend(&self, op: &Attention, bound: [Bound; 3], sinks: Option<Bound>) -> Result<()> {
        let shape = &self.shape;
        let KvCache { heads, kv_heads, head_dim, .. } = *shape;
        let query_columns = (0..heads).flat_map(|head| shape.query_columns(head)).flatten();
        let key_columns = (0..kv_heads).flat_map(|head| shape.key_columns(head));
        let turning: Vec<u32> = query_columns.chain(key_columns).map(|column| column as u32).collect();
        let values: Vec<u32> =
            (0..kv_heads).flat_map(|head| shape.value_columns(head)).map(|column| column as u32).collect();
        for first in (0..op.qkv.rows).step_by(TILE_TOKENS) {
            let (tokens, position) = (TILE_TOKENS.min(op.qkv.rows - first), op.position + first);
            let [qkv, rotation, output] = bound.map(|bound| bound.slice_rows(first..first + tokens));
            let qkv = qkv.get()?;
            let by_head = |columns: &[u32], dims: usize| strict::select(&qkv, columns, 1)?.reshape((tokens, (), dims));
            let turned = rotate(&by_head(&turning, head_dim)?, &rotation.get()?, op.pairs)?.transpose(0, 1)?;
            self.keys.put(position, &turned.narrow(0, heads, kv_heads)?)?;
            self.values.put(position, &by_head(&values, shape.value_dim())?.transpose(0, 1)?)?;
            let queries =
                (turned.narrow(0, 0, heads)? * f64::from(op.scale))?.contiguous()?.reshape((kv_heads, (), head_dim))?;
            let mixed = self.mix(&queries, sinks, position, tokens)?;
            output.set(&mixed.reshape((heads, tokens, ()))?.transpose(0, 1)?.contiguous()?)?;
        }
        Ok(())
    }

    /// `queries` is `[KV head, head of its group × token, dimension]`.
    fn mix(&self, queries: &Tensor, sinks: Option<Bound>, position: usize, tokens: usize) -> Result<Tensor> {
        let (device, (kv_heads, rows, _)) = (queries.device(), queries.dims3()?);
        let for_each_row = |figure: &dyn Fn(usize) -> usize| {
            Tensor::from_iter((0..rows).map(|row| figure(position + row % tokens) as f32), device)?
                .reshape((1, rows, 1))
        };
        let (oldest, own) = (for_each_row(&|own| self.shape.first_seen(own))?, for_each_row(&|own| own)?);
        let zeros = |width: usize| Tensor::zeros((kv_heads, rows, width), candle_core::DType::F32, device);
        let (mut largest, mut total, mut sums) = ((zeros(1)? - 1e29)?, zeros(1)?, zeros(self.shape.value_dim())?);
        // A sink is a score without a value, which has already been seen.
        if let Some(sinks) = sinks {
            let each_token = sinks.get()?.t()?.broadcast_as((self.shape.heads, tokens))?.reshape(largest.shape())?;
            (largest, total) = (largest.maximum(&each_token)?, total.ones_like()?);
        }
        for first in (self.shape.first_seen(position)..position + tokens).step_by(TILE_POSITIONS) {
            let len = TILE_POSITIONS.min(position + tokens - first);
            let theirs = Tensor::arange(first as f32, (first + len) as f32, device)?.reshape((1, 1, len))?;
            let hidden = (theirs.broadcast_gt(&own)? + theirs.broadcast_lt(&oldest)?)?;
            let hidden = (hidden.to_dtype(candle_core::DType::F32)? * 1e30)?;
            let scores = strict::matmul(queries, &self.keys.get(first, len)?, true)?.broadcast_sub(&hidden)?;
            let raised = largest.maximum(&scores.max_keepdim(2)?)?;
            let (weights, correction) = (scores.broadcast_sub(&raised)?.exp()?, (largest - &raised)?.exp()?);
            sums =
                (sums.broadcast_mul(&correction)? + strict::matmul(&weights, &self.values.get(first, len)?, false)?)?;
            (total, largest) = (((total * correction)? + weights.sum_keepdim(2)?)?, raised);
        }
        sums.broadcast_div(&total)
    }
}
