//! The compact forms of KV cache, and sparse attention.

use std::ops::Range;

use hotseat_backend_api::op::{Attention, GROUP_TOKENS, KvCache, RopePairs, SparseAttention, State};
use hotseat_backend_api::{Backend, DType, Op};
use hotseat_backend_cpu::{CpuBackend, KernelLevel};

use super::{are_close, assert_steps_agree, cache, check_attention, in_steps, put, put_random, same_bits};

const POOL: usize = 4;

fn latent_stored_once(heads: usize, dtype: DType, context: usize) -> KvCache {
    let mut shape = cache(heads, 1, dtype, context);
    shape.head_dim = 96;
    shape.latent = Some(64);
    shape.values_in_keys = true;
    shape
}

#[test]
fn four_bit_caches_and_values_in_keys() {
    let level = KernelLevel::from_environment().unwrap();
    check_attention(level, cache(4, 2, DType::Q4_0, 270), false, &[57, 247]);
    for dtype in [DType::F16, DType::Q8_0, DType::Q4_0] {
        check_attention(level, latent_stored_once(5, dtype, 270), false, &[57, 247]);
    }
}

/// Takes a sequence through a whole cache. With a `budget`, the tokens that have so many pools attend sparsely, each to
/// pools of its own from all over the sequence.
fn walk(cpu: &mut CpuBackend, shape: KvCache, budget: Option<usize>, step: usize) -> Vec<f32> {
    let context = shape.context;
    let state = cpu.create_state(&State::KvCache(shape)).unwrap();
    let qkv = put_random(cpu, context, shape.qkv_width(), 1);
    let rotation = put_random(cpu, context, 8, 2);
    let output = put_random(cpu, context, shape.heads * shape.value_dim(), 3);
    let attention = |rows: Range<usize>| {
        let [qkv, rotation, output] = [qkv, rotation, output].map(|view| view.slice_rows(rows.clone()));
        Attention::new(qkv, rotation, RopePairs::Halves, state, rows.start, 0.1, output)
    };
    let dense_tokens = budget.map_or(context, |budget| budget * POOL - 1);
    let mut results = in_steps(cpu, 0..dense_tokens, step, |rows| Op::Attention(attention(rows)), output);

    if let Some(budget) = budget {
        let pools_of = |token: usize| (0..budget).map(move |nth| (nth * ((token + 1) / POOL) / budget) as f32);
        let chosen = put(cpu, context, &Vec::from_iter((0..context).flat_map(pools_of)));
        let sparse = |rows: Range<usize>| {
            Op::SparseAttention(SparseAttention::new(attention(rows.clone()), chosen.slice_rows(rows), POOL))
        };
        results.extend(in_steps(cpu, dense_tokens..context, step, sparse, output));
    }
    results
}

#[test]
fn a_ring_gives_the_bits_of_a_cache_that_keeps_everything() {
    let level = KernelLevel::from_environment().unwrap();
    for window in [3, 64, 150] {
        let mut whole = cache(2, 1, DType::F16, 600);
        whole.window = Some(window);
        let mut ring = whole;
        ring.ring = Some(KvCache::ring_for(window, GROUP_TOKENS));
        let alone = assert_steps_agree(level, &format!("{ring:?}"), |cpu, step| walk(cpu, ring, None, step));
        assert!(same_bits(&alone, &walk(&mut CpuBackend::new(1, level).unwrap(), whole, None, 1)), "{ring:?}");
    }
}

/// A budget of 64 pools fills a chunk, so only some tokens of a step reach into the next. Of 37 heads, a token's straddle
/// two tasks.
#[test]
fn sparse_attention() {
    let level = KernelLevel::from_environment().unwrap();
    for (mut shape, budget) in [
        (cache(6, 2, DType::F16, 300), 64),
        (cache(2, 1, DType::Q4_0, 140), 5),
        (latent_stored_once(37, DType::Q8_0, 110), 17),
    ] {
        shape.sparse = true;
        let alone = assert_steps_agree(level, &format!("{shape:?}"), |cpu, step| walk(cpu, shape, Some(budget), step));
        let as_prompt = walk(&mut CpuBackend::new(3, level).unwrap(), shape, Some(budget), shape.context);
        assert!(are_close(&alone, &as_prompt), "{shape:?}");

        // So the step in which a sequence outgrows its budget may use either operation for these tokens.
        let seeing_everything = ((budget + 1) * POOL - 1) * shape.heads * shape.value_dim();
        let dense = walk(&mut CpuBackend::new(1, level).unwrap(), shape, None, 1);
        assert!(same_bits(&alone[..seeing_everything], &dense[..seeing_everything]), "{shape:?}");
    }
}
