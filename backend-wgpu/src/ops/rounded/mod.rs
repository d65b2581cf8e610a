//! A product's input, rounded to 8 bits.
//!
//! With `int8`, quantised weights meet a rounded copy of the activations. To make it in a launch of its own would cost
//! a decode step more than the arithmetic does, so the norm or gate that writes the activations writes the copy too. The
//! copy then serves every product that reads those activations, until they may have changed.

mod contents;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::{DType, Result, View};

pub(super) use self::contents::Contents;
use self::contents::Made;
use super::{Bound, Executor, Rows};
use crate::dispatch::Dispatch;
use crate::kernels::{Kernel, LightKernel, LightOp, STRETCH};

/// The activations that share a scale.
pub(super) const GROUP: usize = 32;
/// `GROUP_WORDS` of rounding.wgsl.
const GROUP_WORDS: usize = 12;
/// The most buffers that a light kernel writes: an addend, a sum, its result, and the rounded copy.
const MOST_WRITTEN: usize = 4;

fn rounded_words(columns: usize) -> usize {
    columns / GROUP * GROUP_WORDS
}

/// A product's input, as its kernel reads it. The view's width stays the number of columns.
#[derive(Clone)]
pub(super) struct Operand {
    pub(super) buffer: wgpu::Buffer,
    pub(super) view: View,
    is_rounded: bool,
}

impl Operand {
    /// The 32-bit words that hold so many of its columns.
    pub(super) fn words(&self, columns: usize) -> usize {
        if self.is_rounded { rounded_words(columns) } else { columns }
    }

    pub(super) fn of_head(&self, head: usize, cols: usize) -> Self {
        let mut view = self.view;
        view.offset += head * self.words(cols);
        view.width = cols;
        Self { buffer: self.buffer.clone(), view, is_rounded: self.is_rounded }
    }

    pub(super) fn slice_rows(&self, rows: Range<usize>) -> Self {
        Self { buffer: self.buffer.clone(), view: self.view.slice_rows(rows), is_rounded: self.is_rounded }
    }
}

/// Which of the two copies. A block's input is read by its router, its shared expert and its routed experts, so it has
/// to outlast what those round in between.
#[derive(Clone, Copy)]
pub(super) enum Role {
    BlockInput,
    Inner,
}

impl Role {
    pub(super) const COUNT: usize = 2;
}

/// One launch of a light kernel.
pub(super) struct Light<'a, Params> {
    pub(super) kernel: LightKernel,
    pub(super) reads: &'a [&'a wgpu::Buffer],
    pub(super) writes: &'a [&'a wgpu::Buffer],
    pub(super) params: Params,
    /// What it produces, and so what it can round.
    pub(super) result: Bound<'a>,
    /// The columns of the result that one workgroup takes.
    pub(super) group_columns: usize,
}

impl<Params> Light<'_, Params> {
    fn dispatch(&self) -> Dispatch<'_, Params> {
        let View { rows, width, .. } = self.result.view;
        Dispatch {
            kernel: Kernel::Light(self.kernel),
            reads: self.reads,
            writes: self.writes,
            params: &self.params,
            groups: [width.div_ceil(self.group_columns), rows, 1],
        }
    }
}

/// `Params` of quantise.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct QuantiseParams {
    input: Rows,
    width: u32,
}

impl Executor {
    /// Launches a light kernel. If its result has a role, and a product could read it as integers, it is also rounded.
    pub(super) fn dispatch_light(&mut self, light: &Light<impl Pod>, role: Option<Role>) -> Result<()> {
        let has_whole_groups =
            light.result.view.width.is_multiple_of(GROUP) && light.group_columns.is_multiple_of(GROUP);
        match role {
            Some(role) if has_whole_groups && self.recorder.gpu.features.int8 => {
                self.dispatch_and_round(light, role).map(drop)
            }
            _ => self.dispatch_struct(&light.dispatch()),
        }
    }

    /// The input as weights of this type need it. If that takes a launch, the copy is kept in the given role.
    pub(super) fn operand(&mut self, dtype: DType, input: Bound, role: Role) -> Result<Operand> {
        if !self.recorder.gpu.features.packs(dtype) {
            return Ok(Operand { buffer: input.buffer.clone(), view: input.view, is_rounded: false });
        }
        if let Some(copy) = self.rounded.find(input, self.recorder.epoch()) {
            return Ok(copy);
        }
        let quantise = Light {
            kernel: LightKernel::new(LightOp::Quantise),
            reads: &[input.buffer],
            writes: &[],
            params: QuantiseParams { input: input.view.into(), width: input.view.width as u32 },
            result: input,
            group_columns: STRETCH,
        };
        self.dispatch_and_round(&quantise, role)
    }

    /// Makes room in one of the copies for so many rows of so many columns.
    pub(super) fn reserve_rounded(&mut self, role: Role, rows: usize, columns: usize) -> Result<wgpu::Buffer> {
        let mut storage = self.rounded_storage[role as usize].take();
        let buffer = self.scratch(&mut storage, rows * rounded_words(columns))?.clone();
        self.rounded_storage[role as usize] = storage;
        Ok(buffer)
    }

    fn dispatch_and_round(&mut self, light: &Light<impl Pod>, role: Role) -> Result<Operand> {
        let Bound { buffer, view } = light.result;
        let rounded = self.reserve_rounded(role, view.rows, view.width)?;
        // The copy is bound after all else that the kernel writes.
        let mut writes = [&rounded; MOST_WRITTEN];
        writes[..light.writes.len()].copy_from_slice(light.writes);
        let writes = &writes[..=light.writes.len()];

        let kernel = Kernel::Light(light.kernel.rounding());
        self.dispatch_struct(&Dispatch { kernel, writes, ..light.dispatch() })?;

        let mut rows = View::new(view.buffer, view.rows, view.width);
        rows.stride = rounded_words(view.width);
        let copy = Operand { buffer: rounded, view: rows, is_rounded: true };
        let made = Made { copy: copy.clone(), source: buffer.clone(), source_view: view, epoch: self.recorder.epoch() };
        self.rounded.remember(role, made);
        Ok(copy)
    }
}

#[test]
fn the_shader_takes_the_same_parameters() {
    let kernel = Kernel::Light(LightKernel::new(LightOp::Quantise).rounding());
    crate::tests::params::assert_shader_takes::<QuantiseParams>(kernel);
}
