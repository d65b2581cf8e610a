//! The checks of the kernels for sparse attention and its indexer.

use std::ops::Range;

use hotseat_backend_api::op::{self, KvCache, Pooling, RopePairs, State};
use hotseat_backend_api::{Op, Result};

use super::Rig;
use crate::kernels::Blocking;

const POOL: usize = 4;

impl Rig<'_> {
    pub(super) fn pool_keys(&mut self) -> Result<()> {
        const DIM: usize = 72;
        for is_gated in [false, true] {
            let width = if is_gated { 2 * DIM } else { DIM };
            let norm = self.random(1, width)?;
            let state = self.random(1, POOL * width)?;
            let keys = self.random(4, DIM)?;
            // The first step completes no pool, and the later ones each begin in the state.
            for tokens in [0..2, 2..15, 15..16] {
                let input = self.random(tokens.len(), width)?;
                let pooling = if is_gated {
                    Pooling::Gated { biases: self.random(1, POOL * DIM)? }
                } else {
                    Pooling::Mean { rotation: self.random(tokens.len(), DIM / 3)? }
                };
                self.run(Op::PoolKeys(op::PoolKeys::new(input, pooling, norm, 1e-5, tokens.start, state, keys)), keys)?;
            }
        }
        Ok(())
    }

    /// With whole numbers, whose scores are exact in any order.
    pub(super) fn choose_pools(&mut self, heads: usize, dim: usize) -> Result<()> {
        const POOLS: usize = 300;
        let keys = self.whole_numbers(POOLS, dim)?;
        for tokens in [1, 3] {
            let queries = self.whole_numbers(tokens, heads * dim)?;
            let output = self.random(tokens, 40)?;
            let mut op = op::ChoosePools::new(queries, keys, POOL, POOLS * POOL - tokens, output);
            if tokens > 1 {
                op.rotation = Some(self.whole_numbers(tokens, 8)?);
                op.head_weights = Some(self.whole_numbers(tokens, heads)?);
            }
            self.run(Op::ChoosePools(op), output)?;
        }
        Ok(())
    }

    pub(super) fn sparse_attention(&mut self, mut shape: KvCache) -> Result<()> {
        // More than a tile, so that the chosen pools are split among blocks.
        let budget = Blocking::plain(&shape, 1).tile / POOL + 1;
        let earlier = (budget + 1) * POOL;
        shape.sparse = true;
        shape.context = earlier + 4;
        let state = self.backend.create_state(&State::KvCache(shape))?;
        let qkv = self.random(shape.context, shape.qkv_width())?;
        let rotation = self.rotation(&shape, qkv)?;
        let output = self.random(shape.context, shape.heads * shape.value_dim())?;
        // Each token leaves another pool out, and sees the first `budget` of the rest.
        let pools_without = |skipped| (0..=budget).filter(move |&pool| pool != skipped).map(|pool| pool as f32);
        let all_chosen = Vec::from_iter((0..shape.context).flat_map(|token| pools_without(token % budget)));
        let chosen = self.put(shape.context, &all_chosen)?;

        let attention = |tokens: Range<usize>| {
            let [qkv, rotation, output] = [qkv, rotation, output].map(|all| all.slice_rows(tokens.clone()));
            op::Attention::new(qkv, rotation, RopePairs::Halves, state, tokens.start, 1.0, output)
        };
        self.backend.enqueue(&Op::Attention(attention(0..earlier)))?;
        for tokens in [earlier..earlier + 3, earlier + 3..earlier + 4] {
            let op = op::SparseAttention::new(attention(tokens.clone()), chosen.slice_rows(tokens), POOL);
            self.run(Op::SparseAttention(op), op.attention.output)?;
        }
        Ok(())
    }
}
