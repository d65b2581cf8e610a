//! The real sizes of Qwen3.8-Flash-Next, GLM-5.3-Flash and Gemma 4. A launch's limits are on each dimension by itself,
//! so wide rows come few at a time, and a whole micro-batch has narrow ones.

use hotseat_backend_api::op::{
    ChannelDeltaRule, Convolve, Experts, GateStreams, Matmul, NextNorm, Sinkhorn, StreamLogits, WriteStreams,
};
use hotseat_backend_api::{DType, ExpertStore, Matrix};

use super::*;

const MICRO_BATCH: usize = 4096;

fn wave(at: usize) -> f32 {
    (at as f32).sin()
}

#[test]
fn the_most_streams_and_iterations_and_a_whole_micro_batch_reach_every_column() -> Result<()> {
    on_every_device(|backend| {
        for (rows, count, width, iterations) in
            [(2, 4, 4096, 20), (MICRO_BATCH, 4, 32, 2), (1, 8, 4096, Sinkhorn::MOST_ITERATIONS)]
        {
            let logits = count + count * count;
            // Each share is 1, and a mix leaves equal streams as they are.
            let raw = put(backend, rows, logits, |at| if at % logits < count { 0.0 } else { wave(at) })?;
            let affine = put(backend, 1, 2 * logits, |at| f32::from(at < logits))?;
            let addend = put(backend, rows, width, |_| 1.0)?;
            let streams = put(backend, rows, count * width, |_| 2.0)?;
            let weight = put(backend, 1, streams.width, |_| 5.0)?;
            let normed = put(backend, rows, streams.width, |_| 0.0)?;
            let gates = put(backend, rows, streams.width, |_| 0.0)?;
            let mixing = Some(Sinkhorn::new(iterations, 1e-7));
            let mut write = WriteStreams::new(addend, StreamLogits::new(raw, affine), mixing, streams);
            write.next = Some(NextNorm::new(weight, streams.width, 0.0, normed));
            backend.enqueue(&Op::WriteStreams(write))?;
            backend.enqueue(&Op::GateStreams(GateStreams::new(normed, gates, addend)))?;
            assert_near(&read(backend, streams)?, |_| 3.0, 1e-4);
            assert_near(&read(backend, addend)?, |_| 2.5, 1e-4);
        }
        Ok(())
    })
}

#[test]
fn products_take_the_longest_the_shortest_and_the_most_rows() -> Result<()> {
    on_every_device(|backend| {
        let narrow = [320, 704, 2112, 160].map(|cols| (DType::Q8_0, 72, cols));
        let few_rows = [(DType::F32, 24, 16_384), (DType::Q8_0, 24, 16_384), (DType::Q8_0, 4, 10_240)];
        let vocabulary = (DType::Q8_0, 262_144, 32);
        for (dtype, rows, cols) in narrow.into_iter().chain(few_rows).chain([vocabulary]) {
            let matrix = Matrix::random(dtype, rows, cols, 0)?;
            let sums: Vec<f32> = matrix.to_f32().chunks(cols).map(|row| row.iter().sum()).collect();
            let ids = [backend.load_matrix(&matrix)?];
            for tokens in [1, 5] {
                let input = put(backend, tokens, cols, |_| 1.0)?;
                let output = View::new(backend.create_buffer(tokens * rows)?, tokens, rows);
                backend.enqueue(&Op::Matmul(Matmul::new(input, &ids, output)))?;
                // Matrix units round each weight to a half.
                assert_near(&read(backend, output)?, |at| sums[at % rows], 3e-3);
            }
        }
        Ok(())
    })
}

#[test]
fn each_of_hundreds_of_experts_is_routed_to_and_run() -> Result<()> {
    on_every_device(|backend| {
        for (experts, top_k, by_sigmoid) in [(512, 10, false), (288, 8, true)] {
            // Token t prefers expert t, and then those that follow it.
            let distance = |at: usize| (at % experts + experts - at / experts) % experts;
            let logits = put(backend, experts, experts, |at| -(distance(at) as f32) * 1e-5)?;
            let bias = put(backend, 1, experts, |_| 0.0)?;
            let routing = put(backend, experts, 2 * top_k, |_| 0.0)?;
            let route = Route::new(logits, routing, true);
            backend.enqueue(&Op::Route(if by_sigmoid { route.by_sigmoid(bias, 1, 1) } else { route }))?;

            // The experts differ only in their last factor, which is one more than their number.
            let matrix = Matrix::random(DType::F32, 8, 8, 0)?;
            let factors = (1..=experts).map(|factor| [1.0, 1.0, factor as f32]).collect();
            let store =
                ExpertStore::new(vec![std::array::from_fn(|_| matrix.clone()); experts])?.with_scales(factors)?;
            let pool = backend.load_experts(&store)?;
            let input = put(backend, experts, 8, |at| wave(at % 8))?;
            let output = put(backend, experts, 8, |_| 0.0)?;
            backend.enqueue(&Op::Experts(Experts::new(pool, store.shape(), input, routing, output, 1.0)))?;

            let factor_of = |token: usize| (token..token + top_k).map(|id| id % experts + 1).sum::<usize>() as f32;
            let results = read(backend, output)?;
            let ratios: Vec<f32> = results.chunks(8).map(|row| row[0] / results[0]).collect();
            assert_near(&ratios, |token| factor_of(token) / factor_of(0), 1e-2);
        }
        Ok(())
    })
}

#[test]
fn a_convolution_takes_the_widest_rows_and_a_whole_micro_batch() -> Result<()> {
    on_every_device(|backend| {
        for (tokens, width, taps) in [(3, 24_576, 4), (MICRO_BATCH, 8, 10)] {
            let input = put(backend, tokens, width, |_| 1.0)?;
            let weight = put(backend, 1, taps * width, |_| 0.25)?;
            let state = put(backend, 1, (taps - 1) * width, |_| 0.0)?;
            let output = put(backend, tokens, width, |_| 0.0)?;
            backend.enqueue(&Op::Convolve(Convolve::new(input, weight, state, true, output)))?;
            let silu = |x: f32| x / (1.0 + (-x).exp());
            assert_near(&read(backend, output)?, |at| silu(0.25 * taps.min(at / width + 1) as f32), 1e-5);
        }
        Ok(())
    })
}

/// Nothing is written, so the state only fades, and a query along one channel reads what is left of that.
#[test]
fn the_longest_key_fades_by_channel_through_more_tokens_than_a_launch_takes() -> Result<()> {
    on_every_device(|backend| {
        let tokens = 300;
        let heads = DeltaHeads::new(1, 1, 256, 8);
        let qkv = put(backend, tokens, heads.qkv_width(), |at| f32::from(at % heads.qkv_width() == 255))?;
        let write_gates = put(backend, tokens, 1, |_| 0.0)?;
        let forget_gates = put(backend, tokens, 256, |_| 0.0)?;
        let decay = put(backend, 1, 1 + 256, |at| f32::from(at == 0))?;
        let state = put(backend, 1, heads.state_floats(), |_| 16.0)?;
        let output = put(backend, tokens, 8, |_| 0.0)?;
        let rule = DeltaRule::new(heads, [qkv, write_gates, decay], state, false, output);
        backend.enqueue(&Op::ChannelDeltaRule(ChannelDeltaRule::new(rule, forget_gates, -0.01)))?;
        assert_near(&read(backend, output)?, |at| (-0.005 * (at / 8 + 1) as f32).exp(), 1e-3);
        Ok(())
    })
}
