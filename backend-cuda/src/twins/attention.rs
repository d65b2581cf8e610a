//! Attention in tiles of a fixed size, with a running softmax.

use std::ops::Range;

use candle_core::{Result, Tensor};
use hotseat_backend_api::op::{Attention, KvCache, RopePairs, SparseAttention};

use crate::kv_memory::KvMemory;
use crate::strict::{self, Bind, Bound};

const TILE_TOKENS: usize = 64;
const TILE_POSITIONS: usize = 512;

/// Rotates `[token, head, dimension]`: each dimension times a cosine, plus its partner times a signed sine.
pub(super) fn rotate(heads: &Tensor, rotation: &Tensor, pairs: RopePairs) -> Result<Tensor> {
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
    pub(crate) fn attend(&self, op: &Attention, bind: Bind) -> Result<()> {
        for first in (0..op.qkv.rows).step_by(TILE_TOKENS) {
            let rows = first..op.qkv.rows.min(first + TILE_TOKENS);
            let position = op.position + first;
            let queries = self.store(op, rows.clone(), bind)?;
            let seen = Vec::from_iter(self.shape.first_seen(position)..op.position + rows.end);
            let mixed = self.mix(&queries, op.sinks.map(bind), position..op.position + rows.end, &seen)?;
            let by_token = mixed.reshape((self.shape.heads, rows.len(), ()))?.transpose(0, 1)?.contiguous()?;
            bind(op.output).slice_rows(rows).set(&by_token)?;
        }
        Ok(())
    }

    /// Reads the chosen pools back, and takes one token at a time.
    pub(crate) fn attend_sparsely(&self, op: &SparseAttention, bind: Bind) -> Result<()> {
        let chosen = strict::download::<f32>(&[bind(op.chosen).get()?])?;
        for (row, pools) in chosen.chunks(op.chosen.width).enumerate() {
            let own = op.attention.position + row;
            let complete = (own + 1) / op.pool;
            let starts = pools.iter().map(|&pool| (pool as usize).min(complete - 1) * op.pool);
            let seen = Vec::from_iter(starts.flat_map(|start| start..start + op.pool).chain(complete * op.pool..=own));
            let queries = self.store(&op.attention, row..row + 1, bind)?;
            bind(op.attention.output).slice_rows(row..row + 1).set(&self.mix(
                &queries,
                None,
                own..own + 1,
                &seen,
            )?)?;
        }
        Ok(())
    }

    /// Stores the keys and values of some of an operation's rows, and returns their queries as [`mix`](Self::mix) takes
    /// them.
    fn store(&self, op: &Attention, rows: Range<usize>, bind: Bind) -> Result<Tensor> {
        let shape = &self.shape;
        let KvCache { heads, kv_heads, head_dim, .. } = *shape;
        let qkv = bind(op.qkv).slice_rows(rows.clone()).get()?;
        let by_head = |columns: &mut dyn Iterator<Item = usize>, dims: usize| {
            let columns = Vec::from_iter(columns.map(|column| column as u32));
            strict::select(&qkv, &columns, 1)?.reshape((rows.len(), (), dims))
        };
        let query_columns = (0..heads).flat_map(|head| shape.query_columns(head)).flatten();
        let key_columns = (0..kv_heads).flat_map(|head| shape.key_columns(head));
        let mut turned = by_head(&mut query_columns.chain(key_columns), head_dim)?;
        if op.rotation.width > 0 {
            turned = rotate(&turned, &bind(op.rotation).slice_rows(rows.clone()).get()?, op.pairs)?;
        }
        let turned = turned.transpose(0, 1)?;

        let runs = Vec::from_iter(self.slot_runs(op.position + rows.start..op.position + rows.end));
        self.keys.put(&runs, &turned.narrow(0, heads, kv_heads)?)?;
        if let Some(values) = &self.values {
            let mut columns = (0..kv_heads).flat_map(|head| shape.value_columns(head));
            values.put(&runs, &by_head(&mut columns, shape.value_dim())?.transpose(0, 1)?)?;
        }
        (turned.narrow(0, 0, heads)? * f64::from(op.scale))?.contiguous()?.reshape((kv_heads, (), head_dim))
    }

    fn values_of(&self, slots: &[u32]) -> Result<Tensor> {
        let rows = self.value_rows().get(slots)?;
        rows.narrow(2, rows.dim(2)? - self.shape.value_dim(), self.shape.value_dim())?.contiguous()
    }

    /// `queries` is `[KV head, head of its group × token, dimension]`, for the tokens at `positions`. Each attends to
    /// those of `seen` that are in its window.
    fn mix(&self, queries: &Tensor, sinks: Option<Bound>, positions: Range<usize>, seen: &[usize]) -> Result<Tensor> {
        let tokens = positions.len();
        let (device, (kv_heads, rows, _)) = (queries.device(), queries.dims3()?);
        let for_each_row = |figure: &dyn Fn(usize) -> usize| {
            Tensor::from_iter((0..rows).map(|row| figure(positions.start + row % tokens) as f32), device)?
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
        for tile in seen.chunks(TILE_POSITIONS) {
            let slots = Vec::from_iter(tile.iter().map(|&position| self.shape.slot_of(position) as u32));
            let theirs =
                Tensor::from_iter(tile.iter().map(|&position| position as f32), device)?.reshape((1, 1, ()))?;
            let hidden = (theirs.broadcast_gt(&own)? + theirs.broadcast_lt(&oldest)?)?;
            let hidden = (hidden.to_dtype(candle_core::DType::F32)? * 1e30)?;
            let scores = strict::matmul(queries, &self.keys.get(&slots)?, true)?.broadcast_sub(&hidden)?;
            let raised = largest.maximum(&scores.max_keepdim(2)?)?;
            let (weights, correction) = (scores.broadcast_sub(&raised)?.exp()?, (largest - &raised)?.exp()?);
            sums = (sums.broadcast_mul(&correction)? + strict::matmul(&weights, &self.values_of(&slots)?, false)?)?;
            (total, largest) = (((total * correction)? + weights.sum_keepdim(2)?)?, raised);
        }
        sums.broadcast_div(&total)
    }
}
