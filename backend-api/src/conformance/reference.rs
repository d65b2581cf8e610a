//! The operations, written for clarity alone.

use crate::op::{Activation, DeltaHeads, KvCache, RopePairs};
use crate::{ExpertStore, Matrix};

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

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub(super) fn gate(activation: Activation, gate: &[f32], up: &[f32]) -> Vec<f32> {
    let join = |(&gate, &up): (&f32, &f32)| match activation {
        Activation::Silu => gate * sigmoid(gate) * up,
        Activation::Sigmoid => sigmoid(gate) * up,
        Activation::Clamped { slope, limit } => {
            gate.min(limit) * sigmoid(slope * gate.min(limit)) * (up.clamp(-limit, limit) + 1.0)
        }
    };
    gate.iter().cycle().zip(up).map(join).collect()
}

pub(super) fn expert(store: &ExpertStore, expert: usize, input: &[f32]) -> Vec<f32> {
    let project = |part: usize, input: &[f32]| {
        let product = matvec(&store.matrices(expert)[part], input);
        store
            .shape()
            .biases()
            .map_or(product.clone(), |at| add_scaled(&product, 1.0, &store.biases(expert)[at[part].clone()]))
    };
    project(2, &gate(store.shape().activation, &project(0, input), &project(1, input)))
}

fn softmax(logits: &[f32]) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = logits.iter().map(|logit| (logit - largest).exp()).sum();
    logits.iter().map(|logit| (logit - largest).exp() / total).collect()
}

fn descending(ids: impl Iterator<Item = usize>, score: impl Fn(usize) -> f32, count: usize) -> Vec<usize> {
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

fn rope(head: &[f32], rotation: &[f32], pairs: RopePairs) -> Vec<f32> {
    let ((cosines, sines), mut head) = (rotation.split_at(rotation.len() / 2), head.to_vec());
    for (pair, (cos, sin)) in cosines.iter().zip(sines).enumerate() {
        let (a, b) = if pairs == RopePairs::Halves { (pair, pair + sines.len()) } else { (2 * pair, 2 * pair + 1) };
        (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
    }
    head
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
        Self {
            queries: (0..shape.heads).map(query).collect(),
            keys: (0..shape.kv_heads).map(|head| rope(&qkv[shape.key_columns(head)], rotation, pairs)).collect(),
            values: (0..shape.kv_heads).map(|head| qkv[shape.value_columns(head)].to_vec()).collect(),
        }
    }
}

/// The last of the tokens attends to those that it sees.
pub(super) fn attend(shape: &KvCache, tokens: &[Token], scale: f32, sinks: Option<&[f32]>) -> Vec<f32> {
    let seen = &tokens[tokens.len().saturating_sub(shape.window.unwrap_or(usize::MAX))..];
    let one_head = |(head, query): (usize, &Vec<f32>)| {
        let own = head / (shape.heads / shape.kv_heads);
        let scores = seen.iter().map(|token| scale * dot(query, &token.keys[own]));
        let weights = softmax(&scores.chain(sinks.map(|sinks| sinks[head])).collect::<Vec<_>>());
        let terms = seen.iter().zip(weights);
        terms.fold(vec![0.0; shape.value_dim()], |sum, (token, weight)| add_scaled(&sum, weight, &token.values[own]))
    };
    seen[seen.len() - 1].queries.iter().enumerate().flat_map(one_head).collect()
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
    let (count, dim) = (heads.value_heads, heads.key_dim);
    let unit = |index: usize| {
        let head = &qkv[index * dim..][..dim];
        add_scaled(&vec![0.0; dim], (dot(head, head) + 1e-6).sqrt().recip(), head)
    };
    let mut output = Vec::new();
    for (head, state) in states.iter_mut().enumerate() {
        let (query, key) = (unit(heads.key_head(head)), unit(heads.key_heads + heads.key_head(head)));
        let kept = (decay[head] * (gates[count + head] + decay[count + head]).exp().ln_1p()).exp();
        for (row, value) in state.chunks_mut(dim).zip(&qkv[2 * heads.key_heads * dim + head * heads.value_dim..]) {
            row.iter_mut().for_each(|element| *element *= kept);
            let updated = add_scaled(row, sigmoid(gates[head]) * (value - dot(row, &key)), &key);
            row.copy_from_slice(&updated);
            output.push(dot(row, &query) / (dim as f32).sqrt());
        }
    }
    output
}
