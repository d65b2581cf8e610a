//! What the routers chose in one step.

use std::ops::Range;
use std::sync::Arc;

use hotseat_cache_policies::trace::{self, Choices, Row, Verdict};
use hotseat_cache_policies::{Cache, ModelShape};

use crate::{Error, Result};

/// Experts and their weights: by row, then by layer, then by descending weight. A row is one token.
pub(crate) struct Routing {
    shape: Arc<ModelShape>,
    experts: Vec<u16>,
    weights: Vec<f32>,
}

impl Routing {
    pub(crate) fn new(rows: usize, shape: Arc<ModelShape>) -> Self {
        let len = rows * shape.layers() * shape.top_k;
        Self { shape, experts: vec![0; len], weights: vec![0.0; len] }
    }

    pub(crate) fn shape(&self) -> &Arc<ModelShape> {
        &self.shape
    }

    /// Where a row's choices in one layer lie. A layer without experts has none.
    fn place(&self, row: usize, layer: usize) -> Range<usize> {
        let first = (row * self.shape.layers() + layer) * self.shape.top_k;
        let has_experts = self.shape.expert_bytes[layer] > 0;
        first..first + if has_experts { self.shape.top_k } else { 0 }
    }

    pub(crate) fn experts(&self, row: usize, layer: usize) -> &[u16] {
        &self.experts[self.place(row, layer)]
    }

    fn weights(&self, row: usize, layer: usize) -> &[f32] {
        &self.weights[self.place(row, layer)]
    }

    /// The choices of some neighbouring rows.
    pub(crate) fn of_rows(&self, rows: &Range<usize>) -> RoutedTokens<'_> {
        RoutedTokens { routing: self, rows: rows.clone() }
    }

    /// The layers whose experts the cache has nothing to do with, so that a step has no need to read their routing.
    pub(crate) fn uncached_layers(&self) -> impl Iterator<Item = usize> {
        (0..self.shape.layers())
            .filter(|&layer| self.shape.expert_bytes[layer] > 0 && self.shape.pools[layer].is_none())
    }

    /// Takes what a `Route` operation wrote for some rows: for each, its experts as floats and then their weights.
    pub(crate) fn set_from_device(&mut self, layer: usize, rows: &Range<usize>, floats: &[f32]) -> Result<()> {
        let top_k = self.shape.top_k;
        let valid_experts = 0.0..self.shape.experts as f32;
        for (row, written) in rows.clone().zip(floats.chunks_exact(2 * top_k)) {
            let (experts, weights) = written.split_at(top_k);
            let is_sound = experts.iter().all(|expert| valid_experts.contains(expert))
                && weights.iter().all(|weight| weight.is_finite());
            if !is_sound {
                return Err(Error::NotFinite);
            }
            for (rank, at) in self.place(row, layer).enumerate() {
                self.experts[at] = experts[rank] as u16;
                self.weights[at] = trace::round_weight(weights[rank]);
            }
        }
        Ok(())
    }

    /// What a `Route` operation would have written for some rows.
    pub(crate) fn as_from_device(&self, layer: usize, rows: &Range<usize>) -> Vec<f32> {
        let mut floats = Vec::with_capacity(rows.len() * 2 * self.shape.top_k);
        for row in rows.clone() {
            floats.extend(self.experts(row, layer).iter().map(|&expert| f32::from(expert)));
            floats.extend_from_slice(self.weights(row, layer));
        }
        floats
    }

    /// Takes one row from a trace, for which [`is_whole`] holds. Where the trace has no weights, they are equal.
    pub(crate) fn set_from_trace(&mut self, row: usize, recorded: Row) {
        let equal_weight = (self.shape.top_k as f32).recip();
        let layers = recorded.experts().zip(recorded.weights()).take(self.shape.layers());
        for (layer, (experts, mut weights)) in layers.enumerate() {
            for (rank, at) in self.place(row, layer).enumerate() {
                self.experts[at] = experts[rank];
                self.weights[at] = weights.next().unwrap_or(equal_weight);
            }
        }
    }
}

/// Whether a trace's row has all the choices that a model makes.
pub(crate) fn is_whole(row: &Row, shape: &ModelShape) -> bool {
    row.experts().zip(&shape.expert_bytes).all(|(experts, &bytes)| bytes == 0 || experts.len() == shape.top_k)
}

/// Some rows of a [`Routing`], as tokens that are numbered from 0.
pub(crate) struct RoutedTokens<'a> {
    routing: &'a Routing,
    rows: Range<usize>,
}

impl RoutedTokens<'_> {
    /// Shows them to a cache as one decode step, layer by layer. `ids` and `verdicts` have an entry for each.
    pub(crate) fn show_as_decode_step(&self, cache: &mut Cache, ids: &[Option<u32>], verdicts: &[Verdict]) {
        let is_draft: Vec<bool> = verdicts.iter().map(|verdict| verdict.is_draft()).collect();
        cache.begin_verifying_step(ids, &is_draft);
        for layer in self.routing.shape.cached_layers() {
            cache.access_step(layer, self);
        }
        cache.end_verifying_step(verdicts);
    }

    /// Shows them to a cache as tokens of a prompt. `ids` has an entry for each.
    pub(crate) fn show_as_prompt(&self, cache: &mut Cache, ids: &[Option<u32>]) {
        let layers = 0..self.routing.shape.layers();
        for (token, &id) in ids.iter().enumerate() {
            cache.prefill(id, layers.clone().map(|layer| self.experts(token, layer)));
        }
    }

    /// A routing with only these rows.
    pub(crate) fn to_routing(&self) -> Routing {
        let Routing { shape, experts, weights } = self.routing;
        let row_len = shape.layers() * shape.top_k;
        let kept = self.rows.start * row_len..self.rows.end * row_len;
        Routing { shape: Arc::clone(shape), experts: experts[kept.clone()].to_vec(), weights: weights[kept].to_vec() }
    }
}

impl Choices for RoutedTokens<'_> {
    fn experts(&self, token: usize, layer: usize) -> &[u16] {
        self.routing.experts(self.rows.start + token, layer)
    }

    fn weights(&self, token: usize, layer: usize) -> &[f32] {
        self.routing.weights(self.rows.start + token, layer)
    }
}
