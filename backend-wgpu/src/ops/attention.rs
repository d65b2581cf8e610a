//! Attention over a KV cache on the device.
//!
//! Positions are split among workgroups when there are too few queries to fill a GPU, and whenever one workgroup's
//! loop would be long. The splits' partial results have a buffer of fixed size, and a batch takes turns in it.

use hotseat_backend_api::Result;
use hotseat_backend_api::op::{Attention, RopePairs};

use super::{Bound, Executor};
use crate::dispatch::{Dispatch, float};
use crate::gpu::Storage;
use crate::kernels::{Heads, Kernel, MERGED_DIMS};
use crate::kv_memory::{BLOCK, KvMemory};

/// lavapipe abandons a shader's loops after 65,535 turns, and a desktop's watchdog resets a GPU that runs too long.
const MOST_BLOCKS_PER_SPLIT: usize = 32;
const WANTED_GROUPS: usize = 256;
const PARTIAL_FLOATS: usize = 1 << 20;

impl KvMemory {
    pub(crate) fn attend(
        &self,
        executor: &mut Executor,
        op: &Attention,
        partials: &mut Option<Storage>,
        bound: [Bound; 3],
        sinks: Option<Bound>,
    ) -> Result<()> {
        let (shape, heads, tokens) = (self.shape, Heads::from(&self.shape), op.qkv.rows);
        let capacity = shape.context.div_ceil(BLOCK);
        let rope_params = |[qkv, rotation, _]: [Bound; 3], position| {
            let (qkv, turn, halves) = (qkv.view, rotation.view, op.pairs == RopePairs::Halves);
            [qkv.offset, qkv.stride, turn.offset, turn.stride, turn.width / 2, halves.into(), position, capacity]
        };
        executor.dispatch(&Dispatch {
            kernel: Kernel::StoreKv(heads),
            reads: &[bound[0].buffer, bound[1].buffer],
            writes: &[&self.keys, &self.values],
            params: &rope_params(bound, op.position),
            groups: [(shape.kv_heads * shape.head_dim / 4).div_ceil(64), tokens, 1],
        })?;

        // A workgroup takes 4 × `quads` query rows, as many as fit in the 16 KiB of shared memory that all GPUs have.
        let group = shape.heads / shape.kv_heads;
        let quads = (tokens * group).div_ceil(4).next_power_of_two().min(1000 / (shape.head_dim + BLOCK + 8)).min(4);
        let row_groups = |tokens: usize| (tokens * group).div_ceil(4 * quads);
        let per_split = shape.heads * (shape.value_dim() + 2);
        let room = PARTIAL_FLOATS.max(per_split * capacity.div_ceil(MOST_BLOCKS_PER_SPLIT));
        let partials = executor.scratch(partials, room)?;

        // Each further token of a workgroup sees one position more, and a window may open anywhere in a block.
        let window = shape.window.unwrap_or(usize::MAX).min(shape.context);
        let reach = window + (tokens.min(4 * quads) - 1) + (BLOCK - 1);
        let blocks = (op.position + tokens).min(reach).div_ceil(BLOCK);
        let wanted = (WANTED_GROUPS / (row_groups(tokens) * shape.kv_heads)).min(blocks).min(room / per_split);
        let splits = wanted.max(blocks.div_ceil(MOST_BLOCKS_PER_SPLIT));
        let tokens_at_once = if splits == 1 { tokens } else { room / (splits * per_split) };
        for first in (0..tokens).step_by(tokens_at_once) {
            let rows = first..tokens.min(first + tokens_at_once);
            let bound @ [qkv, rotation, output] = bound.map(|bound| bound.with(bound.view.slice_rows(rows.clone())));
            let own = [
                output.view.offset,
                output.view.stride,
                splits,
                rows.len(),
                blocks.div_ceil(splits),
                float(op.scale),
                window,
                op.sinks.map_or(0, |sinks| sinks.offset),
                sinks.is_some().into(),
            ];
            executor.dispatch(&Dispatch {
                kernel: Kernel::Attend { heads, quads },
                // Without sinks, their binding is a stand-in.
                reads: &[qkv.buffer, rotation.buffer, &self.keys, &self.values, sinks.unwrap_or(rotation).buffer],
                writes: &[output.buffer, partials],
                params: &[&rope_params(bound, op.position + first)[..], &own].concat(),
                groups: [row_groups(rows.len()), shape.kv_heads, splits],
            })?;
            if splits > 1 {
                executor.dispatch(&Dispatch {
                    kernel: Kernel::MergeSplits(heads),
                    reads: &[partials],
                    writes: &[output.buffer],
                    params: &own[..3],
                    groups: [shape.heads, rows.len(), shape.value_dim().div_ceil(MERGED_DIMS)],
                })?;
            }
        }
        Ok(())
    }
}
