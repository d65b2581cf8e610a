//! Routed experts, with tokens grouped by expert.
//!
//! There are two parallel phases. The first fuses gate, up and the activation, and is cut by expert and rows. The
//! second is cut by output rows and not by expert: a task adds every expert's share in a fixed order, so the sum does
//! not depend on which thread ran what. Either way a single expert spreads over every thread.

mod fed;

use std::ops::Range;

pub(crate) use fed::FedResults;
use hotseat_backend_api::op::Experts;
use hotseat_backend_api::{Error, ExpertStore, Result};

use super::strip::{Strip, panels};
use super::{Executor, LIGHT_BAND, cuts};
use crate::activations::{Activations, Format, at_least};
use crate::kernels::Kernels;
use crate::pool::{Bands, Cut, Grid, GridMut};

/// One token's use of one expert.
#[derive(Clone, Copy)]
struct Use {
    slot: u32,
    token: u32,
    /// The expert's place among the token's.
    rank: u32,
    weight: f32,
}

/// The uses, grouped by expert.
#[derive(Default)]
struct Groups {
    uses: Vec<Use>,
    /// Where each expert's uses begin, and where the last end.
    edges: Vec<usize>,
}

impl Groups {
    fn collect(&mut self, op: &Experts, routing: Grid<f32>, experts: usize) -> Result<()> {
        self.uses.clear();
        for token in 0..routing.rows {
            let (ids, weights) = routing.row(token).split_at(op.top_k());
            for (rank, (&id, &weight)) in (0..).zip(ids.iter().zip(weights)) {
                let slot = op.slots.map_or(Some(id as u32), |slots| slots.get(id as usize).copied().flatten());
                self.uses.extend(slot.map(|slot| Use { slot, token: token as u32, rank, weight: op.scale * weight }));
            }
        }
        self.uses.sort_unstable_by_key(|used| (used.slot, used.token));
        if let Some(last) = self.uses.last().filter(|last| last.slot as usize >= experts) {
            return Err(Error::Invalid(format!("slot {} is beyond a pool of {experts}", last.slot)));
        }
        self.edges.clear();
        self.edges.push(0);
        for group in self.uses.chunk_by(|a, b| a.slot == b.slot) {
            self.edges.push(self.edges[self.edges.len() - 1] + group.len());
        }
        Ok(())
    }
}

/// Memory that is kept from call to call.
#[derive(Default)]
pub(crate) struct ExpertScratch {
    groups: Groups,
    input: Activations,
    /// The edges of the first phase's bands, each of which is some uses of one expert.
    bands: Vec<usize>,
    /// For each use, the first phase's result.
    gated: Vec<u32>,
    /// The same in the format that down reads, if the first phase left it in floats.
    rounded: Vec<u32>,
}

impl ExpertScratch {
    pub(crate) fn run(
        &mut self,
        executor: &mut Executor,
        op: &Experts,
        store: &ExpertStore,
        [input, routing]: [Grid<f32>; 2],
        output: GridMut<f32>,
    ) -> Result<()> {
        self.groups.collect(op, routing, store.experts())?;
        if self.groups.uses.is_empty() {
            return Ok(());
        }
        self.prepare_input(executor, op, input)?;
        let (groups, gated) = self.first_phase(executor, store, input)?;
        groups.down(executor, store, gated, output)
    }

    fn prepare_input(&mut self, executor: &mut Executor, op: &Experts, input: Grid<f32>) -> Result<()> {
        self.input.prepare(executor, input, op.shape.dtypes[..2].iter().copied())
    }

    /// Returns the uses that were last collected, with a row for each in the format that down reads.
    fn first_phase(
        &mut self,
        executor: &mut Executor,
        store: &ExpertStore,
        input: Grid<f32>,
    ) -> Result<(&Groups, Grid<'_, u32>)> {
        let uses = self.groups.uses.len();
        let width = store.shape().width;
        let format = Format::for_weights(store.shape().dtypes[2]);
        let seats = executor.pool.seats();
        cuts::expert_bands(&self.groups.edges, seats, &mut self.bands);
        let cut = cuts::gate_and_up(width, &self.bands, seats);
        let rounding_cut = if format == Format::Float { Some(cut) } else { cuts::in_whole_blocks(cut, seats) };
        let gated = if let Some(cut) = rounding_cut {
            self.gate_and_up(executor, store, input, format, cut)?;
            &self.gated
        } else {
            self.gate_and_up(executor, store, input, Format::Float, cut)?;
            // The uses of a few tokens are not worth a barrier.
            let band = if input.rows <= cuts::FEW_TOKENS { uses } else { LIGHT_BAND };
            self.round(executor, format, width, band)?;
            &self.rounded
        };
        Ok((&self.groups, Grid::dense(gated, uses, format.words(width))))
    }

    /// Fills `rounded` from `gated`, with `band` uses in a task.
    fn round(&mut self, executor: &mut Executor, format: Format, width: usize, band: usize) -> Result<()> {
        let kernels = executor.kernels;
        let uses = self.groups.uses.len();
        let words = format.words(width);
        let floats = Grid::dense(bytemuck::cast_slice(&self.gated), uses, width);
        let rounded = GridMut::dense(at_least(&mut self.rounded, uses * words), uses, words);
        executor.pool.for_each_cell(rounded, Bands::Every(band), words, |mut cell, _| {
            for at in cell.rows.clone() {
                kernels.encode(format, floats.row(at), cell.row(at));
            }
        })
    }

    fn gate_and_up(
        &mut self,
        executor: &mut Executor,
        store: &ExpertStore,
        input: Grid<f32>,
        format: Format,
        cut: Cut,
    ) -> Result<()> {
        let uses = &self.groups.uses;
        let activations = &self.input;
        let kernels = executor.kernels;
        let words = format.words(store.shape().width);
        let gated = GridMut::dense(at_least(&mut self.gated, uses.len() * words), uses.len(), words);
        let unit_words = format.words(cut.unit);
        executor.pool.for_each_strip(gated, Bands::Between(&self.bands), cut, unit_words, |rows, mut cell, scratch| {
            let expert = uses[cell.rows.start].slot as usize;
            let [gate, up, _] = store.matrices(expert);
            let ([gate_tiles, up_tiles], [gate_out, up_out, ..]) = (&mut scratch.tiles, &mut scratch.floats);
            let strips = [Strip::new(gate, &rows, gate_tiles), Strip::new(up, &rows, up_tiles)];
            let tokens_for = |dtype| move |at: usize| activations.row(input, dtype, uses[at].token as usize);
            for panel in panels(cell.rows.clone()) {
                let gated = strips[0].multiply(kernels, panel.clone(), tokens_for(gate.dtype()), gate_out);
                let ups = strips[1].multiply(kernels, panel.clone(), tokens_for(up.dtype()), up_out);
                scale_and_bias(kernels, store, expert, 0, &rows, gated);
                scale_and_bias(kernels, store, expert, 1, &rows, ups);
                kernels.gate(store.shape().activation.into(), gated, ups);
                for (at, gated) in panel.zip(gated.chunks_exact(rows.len())) {
                    kernels.encode(format, gated, cell.row(at));
                }
            }
        })
    }
}

/// Applies the factor and then the bias of gate, up or down, where there are any, to some tokens' products with some of
/// its rows.
fn scale_and_bias(
    kernels: &dyn Kernels,
    store: &ExpertStore,
    expert: usize,
    part: usize,
    rows: &Range<usize>,
    products: &mut [f32],
) {
    if store.shape().scaled {
        kernels.scale_row(products, store.scales(expert)[part]);
    }
    if let Some(parts) = store.shape().biases() {
        let bias = &store.biases(expert)[parts[part].start + rows.start..];
        products.chunks_exact_mut(rows.len()).for_each(|products| kernels.add_scaled(products, 1.0, bias));
    }
}

/// One task of the second phase: some rows of every expert's down, for some tokens.
struct DownTask<'a> {
    kernels: &'a dyn Kernels,
    store: &'a ExpertStore,
    /// The first phase's result.
    gated: Grid<'a, u32>,
    rows: &'a Range<usize>,
    tokens: &'a Range<usize>,
}

impl Groups {
    fn down(&self, executor: &mut Executor, store: &ExpertStore, gated: Grid<u32>, output: GridMut<f32>) -> Result<()> {
        let kernels = executor.kernels;
        let band = cuts::down_band(output.width(), output.rows(), executor.pool.seats());
        let cut = cuts::in_bands(output.width(), output.rows(), band, executor.pool.seats());
        executor.pool.for_each_strip(output, Bands::Every(band), cut, cut.unit, |rows, mut cell, scratch| {
            let tokens = cell.rows.clone();
            let [products, sums, ..] = &mut scratch.floats;
            // Summed apart, since the output's rows are often a power of two apart, and then fight for a few cache sets.
            let sums = at_least(sums, tokens.len() * rows.len());
            sums.fill(0.0);
            let task = DownTask { kernels, store, gated, rows: &rows, tokens: &tokens };
            self.for_each_product(task, &mut scratch.tiles[0], products, |used, product| {
                let sum = &mut sums[(used.token as usize - tokens.start) * rows.len()..][..rows.len()];
                kernels.add_scaled(sum, used.weight, product);
            });
            for (token, sum) in tokens.zip(sums.chunks_exact(rows.len())) {
                kernels.add_scaled(cell.row(token), 1.0, sum);
            }
        })
    }

    /// Gives `take` the product of each of a task's uses, expert after expert. `tiles` and `products` are scratch.
    fn for_each_product(
        &self,
        DownTask { kernels, store, gated, rows, tokens }: DownTask,
        tiles: &mut Vec<u8>,
        products: &mut Vec<f32>,
        mut take: impl FnMut(&Use, &[f32]),
    ) {
        for group in self.edges.windows(2) {
            let uses = self.uses_by(tokens, group[0]..group[1]);
            if uses.is_empty() {
                continue;
            }
            let expert = self.uses[uses.start].slot as usize;
            let [_, _, down] = store.matrices(expert);
            let strip = Strip::new(down, rows, tiles);
            for panel in panels(uses) {
                let products = strip.multiply(kernels, panel.clone(), |at| gated.row(at), products);
                scale_and_bias(kernels, store, expert, 2, rows, products);
                for (used, product) in self.uses[panel].iter().zip(products.chunks_exact(strip.width)) {
                    take(used, &product[..rows.len()]);
                }
            }
        }
    }

    /// Those of one expert's uses that are by some tokens.
    fn uses_by(&self, tokens: &Range<usize>, group: Range<usize>) -> Range<usize> {
        let uses = &self.uses[group.clone()];
        let first_from = |token: usize| group.start + uses.partition_point(|used| (used.token as usize) < token);
        first_from(tokens.start)..first_from(tokens.end)
    }
}
