//! What the routers chose in one step, and choices that are forced on them.

use std::ops::Range;
use std::sync::Arc;

use hotseat_cache_policies::trace::{self, Choices, Row, Trace};
use hotseat_cache_policies::{Access, Cache, ModelShape};

use crate::network::Phase;
use crate::{Error, Result};

/// Experts and weights by token, then layer, then descending weight.
pub(crate) struct Routing {
    shape: ModelShape,
    experts: Vec<u16>,
    weights: Vec<f32>,
}

impl Routing {
    pub(crate) fn new(tokens: usize, shape: ModelShape) -> Self {
        let len = tokens * shape.layers() * shape.top_k;
        Self { shape, experts: vec![0; len], weights: vec![0.0; len] }
    }

    fn place(&self, token: usize, layer: usize) -> Range<usize> {
        let first = (token * self.shape.layers() + layer) * self.shape.top_k;
        first..first + if self.shape.expert_bytes[layer] > 0 { self.shape.top_k } else { 0 }
    }

    /// The layers with experts that the cache has nothing to do with, whose routing a step does not read.
    pub(crate) fn unread_layers(&self) -> impl Iterator<Item = usize> {
        (0..self.shape.layers())
            .filter(|&layer| self.shape.expert_bytes[layer] > 0 && self.shape.pools[layer].is_none())
    }

    /// Takes what `Route` wrote for some tokens.
    pub(crate) fn set(&mut self, layer: usize, tokens: &Range<usize>, rows: &[f32]) -> Result<()> {
        for (token, row) in tokens.clone().zip(rows.chunks_exact(2 * self.shape.top_k)) {
            let ((ids, weights), place) = (row.split_at(self.shape.top_k), self.place(token, layer));
            let exists = |&id: &f32| (0.0..self.shape.experts as f32).contains(&id);
            if !ids.iter().all(exists) || !weights.iter().all(|weight| weight.is_finite()) {
                return Err(Error::NotFinite);
            }
            self.experts[place.clone()].iter_mut().zip(ids).for_each(|(expert, &id)| *expert = id as u16);
            self.weights[place].iter_mut().zip(weights).for_each(|(kept, &weight)| *kept = trace::round_weight(weight));
        }
        Ok(())
    }

    /// The same rows as `Route` would write.
    pub(crate) fn rows(&self, layer: usize, tokens: &Range<usize>) -> impl Iterator<Item = f32> {
        tokens.clone().flat_map(move |token| {
            self.experts(token, layer).iter().map(|&id| f32::from(id)).chain(self.weights(token, layer).iter().copied())
        })
    }

    /// Shows a cache the first token as a whole decode step.
    pub(crate) fn show_decode(&self, cache: &mut Cache, id: Option<u32>) {
        cache.begin_token(id);
        for layer in self.shape.cached_layers() {
            cache.access(&Access::new(layer, self.experts(0, layer)).weighted(self.weights(0, layer)));
        }
    }

    pub(crate) fn show_prefill(&self, cache: &mut Cache, tokens: usize, ids: &[u32]) {
        for token in 0..tokens {
            cache.prefill(ids.get(token).copied(), (0..self.shape.layers()).map(|layer| self.experts(token, layer)));
        }
    }

    pub(crate) fn copy_token(&mut self, token: usize, source: &Self, theirs: usize) {
        let len = self.shape.layers() * self.shape.top_k;
        self.experts[token * len..][..len].copy_from_slice(&source.experts[theirs * len..][..len]);
        self.weights[token * len..][..len].copy_from_slice(&source.weights[theirs * len..][..len]);
    }

    pub(crate) fn copy_row(&mut self, token: usize, row: Row) {
        for (layer, (experts, weights)) in row.experts().zip(row.weights()).take(self.shape.layers()).enumerate() {
            let place = self.place(token, layer);
            self.experts[place.clone()].copy_from_slice(&experts[..place.len()]);
            self.weights[place.clone()].fill((self.shape.top_k as f32).recip());
            self.weights[place].iter_mut().zip(weights).for_each(|(kept, weight)| *kept = weight);
        }
    }
}

impl Choices for Routing {
    fn experts(&self, token: usize, layer: usize) -> &[u16] {
        &self.experts[self.place(token, layer)]
    }

    fn weights(&self, token: usize, layer: usize) -> &[f32] {
        &self.weights[self.place(token, layer)]
    }
}

/// Whether a row has all the choices that a model makes.
pub(crate) fn is_whole(row: &Row, shape: &ModelShape) -> bool {
    row.experts().zip(&shape.expert_bytes).all(|(experts, &bytes)| bytes == 0 || experts.len() == shape.top_k)
}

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
