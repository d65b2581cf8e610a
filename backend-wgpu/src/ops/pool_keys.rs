//! Making an indexer's keys.

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::Result;
use hotseat_backend_api::op::{PoolKeys, Pooling};

use super::{Buffers, Executor, Rows};
use crate::dispatch::Dispatch;
use crate::kernels::{IndexerKernel, Kernel};

/// `Params` of indexer/pool_keys.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct PoolKeysParams {
    input: Rows,
    /// A row of cosines and sines for each token, or a row of biases for each token of a pool.
    table: Rows,
    keys: Rows,
    norm_offset: u32,
    state_offset: u32,
    /// How many pairs of a key's dimensions are rotated.
    pairs: u32,
    pool: u32,
    position: u32,
    tokens: u32,
    epsilon: f32,
}

impl Executor {
    pub(super) fn pool_keys(&mut self, op: &PoolKeys, buffers: Buffers) -> Result<()> {
        let dim = op.keys.width;
        let mut params = PoolKeysParams {
            input: op.input.into(),
            table: Rows::zeroed(),
            keys: op.keys.into(),
            norm_offset: op.norm.offset as u32,
            state_offset: op.state.offset as u32,
            pairs: 0,
            pool: op.pool() as u32,
            position: op.position as u32,
            tokens: op.input.rows as u32,
            epsilon: op.epsilon,
        };
        let (kernel, table) = match op.pooling {
            Pooling::Mean { rotation } => {
                params.table = rotation.into();
                params.pairs = rotation.width as u32 / 2;
                (IndexerKernel::PoolByMean { dim }, rotation)
            }
            Pooling::Gated { biases } => {
                params.table = Rows { offset: biases.offset as u32, stride: dim as u32 };
                (IndexerKernel::PoolByGates { dim }, biases)
            }
            other => return Err(self.recorder.gpu.info.unsupported(format!("{other:?}"))),
        };
        self.dispatch_struct(&Dispatch {
            kernel: Kernel::Indexer(kernel),
            reads: &[buffers.of(op.input), buffers.of(op.norm), buffers.of(table)],
            writes: &[buffers.of(op.state), buffers.of(op.keys)],
            params: &params,
            // Tokens that complete no pool must still reach the state.
            groups: [op.completed().len().max(1), 1, 1],
        })
    }
}

#[test]
fn the_shader_takes_the_same_parameters() {
    let kernel = Kernel::Indexer(IndexerKernel::PoolByMean { dim: 128 });
    crate::tests::params::assert_shader_takes::<PoolKeysParams>(kernel);
}
