//! Every operation in candle's own, for any device.

pub(crate) mod attention;
pub(crate) mod hadamard;
pub(crate) mod indexer;
pub(crate) mod picked;
pub(crate) mod recurrent;
pub(crate) mod routing;
mod stored;
pub(crate) mod streams;

use candle_core::{Result, Tensor};
use hotseat_backend_api::op::{Activation, AddNorm, Experts, GatedNorm, Gating, RmsNorm, SoftCap};
use hotseat_backend_api::{HostBytes, Layout, Matrix};

use crate::strict::{self, Bound};

fn normalised(input: &Tensor, weight: Bound, span: usize, epsilon: f32) -> Result<Tensor> {
    let spans = input.reshape(((), span))?;
    let normalised = spans.broadcast_div(&(spans.sqr()?.mean_keepdim(1)? + f64::from(epsilon))?.sqrt()?)?;
    normalised.reshape(input.shape())?.broadcast_mul(&weight.get()?)
}

pub(crate) fn rms_norm(op: &RmsNorm, [input, weight, output]: [Bound; 3]) -> Result<()> {
    output.set(&normalised(&input.get()?, weight, op.span, op.epsilon)?)
}

pub(crate) fn add_norm(op: &AddNorm, [addend, sum, weight, output]: [Bound; 4]) -> Result<()> {
    sum.add_scaled(1.0, &addend.get()?)?;
    output.set(&normalised(&sum.get()?, weight, op.output.width, op.epsilon)?)
}

pub(crate) fn gated_norm(op: &GatedNorm, [input, weight, gate, output]: [Bound; 4]) -> Result<()> {
    output.set(&gated(op.activation, &gate.get()?, &normalised(&input.get()?, weight, op.span, op.epsilon)?)?)
}

/// Multiplies each head's columns of `[token, column]` by its part of `[head, row, column]`.
pub(crate) fn matmul(input: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let (tokens, heads) = (input.dim(0)?, weights.dim(0)?);
    if heads == 1 {
        return strict::matmul(input, &weights.squeeze(0)?, true);
    }
    let by_head = input.reshape((tokens, heads, ()))?.transpose(0, 1)?.force_contiguous()?;
    strict::matmul(&by_head, weights, true)?.transpose(0, 1)?.reshape((tokens, ()))
}

fn sigmoid(values: &Tensor) -> Result<Tensor> {
    (values.neg()?.exp()? + 1.0)?.recip()
}

fn softmax(logits: &Tensor, dim: usize) -> Result<Tensor> {
    let powers = logits.broadcast_sub(&logits.max_keepdim(dim)?)?.exp()?;
    powers.broadcast_div(&powers.sum_keepdim(dim)?)
}

pub(crate) fn soft_cap(op: &SoftCap, values: Bound) -> Result<()> {
    let cap = f64::from(op.cap);
    values.set(&((values.get()? / cap)?.tanh()? * cap)?)
}

fn gated(activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    let Gating { slope, limit, shift, cubic, times_gate, .. } = activation.into();
    let gate = gate.minimum(limit)?;
    let steepening = (((&gate * f64::from(cubic))? * &gate)? + 1.0)?;
    let opening = sigmoid(&((&gate * f64::from(slope))? * steepening)?)?;
    let factor = if times_gate { (opening * gate)? } else { opening };
    (up.clamp(-limit, limit)? + f64::from(shift))?.broadcast_mul(&factor)
}

pub(crate) fn gate(activation: Activation, [gate, up, output]: [Bound; 3]) -> Result<()> {
    output.set(&gated(activation, &gate.get()?, &up.get()?)?)
}

pub(crate) fn scaled_gate(activation: Activation, [gate, up, output]: [Bound; 3], overall: Bound) -> Result<()> {
    output.set(&gated(activation, &gate.get()?, &up.get()?)?.broadcast_mul(&sigmoid(&overall.get()?)?)?)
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
        // Biases, and then factors.
        let floats: Vec<f32> =
            bytes[op.shape.parts()[2].end..].chunks(size_of::<f32>()).map(bytemuck::pod_read_unaligned).collect();
        let project = |part: usize, input: &Tensor| {
            let ((rows, cols), bytes) =
                (op.shape.dims()[part], HostBytes::copy_of(&bytes[op.shape.parts()[part].clone()]));
            let matrix = bytes.and_then(|bytes| Matrix::new(op.shape.dtypes[part], rows, cols, Layout::Tiled, bytes));
            let weights =
                Tensor::from_vec(matrix.map_err(candle_core::Error::wrap)?.to_f32(), (rows, cols), input.device())?;
            let factor = op.shape.scales().map_or(1.0, |scales| floats[scales + part]);
            let product = (strict::matmul(input, &weights, true)? * f64::from(factor))?;
            let Some(biases) = op.shape.biases() else { return Ok(product) };
            product.broadcast_add(&Tensor::new(&floats[biases[part].clone()], input.device())?)
        };
        let (tokens, weights): (Vec<u32>, Vec<f32>) = uses.into_iter().unzip();
        let theirs = strict::select(&activations, &tokens, 0)?;
        let results = project(2, &gated(op.shape.activation, &project(0, &theirs)?, &project(1, &theirs)?)?)?;
        let weighted = results.broadcast_mul(&Tensor::from_vec(weights, (tokens.len(), 1), sum.device())?)?;
        sum = sum.index_add(&Tensor::new(tokens, sum.device())?, &weighted, 0)?;
    }
    output.add_scaled(op.scale, &sum)
}
