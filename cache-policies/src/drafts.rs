//! The drafts of the step in progress. A policy can rely on their order, whatever the cache's owner passed in.

use crate::trace::Verdict;

/// Which tokens of the current step are drafts that await their verdicts.
#[derive(Debug, Default)]
pub(crate) struct Drafts {
    /// By token, or empty.
    is_draft: Vec<bool>,
    /// Memory for the verdicts that the policy hears.
    verdicts: Vec<Verdict>,
}

impl Drafts {
    pub(crate) fn clear(&mut self) {
        self.is_draft.clear();
    }

    /// Notes the drafts of a step of so many tokens. The first token has none before it to continue.
    pub(crate) fn mark(&mut self, tokens: usize, is_draft: &[bool]) {
        self.is_draft.clear();
        self.is_draft.extend((0..tokens).map(|token| token > 0 && is_draft.get(token) == Some(&true)));
    }

    pub(crate) fn has(&self, token: usize) -> bool {
        self.is_draft.get(token) == Some(&true)
    }

    /// Ends the step, and returns a verdict for each of its tokens if it had drafts.
    pub(crate) fn settle(&mut self, given: &[Verdict]) -> Option<&[Verdict]> {
        if !self.is_draft.contains(&true) {
            return None;
        }
        self.verdicts.clear();
        for (token, is_draft) in self.is_draft.drain(..).enumerate() {
            let follows_kept_token = self.verdicts.last().is_some_and(|before| before.is_kept());
            let verdict = if !is_draft {
                Verdict::Sampled
            } else if follows_kept_token && given.get(token) == Some(&Verdict::Accepted) {
                Verdict::Accepted
            } else {
                Verdict::Rejected
            };
            self.verdicts.push(verdict);
        }
        Some(&self.verdicts)
    }
}
