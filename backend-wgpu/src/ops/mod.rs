//! The operations: which kernels each launches, and with what.

pub(crate) mod attention;
mod choose_pools;
pub(crate) mod experts;
mod gate;
mod hadamard;
mod handover;
mod norm;
mod pool_keys;
pub(crate) mod product;
mod recurrent;
mod rounded;
mod route;
mod rowwise;
pub(crate) mod run;
mod streams;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::{IdTable, Result, View};

use self::rounded::{Contents, Role};
use crate::codebooks;
use crate::dispatch::{Dispatch, Pipelines};
use crate::gpu::Storage;
use crate::recorder::Recorder;

/// Workgroups that a dispatch may have in one dimension.
pub(crate) const MAX_GROUPS: usize = 65_535;
pub(crate) const SMALLER_BATCH: &str = "use a smaller micro-batch (-ub)";
/// The least words in the scratch buffer that attention and the indexer share. They are part of the 6 MiB that a memory
/// plan keeps for a back end's own use.
const LEAST_SHARED_SCRATCH: usize = 1 << 20;

/// `0..whole` in pieces of at most `most`.
fn cut(whole: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..whole).step_by(most).map(move |first| first..whole.min(first + most))
}

/// A view with its buffer.
#[derive(Clone, Copy)]
pub(crate) struct Bound<'a> {
    pub(crate) buffer: &'a wgpu::Buffer,
    pub(crate) view: View,
}

impl<'a> Bound<'a> {
    fn with(self, view: View) -> Bound<'a> {
        Self { view, ..self }
    }
}

/// The back end's buffers, for views that have been checked against them.
#[derive(Clone, Copy)]
struct Buffers<'a>(&'a IdTable<Storage>);

impl<'a> Buffers<'a> {
    fn of(self, view: View) -> &'a wgpu::Buffer {
        &self.0[view.buffer.0]
    }

    fn bind(self, view: View) -> Bound<'a> {
        Bound { buffer: self.of(view), view }
    }
}

/// `Rows` of rows.wgsl: where a view lies in its buffer, in floats.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Rows {
    offset: u32,
    stride: u32,
}

impl From<View> for Rows {
    fn from(view: View) -> Self {
        Self { offset: view.offset as u32, stride: view.stride as u32 }
    }
}

/// What every operation runs on.
pub(crate) struct Executor {
    pub(crate) recorder: Recorder,
    pipelines: Pipelines,
    codebooks: Storage,
    /// Stands in for an optional output, since a kernel may not bind any of its other buffers a second time to write.
    unwritten: Storage,
    /// Products' inputs, rounded to 8 bits.
    rounded_storage: [Option<Storage>; Role::COUNT],
    pub(crate) rounded: Contents,
}

impl Executor {
    pub(crate) fn new(mut recorder: Recorder) -> Result<Self> {
        Ok(Self {
            codebooks: codebooks::upload(&mut recorder)?,
            unwritten: recorder.gpu.storage(size_of::<f32>(), "use another device")?,
            recorder,
            pipelines: Pipelines::default(),
            rounded_storage: Default::default(),
            rounded: Contents::default(),
        })
    }

    /// Launches a kernel whose parameters are a struct. A test must show that the shader's struct agrees.
    fn dispatch_struct(&mut self, dispatch: &Dispatch<impl Pod>) -> Result<()> {
        for written in dispatch.writes {
            self.rounded.note_write(written);
        }
        self.pipelines.dispatch(&mut self.recorder, &dispatch.with_bytes(bytemuck::bytes_of(dispatch.params)))
    }

    /// Lets go of all that would keep a freed or replaced buffer alive.
    fn forget(&mut self, buffer: &wgpu::Buffer) {
        self.pipelines.forget(buffer);
        self.rounded.forget(buffer);
    }

    /// Gives a buffer's memory back before it returns, so that the next allocation finds it. wgpu keeps a buffer for as
    /// long as a bind group or an unfinished command names it, so the former are dropped and the latter waited for.
    pub(crate) fn free(&mut self, storage: Storage) -> Result<()> {
        self.forget(&storage);
        drop(storage);
        self.recorder.submit()?;
        self.recorder.gpu.wait_until_idle()
    }

    /// A scratch buffer of at least this many words. It only grows, so a decode step after the first finds it ready.
    fn scratch<'a>(&mut self, held: &'a mut Option<Storage>, words: usize) -> Result<&'a wgpu::Buffer> {
        if let Some(outgrown) = held.take_if(|storage| storage.floats() < words) {
            self.forget(&outgrown);
        }
        match held {
            Some(storage) => Ok(storage),
            None => Ok(held.insert(self.recorder.gpu.storage(4 * words, SMALLER_BATCH)?)),
        }
    }
}
