//! Operations that treat each token by itself.

use hotseat_backend_api::Result;
use hotseat_backend_api::op::{Gather, Route, SigmoidRouting, SoftCap};

use super::{Executor, LIGHT_BAND};
use crate::pool::{Bands, GridMut};

/// The columns in one task, where a single row is long enough to share among threads.
const STRIP_COLUMNS: usize = 16 << 10;

/// Normalises each `span` columns of one row, in place.
pub(crate) fn rms_norm(row: &mut [f32], weight: &[f32], span: usize, epsilon: f32) {
    for (values, weight) in row.chunks_exact_mut(span).zip(weight.chunks_exact(span)) {
        let scale = (sum_of_squares(values) / span as f32 + epsilon).sqrt().recip();
        values.iter_mut().zip(weight).for_each(|(value, weight)| *value *= scale * weight);
    }
}

/// A vocabulary's worth of values is enough to share among threads, even for one token.
pub(crate) fn soft_cap(executor: &mut Executor, op: &SoftCap, values: GridMut<f32>) -> Result<()> {
    let kernels = executor.kernels;
    executor.pool.for_each_cell(values, Bands::Every(LIGHT_BAND), STRIP_COLUMNS, |mut cell, _| {
        for row in cell.rows.clone() {
            kernels.soft_cap(cell.row(row), op.cap);
        }
    })
}

/// `input` is the whole of its buffer. A row may be a recurrent state of megabytes.
pub(crate) fn gather(
    executor: &mut Executor,
    op: &Gather,
    input: &[f32],
    numbers: &[f32],
    output: GridMut<f32>,
) -> Result<()> {
    executor.pool.for_each_cell(output, Bands::Every(LIGHT_BAND), STRIP_COLUMNS, |mut cell, _| {
        let columns = cell.columns.clone();
        for row in cell.rows.clone() {
            let names_a_row = (0.0..op.input.rows as f32).contains(&numbers[row]);
            if names_a_row {
                let source = &input[op.input.row(numbers[row] as usize)];
                cell.row(row).copy_from_slice(&source[columns.clone()]);
            }
        }
    })
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a_chunks, a_rest) = a.as_chunks::<16>();
    let (b_chunks, b_rest) = b.as_chunks::<16>();
    let mut lanes = [0.0; 16];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        (0..16).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
    }
    lanes.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

pub(super) fn sum_of_squares(values: &[f32]) -> f32 {
    dot(values, values)
}

pub(super) fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

/// `eˣ`, but zero where slow subnormals would follow.
pub(super) fn faded(x: f32) -> f32 {
    if x < -40.0 { 0.0 } else { x.exp() }
}

/// Routes one token.
pub(crate) fn route(op: &Route, logits: &[f32], bias: &[f32], routing: &mut [f32]) {
    let (ids, weights) = routing.split_at_mut(routing.len() / 2);
    let total = if let Some(how) = &op.sigmoid {
        keep_best(choice_scores(how, logits, bias).into_iter().enumerate(), ids, weights);
        let mut chosen: Vec<usize> = ids.iter().map(|&id| id as usize).collect();
        chosen.sort_unstable();
        keep_best(chosen.into_iter().map(|id| (id, logits[id])), ids, weights);
        weights.iter_mut().for_each(|weight| *weight = sigmoid(*weight));
        if op.normalise { weights.iter().sum::<f32>() + 1e-20 } else { 1.0 }
    } else {
        keep_best(logits.iter().copied().enumerate(), ids, weights);
        let largest = weights[0];
        weights.iter_mut().for_each(|weight| *weight = (*weight - largest).exp());
        if op.normalise { weights.iter().sum() } else { logits.iter().map(|logit| (logit - largest).exp()).sum() }
    };
    weights.iter_mut().for_each(|weight| *weight /= total);
}

/// What experts are chosen by, which is minus infinity in the groups that are dropped.
fn choice_scores(how: &SigmoidRouting, logits: &[f32], bias: &[f32]) -> Vec<f32> {
    let mut scores: Vec<f32> = logits.iter().zip(bias).map(|(&logit, bias)| sigmoid(logit) + bias).collect();
    if how.kept_groups < how.groups {
        let best_two = |group: &[f32]| {
            let mut best = [0.0; 2];
            keep_best(group.iter().copied().enumerate(), &mut [0.0; 2], &mut best);
            best[0] + best[1]
        };
        let (size, mut kept) = (scores.len() / how.groups, vec![0.0; how.kept_groups]);
        keep_best(scores.chunks(size).map(best_two).enumerate(), &mut kept, &mut vec![0.0; how.kept_groups]);
        let dropped = scores.chunks_mut(size).enumerate().filter(|(group, _)| !kept.contains(&(*group as f32)));
        dropped.for_each(|(_, scores)| scores.fill(f32::NEG_INFINITY));
    }
    scores
}

/// An insertion sort into a few places, the earlier candidate first on a tie. Few get past the first comparison.
fn keep_best(candidates: impl Iterator<Item = (usize, f32)>, ids: &mut [f32], scores: &mut [f32]) {
    let places = ids.len();
    for (nth, (id, score)) in candidates.enumerate() {
        let mut place = nth.min(places);
        while place > 0 && score > scores[place - 1] {
            if place < places {
                (ids[place], scores[place]) = (ids[place - 1], scores[place - 1]);
            }
            place -= 1;
        }
        if place < places {
            (ids[place], scores[place]) = (id as f32, score);
        }
    }
}
