//! The launches of the operations around a block, and what they leave of the rounded copies.

use hotseat_backend_api::op::{
    GateByMatch, GateStreams, Matmul, NextNorm, NormAdd, RmsNorm, Sinkhorn, SoftCap, StreamLogits, WeighStreams,
    WriteStreams,
};

use super::*;

const WIDTH: usize = 64;
const STREAMS: usize = 4;
const EPSILON: f32 = 1e-6;

fn logits(backend: &mut WgpuBackend, count: usize) -> Result<StreamLogits> {
    Ok(StreamLogits::new(waves(backend, 1, count)?, waves(backend, 1, 2 * count)?))
}

#[test]
fn each_takes_one_launch_and_leaves_a_product_nothing_to_round() -> Result<()> {
    on_every_device(|backend| {
        let shares = logits(backend, STREAMS)?;
        let shares_and_mix = logits(backend, STREAMS + STREAMS * STREAMS)?;
        let mut row = |width| waves(backend, 1, width);
        let streams = row(STREAMS * WIDTH)?;
        let normed_streams = row(streams.width)?;
        let input = row(WIDTH)?;
        let weight = row(WIDTH)?;

        let mut norm_add = NormAdd::new(row(WIDTH)?, weight, EPSILON, row(WIDTH)?);
        norm_add.extra = Some(row(WIDTH)?);
        norm_add.next = Some(NextNorm::new(weight, WIDTH, EPSILON, input));
        let mut write = WriteStreams::new(norm_add.addend, shares_and_mix, Some(Sinkhorn::new(20, EPSILON)), streams);
        write.extra = norm_add.extra;
        write.next = Some(NextNorm::new(row(streams.width)?, WIDTH, EPSILON, normed_streams));
        let output = row(8)?;
        for (op, result) in [
            (Op::NormAdd(norm_add), input),
            (Op::WriteStreams(write), normed_streams),
            (Op::GateStreams(GateStreams::new(streams, normed_streams, input)), input),
            (Op::WeighStreams(WeighStreams::new(streams, shares, 0.0, weight, EPSILON, input)), input),
        ] {
            let weights = matrix(backend, DType::Q8_0, 8, result.width)?;
            assert_eq!(launches_of(backend, &[op, Op::Matmul(Matmul::new(result, &weights, output))])?, 2, "{op:?}");
        }
        let gate = Op::GateByMatch(GateByMatch::new(streams, streams, input, normed_streams));
        assert_eq!(launches_of(backend, &[gate, Op::SoftCap(SoftCap::new(output, 30.0))])?, 2);
        Ok(())
    })
}

#[test]
fn a_product_does_not_read_the_rounded_copy_of_a_cleared_addend() -> Result<()> {
    on_every_device(|backend| {
        let shares = logits(backend, 1)?;
        let input = waves(backend, 1, WIDTH)?;
        let addend = waves(backend, 1, WIDTH)?;
        let sum = waves(backend, 1, WIDTH)?;
        let output = waves(backend, 1, 8)?;
        let weights = matrix(backend, DType::Q8_0, 8, WIDTH)?;
        let rounding = Op::RmsNorm(RmsNorm::new(input, input, addend, WIDTH, EPSILON));
        for clearing in [
            Op::NormAdd(NormAdd::new(addend, input, EPSILON, sum)),
            Op::WriteStreams(WriteStreams::new(addend, shares, None, sum)),
        ] {
            launches_of(backend, &[rounding, clearing, Op::Matmul(Matmul::new(addend, &weights, output))])?;
            assert_eq!(read(backend, output)?, [0.0; 8], "{clearing:?}");
        }
        Ok(())
    })
}
