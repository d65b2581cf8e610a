//! Adding rows, capping them and moving them.

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::op::{Add, Gather, ScatterAdd, SoftCap};
use hotseat_backend_api::{Result, View};

use super::rounded::Light;
use super::{Buffers, Executor, Rows};
use crate::dispatch::Dispatch;
use crate::kernels::{Kernel, LightKernel, LightOp, STRETCH};

/// The columns that one workgroup takes.
const COLUMNS: usize = 128;

/// `Params` of add.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct AddParams {
    input: Rows,
    output: Rows,
    width: u32,
}

/// `Params` of soft_cap.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct SoftCapParams {
    values: Rows,
    width: u32,
    cap: f32,
}

/// `Params` of pick.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct PickParams {
    input: Rows,
    output: Rows,
    numbers_offset: u32,
    /// The rows that a number may name.
    all_rows: u32,
    width: u32,
}

/// A [`Gather`] or a [`ScatterAdd`].
struct Pick {
    kernel: Kernel,
    input: View,
    numbers: View,
    output: View,
    all_rows: usize,
}

impl Executor {
    pub(super) fn add(&mut self, op: &Add, buffers: Buffers) -> Result<()> {
        let input = Rows { offset: op.input.offset as u32, stride: op.input_stride() as u32 };
        self.dispatch_struct(&Dispatch {
            kernel: Kernel::Add,
            reads: &[buffers.of(op.input)],
            writes: &[buffers.of(op.output)],
            params: &AddParams { input, output: op.output.into(), width: op.output.width as u32 },
            groups: [op.output.width.div_ceil(COLUMNS), op.output.rows, 1],
        })
    }

    pub(super) fn soft_cap(&mut self, op: &SoftCap, buffers: Buffers) -> Result<()> {
        let light = Light {
            kernel: LightKernel::new(LightOp::SoftCap),
            reads: &[],
            writes: &[buffers.of(op.values)],
            params: SoftCapParams { values: op.values.into(), width: op.values.width as u32, cap: op.cap },
            result: buffers.bind(op.values),
            group_columns: STRETCH,
        };
        // What is capped is logits, which no product reads.
        self.dispatch_light(&light, None)
    }

    pub(super) fn gather(&mut self, op: &Gather, buffers: Buffers) -> Result<()> {
        let Gather { input, rows, output, .. } = *op;
        self.pick(Pick { kernel: Kernel::Gather, input, numbers: rows, output, all_rows: input.rows }, buffers)
    }

    pub(super) fn scatter_add(&mut self, op: &ScatterAdd, buffers: Buffers) -> Result<()> {
        let ScatterAdd { input, rows, output, .. } = *op;
        self.pick(Pick { kernel: Kernel::ScatterAdd, input, numbers: rows, output, all_rows: output.rows }, buffers)
    }

    fn pick(&mut self, Pick { kernel, input, numbers, output, all_rows }: Pick, buffers: Buffers) -> Result<()> {
        self.dispatch_struct(&Dispatch {
            kernel,
            reads: &[buffers.of(input), buffers.of(numbers)],
            writes: &[buffers.of(output)],
            params: &PickParams {
                input: input.into(),
                output: output.into(),
                numbers_offset: numbers.offset as u32,
                all_rows: all_rows as u32,
                width: output.width as u32,
            },
            groups: [output.width.div_ceil(COLUMNS), numbers.width, 1],
        })
    }
}

#[test]
fn the_shaders_take_the_same_parameters() {
    use crate::tests::params::assert_shader_takes;

    assert_shader_takes::<AddParams>(Kernel::Add);
    assert_shader_takes::<SoftCapParams>(Kernel::Light(LightKernel::new(LightOp::SoftCap)));
    assert_shader_takes::<PickParams>(Kernel::Gather);
}
