//! The operations on residual streams, which are taken as `[token, stream, column]`.

use candle_core::{Result, Tensor};
use hotseat_backend_api::View;
use hotseat_backend_api::op::{
    GateByMatch, GateStreams, NextNorm, NormAdd, Sinkhorn, StreamLogits, WeighStreams, WriteStreams,
};

use super::{normalised, sigmoid, softmax};
use crate::strict::{Bind, Bound};

fn by_stream(streams: Bound, count: usize) -> Result<Tensor> {
    streams.get()?.reshape((streams.view.rows, count, ()))
}

/// Returns a block's whole result, and clears the addend.
fn take_result(addend: View, extra: Option<View>, bind: Bind) -> Result<Tensor> {
    // A copy, since what `get` returns may be the buffer itself.
    let mut result = bind(addend).get()?.force_contiguous()?;
    bind(addend).set(&result.zeros_like()?)?;
    if let Some(extra) = extra {
        result = (result + bind(extra).get()?)?;
    }
    Ok(result)
}

fn hand_over(updated: View, next: Option<NextNorm>, bind: Bind) -> Result<()> {
    let Some(next) = next else { return Ok(()) };
    bind(next.output).set(&normalised(&bind(updated).get()?, bind(next.weight), next.span, next.epsilon)?)
}

fn logits(logits: StreamLogits, bind: Bind) -> Result<Tensor> {
    let affine = bind(logits.affine).get()?.reshape((2, ()))?;
    bind(logits.raw).get()?.broadcast_mul(&affine.get(0)?)?.broadcast_add(&affine.get(1)?)
}

/// The logits and the mix are `[token, from, to]`.
fn sinkhorn(logits: &Tensor, how: Sinkhorn) -> Result<Tensor> {
    let epsilon = f64::from(how.epsilon);
    let balanced = |mix: Tensor, dim: usize| mix.broadcast_div(&(mix.sum_keepdim(dim)? + epsilon)?);
    let mut mix = balanced((softmax(logits, 2)? + epsilon)?, 1)?;
    for _ in 1..how.iterations {
        mix = balanced(balanced(mix, 2)?, 1)?;
    }
    Ok(mix)
}

pub(crate) fn norm_add(op: &NormAdd, bind: Bind) -> Result<()> {
    let term = normalised(&take_result(op.addend, op.extra, bind)?, bind(op.weight), op.sum.width, op.epsilon)?;
    bind(op.sum).set(&((bind(op.sum).get()? + term)? * f64::from(op.scale))?)?;
    hand_over(op.sum, op.next, bind)
}

pub(crate) fn gate(op: &GateStreams, bind: Bind) -> Result<()> {
    let gates = sigmoid(&by_stream(bind(op.gates), op.count())?)?;
    bind(op.output).set(&(by_stream(bind(op.streams), op.count())? * gates)?.mean(1)?)
}

pub(crate) fn weigh(op: &WeighStreams, bind: Bind) -> Result<()> {
    let shares = (sigmoid(&logits(op.logits, bind)?)? + f64::from(op.floor))?.unsqueeze(2)?;
    let sum = by_stream(bind(op.streams), op.count())?.broadcast_mul(&shares)?.sum(1)?;
    bind(op.output).set(&normalised(&sum, bind(op.weight), op.output.width, op.epsilon)?)
}

pub(crate) fn write(op: &WriteStreams, bind: Bind) -> Result<()> {
    let count = op.count();
    let logits = logits(op.logits, bind)?;
    let mut streams = by_stream(bind(op.streams), count)?;
    if let Some(how) = op.mixing {
        let mix = sinkhorn(&logits.narrow(1, count, count * count)?.reshape(((), count, count))?, how)?;
        streams = streams.unsqueeze(2)?.broadcast_mul(&mix.unsqueeze(3)?)?.sum(1)?;
    }
    let shares = (sigmoid(&logits.narrow(1, 0, count)?)? * 2.0)?.unsqueeze(2)?;
    let added = shares.broadcast_mul(&take_result(op.addend, op.extra, bind)?.unsqueeze(1)?)?;
    bind(op.streams).set(&(streams + added)?)?;
    hand_over(op.streams, op.next, bind)
}

pub(crate) fn gate_by_match(op: &GateByMatch, bind: Bind) -> Result<()> {
    let products = (by_stream(bind(op.queries), op.count())? * by_stream(bind(op.keys), op.count())?)?;
    let matches = (products.sum_keepdim(2)? / (op.value.width as f64).sqrt())?;
    let gates = (matches.sign()? * matches.abs()?.maximum(GateByMatch::LEAST_MATCH)?.sqrt()?)?;
    bind(op.output).set(&sigmoid(&gates)?.broadcast_mul(&bind(op.value).get()?.unsqueeze(1)?)?)
}
