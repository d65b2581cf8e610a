//! How long an operation takes: the longer of its bytes and its arithmetic, and a fixed time for each kernel.
//!
//! Weights, states and activations each pass through the device's memory once, as in a kernel that wastes nothing.

use std::iter::Sum;
use std::time::Duration;

use hotseat_backend_api::op::{
    Attention, ChannelDeltaRule, ChoosePools, DeltaRule, Experts, KvCache, Matmul, NextNorm, PoolKeys, SparseAttention,
};
use hotseat_backend_api::{DType, Matrix, View};

use crate::Card;

const FLOAT_BYTES: f64 = size_of::<f32>() as f64;

#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub(crate) kernels: u32,
    /// On the device, for all of them.
    pub(crate) time: Duration,
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs
            .fold(Self::default(), |sum, cost| Self { kernels: sum.kernels + cost.kernels, time: sum.time + cost.time })
    }
}

/// All that is kept of a matrix.
#[derive(Clone, Copy)]
pub(crate) struct MatrixSize {
    dtype: DType,
    pub(crate) rows: usize,
    /// Of one head.
    pub(crate) cols: usize,
    pub(crate) heads: usize,
    pub(crate) bytes: usize,
}

impl MatrixSize {
    pub(crate) fn of(matrix: &Matrix) -> Self {
        Self {
            dtype: matrix.dtype(),
            rows: matrix.rows(),
            cols: matrix.cols(),
            heads: matrix.heads(),
            bytes: matrix.tiled_bytes(),
        }
    }
}

/// What an operation on routed experts touches.
#[derive(Clone, Copy, Default)]
pub(crate) struct Visits {
    /// The distinct experts that have both a slot and a token.
    pub(crate) experts: usize,
    /// Their tokens, each counted once for each of its experts.
    pub(crate) visits: usize,
}

fn bytes_of(views: &[View]) -> f64 {
    views.iter().map(|view| view.floats() as f64 * FLOAT_BYTES).sum()
}

impl Card {
    fn cost(&self, kernels: u32, bytes: f64, arithmetic_seconds: f64) -> Cost {
        let seconds = (bytes / self.bandwidth).max(arithmetic_seconds);
        Cost { kernels, time: self.kernel * kernels + Duration::from_secs_f64(seconds) }
    }

    fn product_seconds(&self, dtype: DType, multiply_adds: f64) -> f64 {
        2.0 * multiply_adds / if dtype.is_float() { self.float_rate } else { self.tensor_rate }
    }

    /// One kernel whose arithmetic is too little to count. A view that is both read and written is named twice.
    pub(crate) fn light(&self, views: &[View]) -> Cost {
        self.cost(1, bytes_of(views), 0.0)
    }

    /// One kernel that reads some `inputs` and a block's result, clears the `addend`, updates the `residual`, and writes
    /// the next norm.
    pub(crate) fn handover(
        &self,
        inputs: &[View],
        addend: View,
        extra: Option<View>,
        residual: View,
        next: Option<NextNorm>,
    ) -> Cost {
        let updated_bytes = 2.0 * bytes_of(&[addend, residual]);
        let norm_bytes = next.map_or(0.0, |next| bytes_of(&[next.weight, next.output]));
        self.cost(1, bytes_of(inputs) + bytes_of(extra.as_slice()) + updated_bytes + norm_bytes, 0.0)
    }

    /// One kernel, for one of the operation's matrices.
    pub(crate) fn product(&self, op: &Matmul, matrix: MatrixSize) -> Cost {
        let tokens = op.input.rows as f64;
        let output_passes = if op.accumulate { 2.0 } else { 1.0 };
        let output_bytes = output_passes * tokens * matrix.rows as f64 * FLOAT_BYTES;
        let multiply_adds = tokens * matrix.rows as f64 * matrix.cols as f64;
        let bytes = matrix.bytes as f64 + bytes_of(&[op.input]) + output_bytes;
        self.cost(1, bytes, self.product_seconds(matrix.dtype, multiply_adds))
    }

    /// One kernel stores the keys and values, and another attends.
    pub(crate) fn attention(&self, op: &Attention, cache: &KvCache) -> Cost {
        let positions = op.position..op.position + op.qkv.rows;
        let positions_read = positions.end - cache.first_seen(positions.start);
        let pairs: f64 = positions.map(|position| (position + 1 - cache.first_seen(position)) as f64).sum();
        self.attend(op, cache, positions_read, pairs)
    }

    /// As [`attention`](Self::attention). Each token reads its own choice, but no position is read twice.
    pub(crate) fn sparse_attention(&self, op: &SparseAttention, cache: &KvCache) -> Cost {
        let tokens = op.chosen.rows;
        let pairs: usize = (0..tokens).map(|token| op.seen(token)).sum();
        self.attend(&op.attention, cache, pairs.min(op.attention.position + tokens), pairs as f64)
    }

    /// `pairs` counts each position once for each token that sees it.
    fn attend(&self, op: &Attention, cache: &KvCache, positions_read: usize, pairs: f64) -> Cost {
        let [key_bytes, value_bytes] = cache.head_bytes();
        let cache_bytes = (positions_read * cache.kv_heads * (key_bytes + value_bytes)) as f64;
        let multiply_adds = pairs * (cache.heads * (cache.head_dim + cache.value_dim())) as f64;
        self.cost(2, cache_bytes + bytes_of(&[op.qkv, op.output]), 2.0 * multiply_adds / self.tensor_rate)
    }

    /// It writes only the keys of the pools that it completes.
    pub(crate) fn pool_keys(&self, op: &PoolKeys) -> Cost {
        self.light(&[op.input, op.norm, op.state, op.keys.slice_rows(op.completed())])
    }

    /// One kernel reads the keys of all complete pools and writes each token's scores, and another reads those and
    /// chooses. Scores are in single precision.
    pub(crate) fn choose_pools(&self, op: &ChoosePools) -> Cost {
        let tokens = op.output.rows;
        let scores: f64 = (0..tokens).map(|token| op.candidates(token) as f64).sum();
        let keys = op.keys.slice_rows(0..op.candidates(tokens - 1));
        let bytes = bytes_of(&[op.queries, keys, op.output]) + 2.0 * scores * FLOAT_BYTES;
        self.cost(2, bytes, self.product_seconds(DType::F32, scores * op.queries.width as f64))
    }

    /// The state is read and written once. Each token meets it three times: with its key, in the update, and with its
    /// query.
    pub(crate) fn delta_rule(&self, op: &DeltaRule) -> Cost {
        let multiply_adds = 3.0 * op.qkv.rows as f64 * op.state.floats() as f64;
        let bytes = bytes_of(&[op.qkv, op.gates, op.state, op.state, op.output]);
        self.cost(1, bytes, self.product_seconds(DType::F32, multiply_adds))
    }

    /// As [`delta_rule`](Self::delta_rule), with a gate for each channel.
    pub(crate) fn channel_delta_rule(&self, op: &ChannelDeltaRule) -> Cost {
        let multiply_adds = 3.0 * op.qkv.rows as f64 * op.state.floats() as f64;
        let bytes = bytes_of(&[op.qkv, op.write_gates, op.forget_gates, op.decay, op.state, op.state, op.output]);
        self.cost(1, bytes, self.product_seconds(DType::F32, multiply_adds))
    }

    /// One kernel for gate and up, and another for down. Each visit reads an input, writes and reads an activation, and
    /// writes a result.
    pub(crate) fn experts(&self, op: &Experts, touched: Visits) -> Cost {
        let shape = op.shape;
        let visits = touched.visits as f64;
        let activation_bytes = visits * (2 * (shape.hidden + shape.width)) as f64 * FLOAT_BYTES;
        let for_each_matrix = visits * (shape.hidden * shape.width) as f64;
        let seconds = shape.dtypes.iter().map(|&dtype| self.product_seconds(dtype, for_each_matrix)).sum();
        self.cost(2, (touched.experts * shape.bytes()) as f64 + activation_bytes, seconds)
    }
}
