//! Operations that treat each token by itself.

use hotseat_backend_api::op::{RmsNorm, Route};

/// Normalises one row in place.
pub(crate) fn rms_norm(op: &RmsNorm, weight: &[f32], row: &mut [f32]) {
    for (span, weight) in row.chunks_exact_mut(op.span).zip(weight.chunks_exact(op.span)) {
        let scale = (sum_of_squares(span) / op.span as f32 + op.epsilon).sqrt().recip();
        span.iter_mut().zip(weight).for_each(|(value, weight)| *value *= scale * weight);
    }
}

fn sum_of_squares(values: &[f32]) -> f32 {
    let (chunks, rest) = values.as_chunks::<16>();
    let mut lanes = [0.0; 16];
    for chunk in chunks {
        (0..16).for_each(|lane| lanes[lane] += chunk[lane] * chunk[lane]);
    }
    lanes.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>()
}

/// Routes one token.
pub(crate) fn route(op: &Route, logits: &[f32], routing: &mut [f32]) {
    let (ids, weights) = routing.split_at_mut(routing.len() / 2);
    // An insertion sort into the k places, which for now hold logits. Few experts get past the first comparison.
    let top_k = ids.len();
    for (id, &logit) in logits.iter().enumerate() {
        let mut place = id.min(top_k);
        while place > 0 && logit > weights[place - 1] {
            if place < top_k {
                (ids[place], weights[place]) = (ids[place - 1], weights[place - 1]);
            }
            place -= 1;
        }
        if place < top_k {
            (ids[place], weights[place]) = (id as f32, logit);
        }
    }
    let largest = weights[0];
    let total: f32 = if op.normalise { &*weights } else { logits }.iter().map(|logit| (logit - largest).exp()).sum();
    weights.iter_mut().for_each(|weight| *weight = (*weight - largest).exp() / total);
}
