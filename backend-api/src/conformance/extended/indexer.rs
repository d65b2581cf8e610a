//! The indexer: its keys, and its choice.

use rand::Rng;

use super::light::EPSILON;
use crate::Op;
use crate::conformance::cases::{FLOAT, map_rows};
use crate::conformance::reference::{self, dot};
use crate::conformance::{Outcome, Rig, Rows};
use crate::op::{ChoosePools, PoolKeys, Pooling, RopePairs};

fn mean_key(inputs: &[Vec<f32>], norm: &[f32], rotation: &[f32]) -> Vec<f32> {
    let share = 1.0 / inputs.len() as f32;
    let mean = inputs.iter().fold(vec![0.0; norm.len()], |sum, key| reference::add_scaled(&sum, share, key));
    reference::rope(&reference::rms_norm(&mean, norm, norm.len(), EPSILON), rotation, RopePairs::Halves)
}

fn gated_key(inputs: &[Vec<f32>], norm: &[f32], biases: &[f32]) -> Vec<f32> {
    let dim = norm.len() / 2;
    let layer_norm = |input: &Vec<f32>| {
        let mean = input[..dim].iter().sum::<f32>() / dim as f32;
        let centred: Vec<f32> = input[..dim].iter().map(|value| value - mean).collect();
        reference::add_scaled(&reference::rms_norm(&centred, &norm[..dim], dim, EPSILON), 1.0, &norm[dim..])
    };
    let keys: Rows = inputs.iter().map(layer_norm).collect();
    let pooled = |at: usize| {
        let gates: Vec<f32> =
            (0..inputs.len()).map(|token| inputs[token][dim + at] + biases[token * dim + at]).collect();
        dot(&reference::softmax(&gates), &keys.iter().map(|key| key[at]).collect::<Vec<_>>())
    };
    (0..dim).map(pooled).collect()
}

pub(super) fn pool_keys(rig: &mut Rig) -> Outcome {
    const ROTATED: usize = 16;
    for (pool, dim, is_gated) in [(4, 128, false), (4, 128, true), (16, 40, true), (1, 256, false), (2, 24, false)] {
        let width = if is_gated { 2 * dim } else { dim };
        let (norm, norm_view) = rig.put_random(1, width)?;
        let (biases, biases_view) = rig.put_random(1, pool * dim)?;
        let (_, state) = rig.put_random(1, pool * width)?;
        let (mut want, keys) = rig.put_random(90 / pool, dim)?;
        let mut history = Rows::new();
        // The last two steps are those of a new sequence.
        for (position, tokens) in [(0, 1), (1, 1), (2, 1), (3, 1), (4, 2), (6, 71), (77, 2), (79, 6), (0, 3), (3, 14)] {
            let (input, input_view) = rig.put_random(tokens, width)?;
            let (rotations, rotation) = rig.put_random(tokens, ROTATED)?;
            history.splice(position.., input);
            for last in (position..history.len()).filter(|last| (last + 1) % pool == 0) {
                let inputs = &history[last + 1 - pool..=last];
                want[last / pool] = if is_gated {
                    gated_key(inputs, &norm[0], &biases[0])
                } else {
                    mean_key(inputs, &norm[0], &rotations[last - position])
                };
            }
            let pooling = if is_gated { Pooling::Gated { biases: biases_view } } else { Pooling::Mean { rotation } };
            let case = format!("pooling {pool} keys of {dim}, gated: {is_gated}, at {position}");
            rig.offer(
                &case,
                Op::PoolKeys(PoolKeys::new(input_view, pooling, norm_view, EPSILON, position, state, keys)),
            )?;
            rig.compare(&case, keys, &want, FLOAT)?;
        }
    }
    Ok(())
}

/// Small whole numbers, whose sums are exact in any order and often tie. So there is only one right choice.
fn whole_numbers(rig: &mut Rig, rows: usize, width: usize) -> Rows {
    (0..rows).map(|_| (0..width).map(|_| rig.rng.random_range(-2..=2_i8).into()).collect()).collect()
}

pub(super) fn choose_pools(rig: &mut Rig) -> Outcome {
    for (heads, dim, pool, budget, position, tokens, is_weighted) in [
        (4, 128, 4, 512, 10_000, 1, false),
        (32, 128, 4, 100, 1200, 3, true),
        (1, 8, 4, 40, 159, 70, false),
        (3, 40, 1, 5, 4, 9, true),
        (1, 16, 16, 300, 6000, 2, true),
    ] {
        // The rows beyond the complete pools hold numbers too, and must not be chosen.
        let keys = whole_numbers(rig, (position + tokens) / pool + 5, dim);
        let queries = whole_numbers(rig, tokens, heads * dim);
        let rotations = whole_numbers(rig, tokens, if is_weighted { 0 } else { 8 });
        let weights = if is_weighted { whole_numbers(rig, tokens, heads) } else { vec![vec![1.0; heads]; tokens] };
        let (_, output) = rig.put_random(tokens, budget)?;
        let mut op = ChoosePools::new(rig.put(&queries)?, rig.put(&keys)?, pool, position, output);
        if is_weighted {
            op.head_weights = Some(rig.put(&weights)?);
        } else {
            op.rotation = Some(rig.put(&rotations)?);
        }

        let want = map_rows(&queries, |token, row| {
            let rotate = |query| reference::rope(query, &rotations[token], RopePairs::Halves);
            let rotated: Rows = row.chunks(dim).map(rotate).collect();
            let score = |key: &Vec<f32>| {
                let matches: Vec<f32> = rotated.iter().map(|query| dot(query, key).max(0.0)).collect();
                // Adding zero turns −0 into 0.
                dot(&weights[token], &matches) + 0.0
            };
            let scores: Vec<f32> = keys[..op.candidates(token)].iter().map(score).collect();
            let mut best = reference::descending(0..scores.len(), |at| scores[at], budget);
            best.sort_unstable();
            best.into_iter().map(|at| at as f32).collect()
        });
        let case = format!("choosing {budget} pools of {pool} with {heads} heads, at {position}");
        rig.offer(&case, Op::ChoosePools(op))?;
        rig.compare(&case, output, &want, 0.0)?;
    }
    Ok(())
}
