//! The operations that take a block's result, update the residual with it, and normalise that for the next block.

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::op::{NextNorm, NormAdd, WriteStreams};
use hotseat_backend_api::{Result, View};

use super::norm::Norm;
use super::rounded::{GROUP, Light, Role};
use super::streams::Logits;
use super::{Buffers, Executor, Rows};
use crate::kernels::{LightKernel, LightOp};

/// `Handover` of handover.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Handover {
    addend: Rows,
    extra: Rows,
    has_extra: u32,
    residual: Rows,
    stream_width: u32,
    output: Rows,
    has_next: u32,
}

/// `Params` of norm_add.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct NormAddParams {
    norm: Norm,
    handover: Handover,
    width: u32,
    result_weight_offset: u32,
    result_epsilon: f32,
    scale: f32,
}

/// `Params` of streams/write.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct WriteStreamsParams {
    norm: Norm,
    handover: Handover,
    width: u32,
    logits: Logits,
    /// Sinkhorn's, or 0 if each stream keeps to itself.
    iterations: u32,
    mixing_epsilon: f32,
}

/// The views that both operations have.
struct HandoverViews {
    addend: View,
    extra: Option<View>,
    residual: View,
    next: Option<NextNorm>,
}

impl HandoverViews {
    fn norm(&self) -> Norm {
        self.next.map_or(Norm::zeroed(), |next| Norm::new(next.weight, next.span, next.epsilon))
    }

    fn handover(&self) -> Handover {
        Handover {
            addend: self.addend.into(),
            extra: self.extra.map_or(Rows::zeroed(), Rows::from),
            has_extra: self.extra.is_some().into(),
            residual: self.residual.into(),
            stream_width: self.addend.width as u32,
            output: self.next.map_or(Rows::zeroed(), |next| next.output.into()),
            has_next: self.next.is_some().into(),
        }
    }
}

impl Executor {
    pub(super) fn norm_add(&mut self, op: &NormAdd, buffers: Buffers) -> Result<()> {
        let views = HandoverViews { addend: op.addend, extra: op.extra, residual: op.sum, next: op.next };
        let params = NormAddParams {
            norm: views.norm(),
            handover: views.handover(),
            width: op.sum.width as u32,
            result_weight_offset: op.weight.offset as u32,
            result_epsilon: op.epsilon,
            scale: op.scale,
        };
        self.hand_over(LightOp::NormAdd, &views, &[op.weight], params, buffers)
    }

    pub(super) fn write_streams(&mut self, op: &WriteStreams, buffers: Buffers) -> Result<()> {
        let views = HandoverViews { addend: op.addend, extra: op.extra, residual: op.streams, next: op.next };
        let params = WriteStreamsParams {
            norm: views.norm(),
            handover: views.handover(),
            width: op.streams.width as u32,
            logits: op.logits.into(),
            iterations: op.mixing.map_or(0, |mixing| mixing.iterations as u32),
            mixing_epsilon: op.mixing.map_or(0.0, |mixing| mixing.epsilon),
        };
        let light_op = LightOp::WriteStreams { streams: op.count() };
        self.hand_over(light_op, &views, &[op.logits.raw, op.logits.affine], params, buffers)
    }

    /// `own_inputs` are the one or two views that the kernel reads beside those of handover.wgsl.
    fn hand_over(
        &mut self,
        op: LightOp,
        views: &HandoverViews,
        own_inputs: &[View],
        params: impl Pod,
        buffers: Buffers,
    ) -> Result<()> {
        let HandoverViews { addend, extra, residual, next } = *views;
        // The shader binds a buffer even if it does not read it.
        let mut reads = [buffers.of(own_inputs[0]); 4];
        let optional_inputs = [next.map(|next| next.weight), extra];
        let inputs = optional_inputs.into_iter().chain(own_inputs.iter().copied().map(Some));
        for (bound, input) in reads.iter_mut().zip(inputs) {
            if let Some(view) = input {
                *bound = buffers.of(view);
            }
        }
        let unwritten = self.unwritten.clone();
        let output = next.map_or(&unwritten, |next| buffers.of(next.output));
        let light = Light {
            kernel: LightKernel::of_span(op, addend.width),
            reads: &reads[..optional_inputs.len() + own_inputs.len()],
            writes: &[buffers.of(addend), buffers.of(residual), output],
            params,
            result: buffers.bind(next.map_or(residual, |next| next.output)),
            group_columns: residual.width,
        };
        // Each stream is rounded by itself.
        let is_rounded = next.is_some() && addend.width.is_multiple_of(GROUP);
        self.dispatch_light(&light, is_rounded.then_some(Role::BlockInput))
    }
}

#[test]
fn the_shaders_take_the_same_parameters() {
    use crate::tests::params::assert_shader_takes;

    let kernel = |op| crate::kernels::Kernel::Light(LightKernel::of_span(op, 128));
    assert_shader_takes::<NormAddParams>(kernel(LightOp::NormAdd));
    assert_shader_takes::<WriteStreamsParams>(kernel(LightOp::WriteStreams { streams: 4 }));
}
