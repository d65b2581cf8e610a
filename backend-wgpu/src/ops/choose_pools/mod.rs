//! Choosing the pools that sparse attention sees.
//!
//! `score_pools.wgsl` writes a rank for each token and pool to a scratch buffer, and `select_pools.wgsl` finds each
//! token's highest. The buffer has a bounded size, so a large batch goes through it in *turns* of fewer tokens. It is
//! the one in which attention keeps its partials, which no operation needs once it has ended.

mod division;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::op::ChoosePools;
use hotseat_backend_api::{Result, View};

use self::division::{Division, HEAT};
use super::{Buffers, Executor, Rows};
use crate::dispatch::Dispatch;
use crate::gpu::Storage;
use crate::kernels::{IndexerKernel, Kernel, SCORED_POOLS, scored_tokens};

/// `Turn` of indexer/ranks.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Turn {
    position: u32,
    tokens: u32,
    pool: u32,
    /// Each token's words in the scratch buffer.
    stride: u32,
}

/// `Params` of indexer/score_pools.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct ScoreParams {
    turn: Turn,
    queries: Rows,
    rotation: Rows,
    /// How many pairs of a query's dimensions are rotated.
    pairs: u32,
    head_weights: Rows,
    has_head_weights: u32,
    keys: Rows,
    /// The first of the pools that this dispatch takes.
    first_pool: u32,
}

/// `Params` of indexer/select_pools.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct SelectParams {
    turn: Turn,
    budget: u32,
    /// A [`Round`].
    round: u32,
    heat: u32,
    winning_ranks_at: u32,
    winning_pools_at: u32,
    output: Rows,
}

/// What a launch of `select_pools.wgsl` chooses from, numbered as it is there.
#[derive(Clone, Copy, PartialEq)]
enum Round {
    /// All of a token's pools.
    Only = 0,
    /// Each heat by itself.
    Heats = 1,
    /// The heats' winners.
    Final = 2,
}

impl Executor {
    pub(super) fn choose_pools(
        &mut self,
        op: &ChoosePools,
        buffers: Buffers,
        scratch: &mut Option<Storage>,
    ) -> Result<()> {
        let division = Division::new(op, self.recorder.most_work());
        let scratch = self.scratch(scratch, division.scratch_words)?;
        let job = Job { op, buffers, division, scratch };
        let rounds: &[Round] = if job.division.heats > 0 { &[Round::Heats, Round::Final] } else { &[Round::Only] };
        for turn in job.division.turns() {
            for pools in job.division.launches(op.candidates(turn.end - 1)) {
                job.score(self, &turn, pools)?;
            }
            for &round in rounds {
                job.select(self, &turn, round)?;
            }
        }
        Ok(())
    }
}

/// One operation, with all that its dispatches share. A `turn` is a range of its tokens.
struct Job<'a> {
    op: &'a ChoosePools,
    buffers: Buffers<'a>,
    division: Division,
    scratch: &'a wgpu::Buffer,
}

impl Job<'_> {
    fn turn(&self, turn: &Range<usize>) -> Turn {
        Turn {
            position: (self.op.position + turn.start) as u32,
            tokens: turn.len() as u32,
            pool: self.op.pool as u32,
            stride: self.division.token_words as u32,
        }
    }

    fn score(&self, executor: &mut Executor, turn: &Range<usize>, pools: Range<usize>) -> Result<()> {
        let op = self.op;
        // The shader binds a buffer even if it does not read it.
        let rotation = op.rotation.unwrap_or(op.queries.slice_columns(0..0));
        let head_weights = op.head_weights.unwrap_or(op.queries);
        let of_turn = |view: View| Rows::from(view.slice_rows(turn.clone()));
        executor.recorder.make_room(self.division.work(turn.len(), pools.len()))?;
        executor.dispatch_struct(&Dispatch {
            kernel: Kernel::Indexer(IndexerKernel::ScorePools { heads: op.heads(), dim: op.keys.width }),
            reads: &[op.queries, rotation, head_weights, op.keys].map(|view| self.buffers.of(view)),
            writes: &[self.scratch],
            params: &ScoreParams {
                turn: self.turn(turn),
                queries: of_turn(op.queries),
                rotation: of_turn(rotation),
                pairs: rotation.width as u32 / 2,
                head_weights: of_turn(head_weights),
                has_head_weights: op.head_weights.is_some().into(),
                keys: op.keys.into(),
                first_pool: pools.start as u32,
            },
            groups: [pools.len().div_ceil(SCORED_POOLS), turn.len().div_ceil(scored_tokens(op.heads())), 1],
        })
    }

    fn select(&self, executor: &mut Executor, turn: &Range<usize>, round: Round) -> Result<()> {
        let Division { candidates, heats, .. } = self.division;
        let budget = self.op.output.width;
        executor.dispatch_struct(&Dispatch {
            kernel: Kernel::Indexer(IndexerKernel::SelectPools),
            reads: &[],
            writes: &[self.scratch, self.buffers.of(self.op.output)],
            params: &SelectParams {
                turn: self.turn(turn),
                budget: budget as u32,
                round: round as u32,
                heat: HEAT as u32,
                winning_ranks_at: candidates as u32,
                winning_pools_at: (candidates + heats * budget) as u32,
                output: self.op.output.slice_rows(turn.clone()).into(),
            },
            groups: [if round == Round::Heats { heats } else { 1 }, turn.len(), 1],
        })
    }
}

#[test]
fn the_shaders_take_the_same_parameters() {
    use crate::tests::params::assert_shader_takes;

    assert_shader_takes::<ScoreParams>(Kernel::Indexer(IndexerKernel::ScorePools { heads: 4, dim: 128 }));
    assert_shader_takes::<SelectParams>(Kernel::Indexer(IndexerKernel::SelectPools));
}
