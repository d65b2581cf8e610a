//! The cache over its recent tokens.
//!
//! The engine's totals run on through every swap of the policy, so they say little about the policy in force. Here
//! they are cut into *spans*: short runs of decoded tokens under one policy, over which the shadows are counted too.

use std::collections::VecDeque;
use std::ops::AddAssign;

use hotseat_cache_policies::Counts;
use serde_json::{Value, json};

use crate::status::Status;

/// A span is closed once it has this many tokens. It may have more, since the worker reports by the clock.
const SPAN_TOKENS: u64 = 32;
/// The spans that are kept.
const MOST_SPANS: usize = 64;
/// The comparison takes whole spans, from the last backwards, until it has this many tokens or meets a swap.
const COMPARED_TOKENS: u64 = 512;

/// What one policy did over some tokens. An expert that it held is a hit even if the upload was late, since a shadow
/// uploads nothing and so is never late.
#[derive(Clone, Copy, Default)]
struct Tally {
    hits: u64,
    misses: u64,
    prefetches: u64,
}

impl Tally {
    fn between(earlier: &Counts, later: &Counts) -> Self {
        Self {
            hits: later.hits.saturating_sub(earlier.hits),
            misses: later.misses.saturating_sub(earlier.misses),
            prefetches: later.prefetches.saturating_sub(earlier.prefetches),
        }
    }

    fn json(&self, policy: &str) -> Value {
        let accesses = self.hits + self.misses;
        let policy_hit_rate = (accesses > 0).then(|| self.hits as f64 / accesses as f64);
        json!({
            "policy": policy,
            "hits": self.hits,
            "misses": self.misses,
            "prefetches": self.prefetches,
            "fetches": self.misses + self.prefetches,
            "hit_rate": policy_hit_rate,
            "policy_hit_rate": policy_hit_rate,
        })
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.hits += other.hits;
        self.misses += other.misses;
        self.prefetches += other.prefetches;
    }
}

/// Decoded tokens in a row, all under one live policy.
#[derive(Clone)]
struct Span {
    policy: String,
    /// Whether that policy was swapped in just before the first of them.
    follows_swap: bool,
    tokens: u64,
    live: Tally,
    /// Those of the live policy's hits whose upload had not finished.
    late: u64,
    shadows: Vec<Tally>,
}

impl Span {
    /// No tokens yet, under the policy of `status`.
    fn empty(status: &Status) -> Self {
        Self {
            policy: status.policy.clone(),
            follows_swap: false,
            tokens: 0,
            live: Tally::default(),
            late: 0,
            shadows: vec![Tally::default(); status.shadows.len()],
        }
    }

    /// The worker reports straight after a swap, so all tokens between two reports are of the earlier one's policy.
    fn between(earlier: &Status, later: &Status) -> Self {
        let decode = later.stats.decode.since(&earlier.stats.decode);
        let shadows = earlier.shadows.iter().zip(&later.shadows);
        Self {
            policy: earlier.policy.clone(),
            follows_swap: earlier.recent.has_just_swapped,
            tokens: decode.tokens,
            live: Tally::between(&earlier.counts, &later.counts),
            late: decode.late,
            shadows: shadows.map(|((_, before), (_, after))| Tally::between(before, after)).collect(),
        }
    }

    /// Takes in a neighbour of the same policy.
    fn absorb(&mut self, other: &Self) {
        self.follows_swap |= other.follows_swap;
        self.tokens += other.tokens;
        self.live += other.live;
        self.late += other.late;
        for (own, others) in self.shadows.iter_mut().zip(&other.shadows) {
            *own += *others;
        }
    }

    /// `status` has the names of the shadows.
    fn json(&self, status: &Status) -> Value {
        let shadows = self.shadows.iter().zip(&status.shadows);
        json!({
            "tokens": self.tokens,
            "follows_swap": self.follows_swap,
            "late": self.late,
            "live": self.live.json(&self.policy),
            "shadows": shadows.map(|(tally, (policy, _))| tally.json(policy)).collect::<Vec<_>>(),
        })
    }
}

/// The latest spans of one load of a model.
#[derive(Clone, Default)]
pub(crate) struct Recent {
    /// The oldest first.
    spans: VecDeque<Span>,
    /// Whether no token has been decoded since the last swap.
    has_just_swapped: bool,
}

impl Recent {
    /// What `earlier` knew, and all that has happened from then until `later`.
    pub(crate) fn between(earlier: &Status, later: &Status) -> Self {
        let mut recent = earlier.recent.clone();
        let span = Span::between(earlier, later);
        if span.tokens > 0 {
            recent.push(span);
            recent.has_just_swapped = false;
        }
        // A swap can fail after it has taken effect, as when it cannot be recorded.
        if later.follows_swap || later.policy != earlier.policy {
            recent.has_just_swapped = true;
        }
        recent
    }

    fn push(&mut self, span: Span) {
        match self.spans.back_mut() {
            Some(last) if last.tokens < SPAN_TOKENS && !span.follows_swap => last.absorb(&span),
            _ => self.spans.push_back(span),
        }
        if self.spans.len() > MOST_SPANS {
            self.spans.pop_front();
        }
    }

    /// The policy in force and the shadows, over the same latest tokens, none of which is from before the last swap.
    pub(crate) fn comparison(&self, status: &Status) -> Value {
        let mut sum = Span { follows_swap: self.has_just_swapped, ..Span::empty(status) };
        for span in self.spans.iter().rev() {
            if sum.follows_swap || sum.tokens >= COMPARED_TOKENS {
                break;
            }
            sum.absorb(span);
        }
        sum.json(status)
    }

    /// Every span, the oldest first. A swap that no token has followed yet is a last span of no tokens.
    pub(crate) fn history(&self, status: &Status) -> Vec<Value> {
        let mut history: Vec<Value> = self.spans.iter().map(|span| span.json(status)).collect();
        if self.has_just_swapped {
            history.push(self.comparison(status));
        }
        history
    }
}
