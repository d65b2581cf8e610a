//! The indexer's keys, and its choice.

use std::ops::Range;

use hotseat_backend_api::op::{ChoosePools, PoolKeys, Pooling};
use hotseat_backend_api::{Backend, Op};
use hotseat_backend_cpu::{CpuBackend, KernelLevel};

use super::{assert_steps_agree, in_steps, put, put_random};

const POOL: usize = 4;
const DIM: usize = 48;

#[test]
fn the_keys_of_pools() {
    const TOKENS: usize = 43;
    for level in KernelLevel::available() {
        for width in [DIM, 2 * DIM] {
            assert_steps_agree(level, &format!("inputs of {width}"), |cpu, step| {
                let input = put_random(cpu, TOKENS, width, 1);
                let norm = put_random(cpu, 1, width, 2);
                let rotation = put_random(cpu, TOKENS, 8, 3);
                let biases = put_random(cpu, 1, POOL * DIM, 4);
                let state = put_random(cpu, 1, POOL * width, 5);
                let keys = put_random(cpu, TOKENS / POOL, DIM, 6);
                for first in (0..TOKENS).step_by(step) {
                    let rows = first..TOKENS.min(first + step);
                    let mean = Pooling::Mean { rotation: rotation.slice_rows(rows.clone()) };
                    let pooling = if width == DIM { mean } else { Pooling::Gated { biases } };
                    let op = PoolKeys::new(input.slice_rows(rows), pooling, norm, 1e-6, first, state, keys);
                    cpu.enqueue(&Op::PoolKeys(op)).unwrap();
                }
                let mut results = Vec::new();
                cpu.read(&[keys], &mut results).unwrap();
                results
            });
        }
    }
}

/// The keys are alike but for their last few bits, so that the choice shows any difference in rounding.
#[test]
fn the_choice_of_pools() {
    const TOKENS: usize = 17;
    const POSITION: usize = 512 * POOL - 9;
    const HEADS: usize = 5;
    let pools = (POSITION + TOKENS) / POOL;
    let noise = super::floats(pools * DIM, 1);
    let alike = Vec::from_iter(noise.iter().enumerate().map(|(at, noise)| ((at % DIM) as f32).sin() + 1e-7 * noise));
    for level in KernelLevel::available() {
        assert_steps_agree(level, "choosing", |cpu, step| {
            let keys = put(cpu, pools, &alike);
            let queries = put_random(cpu, TOKENS, HEADS * DIM, 2);
            let rotation = put_random(cpu, TOKENS, 8, 3);
            let weights = put_random(cpu, TOKENS, HEADS, 4);
            let output = put_random(cpu, TOKENS, 100, 5);
            let op_for = |rows: Range<usize>| {
                let [queries, rotation, weights, output] =
                    [queries, rotation, weights, output].map(|view| view.slice_rows(rows.clone()));
                let mut op = ChoosePools::new(queries, keys, POOL, POSITION + rows.start, output);
                op.rotation = Some(rotation);
                op.head_weights = Some(weights);
                Op::ChoosePools(op)
            };
            in_steps(cpu, 0..TOKENS, step, op_for, output)
        });
    }
}

/// The tokens' scores are too many to hold at once. They rise with the pool for even tokens and fall for odd ones,
/// except that every third token's query is not a number.
#[test]
fn a_prompt_deep_in_a_context_is_chosen_for_in_batches() {
    const TOKENS: usize = 40;
    const POSITION: usize = 1 << 17;
    const BUDGET: usize = 64;
    let cpu = &mut CpuBackend::new(3, KernelLevel::from_environment().unwrap()).unwrap();
    let pools = POSITION + TOKENS;
    let keys = put(cpu, pools, &Vec::from_iter((0..pools).flat_map(|pool| [pool as f32; 8])));
    let query = |token: usize| [if token % 3 == 2 { f32::NAN } else { 1.0 }; 8];
    let queries = put(cpu, TOKENS, &Vec::from_iter((0..TOKENS).flat_map(query)));
    let mut op = ChoosePools::new(queries, keys, 1, POSITION, put_random(cpu, TOKENS, BUDGET, 1));
    op.head_weights = Some(put(cpu, TOKENS, &[1.0, -1.0].repeat(TOKENS / 2)));

    let chosen = in_steps(cpu, 0..TOKENS, TOKENS, |_| Op::ChoosePools(op), op.output);
    for (token, chosen) in chosen.chunks(BUDGET).enumerate() {
        let rises = token % 2 == 0 && token % 3 != 2;
        let first = if rises { op.candidates(token) - BUDGET } else { 0 };
        assert_eq!(chosen, Vec::from_iter((first..first + BUDGET).map(|pool| pool as f32)), "token {token}");
    }
}
