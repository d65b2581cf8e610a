//! The operations, written for clarity alone.

use crate::Matrix;
use crate::op::{KvCache, RopePairs};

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
    matrix.to_f32().chunks(matrix.cols()).map(|row| dot(row, input)).collect()
}

pub(super) fn gate(gate: &[f32], up: &[f32]) -> Vec<f32> {
    gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
}

pub(super) fn expert([gate_weights, up, down]: &[Matrix; 3], input: &[f32]) -> Vec<f32> {
    matvec(down, &gate(&matvec(gate_weights, input), &matvec(up, input)))
}

fn softmax(logits: &[f32]) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = logits.iter().map(|logit| (logit - largest).exp()).sum();
    logits.iter().map(|logit| (logit - largest).exp() / total).collect()
}

pub(super) fn route(logits: &[f32], top_k: usize, normalise: bool) -> Vec<f32> {
    let probabilities = softmax(logits);
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    ids.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    ids.truncate(top_k);
    let total = if normalise { ids.iter().map(|&id| probabilities[id]).sum() } else { 1.0 };
    ids.iter().map(|&id| id as f32).chain(ids.iter().map(|&id| probabilities[id] / total)).collect()
}

/// Rotates the queries and keys of one token.
pub(super) fn rope(shape: &KvCache, qkv: &[f32], rotation: &[f32], pairs: RopePairs) -> Vec<f32> {
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    let mut rotated = qkv.to_vec();
    for head in rotated.chunks_mut(shape.head_dim).take(shape.heads + shape.kv_heads) {
        for (pair, (cos, sin)) in cosines.iter().zip(sines).enumerate() {
            let (a, b) = if pairs == RopePairs::Halves { (pair, pair + sines.len()) } else { (2 * pair, 2 * pair + 1) };
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
    rotated
}

/// The last of the rotated tokens attends to them all.
pub(super) fn attend(shape: &KvCache, tokens: &[Vec<f32>], scale: f32) -> Vec<f32> {
    let head_of = |token: usize, head: usize| &tokens[token][head * shape.head_dim..][..shape.head_dim];
    let one_head = |head: usize| {
        let key = shape.heads + head / (shape.heads / shape.kv_heads);
        let scores: Vec<f32> =
            (0..tokens.len()).map(|t| scale * dot(head_of(tokens.len() - 1, head), head_of(t, key))).collect();
        let weights = softmax(&scores).into_iter().enumerate();
        weights.fold(vec![0.0; shape.head_dim], |sum, (t, weight)| {
            add_scaled(&sum, weight, head_of(t, key + shape.kv_heads))
        })
    };
    (0..shape.heads).flat_map(one_head).collect()
}
