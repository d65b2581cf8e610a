//! Gated activation functions.

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::Result;
use hotseat_backend_api::op::{self, Activation};

use super::rounded::{Light, Role};
use super::{Bound, Executor, Rows};
use crate::kernels::{LightKernel, LightOp, STRETCH};

/// `Gating` of gating.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(super) struct Gating {
    slope: f32,
    limit: f32,
    shift: f32,
    times_gate: u32,
    cubic: f32,
}

impl From<Activation> for Gating {
    fn from(activation: Activation) -> Self {
        let op::Gating { slope, limit, shift, times_gate, cubic, .. } = activation.into();
        Self { slope, limit, shift, times_gate: times_gate.into(), cubic }
    }
}

/// `Params` of gate.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct GateParams {
    gate: Rows,
    /// 1 if each column has its own gate, and 0 if one serves for all.
    gate_step: u32,
    up: Rows,
    overall: Rows,
    has_overall: u32,
    output: Rows,
    width: u32,
    gating: Gating,
}

pub(super) struct GateViews<'a> {
    pub(super) gate: Bound<'a>,
    pub(super) up: Bound<'a>,
    /// One column, whose sigmoid scales the whole row.
    pub(super) overall: Option<Bound<'a>>,
    pub(super) output: Bound<'a>,
}

impl Executor {
    /// With a `role`, the result is also rounded for a product.
    pub(super) fn gate(&mut self, activation: Activation, views: GateViews, role: Option<Role>) -> Result<()> {
        let GateViews { gate, up, output, .. } = views;
        // The shader binds a buffer even if it does not read it.
        let overall = views.overall.unwrap_or(gate);
        let light = Light {
            kernel: LightKernel::new(LightOp::Gate),
            reads: &[gate.buffer, up.buffer, overall.buffer],
            writes: &[output.buffer],
            params: GateParams {
                gate: gate.view.into(),
                gate_step: (gate.view.width > 1).into(),
                up: up.view.into(),
                overall: overall.view.into(),
                has_overall: views.overall.is_some().into(),
                output: output.view.into(),
                width: output.view.width as u32,
                gating: activation.into(),
            },
            result: output,
            group_columns: STRETCH,
        };
        self.dispatch_light(&light, role)
    }
}

#[test]
fn the_shader_takes_the_same_parameters() {
    let kernel = crate::kernels::Kernel::Light(LightKernel::new(LightOp::Gate));
    crate::tests::params::assert_shader_takes::<GateParams>(kernel);
}
