//! What the routers chose in one step.

use std::ops::Range;

use crate::{Error, Result};

/// Experts and weights by token, then layer, then descending weight.
pub(crate) struct Routing {
    layers: usize,
    top_k: usize,
    experts_per_layer: usize,
    experts: Vec<u16>,
    weights: Vec<f32>,
}

impl Routing {
    pub(crate) fn new(tokens: usize, layers: usize, top_k: usize, experts_per_layer: usize) -> Self {
        let len = tokens * layers * top_k;
        Self { layers, top_k, experts_per_layer, experts: vec![0; len], weights: vec![0.0; len] }
    }

    fn place(&self, token: usize, layer: usize) -> Range<usize> {
        let first = (token * self.layers + layer) * self.top_k;
        first..first + self.top_k
    }

    /// Takes what `Route` wrote for some tokens.
    pub(crate) fn set(&mut self, layer: usize, tokens: &Range<usize>, rows: &[f32]) -> Result<()> {
        for (token, row) in tokens.clone().zip(rows.chunks_exact(2 * self.top_k)) {
            let ((ids, weights), place) = (row.split_at(self.top_k), self.place(token, layer));
            let exists = |&id: &f32| (0.0..self.experts_per_layer as f32).contains(&id);
            if !ids.iter().all(exists) || !weights.iter().all(|weight| weight.is_finite()) {
                return Err(Error::NotFinite);
            }
            self.experts[place.clone()].iter_mut().zip(ids).for_each(|(expert, &id)| *expert = id as u16);
            self.weights[place].copy_from_slice(weights);
        }
        Ok(())
    }

    pub(crate) fn experts(&self, token: usize, layer: usize) -> &[u16] {
        &self.experts[self.place(token, layer)]
    }

    pub(crate) fn weights(&self, token: usize, layer: usize) -> &[f32] {
        &self.weights[self.place(token, layer)]
    }
}
