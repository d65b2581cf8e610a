//! The indexer of sparse attention. A decode step launches the same kernels at every position, so that its graph serves
//! again.

use candle_core::Result;
use hotseat_backend_api::op::{ChoosePools, PoolKeys, Pooling};

use super::Argument::{Float, Null, Size};
use super::{Kernel, Launcher, MOST_ROWS, THREADS, first, rows, rows_or_null, start};
use crate::driver::Driver;
use crate::strict::Bind;

/// The pools that one thread scores.
pub(super) const OWN_POOLS: usize = 2;
/// The most pools that a token can choose from. Their numbers are all exact as floats, too.
pub(crate) const MOST_POOLS: usize = MOST_ROWS * THREADS * OWN_POOLS;
/// One block passes four times over all of a token's scores, so it has as many threads as a block can.
pub(super) const SELECT_THREADS: usize = 1024;
/// The scores that one of those threads reads at once.
pub(super) const SELECT_RUN: usize = 8;
/// The queries whose products with its pools a thread keeps in registers.
const MOST_QUERIES: usize = 32;
/// The tokens whose totals it keeps beside those.
const MOST_TOKENS: usize = 8;

/// The shape of an indexer, and what a block that scores takes at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scoring {
    pub(super) heads: usize,
    pub(super) dim: usize,
    pub(super) heads_at_once: usize,
    pub(super) tokens_at_once: usize,
}

impl Scoring {
    pub(super) fn new(heads: usize, dim: usize, tokens: usize) -> Self {
        let heads_at_once = heads.min(MOST_QUERIES);
        let tokens_at_once = if tokens == 1 { 1 } else { (MOST_QUERIES / heads_at_once).min(MOST_TOKENS) };
        Self { heads, dim, heads_at_once, tokens_at_once }
    }
}

impl<D: Driver> Launcher<D> {
    pub(crate) fn pool_keys(&self, op: &PoolKeys, bind: Bind) -> Result<()> {
        let pooling = match op.pooling {
            Pooling::Mean { rotation } => {
                [first(bind(rotation)), Size(rotation.stride), Size(rotation.width / 2), Null]
            }
            Pooling::Gated { biases } => [Null, Size(0), Size(0), first(bind(biases))],
            other => candle_core::bail!("no kernel pools as {other:?}"),
        };
        let own = [first(bind(op.norm)), Float(op.epsilon), first(bind(op.state))];
        let sizes = [op.keys.width, op.pool(), op.position, op.input.rows].map(Size);
        // The first block also updates the state, even if no pool is completed.
        let blocks = [op.completed().len().max(1), 1, 1];
        self.launch(Kernel::PoolKeys, blocks, &[&rows(bind(op.input)), &pooling, &own, &rows(bind(op.keys)), &sizes])
    }

    /// Takes as many tokens in a turn as have room for their scores, and two launches for each turn.
    pub(crate) fn choose_pools(&self, op: &ChoosePools, bind: Bind) -> Result<()> {
        let tokens = op.output.rows;
        let kernel = Scoring::new(op.heads(), op.keys.width, tokens);
        // Sized for all the pools that the sequence has room for, so that it does not grow with the position.
        let longest_row = op.keys.rows.next_multiple_of(SELECT_RUN);
        let room = (tokens * longest_row).min(self.most_converted_floats).max(longest_row);
        let [area] = self.scratch.areas([room])?;
        let stride = op.candidates(tokens - 1).next_multiple_of(SELECT_RUN);
        let scores = [start(&area), Size(stride)];

        let tokens_in_turn = room / stride;
        for first_token in (0..tokens).step_by(tokens_in_turn) {
            let turn = first_token..tokens.min(first_token + tokens_in_turn);
            let own_rows = |view| bind(view).slice_rows(turn.clone());
            let pools = op.candidates(turn.end - 1);
            self.launch(
                Kernel::ScorePools(kernel),
                [turn.len().div_ceil(kernel.tokens_at_once), pools.div_ceil(THREADS * OWN_POOLS), 1],
                &[
                    &rows(own_rows(op.queries)),
                    &rows_or_null(op.rotation.map(own_rows)),
                    &[Size(op.rotation.map_or(0, |rotation| rotation.width / 2))],
                    &rows_or_null(op.head_weights.map(own_rows)),
                    &rows(bind(op.keys)),
                    &scores,
                    &[turn.len(), pools].map(Size),
                ],
            )?;
            let sizes = [op.output.width, op.position + first_token, op.pool].map(Size);
            self.launch(Kernel::SelectPools, [turn.len(), 1, 1], &[&scores, &rows(own_rows(op.output)), &sizes])?;
        }
        Ok(())
    }
}
