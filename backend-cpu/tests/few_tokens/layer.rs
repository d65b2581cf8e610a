//! The operations around a block that only some families have, and the delta rule that fades channel by channel.

use std::ops::Range;

use hotseat_backend_api::op::{
    Activation, ChannelDeltaRule, DeltaHeads, DeltaRule, Gate, GateByMatch, GateStreams, NextNorm, NormAdd, Sinkhorn,
    SoftCap, StreamLogits, WeighStreams, WriteStreams,
};
use hotseat_backend_api::{Backend, Op};
use hotseat_backend_cpu::{CpuBackend, KernelLevel};

use super::{assert_steps_agree, in_steps, put, put_random};

const TOKENS: usize = 19;

#[test]
fn channel_decay() {
    let heads = DeltaHeads::new(2, 4, 24, 40);
    let channels = heads.value_heads * heads.key_dim;
    for level in KernelLevel::available() {
        assert_steps_agree(level, "channel decay", |cpu, step| {
            let qkv = put_random(cpu, TOKENS, heads.qkv_width(), 1);
            let write_gates = put_random(cpu, TOKENS, heads.value_heads, 2);
            let forget_gates = put_random(cpu, TOKENS, channels, 3);
            let decay = put(cpu, 1, &[vec![0.5, 1.0, 2.0, 9.0], super::floats(channels, 4)].concat());
            let state = put_random(cpu, 1, heads.state_floats(), 5);
            let output = put_random(cpu, TOKENS, heads.value_heads * heads.value_dim, 6);
            let op_for = |rows: Range<usize>| {
                let [qkv, write_gates, forget_gates, output] =
                    [qkv, write_gates, forget_gates, output].map(|view| view.slice_rows(rows.clone()));
                let rule = DeltaRule::new(heads, [qkv, write_gates, decay], state, rows.start == 0, output);
                Op::ChannelDeltaRule(ChannelDeltaRule::new(rule, forget_gates, -5.0))
            };
            in_steps(cpu, 0..TOKENS, step, op_for, output)
        });
    }
}

/// A chain in which each operation reads what the one before it wrote. No row is a whole number of vectors.
fn chain(cpu: &mut CpuBackend, step: usize) -> Vec<f32> {
    const STREAMS: usize = 3;
    const WIDTH: usize = 301;
    const LOGITS: usize = STREAMS + STREAMS * STREAMS;
    let [streams, normed, matched] = [1, 2, 3].map(|seed| put_random(cpu, TOKENS, STREAMS * WIDTH, seed));
    let [gated, weighed, result, sum] = [4, 5, 6, 7].map(|seed| put_random(cpu, TOKENS, WIDTH, seed));
    let raw = put_random(cpu, TOKENS, LOGITS, 8);
    let affine = put_random(cpu, 1, 2 * LOGITS, 9);
    let weights = put_random(cpu, 1, STREAMS * WIDTH, 10);
    let weight = weights.slice_columns(0..WIDTH);
    for first in (0..TOKENS).step_by(step) {
        let [streams, normed, matched, gated, weighed, result, sum, raw] =
            [streams, normed, matched, gated, weighed, result, sum, raw]
                .map(|view| view.slice_rows(first..TOKENS.min(first + step)));
        let mut write =
            WriteStreams::new(result, StreamLogits::new(raw, affine), Some(Sinkhorn::new(20, 1e-6)), streams);
        write.next = Some(NextNorm::new(weights, WIDTH, 1e-6, normed));
        let logits = StreamLogits::new(raw.slice_columns(0..STREAMS), affine.slice_columns(0..2 * STREAMS));
        for op in [
            Op::WriteStreams(write),
            Op::GateStreams(GateStreams::new(streams, normed, gated)),
            Op::GateByMatch(GateByMatch::new(streams, normed, gated, matched)),
            Op::WeighStreams(WeighStreams::new(matched, logits, 0.01, weight, 1e-6, weighed)),
            Op::Gate(Gate::new(weighed, gated, Activation::Gelu, result)),
            Op::NormAdd(NormAdd::new(result, weight, 1e-6, sum)),
            Op::SoftCap(SoftCap::new(sum, 3.0)),
        ] {
            cpu.enqueue(&op).unwrap();
        }
    }
    let mut results = Vec::new();
    cpu.read(&[streams, sum], &mut results).unwrap();
    results
}

#[test]
fn streams_and_light_operations() {
    for level in KernelLevel::available() {
        assert_steps_agree(level, "the chain", chain);
    }
}
