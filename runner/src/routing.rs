//! What the routers chose in one step.

use std::ops::Range;

use hotseat_cache_policies::trace::{self, Choices, Row};
use hotseat_cache_policies::{Access, Cache, ModelShape};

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
