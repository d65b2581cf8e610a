//! The checks of the kernels for residual streams, and of other light ones that few models use.

use hotseat_backend_api::op::{self, HeadRope, NextNorm, RopePairs, Sinkhorn, StreamLogits};
use hotseat_backend_api::{Op, Result};

use super::Rig;

const TOKENS: usize = 3;
/// More than a block has threads.
const WIDTH: usize = 300;
const EPSILON: f32 = 1e-5;

impl Rig<'_> {
    fn logits(&mut self, count: usize) -> Result<StreamLogits> {
        Ok(StreamLogits::new(self.random(TOKENS, count)?, self.whole_numbers(1, 2 * count)?))
    }

    fn next_norm(&mut self, width: usize, span: usize) -> Result<NextNorm> {
        Ok(NextNorm::new(self.random(1, width)?, span, EPSILON, self.random(TOKENS, width)?))
    }

    pub(super) fn norm_add(&mut self) -> Result<()> {
        let sum = self.random(TOKENS, WIDTH)?;
        let next = self.next_norm(WIDTH, WIDTH)?;
        let mut op = op::NormAdd::new(self.random(TOKENS, WIDTH)?, self.random(1, WIDTH)?, EPSILON, sum);
        self.run(Op::NormAdd(op), sum)?;
        // The addend now holds zeros, if it was cleared.
        op.extra = Some(self.random(TOKENS, WIDTH)?);
        op.scale = 0.6;
        op.next = Some(next);
        self.run(Op::NormAdd(op), sum)?;
        self.keep(next.output)
    }

    pub(super) fn soft_cap(&mut self) -> Result<()> {
        let values = self.random(TOKENS, WIDTH)?;
        self.run(Op::SoftCap(op::SoftCap::new(values, 0.3)), values)
    }

    pub(super) fn hadamard(&mut self) -> Result<()> {
        let input = self.random(TOKENS, 320)?;
        let output = self.random(TOKENS, 320)?;
        let rotation = self.random(TOKENS, 48)?;
        for pairs in [RopePairs::Halves, RopePairs::Adjacent] {
            let rope = HeadRope::new(rotation, pairs, 32, 4, 64);
            self.run(Op::Hadamard(op::Hadamard::new(input, Some(rope), output)), output)?;
        }
        Ok(())
    }

    pub(super) fn streams(&mut self, count: usize) -> Result<()> {
        let streams = self.random(TOKENS, count * WIDTH)?;
        let others = self.random(TOKENS, count * WIDTH)?;
        let one = self.random(TOKENS, WIDTH)?;
        let weight = self.random(1, WIDTH)?;
        let shares = self.logits(count)?;

        self.run(Op::GateStreams(op::GateStreams::new(streams, others, one)), one)?;
        self.run(Op::WeighStreams(op::WeighStreams::new(streams, shares, 0.05, weight, EPSILON, one)), one)?;
        let gated = self.random(TOKENS, count * WIDTH)?;
        self.run(Op::GateByMatch(op::GateByMatch::new(streams, others, one, gated)), gated)?;

        let next = self.next_norm(count * WIDTH, WIDTH)?;
        let mut unmixed = op::WriteStreams::new(one, shares, None, streams);
        unmixed.next = Some(next);
        self.run(Op::WriteStreams(unmixed), streams)?;
        self.keep(next.output)?;

        // The addend now holds zeros, if it was cleared.
        let next = self.next_norm(count * WIDTH, count * WIDTH)?;
        let logits = self.logits(count + count * count)?;
        let mut mixed = op::WriteStreams::new(one, logits, Some(Sinkhorn::new(3, 0.01)), streams);
        mixed.extra = Some(self.random(TOKENS, WIDTH)?);
        mixed.next = Some(next);
        self.run(Op::WriteStreams(mixed), streams)?;
        self.keep(next.output)
    }
}
