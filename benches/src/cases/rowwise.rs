//! The light operations, which treat each token by itself.

use anyhow::Result;
use hotseat_backend_api::op::{
    Activation, Add, Gate, Gather, Hadamard, HeadRope, NormAdd, RmsNorm, RopePairs, Route, ScatterAdd, SoftCap,
};
use hotseat_backend_api::{DType, Op, View};

use super::mixers::{ROTATED, grouped_heads};
use super::{Case, EPSILON, HIDDEN, TOP_K, Work};
use crate::Rig;

const ROUTED_EXPERTS: usize = 256;
/// Gemma's, whose logits are capped.
const VOCABULARY: usize = 262_144;

/// Adding buffers that are as large as the working set together, which shows the card's bandwidth.
pub fn bandwidth(rig: &mut Rig) -> Result<Case> {
    const WIDTH: usize = 4096;
    const BUFFERS: usize = 6;
    let rows = rig.sizes.working_set_bytes.div_ceil(BUFFERS * WIDTH * size_of::<f32>());
    let mut ops = Vec::new();
    for _ in 0..BUFFERS / 2 {
        ops.push(Op::Add(Add::new(rig.activations(rows, WIDTH)?, rig.zeros(rows, WIDTH)?)));
    }
    // Two buffers are read, and one of them is written.
    Ok(Case { ops, work: Some(Work::Bytes(3 * rows * WIDTH * size_of::<f32>())) })
}

pub(crate) fn add(rig: &mut Rig, tokens: usize) -> Result<Case> {
    Ok(Case::light(Op::Add(Add::new(rig.activations(tokens, HIDDEN)?, rig.zeros(tokens, HIDDEN)?))))
}

pub(crate) fn rms_norm(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let input = rig.activations(tokens, HIDDEN)?;
    let weight = rig.activations(1, HIDDEN)?;
    let output = rig.zeros(tokens, HIDDEN)?;
    Ok(Case::light(Op::RmsNorm(RmsNorm::new(input, weight, output, HIDDEN, EPSILON))))
}

pub(crate) fn gate(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let gate = rig.activations(tokens, HIDDEN)?;
    let up = rig.activations(tokens, HIDDEN)?;
    let output = rig.zeros(tokens, HIDDEN)?;
    Ok(Case::light(Op::Gate(Gate::new(gate, up, Activation::Silu, output))))
}

fn new_route(rig: &mut Rig, tokens: usize) -> Result<Route> {
    Ok(Route::new(rig.activations(tokens, ROUTED_EXPERTS)?, rig.zeros(tokens, 2 * TOP_K)?, true))
}

pub(crate) fn route_by_softmax(rig: &mut Rig, tokens: usize) -> Result<Case> {
    Ok(Case::light(Op::Route(new_route(rig, tokens)?)))
}

pub(crate) fn route_by_sigmoid(rig: &mut Rig, tokens: usize) -> Result<Case> {
    const GROUPS: usize = 8;
    const KEPT_GROUPS: usize = 4;
    let bias = rig.activations(1, ROUTED_EXPERTS)?;
    Ok(Case::light(Op::Route(new_route(rig, tokens)?.by_sigmoid(bias, GROUPS, KEPT_GROUPS))))
}

/// The numbers of every other one of so many rows.
fn every_other_row(rig: &mut Rig, rows: usize) -> Result<View> {
    rig.holding(1, &Vec::from_iter((0..rows).step_by(2).map(|row| row as f32)))
}

pub(crate) fn gather(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let input = rig.activations(tokens, HIDDEN)?;
    let rows = every_other_row(rig, tokens)?;
    let output = rig.zeros(rows.width, HIDDEN)?;
    Ok(Case::light(Op::Gather(Gather::new(input, rows, output))))
}

pub(crate) fn scatter_add(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let rows = every_other_row(rig, tokens)?;
    let input = rig.activations(rows.width, HIDDEN)?;
    let output = rig.zeros(tokens, HIDDEN)?;
    Ok(Case::light(Op::ScatterAdd(ScatterAdd::new(input, rows, output))))
}

pub(crate) fn norm_add(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let addend = rig.activations(tokens, HIDDEN)?;
    let weight = rig.activations(1, HIDDEN)?;
    let sum = rig.activations(tokens, HIDDEN)?;
    Ok(Case::light(Op::NormAdd(NormAdd::new(addend, weight, EPSILON, sum))))
}

/// One token's logits, since a prompt has no more than that.
pub(crate) fn soft_cap(rig: &mut Rig) -> Result<Case> {
    const CAP: f32 = 30.0;
    Ok(Case::light(Op::SoftCap(SoftCap::new(rig.activations(1, VOCABULARY)?, CAP))))
}

/// The transform before attention, with rope for the queries and the keys.
pub(crate) fn hadamard(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let cache = grouped_heads(DType::Q4_0, tokens);
    let input = rig.activations(tokens, cache.qkv_width())?;
    let rotation = rig.activations(tokens, ROTATED)?;
    let rope = HeadRope::new(rotation, RopePairs::Halves, 0, cache.heads + cache.kv_heads, cache.head_dim);
    let output = rig.zeros(tokens, cache.qkv_width())?;
    Ok(Case::light(Op::Hadamard(Hadamard::new(input, Some(rope), output))))
}
