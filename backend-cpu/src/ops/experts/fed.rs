//! Routed experts that arrive while the operation runs.
//!
//! Each delivery goes through both phases as it comes. The result is, bit for bit, that of having all experts at once,
//! since a token's experts are still summed in ascending order. If they also arrive in that order, each is added to a
//! running sum. Otherwise each use's product is kept in a row of its own, and the rows are summed at the end.

use hotseat_backend_api::op::Experts;
use hotseat_backend_api::{BufferId, Delivery, Error, ExpertFeed, ExpertStore, Result, View};

use super::{ExpertScratch, Groups, Use};
use crate::activations::at_least;
use crate::ops::{Executor, cuts};
use crate::pool::{Bands, Grid, GridMut};

/// Floats between rows of results. Rows that are a power of two apart would fight for a few cache sets.
const ROW_GAP: usize = 16;

/// What the deliveries so far have contributed. Its memory is kept from call to call.
#[derive(Default)]
pub(crate) struct FedResults {
    floats: Vec<f32>,
    /// The uses whose products are kept apart, each with its expert's id as its slot.
    kept: Vec<Use>,
}

/// What the rows of [`FedResults`] hold.
#[derive(Clone, Copy)]
enum Rows {
    /// Each token's running sum.
    Sums,
    /// For each token, the product of each of its experts, by rank.
    Products { top_k: usize },
}

impl Rows {
    fn per_token(self) -> usize {
        match self {
            Self::Sums => 1,
            Self::Products { top_k } => top_k,
        }
    }

    fn of_use(self, used: &Use) -> usize {
        match self {
            Self::Sums => used.token as usize,
            Self::Products { top_k } => used.token as usize * top_k + used.rank as usize,
        }
    }
}

impl FedResults {
    pub(crate) fn run(
        &mut self,
        scratch: &mut ExpertScratch,
        executor: &mut Executor,
        op: &Experts,
        feed: &mut dyn ExpertFeed,
        [input, routing]: [Grid<f32>; 2],
        output: GridMut<f32>,
    ) -> Result<()> {
        let rows = if feed.is_ascending() { Rows::Sums } else { Rows::Products { top_k: op.top_k() } };
        let hidden = op.shape.hidden;
        let padded = View::new(BufferId(0), input.rows * rows.per_token(), hidden + ROW_GAP);
        let view = padded.slice_columns(0..hidden);
        let floats = at_least(&mut self.floats, padded.floats());
        if let Rows::Sums = rows {
            floats.fill(0.0);
        }
        self.kept.clear();
        scratch.prepare_input(executor, op, input)?;

        while let Some(delivery) = next_delivery(feed, executor) {
            let Delivery { ids, store, .. } = &delivery;
            check_delivery(&delivery, op)?;
            let table = slot_table(ids);
            scratch.groups.collect(&op.in_slots(&table), routing, store.experts())?;
            if scratch.groups.uses.is_empty() {
                continue;
            }
            let (groups, gated) = scratch.first_phase(executor, store, input)?;
            groups.down_into(executor, store, gated, rows, GridMut::of(floats, view))?;
            if let Rows::Products { .. } = rows {
                let by_id = |used: &Use| Use { slot: ids[used.slot as usize].into(), ..*used };
                self.kept.extend(groups.uses.iter().map(by_id));
            }
        }

        let results = Grid::of(floats, view);
        let kernels = executor.kernels;
        if let Rows::Sums = rows {
            return executor.for_each_row(output, |token, out| kernels.add_scaled(out, 1.0, results.row(token)));
        }
        self.kept.sort_unstable_by_key(|used| (used.token, used.slot));
        let kept = &self.kept;
        executor.pool.for_each_cell(output, Bands::Every(cuts::FEW_TOKENS), hidden, |mut cell, scratch| {
            let sum = at_least(&mut scratch.floats[0], hidden);
            for token in cell.rows.clone() {
                sum.fill(0.0);
                let first = kept.partition_point(|used| (used.token as usize) < token);
                for used in kept[first..].iter().take_while(|used| used.token as usize == token) {
                    kernels.add_scaled(sum, used.weight, results.row(rows.of_use(used)));
                }
                kernels.add_scaled(cell.row(token), 1.0, sum);
            }
        })
    }
}

fn next_delivery(feed: &mut dyn ExpertFeed, executor: &mut Executor) -> Option<Delivery> {
    if feed.would_wait() { executor.pool.rest_during(|| feed.next_delivery()) } else { feed.next_delivery() }
}

fn check_delivery(Delivery { ids, store, .. }: &Delivery, op: &Experts) -> Result<()> {
    if store.shape() == op.shape && store.experts() == ids.len() && ids.is_sorted_by(|a, b| a < b) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "a delivery must have ascending ids and an expert of {:?} for each, but has ids {ids:?} and {} of {:?}",
        op.shape,
        store.experts(),
        store.shape()
    )))
}

/// For each expert up to the last of `ids`, its place among them.
fn slot_table(ids: &[u16]) -> Vec<Option<u32>> {
    let mut table = vec![None; ids.last().map_or(0, |&last| usize::from(last) + 1)];
    for (slot, &id) in (0..).zip(ids) {
        table[usize::from(id)] = Some(slot);
    }
    table
}

impl Groups {
    /// The second phase for one delivery.
    fn down_into(
        &self,
        executor: &mut Executor,
        store: &ExpertStore,
        gated: Grid<u32>,
        rows: Rows,
        results: GridMut<f32>,
    ) -> Result<()> {
        let kernels = executor.kernels;
        let per_token = rows.per_token();
        let tokens = results.rows() / per_token;
        let band = cuts::down_band(results.width(), tokens, executor.pool.seats());
        let cut = cuts::in_bands(results.width(), tokens, band, executor.pool.seats());
        let bands = Bands::Every(band * per_token);
        executor.pool.for_each_strip(results, bands, cut, cut.unit, |weight_rows, mut cell, scratch| {
            let tokens = cell.rows.start / per_token..cell.rows.end / per_token;
            let task = super::DownTask { kernels, store, gated, rows: &weight_rows, tokens: &tokens };
            self.for_each_product(task, &mut scratch.tiles[0], &mut scratch.floats[0], |used, product| {
                let row = cell.row(rows.of_use(used));
                match rows {
                    Rows::Sums => kernels.add_scaled(row, used.weight, product),
                    Rows::Products { .. } => row.copy_from_slice(product),
                }
            });
        })
    }
}
