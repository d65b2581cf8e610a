//! The norm, alone and joined with the operation before or after it.

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::op::{AddNorm, GatedNorm, RmsNorm};
use hotseat_backend_api::{Result, View};

use super::gate::Gating;
use super::rounded::{Light, Role};
use super::{Buffers, Executor, Rows};
use crate::kernels::{LightKernel, LightOp};

/// `Norm` of norm.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(super) struct Norm {
    weight_offset: u32,
    span: u32,
    epsilon: f32,
}

impl Norm {
    pub(super) fn new(weight: View, span: usize, epsilon: f32) -> Self {
        Self { weight_offset: weight.offset as u32, span: span as u32, epsilon }
    }
}

/// `Params` of rms_norm.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct RmsNormParams {
    norm: Norm,
    input: Rows,
    output: Rows,
    width: u32,
}

/// `Params` of add_norm.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct AddNormParams {
    norm: Norm,
    addend: Rows,
    sum: Rows,
    output: Rows,
    width: u32,
}

/// `Params` of gated_norm.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct GatedNormParams {
    norm: Norm,
    input: Rows,
    gate: Rows,
    output: Rows,
    width: u32,
    gating: Gating,
}

impl Executor {
    pub(super) fn rms_norm(&mut self, op: &RmsNorm, buffers: Buffers) -> Result<()> {
        let is_in_place = op.input == op.output;
        let light_op = if is_in_place { LightOp::RmsNormInPlace } else { LightOp::RmsNorm };
        // One buffer cannot be bound both ways, so in place the input's binding is a stand-in.
        let input = if is_in_place { op.weight } else { op.input };
        let light = Light {
            kernel: LightKernel::of_span(light_op, op.span),
            reads: &[buffers.of(op.weight), buffers.of(input)],
            writes: &[buffers.of(op.output)],
            params: RmsNormParams {
                norm: Norm::new(op.weight, op.span, op.epsilon),
                input: op.input.into(),
                output: op.output.into(),
                width: op.output.width as u32,
            },
            result: buffers.bind(op.output),
            group_columns: op.span,
        };
        // What is normalised in place is mostly queries and keys, which no product reads.
        self.dispatch_light(&light, if is_in_place { None } else { Some(Role::BlockInput) })
    }

    pub(super) fn add_norm(&mut self, op: &AddNorm, buffers: Buffers) -> Result<()> {
        let width = op.output.width;
        let light = Light {
            kernel: LightKernel::of_span(LightOp::AddNorm, width),
            reads: &[buffers.of(op.weight), buffers.of(op.addend)],
            writes: &[buffers.of(op.sum), buffers.of(op.output)],
            params: AddNormParams {
                norm: Norm::new(op.weight, width, op.epsilon),
                addend: op.addend.into(),
                sum: op.sum.into(),
                output: op.output.into(),
                width: width as u32,
            },
            result: buffers.bind(op.output),
            group_columns: width,
        };
        self.dispatch_light(&light, Some(Role::BlockInput))
    }

    pub(super) fn gated_norm(&mut self, op: &GatedNorm, buffers: Buffers) -> Result<()> {
        let light = Light {
            kernel: LightKernel::of_span(LightOp::GatedNorm, op.span),
            reads: &[buffers.of(op.weight), buffers.of(op.input), buffers.of(op.gate)],
            writes: &[buffers.of(op.output)],
            params: GatedNormParams {
                norm: Norm::new(op.weight, op.span, op.epsilon),
                input: op.input.into(),
                gate: op.gate.into(),
                output: op.output.into(),
                width: op.output.width as u32,
                gating: op.activation.into(),
            },
            result: buffers.bind(op.output),
            group_columns: op.span,
        };
        self.dispatch_light(&light, Some(Role::Inner))
    }
}

#[test]
fn the_shaders_take_the_same_parameters() {
    use crate::tests::params::assert_shader_takes;

    let kernel = |op| crate::kernels::Kernel::Light(LightKernel::of_span(op, 128));
    assert_shader_takes::<RmsNormParams>(kernel(LightOp::RmsNorm));
    assert_shader_takes::<AddNormParams>(kernel(LightOp::AddNorm));
    assert_shader_takes::<GatedNormParams>(kernel(LightOp::GatedNorm));
}
