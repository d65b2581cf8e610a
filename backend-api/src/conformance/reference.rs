//! The operations, written for clarity alone.

use std::f32::consts::PI;

use half::f16;

use crate::op::{Activation, DeltaHeads, KvCache, RopePairs};
use crate::{DType, ExpertStore, Matrix};

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

pub(super) fn add_scaled(sum: &[f32], scale: f32, term: &[f32]) -> Vec<f32> {
    sum.iter().zip(term).map(|(sum, term)| sum + scale * term).collect()
}

pub(super) fn rms_norm(row: &[f32], weight: &[f32], span: usize, epsilon: f32) -> Vec<f32> {
    let normalised = row.chunks(span).flat_map(|part| {
        let root = (dot(part, part) / span as f32 + epsilon).sqrt();
        part.iter().map(move |value| value / root)
    });
    normalised.zip(weight).map(|(value, weight)| value * weight).collect()
}

pub(super) fn matvec(matrix: &Matrix, input: &[f32]) -> Vec<f32> {
    let input_of = |row: usize| &input[row * matrix.heads() / matrix.rows() * matrix.cols()..];
    matrix.to_f32().chunks(matrix.cols()).enumerate().map(|(at, row)| dot(row, input_of(at))).collect()
}

pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub(super) fn gate(activation: Activation, gate: &[f32], up: &[f32]) -> Vec<f32> {
    let join = |(&gate, &up): (&f32, &f32)| match activation {
        Activation::Silu => gate * sigmoid(gate) * up,
        Activation::Sigmoid => sigmoid(gate) * up,
        Activation::Clamped { slope, limit } => {
            gate.min(limit) * sigmoid(slope * gate.min(limit)) * (up.clamp(-limit, limit) + 1.0)
        }
        Activation::ClampedSilu { limit } => gate.min(limit) * sigmoid(gate.min(limit)) * up.clamp(-limit, limit),
        Activation::Gelu => 0.5 * gate * (1.0 + ((2.0 / PI).sqrt() * (gate + 0.044_715 * gate.powi(3))).tanh()) * up,
    };
    gate.iter().cycle().zip(up).map(join).collect()
}

pub(super) fn expert(store: &ExpertStore, expert: usize, input: &[f32]) -> Vec<f32> {
    let project = |part: usize, input: &[f32]| {
        let unscaled = matvec(&store.matrices(expert)[part], input);
        let product: Vec<f32> = unscaled.iter().map(|value| value * store.scales(expert)[part]).collect();
        store
            .shape()
            .biases()
            .map_or(product.clone(), |at| add_scaled(&product, 1.0, &store.biases(expert)[at[part].clone()]))
    };
    project(2, &gate(store.shape().activation, &project(0, input), &project(1, input)))
}

pub(super) fn softmax(logits: &[f32]) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = logits.iter().map(|logit| (logit - largest).exp()).sum();
    logits.iter().map(|logit| (logit - largest).exp() / total).collect()
}

pub(super) fn descending(ids: impl Iterator<Item = usize>, score: impl Fn(usize) -> f32, count: usize) -> Vec<usize> {
    let mut ids: Vec<usize> = ids.collect();
    ids.sort_by(|&a, &b| score(b).total_cmp(&score(a)).then(a.cmp(&b)));
    ids[..count].to_vec()
}

fn routing(ids: &[usize], weights: &[f32], normalise: bool) -> Vec<f32> {
    let total = if normalise { ids.iter().map(|&id| weights[id]).sum() } else { 1.0 };
    ids.iter().map(|&id| id as f32).chain(ids.iter().map(|&id| weights[id] / total)).collect()
}

pub(super) fn route(logits: &[f32], top_k: usize, normalise: bool) -> Vec<f32> {
    routing(&descending(0..logits.len(), |id| logits[id], top_k), &softmax(logits), normalise)
}

pub(super) fn route_by_sigmoid(
    logits: &[f32],
    bias: &[f32],
    [groups, kept]: [usize; 2],
    top_k: usize,
    normalise: bool,
) -> Vec<f32> {
    let weights: Vec<f32> = logits.iter().copied().map(sigmoid).collect();
    let (score, size) = (|id: usize| weights[id] + bias[id], logits.len() / groups);
    let members = |group: usize| group * size..(group + 1) * size;
    let best_two = |group| descending(members(group), score, 2).into_iter().map(score).sum();
    let chosen = descending(descending(0..groups, best_two, kept).into_iter().flat_map(members), score, top_k);
    routing(&descending(chosen.into_iter(), |id| logits[id], top_k), &weights, normalise)
}

pub(super) fn rope(head: &[f32], rotation: &[f32], pairs: RopePairs) -> Vec<f32> {
    let ((cosines, sines), mut head) = (rotation.split_at(rotation.len() / 2), head.to_vec());
    for (pair, (cos, sin)) in cosines.iter().zip(sines).enumerate() {
        let (a, b) = if pairs == RopePairs::Halves { (pair, pair + sines.len()) } else { (2 * pair, 2 * pair + 1) };
        (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
    }
    head
}

/// A key or a value as a cache gives it back. Only `Q4_0` is too coarse to be left to a tolerance.
fn stored(dtype: DType, dims: &[f32]) -> Vec<f32> {
    if dtype != DType::Q4_0 {
        return dims.to_vec();
    }
    let mut rounded = Vec::new();
    for block in dims.chunks(32) {
        let extreme = block.iter().copied().fold(0.0, |most: f32, x| if x.abs() > most.abs() { x } else { most });
        let scale = extreme / -8.0;
        let quants = block.iter().map(|x| (x / scale + 8.5).floor().min(15.0));
        rounded.extend(quants.map(|quant| (quant - 8.0) * f16::from_f32(scale).to_f32()));
    }
    rounded
}

/// A token's heads, rotated.
pub(super) struct Token {
    queries: Vec<Vec<f32>>,
    keys: Vec<Vec<f32>>,
    values: Vec<Vec<f32>>,
}

impl Token {
    pub(super) fn new(shape: &KvCache, qkv: &[f32], rotation: &[f32], pairs: RopePairs) -> Self {
        let query = |head| rope(&shape.query_columns(head).map(|columns| &qkv[columns]).concat(), rotation, pairs);
        let key = |head| stored(shape.key_type, &rope(&qkv[shape.key_columns(head)], rotation, pairs));
        let value = |head| stored(shape.value_type, &qkv[shape.value_columns(head)]);
        Self {
            queries: (0..shape.heads).map(query).collect(),
            keys: (0..shape.kv_heads).map(key).collect(),
            values: (0..shape.kv_heads).map(value).collect(),
        }
    }
}

/// The last of the tokens attends to those that it sees.
pub(super) fn attend(shape: &KvCache, tokens: &[Token], scale: f32, sinks: Option<&[f32]>) -> Vec<f32> {
    let seen = &tokens[tokens.len().saturating_sub(shape.window.unwrap_or(usize::MAX))..];
    attend_to(shape, &seen[seen.len() - 1], &Vec::from_iter(seen), scale, sinks)
}

pub(super) fn attend_to(
    shape: &KvCache,
    token: &Token,
    seen: &[&Token],
    scale: f32,
    sinks: Option<&[f32]>,
) -> Vec<f32> {
    let one_head = |(head, query): (usize, &Vec<f32>)| {
        let own = head / (shape.heads / shape.kv_heads);
        let scores = seen.iter().map(|token| scale * dot(query, &token.keys[own]));
        let weights = softmax(&scores.chain(sinks.map(|sinks| sinks[head])).collect::<Vec<_>>());
        let terms = seen.iter().zip(weights);
        terms.fold(vec![0.0; shape.value_dim()], |sum, (token, weight)| add_scaled(&sum, weight, &token.values[own]))
    };
    token.queries.iter().enumerate().flat_map(one_head).collect()
}

/// The result for the last of the inputs.
pub(super) fn convolve(inputs: &[Vec<f32>], weight: &[f32]) -> Vec<f32> {
    let terms = || inputs.iter().rev().zip(weight.rchunks(inputs[0].len()));
    let sums =
        (0..inputs[0].len()).map(|column| terms().map(|(input, weight)| input[column] * weight[column]).sum::<f32>());
    sums.map(|sum| sum * sigmoid(sum)).collect()
}

/// One token. Each state is `[value dimension][key dimension]`.
pub(super) fn delta_rule(
    heads: &DeltaHeads,
    states: &mut [Vec<f32>],
    qkv: &[f32],
    gates: &[f32],
    decay: &[f32],
) -> Vec<f32> {
    let count = heads.value_heads;
    let kept = |head: usize, _| (decay[head] * (gates[count + head] + decay[count + head]).exp().ln_1p()).exp();
    fade_and_write(heads, states, qkv, gates, kept)
}

/// The delta rule for any decay: `kept` gives the share that stays of a value head's channel.
pub(super) fn fade_and_write(
    heads: &DeltaHeads,
    states: &mut [Vec<f32>],
    qkv: &[f32],
    write_gates: &[f32],
    kept: impl Fn(usize, usize) -> f32,
) -> Vec<f32> {
    let dim = heads.key_dim;
    let unit = |index: usize| {
        let head = &qkv[index * dim..][..dim];
        add_scaled(&vec![0.0; dim], (dot(head, head) + 1e-6).sqrt().recip(), head)
    };
    let mut output = Vec::new();
    for (head, state) in states.iter_mut().enumerate() {
        let (query, key) = (unit(heads.key_head(head)), unit(heads.key_heads + heads.key_head(head)));
        let shares: Vec<f32> = (0..dim).map(|channel| kept(head, channel)).collect();
        for (row, value) in state.chunks_mut(dim).zip(&qkv[2 * heads.key_heads * dim + head * heads.value_dim..]) {
            for (element, share) in row.iter_mut().zip(&shares) {
                *element *= share;
            }
            let updated = add_scaled(row, sigmoid(write_gates[head]) * (value - dot(row, &key)), &key);
            row.copy_from_slice(&updated);
            output.push(dot(row, &query) / (dim as f32).sqrt());
        }
    }
    output
}
