//! How one choice of pools is divided among dispatches and submissions. It needs no device.

use std::ops::Range;

use hotseat_backend_api::op::ChoosePools;

use crate::kernels::{SCORED_POOLS, scored_tokens};
use crate::ops::{LEAST_SHARED_SCRATCH, MAX_GROUPS, cut};

/// The pools of a long list that one workgroup selects from.
pub(super) const HEAT: usize = 8192;

/// The heats for a list, or 0 if it is too short, or they would drop too few, to repay one more launch.
fn heats_for(candidates: usize, budget: usize) -> usize {
    if candidates > 2 * HEAT && 4 * budget <= HEAT { candidates.div_ceil(HEAT) } else { 0 }
}

/// One token's scratch memory: `| its pools' ranks | the winners' ranks | the winners' pools |`.
fn words_for(candidates: usize, budget: usize) -> usize {
    candidates + 2 * heats_for(candidates, budget) * budget
}

#[derive(Debug)]
pub(super) struct Division {
    /// The complete pools of the last token, which has the most.
    pub(super) candidates: usize,
    pub(super) heats: usize,
    pub(super) token_words: usize,
    /// The size of the scratch buffer. It depends on neither position nor batch, so only a first call allocates.
    pub(super) scratch_words: usize,
    tokens: usize,
    tokens_per_turn: usize,
    pools_per_launch: usize,
    /// The multiply-adds of one token with one pool.
    work_per_pool: usize,
}

impl Division {
    /// `most_work` is the multiply-adds that one submission may hold.
    pub(super) fn new(op: &ChoosePools, most_work: usize) -> Self {
        let tokens = op.output.rows;
        let budget = op.output.width;
        let candidates = op.candidates(tokens - 1);
        let token_words = words_for(candidates, budget);
        let scratch_words = words_for(op.keys.rows, budget).max(LEAST_SHARED_SCRATCH);

        let work_per_pool = op.queries.width;
        let affordable_pools = most_work / work_per_pool;
        let mut tokens_per_turn = (affordable_pools / candidates).clamp(1, scratch_words / token_words);
        // A turn that another follows should not end in a workgroup that is mostly empty.
        let tokens_per_workgroup = scored_tokens(op.heads());
        if tokens_per_turn > tokens_per_workgroup {
            tokens_per_turn -= tokens_per_turn % tokens_per_workgroup;
        }
        Self {
            candidates,
            heats: heats_for(candidates, budget),
            token_words,
            scratch_words,
            tokens,
            tokens_per_turn,
            pools_per_launch: (affordable_pools / SCORED_POOLS).clamp(1, MAX_GROUPS) * SCORED_POOLS,
            work_per_pool,
        }
    }

    /// The tokens of each turn.
    pub(super) fn turns(&self) -> impl Iterator<Item = Range<usize>> {
        cut(self.tokens, self.tokens_per_turn)
    }

    /// The pools that each of a turn's dispatches scores. There are several only if one token is too much work.
    pub(super) fn launches(&self, candidates: usize) -> impl Iterator<Item = Range<usize>> {
        cut(candidates, self.pools_per_launch)
    }

    /// The multiply-adds of scoring so many pools for so many tokens.
    pub(super) fn work(&self, tokens: usize, pools: usize) -> usize {
        tokens * pools * self.work_per_pool
    }
}

#[test]
fn no_dispatch_exceeds_a_submission_or_the_least_scratch_at_any_depth_or_batch() {
    use hotseat_backend_api::{BufferId, View};

    let context = 1 << 20;
    let view = |rows, width| View::new(BufferId(0), rows, width);
    for heads in [4, 32] {
        for most_work in [1 << 28, 1 << 35] {
            for tokens in [1, 7, 4096] {
                for position in [2048, 65_536, context - tokens] {
                    let keys = view(context / 4, 128);
                    let op = ChoosePools::new(view(tokens, heads * 128), keys, 4, position, view(tokens, 512));
                    let division = Division::new(&op, most_work);
                    let longest_turn = division.turns().next().unwrap().len();
                    let most_pools = division.launches(division.candidates).next().unwrap().len();
                    assert!(longest_turn * most_pools * heads * 128 <= most_work, "{division:?}");
                    assert!(longest_turn * division.token_words <= division.scratch_words, "{division:?}");
                    assert_eq!(division.scratch_words, LEAST_SHARED_SCRATCH);
                }
            }
        }
    }
}
