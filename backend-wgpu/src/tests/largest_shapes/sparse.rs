//! The indexer and sparse attention with a real budget, and at the end of the longest context.

use hotseat_backend_api::op::{ChoosePools, PoolKeys, Pooling, SparseAttention};

use super::*;

const CONTEXT: usize = 1 << 20;
const POOL: usize = 4;
const BUDGET: usize = 512;

/// Small whole numbers, so that every score is exact and many tie.
fn whole_number(at: usize) -> f32 {
    (at.wrapping_mul(2_654_435_761) % 1009 % 7) as f32 - 3.0
}

/// What a stable sort chooses, for an operation with head weights and no rope.
fn best_pools(backend: &mut dyn Backend, op: &ChoosePools) -> Result<Vec<f32>> {
    let dim = op.keys.width;
    let keys = read(backend, op.keys.slice_rows(0..op.candidates(op.output.rows - 1)))?;
    let queries = read(backend, op.queries)?;
    let weights = read(backend, op.head_weights.unwrap())?;
    let mut chosen = Vec::new();
    for (token, (queries, weights)) in queries.chunks(op.queries.width).zip(weights.chunks(op.heads())).enumerate() {
        let mut pools_by_score = std::collections::BTreeMap::<i32, Vec<usize>>::new();
        for pool in 0..op.candidates(token) {
            let mut score = 0.0;
            for head in 0..op.heads() {
                let matched: f32 = (0..dim).map(|at| queries[head * dim + at] * keys[pool * dim + at]).sum();
                score += weights[head] * matched.max(0.0);
            }
            pools_by_score.entry(score as i32).or_default().push(pool);
        }
        let mut best: Vec<usize> = pools_by_score.into_values().rev().flatten().take(op.output.width).collect();
        best.sort_unstable();
        chosen.extend(best.into_iter().map(|pool| pool as f32));
    }
    Ok(chosen)
}

#[test]
fn pools_are_chosen_exactly_at_any_depth_and_a_deeper_step_allocates_nothing() -> Result<()> {
    let plugin = WgpuPlugin::default();
    for device in conformance::devices_or_skip(&plugin) {
        let backend = &mut plugin.open_backend(&device, Ok)?;
        let keys = put(backend, CONTEXT / POOL, 8, whole_number)?;
        let mut scratch_allocations = 0;
        for (heads, position, tokens, most_work) in [
            (1, POOL * BUDGET, 1, usize::MAX),
            // Two rounds of heads, and scores in several launches for each token.
            (37, 3000, 2, 100_000),
            // The last heat is empty for the first token, and has fewer pools than the budget for the last.
            (1, POOL * 3 * 8192 - 1, 6, usize::MAX),
            // The scratch buffer holds three such tokens.
            (1, CONTEXT - 4, 4, usize::MAX),
        ] {
            let queries = put(backend, tokens, heads * 8, |at| whole_number(at + 5))?;
            let mut op = ChoosePools::new(queries, keys, POOL, position, put(backend, tokens, BUDGET, |_| -1.0)?);
            op.head_weights = Some(put(backend, tokens, heads, |at| [1.0, -1.0, 2.0][at % 3])?);
            backend.executor.recorder.set_most_work(most_work);
            let before = backend.usage().allocations;
            backend.enqueue(&Op::ChoosePools(op))?;
            scratch_allocations += backend.usage().allocations - before;
            assert!(read(backend, op.output)? == best_pools(backend, &op)?, "{op:?}");
        }
        assert_eq!(scratch_allocations, 1);
    }
    Ok(())
}

#[test]
fn scores_that_are_not_finite_still_choose_complete_pools_in_order() -> Result<()> {
    on_every_device(|backend| {
        let odd_numbers = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1.0];
        let keys = put(backend, 700, 8, |at| odd_numbers[at / 8 % 5])?;
        let queries = put(backend, 5, 8, |_| 1.0)?;
        let mut op = ChoosePools::new(queries, keys, POOL, POOL * 600, put(backend, 5, BUDGET, |_| -1.0)?);
        op.head_weights = Some(put(backend, 5, 1, |token| odd_numbers[token])?);
        backend.enqueue(&Op::ChoosePools(op))?;
        for (token, pools) in read(backend, op.output)?.chunks(BUDGET).enumerate() {
            assert!(pools.is_sorted_by(|a, b| a < b), "{pools:?}");
            assert!(pools[0] >= 0.0 && pools[BUDGET - 1] < op.candidates(token) as f32, "{pools:?}");
        }
        Ok(())
    })
}

#[test]
fn a_micro_batch_makes_the_last_keys_of_the_longest_context() -> Result<()> {
    on_every_device(|backend| {
        let tokens = 4096;
        let keys = View::new(backend.create_buffer(CONTEXT / POOL * 8)?, CONTEXT / POOL, 8);
        let input = put(backend, tokens, 8, |_| 3.0)?;
        let rotation = put(backend, tokens, 2, |at| f32::from(at % 2 == 0))?;
        let norm = put(backend, 1, 8, |_| 2.0)?;
        let state = put(backend, 1, POOL * 8, |_| 0.0)?;
        let op = PoolKeys::new(input, Pooling::Mean { rotation }, norm, 0.0, CONTEXT - tokens, state, keys);
        backend.enqueue(&Op::PoolKeys(op))?;
        assert_near(&read(backend, keys.slice_rows(op.completed()))?, |_| 2.0, 1e-5);
        Ok(())
    })
}

/// All scores are equal, so a result is the share of ones among the values that its token sees.
#[test]
fn sparse_attention_sees_its_whole_budget_with_real_heads_and_at_the_longest_context() -> Result<()> {
    on_every_device(|backend| {
        let mut latent = KvCache::new(64, 1, 512, 4096);
        latent.latent = Some(512);
        latent.values_in_keys = true;
        for mut shape in [KvCache::new(24, 2, 256, 4096), latent, KvCache::new(2, 1, 8, CONTEXT)] {
            shape.sparse = true;
            let state = backend.create_state(&State::KvCache(shape))?;
            // The tokens start a pool, and the last one starts another. Every token chooses the last pool that it can.
            let tokens = POOL + 1;
            let qkv = put(backend, tokens, shape.qkv_width(), |_| 1.0)?;
            let output = put(backend, tokens, shape.heads * shape.value_dim(), |_| 0.0)?;
            let pool_at = |nth: usize| if nth + 1 == BUDGET { f32::MAX } else { nth as f32 };
            let chosen = put(backend, tokens, BUDGET, |at| pool_at(at % BUDGET))?;
            let position = shape.context - 2 * POOL;
            let attention =
                Attention::new(qkv, qkv.slice_columns(0..0), RopePairs::Halves, state, position, 0.0, output);
            let op = SparseAttention::new(attention, chosen, POOL);
            backend.enqueue(&Op::SparseAttention(op))?;
            let share_of = |token: usize| (token + 1) as f32 / op.seen(token) as f32;
            assert_near(&read(backend, output)?, |at| share_of(at / output.width), 1e-6);
        }
        Ok(())
    })
}
