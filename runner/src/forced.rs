//! Recorded choices that overrule the routers, for timing.

use std::sync::Arc;

use hotseat_cache_policies::ModelShape;
use hotseat_cache_policies::trace::{self, Trace};

use crate::network::Phase;
use crate::routing::{Routing, is_whole};
use crate::{Error, Result};

/// Deals a trace's rows out to an engine's tokens, and starts again when they run out.
pub(crate) struct Forced {
    trace: Arc<Trace>,
    /// The usable rows for prompts and for decode steps, and how many of each have been dealt.
    decks: [(Vec<usize>, usize); 2],
}

impl Forced {
    pub(crate) fn new(trace: Arc<Trace>, shape: &ModelShape) -> Result<Self> {
        let rows_of = |phase| {
            trace
                .rows()
                .enumerate()
                .filter(|(_, row)| row.phase == phase && is_whole(row, shape))
                .map(|(at, _)| at)
                .collect()
        };
        let [mut prefill, decode]: [Vec<usize>; 2] = [trace::Phase::Prefill, trace::Phase::Decode].map(rows_of);
        let theirs = &trace.header().shape;
        if theirs.layers() < shape.layers() || theirs.experts > shape.experts || decode.is_empty() {
            return Err(Error::Options(format!(
                "the routing, of {} layers and {} experts, does not fit the model's {} and {}; it needs a choice for every layer",
                theirs.layers(),
                theirs.experts,
                shape.layers(),
                shape.experts,
            )));
        }
        if prefill.is_empty() {
            // From the far end, so that a prompt does not show the policy the steps that come next.
            prefill = decode.iter().rev().copied().collect();
        }
        Ok(Self { trace, decks: [(prefill, 0), (decode, 0)] })
    }

    pub(crate) fn rewind(&mut self) {
        self.decks.iter_mut().for_each(|(_, dealt)| *dealt = 0);
    }

    /// Sets a step's routing, and returns its tokens' ids in the trace, or none.
    pub(crate) fn deal(&mut self, phase: Phase, tokens: usize, routing: &mut Routing) -> Vec<u32> {
        let (rows, dealt) = &mut self.decks[usize::from(phase == Phase::Decode)];
        let hand = (*dealt..*dealt + tokens).map(|nth| self.trace.row(rows[nth % rows.len()]));
        hand.clone().enumerate().for_each(|(token, row)| routing.copy_row(token, row));
        *dealt += tokens;
        hand.map(|row| row.token).collect::<Option<_>>().unwrap_or_default()
    }
}
