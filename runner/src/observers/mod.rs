//! All that follows a step's routing without taking part in it: a trace, shadow caches, and the history that is kept
//! as a cache state.

mod history;
mod recorder;
mod requests;
mod shadows;

pub(crate) use history::History;
use hotseat_cache_policies::Cache;
use hotseat_cache_policies::trace::Verdict;
pub(crate) use recorder::Recorder;
pub(crate) use requests::{RequestNumber, Requests};
pub(crate) use shadows::Shadows;

use crate::routing::RoutedTokens;

pub(crate) struct Observers {
    pub(crate) requests: Requests,
    pub(crate) recorder: Recorder,
    pub(crate) shadows: Shadows,
    pub(crate) history: Option<History>,
}

impl Observers {
    /// Whether any of them keeps the routing of every layer, and not only of those that may be cached.
    pub(crate) fn need_every_layer(&self) -> bool {
        self.recorder.is_on() || self.history.is_some()
    }

    /// Shows the shadows and the history a decode step that the `live` cache has seen. `requests`, `ids` and
    /// `verdicts` have an entry for each of its tokens.
    pub(crate) fn show_decode_step(
        &mut self,
        tokens: &RoutedTokens,
        requests: &[u32],
        ids: &[Option<u32>],
        verdicts: &[Verdict],
        live: &Cache,
    ) {
        for shadow in self.shadows.under(live.allowance()) {
            tokens.show_as_decode_step(shadow, requests, ids, verdicts);
        }
        if let Some(history) = &mut self.history {
            history.push(tokens, ids, verdicts);
        }
    }

    /// Shows tokens of one request's prompt to the shadows of the `live` cache, whose policies may learn from them.
    pub(crate) fn show_prompt(&mut self, tokens: &RoutedTokens, request: u32, ids: &[Option<u32>], live: &Cache) {
        for shadow in self.shadows.under(live.allowance()) {
            tokens.show_as_prompt(shadow, request, ids);
        }
    }
}
