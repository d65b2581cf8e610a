//! Every operation in candle's own, for any device.

pub(crate) mod attention;

use candle_core::{D, DType, Result, Tensor};
use hotseat_backend_api::op::{Experts, RmsNorm, Route};
use hotseat_backend_api::{HostBytes, Layout, Matrix};

use crate::strict::{self, Bound};

pub(crate) fn rms_norm(op: &RmsNorm, [input, weight, output]: [Bound; 3]) -> Result<()> {
    let spans = input.get()?.reshape(((), op.span))?;
    let normalised = spans.broadcast_div(&(spans.sqr()?.mean_keepdim(1)? + f64::from(op.epsilon))?.sqrt()?)?;
    output.set(&normalised.reshape((op.input.rows, ()))?.broadcast_mul(&weight.get()?)?)
}

fn gated(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    gate.silu()? * up
}

pub(crate) fn gate(input: Bound, output: Bound) -> Result<()> {
    let (both, width) = (input.get()?, output.view.width);
    output.set(&gated(&both.narrow(1, 0, width)?, &both.narrow(1, width, width)?)?)
}

/// Takes the largest k times over, since neither device's sort promises an order for ties.
pub(crate) fn route(op: &Route, logits: Bound, routing: Bound) -> Result<()> {
    let (scores, experts) = (logits.get()?, op.logits.width);
    let shares = scores.broadcast_sub(&scores.max_keepdim(1)?)?.exp()?;
    let ids = Tensor::arange(0f32, experts as f32, scores.device())?.unsqueeze(0)?;
    let (mut left, mut chosen, mut weights) = (scores, Vec::new(), Vec::new());
    for _ in 0..op.routing.width / 2 {
        let beaten = left.broadcast_lt(&left.max_keepdim(1)?)?.to_dtype(DType::F32)?;
        let id = (beaten * experts as f64)?.broadcast_add(&ids)?.min_keepdim(1)?;
        let taken = id.broadcast_eq(&ids)?.to_dtype(DType::F32)?;
        weights.push((&shares * &taken)?.sum_keepdim(1)?);
        left = (left - (taken * 1e30)?)?;
        chosen.push(id);
    }
    let weights = Tensor::cat(&weights, 1)?;
    let total = if op.normalise { &weights } else { &shares }.sum_keepdim(D::Minus1)?;
    routing.set(&Tensor::cat(&[Tensor::cat(&chosen, 1)?, weights.broadcast_div(&total)?], 1)?)
}

/// Decodes each expert on the host, so it serves as a reference and never for a model on a GPU.
pub(crate) fn experts(
    op: &Experts,
    arena: &Tensor,
    slot_bytes: usize,
    [input, routing, output]: [Bound; 3],
) -> Result<()> {
    let (activations, top_k) = (input.get()?, op.top_k());
    let mut uses = std::collections::BTreeMap::<usize, Vec<(u32, f32)>>::new();
    for (token, row) in (0..).zip(strict::download::<f32>(&[routing.get()?])?.chunks(2 * top_k)) {
        for (&id, &weight) in row.iter().zip(&row[top_k..]) {
            let slot = op.slots.map_or(Some(id as u32), |slots| slots.get(id as usize).copied().flatten());
            slot.into_iter().for_each(|slot| uses.entry(slot as usize).or_default().push((token, weight)));
        }
    }
    let mut sum = activations.zeros_like()?;
    for (slot, uses) in uses {
        let bytes = strict::download::<u8>(&[arena.narrow(0, slot * slot_bytes, op.shape.bytes())?])?;
        let project = |part: usize, input: &Tensor| {
            let ((rows, cols), bytes) =
                (op.shape.dims()[part], HostBytes::copy_of(&bytes[op.shape.parts()[part].clone()]));
            let matrix = bytes.and_then(|bytes| Matrix::new(op.shape.dtypes[part], rows, cols, Layout::Tiled, bytes));
            let weights =
                Tensor::from_vec(matrix.map_err(candle_core::Error::wrap)?.to_f32(), (rows, cols), input.device())?;
            strict::matmul(input, &weights, true)
        };
        let (tokens, weights): (Vec<u32>, Vec<f32>) = uses.into_iter().unzip();
        let theirs = strict::select(&activations, &tokens, 0)?;
        let results = project(2, &gated(&project(0, &theirs)?, &project(1, &theirs)?)?)?;
        let weighted = results.broadcast_mul(&Tensor::from_vec(weights, (tokens.len(), 1), sum.device())?)?;
        sum = sum.index_add(&Tensor::new(tokens, sum.device())?, &weighted, 0)?;
    }
    output.add_scaled(op.scale, &sum)
}
