//! Attention over a KV cache on the device.
//!
//! Three kernels divide the work. `store_kv.wgsl` rotates the new tokens' keys and stores them, with their values, in
//! the cache. `attend.wgsl` then works on *query rows*, each one query head of one token. A workgroup takes up to 16
//! rows that share a KV head, and walks through the cache a block of 64 positions at a time with a running softmax, so
//! no matrix of scores is ever stored. For a batch, `attend_matrices.wgsl` does the same for 64 rows on cooperative
//! matrices, where the adapter has them.
//!
//! Sparse attention runs the same kernels. A workgroup then has rows of only one token, and walks through the positions
//! that this token sees as if they had no gaps. So its splits and its work go with the budget.
//!
//! A decode step has too few rows to fill a GPU, and a long context would keep one workgroup busy for too long. In
//! either case the positions are cut into *splits*, each with workgroups of its own. These write *partials* to a
//! scratch buffer: for each row and split the weighted sum of values, the largest score and the total weight.
//! `merge_splits.wgsl` joins them into the output. The scratch buffer has a bounded size, so a batch whose
//! partials would not fit goes through it in *turns* of fewer tokens.
//!
//! A driver resets a GPU whose submission runs too long. So a turn is also no more than one submission may hold, and
//! where a single token is more than that, its splits are launched a few at a time.
//!
//! All layers and sequences share that buffer. That is safe because dispatches run in order, and each carries its own
//! copy of its parameters.

mod division;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::op::{Attention, RopePairs, SparseAttention};
use hotseat_backend_api::{DeviceKind, Result, View};

use self::division::{Division, Limits, Seen};
use super::{Buffers, Executor};
use crate::dispatch::Dispatch;
use crate::gpu::Storage;
use crate::kernels::{AttentionKernel, Heads, Kernel, MERGED_DIMS};
use crate::kv_memory::KvMemory;

/// The threads in a workgroup of `store_kv.wgsl`. Each stores four dimensions.
const STORE_THREADS: usize = 64;

/// `Rope` of `rope.wgsl`: where tokens are read, how they are rotated and where they belong in the cache. In this
/// struct and the next ones, offsets and strides count floats.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Rope {
    qkv_offset: u32,
    qkv_stride: u32,
    rotation_offset: u32,
    rotation_stride: u32,
    /// How many pairs of a head's dimensions are rotated.
    pairs: u32,
    /// 1 for [`RopePairs::Halves`], 0 for [`RopePairs::Adjacent`].
    halves: u32,
    /// The first token's position in its sequence.
    position: u32,
    /// The blocks that each head of the cache has room for.
    capacity_blocks: u32,
}

/// `Params` of `store_kv.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct StoreKvParams {
    rope: Rope,
}

/// `Chosen` of `attending.wgsl`: where each token's pools are listed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Chosen {
    offset: u32,
    stride: u32,
    budget: u32,
    /// The logarithm of the tokens in a pool.
    pool_bits: u32,
}

/// `Params` of `attending.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct AttendParams {
    rope: Rope,
    output_offset: u32,
    output_stride: u32,
    splits: u32,
    /// The first of the splits that this dispatch takes.
    first_split: u32,
    tokens: u32,
    blocks_per_split: u32,
    scale: f32,
    /// How many positions a token sees at most.
    window: u32,
    sinks_offset: u32,
    has_sinks: u32,
    chosen: Chosen,
}

/// `Params` of `merge_splits.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct MergeSplitsParams {
    output_offset: u32,
    output_stride: u32,
    splits: u32,
}

/// Either operation that attends.
#[derive(Clone, Copy)]
pub(super) enum Call<'a> {
    Plain(&'a Attention),
    Sparse(&'a SparseAttention),
}

impl<'a> Call<'a> {
    fn attention(self) -> &'a Attention {
        match self {
            Self::Plain(op) => op,
            Self::Sparse(op) => &op.attention,
        }
    }

    fn seen(self) -> Seen {
        match self {
            Self::Plain(op) => Seen::All { position: op.position },
            // An unfinished pool lacks at least one token.
            Self::Sparse(op) => Seen::Chosen { most: (op.chosen.width + 1) * op.pool - 1 },
        }
    }

    /// The view that lists the chosen pools. Plain attention has none, and gives one that will do for a binding.
    fn chosen_view(self) -> View {
        match self {
            Self::Plain(op) => op.qkv,
            Self::Sparse(op) => op.chosen,
        }
    }

    fn chosen(self, turn: Range<usize>) -> Chosen {
        let Self::Sparse(op) = self else { return Chosen::zeroed() };
        let View { offset, stride, width, .. } = op.chosen.slice_rows(turn);
        Chosen { offset: offset as u32, stride: stride as u32, budget: width as u32, pool_bits: op.pool.ilog2() }
    }
}

impl Executor {
    /// Queues an operation that has been checked against `memory`. `partials` is the shared scratch buffer.
    pub(super) fn attend(
        &mut self,
        call: Call,
        buffers: Buffers,
        memory: &KvMemory,
        partials: &mut Option<Storage>,
    ) -> Result<()> {
        let op = call.attention();
        let tokens = op.qkv.rows;
        let limits = Limits {
            most_work: self.recorder.most_work(),
            matrices: self.recorder.gpu.features.matrices,
            is_software: self.recorder.gpu.info.kind == DeviceKind::Software,
        };
        let division = Division::new(&memory.shape, call.seen(), tokens, limits);
        let partials = self.scratch(partials, division.partial_floats)?;
        let job = Job { call, op, buffers, memory, division, partials };

        job.store_kv(self)?;
        for turn in job.division.turns() {
            for splits in job.division.launches() {
                job.attend(self, turn.clone(), splits)?;
            }
            if job.division.splits > 1 {
                job.merge_splits(self, turn)?;
            }
        }
        Ok(())
    }
}

/// One operation, with all that its dispatches share. A `turn` is a range of its tokens.
struct Job<'a> {
    call: Call<'a>,
    op: &'a Attention,
    buffers: Buffers<'a>,
    memory: &'a KvMemory,
    division: Division,
    partials: &'a wgpu::Buffer,
}

impl Job<'_> {
    fn rope(&self, turn: Range<usize>) -> Rope {
        let qkv = self.op.qkv.slice_rows(turn.clone());
        let rotation = self.op.rotation.slice_rows(turn.clone());
        Rope {
            qkv_offset: qkv.offset as u32,
            qkv_stride: qkv.stride as u32,
            rotation_offset: rotation.offset as u32,
            rotation_stride: rotation.stride as u32,
            pairs: rotation.width as u32 / 2,
            halves: (self.op.pairs == RopePairs::Halves).into(),
            position: (self.op.position + turn.start) as u32,
            capacity_blocks: self.memory.capacity_blocks() as u32,
        }
    }

    fn store_kv(&self, executor: &mut Executor) -> Result<()> {
        let KvMemory { shape, keys, values } = self.memory;
        let tokens = self.op.qkv.rows;
        let threads_per_token = shape.kv_heads * shape.head_dim / 4;
        executor.dispatch_struct(&Dispatch {
            kernel: Kernel::Attention(AttentionKernel::StoreKv(Heads::from(shape))),
            reads: &[self.buffers.of(self.op.qkv), self.buffers.of(self.op.rotation)],
            writes: &[keys, values],
            params: &StoreKvParams { rope: self.rope(0..tokens) },
            groups: [threads_per_token.div_ceil(STORE_THREADS), tokens, 1],
        })
    }

    fn attend(&self, executor: &mut Executor, turn: Range<usize>, splits: Range<usize>) -> Result<()> {
        let KvMemory { shape, keys, .. } = self.memory;
        let Division { body, seen, window, blocks_per_split, .. } = self.division;
        let Attention { qkv, rotation, sinks, output, .. } = *self.op;
        let buffer = |view| self.buffers.of(view);
        let output_rows = output.slice_rows(turn.clone());
        // Every binding needs a buffer. Without sinks the shader does not read theirs, so any will do.
        let sinks_buffer = buffer(sinks.unwrap_or(qkv));
        let chosen_buffer = buffer(self.call.chosen_view());
        executor.recorder.make_room(self.division.work(turn.len(), splits.len()))?;
        executor.dispatch_struct(&Dispatch {
            kernel: Kernel::Attention(body.kernel(shape, seen)),
            reads: &[buffer(qkv), buffer(rotation), keys, self.memory.value_source(), sinks_buffer, chosen_buffer],
            writes: &[buffer(output), self.partials],
            params: &AttendParams {
                rope: self.rope(turn.clone()),
                output_offset: output_rows.offset as u32,
                output_stride: output_rows.stride as u32,
                splits: self.division.splits as u32,
                first_split: splits.start as u32,
                tokens: turn.len() as u32,
                blocks_per_split: blocks_per_split as u32,
                scale: self.op.scale,
                window: window as u32,
                sinks_offset: sinks.map_or(0, |sinks| sinks.offset as u32),
                has_sinks: sinks.is_some().into(),
                chosen: self.call.chosen(turn.clone()),
            },
            groups: [body.workgroups_per_kv_head(shape, seen, turn.len()), shape.kv_heads, splits.len()],
        })
    }

    fn merge_splits(&self, executor: &mut Executor, turn: Range<usize>) -> Result<()> {
        let shape = &self.memory.shape;
        let output_rows = self.op.output.slice_rows(turn);
        executor.dispatch_struct(&Dispatch {
            kernel: Kernel::Attention(AttentionKernel::MergeSplits(Heads::from(shape))),
            reads: &[self.partials],
            writes: &[self.buffers.of(self.op.output)],
            params: &MergeSplitsParams {
                output_offset: output_rows.offset as u32,
                output_stride: output_rows.stride as u32,
                splits: self.division.splits as u32,
            },
            groups: [shape.heads, output_rows.rows, shape.value_dim().div_ceil(MERGED_DIMS)],
        })
    }
}
