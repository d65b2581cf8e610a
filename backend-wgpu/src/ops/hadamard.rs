//! The Walsh–Hadamard transform, with the rope that comes before it.

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::Result;
use hotseat_backend_api::op::{Hadamard, HeadRope, RopePairs};

use super::{Buffers, Executor, Rows};
use crate::dispatch::Dispatch;
use crate::kernels::Kernel;

/// `THREADS` of hadamard.wgsl: the columns that one workgroup takes.
const COLUMNS: usize = 128;

/// `Params` of hadamard.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct HadamardParams {
    input: Rows,
    output: Rows,
    rotation: Rows,
    width: u32,
    first_column: u32,
    end_column: u32,
    head_dim: u32,
    pairs: u32,
    /// 1 for [`RopePairs::Halves`], 0 for [`RopePairs::Adjacent`].
    halves: u32,
}

impl Executor {
    pub(super) fn hadamard(&mut self, op: &Hadamard, buffers: Buffers) -> Result<()> {
        // The shader binds a rotation even if it rotates no heads.
        let rope = op.rope.unwrap_or(HeadRope::new(op.input, RopePairs::Halves, 0, 0, Hadamard::SPAN));
        self.dispatch_struct(&Dispatch {
            kernel: Kernel::Hadamard,
            reads: &[buffers.of(op.input), buffers.of(rope.rotation)],
            writes: &[buffers.of(op.output)],
            params: &HadamardParams {
                input: op.input.into(),
                output: op.output.into(),
                rotation: rope.rotation.into(),
                width: op.output.width as u32,
                first_column: rope.first_column as u32,
                end_column: rope.end_column() as u32,
                head_dim: rope.head_dim as u32,
                pairs: rope.rotation.width as u32 / 2,
                halves: (rope.pairs == RopePairs::Halves).into(),
            },
            groups: [op.output.width.div_ceil(COLUMNS), op.output.rows, 1],
        })
    }
}

#[test]
fn the_shader_takes_the_same_parameters() {
    crate::tests::params::assert_shader_takes::<HadamardParams>(Kernel::Hadamard);
}
