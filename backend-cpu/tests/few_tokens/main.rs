//! Operations give a token the same bits alone as with up to seven others, on any number of threads.

mod caches;
mod indexer;
mod layer;

use std::ops::Range;

use hotseat_backend_api::op::{Attention, Convolve, DeltaHeads, DeltaRule, GROUP_TOKENS, KvCache, RopePairs, State};
use hotseat_backend_api::{Backend, DType, Matrix, Op, View};
use hotseat_backend_cpu::{CpuBackend, KernelLevel};

const THREADS: [usize; 3] = [1, 3, 16];

/// Values between about −2 and 2.
fn floats(count: usize, seed: u64) -> Vec<f32> {
    let values = Matrix::random(DType::F32, count.div_ceil(8), 8, seed).unwrap().to_f32();
    values[..count].iter().map(|value| 3.0 * value).collect()
}

fn put(cpu: &mut CpuBackend, rows: usize, values: &[f32]) -> View {
    let view = View::new(cpu.create_buffer(values.len()).unwrap(), rows, values.len() / rows);
    cpu.write(view, values).unwrap();
    view
}

fn put_random(cpu: &mut CpuBackend, rows: usize, width: usize, seed: u64) -> View {
    put(cpu, rows, &floats(rows * width, seed))
}

/// Runs the operations that `op_for` gives for `tokens`, `step` at a time, and returns their rows of `output`.
fn in_steps(
    cpu: &mut CpuBackend,
    tokens: Range<usize>,
    step: usize,
    op_for: impl Fn(Range<usize>) -> Op<'static>,
    output: View,
) -> Vec<f32> {
    let output = output.slice_rows(tokens.clone());
    // Otherwise an earlier run's results could pass for this one's.
    cpu.write(output, &vec![f32::NAN; output.floats()]).unwrap();
    for first in tokens.clone().step_by(step) {
        cpu.enqueue(&op_for(first..tokens.end.min(first + step))).unwrap();
    }
    let mut results = Vec::new();
    cpu.read(&[output], &mut results).unwrap();
    results
}

fn same_bits(got: &[f32], want: &[f32]) -> bool {
    got.iter().map(|value| value.to_bits()).eq(want.iter().map(|value| value.to_bits()))
}

fn are_close(got: &[f32], want: &[f32]) -> bool {
    got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-4)
}

/// Requires the same bits of `run` on any threads and with any number of tokens in a step, and returns them.
fn assert_steps_agree(level: KernelLevel, case: &str, run: impl Fn(&mut CpuBackend, usize) -> Vec<f32>) -> Vec<f32> {
    let alone = run(&mut CpuBackend::new(1, level).unwrap(), 1);
    assert!(alone.iter().all(|value| value.is_finite()), "{level}, {case}");
    for threads in THREADS {
        let cpu = &mut CpuBackend::new(threads, level).unwrap();
        for step in 1..=GROUP_TOKENS {
            assert!(same_bits(&run(cpu, step), &alone), "{level}, {case}, {threads} threads, steps of {step}");
        }
    }
    alone
}

/// Checks 17 tokens from each of `starts`, which ascend.
fn check_attention(level: KernelLevel, shape: KvCache, has_sinks: bool, starts: &[usize]) {
    const TOKENS: usize = 17;
    let context = shape.context;
    // For each start, what one thread gives token by token.
    let mut alone = Vec::new();
    for threads in THREADS {
        let cpu = &mut CpuBackend::new(threads, level).unwrap();
        let state = cpu.create_state(&State::KvCache(shape)).unwrap();
        let qkv = put_random(cpu, context, shape.qkv_width(), 1);
        let rotation = put_random(cpu, context, 8, 2);
        let sinks = has_sinks.then(|| put_random(cpu, 1, shape.heads, 3));
        let output = put_random(cpu, context, shape.heads * shape.value_dim(), 4);
        let op_for = |rows: Range<usize>| {
            let [qkv, rotation, output] = [qkv, rotation, output].map(|view| view.slice_rows(rows.clone()));
            let mut op = Attention::new(qkv, rotation, RopePairs::Halves, state, rows.start, 0.4, output);
            op.sinks = sinks;
            Op::Attention(op)
        };

        let as_prompt = in_steps(cpu, 0..context, context, op_for, output);
        for (nth, &start) in starts.iter().enumerate() {
            for step in 1..=GROUP_TOKENS {
                let case = format!("{level}, {threads} threads, {shape:?}, steps of {step} from {start}");
                let got = in_steps(cpu, start..start + TOKENS, step, op_for, output);
                if alone.len() == nth {
                    assert!(are_close(&got, &as_prompt[start * output.width..]), "{case}");
                    alone.push(got);
                } else {
                    assert!(same_bits(&got, &alone[nth]), "{case}");
                }
            }
        }
    }
}

fn cache(heads: usize, kv_heads: usize, dtype: DType, context: usize) -> KvCache {
    let mut shape = KvCache::new(heads, kv_heads, 32, context);
    shape.key_type = dtype;
    shape.value_type = dtype;
    shape
}

#[test]
fn attention_across_the_edges_of_blocks_and_chunks() {
    for level in KernelLevel::available() {
        for dtype in [DType::F16, DType::F32, DType::Q8_0] {
            check_attention(level, cache(4, 2, dtype, 530), dtype == DType::F16, &[0, 57, 247, 505]);
        }
    }
}

#[test]
fn attention_in_a_deep_context() {
    check_attention(KernelLevel::from_environment().unwrap(), cache(2, 1, DType::F16, 4110), true, &[1785, 2041, 4089]);
}

#[test]
fn attention_whose_window_leaves_a_chunk_within_a_step() {
    for window in [3, 600] {
        let mut shape = cache(2, 1, DType::F16, 1400);
        shape.window = Some(window);
        check_attention(KernelLevel::from_environment().unwrap(), shape, true, &[249, 600 + 247, 600 + 761]);
    }
}

/// A token's heads then straddle two tasks, and the tasks' results are too many for one thread to join.
#[test]
fn latent_attention_with_many_heads() {
    let mut shape = cache(75, 1, DType::F16, 530);
    shape.head_dim = 72;
    shape.latent = Some(64);
    check_attention(KernelLevel::from_environment().unwrap(), shape, false, &[505]);
}

const RECURRENT_TOKENS: usize = 40;

/// The results of a convolution and of the delta rule after it, and then their states.
fn delta_net(level: KernelLevel, threads: usize, step: usize) -> Vec<f32> {
    const TAPS: usize = 4;
    let heads = DeltaHeads::new(2, 4, 24, 40);
    let width = heads.qkv_width();
    let cpu = &mut CpuBackend::new(threads, level).unwrap();
    let input = put_random(cpu, RECURRENT_TOKENS, width, 1);
    let weight = put_random(cpu, 1, TAPS * width, 2);
    let earlier = put_random(cpu, 1, (TAPS - 1) * width, 3);
    let qkv = put_random(cpu, RECURRENT_TOKENS, width, 4);
    let convolve = |rows: Range<usize>| {
        let input = input.slice_rows(rows.clone());
        Op::Convolve(Convolve::new(input, weight, earlier, rows.start == 0, qkv.slice_rows(rows)))
    };
    let convolved = in_steps(cpu, 0..RECURRENT_TOKENS, step, convolve, qkv);

    let gates = put_random(cpu, RECURRENT_TOKENS, 2 * heads.value_heads, 5);
    let decay = put(cpu, 1, &[-0.01, -0.3, -2.0, -90.0, 0.5, -0.5, 1.0, 0.0]);
    let state = put_random(cpu, 1, heads.state_floats(), 6);
    let output = put_random(cpu, RECURRENT_TOKENS, heads.value_heads * heads.value_dim, 7);
    let delta_rule = |rows: Range<usize>| {
        let [qkv, gates, output] = [qkv, gates, output].map(|view| view.slice_rows(rows.clone()));
        Op::DeltaRule(DeltaRule::new(heads, [qkv, gates, decay], state, rows.start == 0, output))
    };
    let results = in_steps(cpu, 0..RECURRENT_TOKENS, step, delta_rule, output);

    let mut states = Vec::new();
    cpu.read(&[earlier, state], &mut states).unwrap();
    [convolved, results, states].concat()
}

#[test]
fn the_delta_net() {
    for level in KernelLevel::available() {
        let alone = delta_net(level, 1, 1);
        assert!(are_close(&alone, &delta_net(level, 1, RECURRENT_TOKENS)), "{level}, as a prompt");
        for threads in THREADS {
            for step in 1..=GROUP_TOKENS {
                assert!(
                    same_bits(&delta_net(level, threads, step), &alone),
                    "{level}, {threads} threads, steps of {step}"
                );
            }
        }
    }
}
