//! Several residual streams: making a block's input from them, and adding its result to them.

use hotseat_backend_api::Result;
use hotseat_backend_api::op::{GateByMatch, GateStreams, MOST_STREAMS, Sinkhorn, WeighStreams, WriteStreams};

use super::Executor;
use super::handover::Handover;
use super::rowwise::{dot, faded, rms_norm, sigmoid};
use crate::buffers::Buffers;
use crate::kernels::Kernels;
use crate::pool::GridMut;

/// The columns of every stream that are mixed at once, from a copy that stays in the L1 cache.
const MIXED_COLUMNS: usize = 256;

/// One token's [`StreamLogits`](hotseat_backend_api::op::StreamLogits).
struct Logits<'a> {
    raw: &'a [f32],
    affine: &'a [f32],
}

impl Logits<'_> {
    fn get(&self, at: usize) -> f32 {
        self.affine[at] * self.raw[at] + self.affine[self.raw.len() + at]
    }
}

pub(crate) fn gate(executor: &mut Executor, buffers: &Buffers, op: &GateStreams) -> Result<()> {
    let kernels = executor.kernels;
    let inputs = [op.streams, op.gates].map(|view| buffers.rows(view));
    let [streams, gates] = inputs.each_ref().map(|rows| rows.grid());
    let width = op.output.width;
    let share = (op.count() as f32).recip();
    executor.for_each_row(GridMut::of(&mut buffers.write(op.output), op.output), |token, out| {
        out.fill(0.0);
        for (stream, gates) in streams.row(token).chunks_exact(width).zip(gates.row(token).chunks_exact(width)) {
            kernels.add_gated(out, share, gates, stream);
        }
    })
}

pub(crate) fn weigh(executor: &mut Executor, buffers: &Buffers, op: &WeighStreams) -> Result<()> {
    let kernels = executor.kernels;
    let inputs = [op.streams, op.logits.raw, op.logits.affine, op.weight].map(|view| buffers.rows(view));
    let [streams, raw, affine, weight] = inputs.each_ref().map(|rows| rows.grid());
    let width = op.output.width;
    executor.for_each_row(GridMut::of(&mut buffers.write(op.output), op.output), |token, out| {
        let logits = Logits { raw: raw.row(token), affine: affine.row(0) };
        out.fill(0.0);
        for (at, stream) in streams.row(token).chunks_exact(width).enumerate() {
            kernels.add_scaled(out, sigmoid(logits.get(at)) + op.floor, stream);
        }
        rms_norm(out, weight.row(0), width, op.epsilon);
    })
}

pub(crate) fn write(executor: &mut Executor, buffers: &Buffers, op: &WriteStreams) -> Result<()> {
    let kernels = executor.kernels;
    let inputs = [op.logits.raw, op.logits.affine].map(|view| buffers.rows(view));
    let [raw, affine] = inputs.each_ref().map(|rows| rows.grid());
    let handover = Handover { addend: op.addend, extra: op.extra, residual: op.streams, next: op.next };
    handover.run(executor, buffers, |token, result, streams| {
        let logits = Logits { raw: raw.row(token), affine: affine.row(0) };
        if let Some(how) = op.mixing {
            Mix::new(&logits, op.count(), how).apply(kernels, streams);
        }
        for (to, stream) in streams.chunks_exact_mut(result.len()).enumerate() {
            kernels.add_scaled(stream, 2.0 * sigmoid(logits.get(to)), result);
        }
    })
}

/// How much of each stream goes into each.
struct Mix {
    /// As `[from][to]`, and zero beyond `count`.
    shares: [[f32; MOST_STREAMS]; MOST_STREAMS],
    count: usize,
}

impl Mix {
    /// The mix's logits follow one for each stream.
    fn new(logits: &Logits, count: usize, Sinkhorn { iterations, epsilon, .. }: Sinkhorn) -> Self {
        let mut mix = Self { shares: Default::default(), count };
        for (from, row) in mix.shares[..count].iter_mut().enumerate() {
            let logit = |to: usize| logits.get(count + from * count + to);
            let largest = (0..count).map(logit).fold(f32::MIN, f32::max);
            for (to, share) in row[..count].iter_mut().enumerate() {
                *share = faded(logit(to) - largest);
            }
            let total: f32 = row.iter().sum();
            for share in &mut row[..count] {
                *share = *share / total + epsilon;
            }
        }
        mix.normalise_columns(epsilon);
        for _ in 1..iterations {
            mix.normalise_rows(epsilon);
            mix.normalise_columns(epsilon);
        }
        mix
    }

    fn normalise_rows(&mut self, epsilon: f32) {
        for row in &mut self.shares[..self.count] {
            let total = row[..self.count].iter().sum::<f32>() + epsilon;
            for share in &mut row[..self.count] {
                *share /= total;
            }
        }
    }

    fn normalise_columns(&mut self, epsilon: f32) {
        let rows = &mut self.shares[..self.count];
        for to in 0..self.count {
            let total = rows.iter().map(|row| row[to]).sum::<f32>() + epsilon;
            for row in &mut *rows {
                row[to] /= total;
            }
        }
    }

    fn apply(&self, kernels: &dyn Kernels, streams: &mut [f32]) {
        let width = streams.len() / self.count;
        let mut before = [[0.0; MIXED_COLUMNS]; MOST_STREAMS];
        for first in (0..width).step_by(MIXED_COLUMNS) {
            let columns = first..width.min(first + MIXED_COLUMNS);
            for (copy, stream) in before.iter_mut().zip(streams.chunks_exact(width)) {
                copy[..columns.len()].copy_from_slice(&stream[columns.clone()]);
            }
            for (to, stream) in streams.chunks_exact_mut(width).enumerate() {
                let out = &mut stream[columns.clone()];
                out.fill(0.0);
                for (shares, copy) in self.shares[..self.count].iter().zip(&before) {
                    kernels.add_scaled(out, shares[to], copy);
                }
            }
        }
    }
}

pub(crate) fn gate_by_match(executor: &mut Executor, buffers: &Buffers, op: &GateByMatch) -> Result<()> {
    let kernels = executor.kernels;
    let inputs = [op.queries, op.keys, op.value].map(|view| buffers.rows(view));
    let [queries, keys, value] = inputs.each_ref().map(|rows| rows.grid());
    let width = op.value.width;
    executor.for_each_row(GridMut::of(&mut buffers.write(op.output), op.output), |token, out| {
        let pairs = queries.row(token).chunks_exact(width).zip(keys.row(token).chunks_exact(width));
        for (out, (query, key)) in out.chunks_exact_mut(width).zip(pairs) {
            let matched = dot(query, key) / (width as f32).sqrt();
            let sign = if matched == 0.0 { 0.0 } else { matched.signum() };
            out.copy_from_slice(value.row(token));
            kernels.scale_row(out, sigmoid(sign * matched.abs().max(GateByMatch::LEAST_MATCH).sqrt()));
        }
    })
}
