//! Reading several residual streams. [`handover`](super::handover) writes them.

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::Result;
use hotseat_backend_api::op::{GateByMatch, GateStreams, StreamLogits, WeighStreams};

use super::norm::Norm;
use super::rounded::{Light, Role};
use super::{Buffers, Executor, Rows};
use crate::kernels::{LightKernel, LightOp, STRETCH};

/// `Logits` of streams/logits.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(super) struct Logits {
    raw: Rows,
    affine_offset: u32,
    /// The logits of one token.
    count: u32,
}

impl From<StreamLogits> for Logits {
    fn from(logits: StreamLogits) -> Self {
        Self { raw: logits.raw.into(), affine_offset: logits.affine.offset as u32, count: logits.raw.width as u32 }
    }
}

/// `Params` of streams/gate.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct GateParams {
    streams: Rows,
    gates: Rows,
    output: Rows,
    width: u32,
}

/// `Params` of streams/weigh.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct WeighParams {
    norm: Norm,
    streams: Rows,
    logits: Logits,
    least_share: f32,
    output: Rows,
    width: u32,
}

/// `Params` of streams/gate_by_match.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct MatchParams {
    queries: Rows,
    keys: Rows,
    value: Rows,
    output: Rows,
    width: u32,
    stream_width: u32,
    least_match: f32,
}

impl Executor {
    pub(super) fn gate_streams(&mut self, op: &GateStreams, buffers: Buffers) -> Result<()> {
        let light = Light {
            kernel: LightKernel::new(LightOp::GateStreams { streams: op.count() }),
            reads: &[buffers.of(op.streams), buffers.of(op.gates)],
            writes: &[buffers.of(op.output)],
            params: GateParams {
                streams: op.streams.into(),
                gates: op.gates.into(),
                output: op.output.into(),
                width: op.output.width as u32,
            },
            result: buffers.bind(op.output),
            group_columns: STRETCH,
        };
        self.dispatch_light(&light, Some(Role::BlockInput))
    }

    pub(super) fn weigh_streams(&mut self, op: &WeighStreams, buffers: Buffers) -> Result<()> {
        let width = op.output.width;
        let light = Light {
            kernel: LightKernel::of_span(LightOp::WeighStreams { streams: op.count() }, width),
            reads: &[op.weight, op.streams, op.logits.raw, op.logits.affine].map(|view| buffers.of(view)),
            writes: &[buffers.of(op.output)],
            params: WeighParams {
                norm: Norm::new(op.weight, width, op.epsilon),
                streams: op.streams.into(),
                logits: op.logits.into(),
                least_share: op.floor,
                output: op.output.into(),
                width: width as u32,
            },
            result: buffers.bind(op.output),
            group_columns: width,
        };
        self.dispatch_light(&light, Some(Role::BlockInput))
    }

    pub(super) fn gate_by_match(&mut self, op: &GateByMatch, buffers: Buffers) -> Result<()> {
        let light = Light {
            kernel: LightKernel::of_span(LightOp::GateByMatch, op.value.width),
            reads: &[buffers.of(op.queries), buffers.of(op.keys), buffers.of(op.value)],
            writes: &[buffers.of(op.output)],
            params: MatchParams {
                queries: op.queries.into(),
                keys: op.keys.into(),
                value: op.value.into(),
                output: op.output.into(),
                width: op.output.width as u32,
                stream_width: op.value.width as u32,
                least_match: GateByMatch::LEAST_MATCH,
            },
            result: buffers.bind(op.output),
            group_columns: op.value.width,
        };
        // The result is normalised and added to the streams. No product reads it.
        self.dispatch_light(&light, None)
    }
}

#[test]
fn the_shaders_take_the_same_parameters() {
    use crate::tests::params::assert_shader_takes;

    let kernel = |op| crate::kernels::Kernel::Light(LightKernel::new(op));
    assert_shader_takes::<GateParams>(kernel(LightOp::GateStreams { streams: 4 }));
    assert_shader_takes::<WeighParams>(kernel(LightOp::WeighStreams { streams: 4 }));
    assert_shader_takes::<MatchParams>(kernel(LightOp::GateByMatch));
}
