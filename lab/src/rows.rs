//! A study's results for a program: every figure, unrounded, with what is needed to repeat it.

use hotseat_cache_policies::replay::Outcome;
use hotseat_cache_policies::{Counts, RamCounts};
use serde_json::{Value, json};

use crate::study::{Pairing, Tier};
use crate::table::{self, Row};
use crate::{Contender, Layout, Study, VERSION, prediction};

/// The parts into which a replay's counts can be divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Breakdown {
    /// Each layer that may be cached, in the column `layer`.
    Layer,
    /// Each request, in the column `request`.
    Request,
    /// At most a hundred equal stretches of decode steps, in the column `first_step`.
    Time,
}

/// The last columns of [`Study::rows`], which say where the figures came from. A table for a reader may drop them.
/// The first is there only with a RAM cache.
pub const PROVENANCE_COLUMNS: &[&str] =
    &["resolved_ram_policy", "resolved_policy", "conditions", "model", "version", "trace_sha256"];

impl Study {
    /// A row for each policy at each size, or with a breakdown for each part of those. Only the former have the miss
    /// rate's interval and the predicted speeds, and for a trace with drafts `tokens`, `drafted` and `accepted`.
    pub fn rows(&self, breakdown: Option<Breakdown>) -> Vec<Row> {
        self.each_row(breakdown).collect()
    }

    /// The same rows, each made only when it is asked for. A row takes some kilobytes, and there may be millions.
    pub fn each_row(&self, breakdown: Option<Breakdown>) -> impl Iterator<Item = Row> {
        self.contenders.iter().flat_map(move |contender| {
            let replays = self.layouts.iter().zip(&contender.outcomes);
            replays.flat_map(move |(layout, outcome)| self.rows_of_replay(contender, layout, outcome, breakdown))
        })
    }

    fn rows_of_replay<'a>(
        &'a self,
        contender: &Contender,
        layout: &Layout,
        outcome: &'a Outcome,
        breakdown: Option<Breakdown>,
    ) -> impl Iterator<Item = Row> {
        let caches = self.caches(contender, layout);
        let provenance = self.provenance(contender);
        let parts = match breakdown {
            Some(breakdown) => self.parts(outcome, breakdown),
            None => Box::new(std::iter::once(self.whole(outcome))),
        };
        parts.map(move |figures| {
            let mut row = caches.clone();
            row.extend(figures);
            row.extend(provenance.clone());
            row
        })
    }

    /// The first columns, which say what was replayed. `policy` and `size` are always the device's.
    fn caches(&self, contender: &Contender, layout: &Layout) -> Row {
        let (device_layout, ram_layout) = match (&contender.pairing, self.tier) {
            (Some(pairing), Tier::Ram) => (&pairing.other_layout, layout),
            (Some(pairing), Tier::Device) => (layout, &pairing.other_layout),
            (None, _) => (layout, layout),
        };
        let mut row = table::row(json!({
            "trace": self.source.name,
            "policy": contender.pairing.as_ref().map_or(&contender.label, |pairing| &pairing.device.label),
            "size": device_layout.size.to_string(),
            "slots": device_layout.geometry.slots(),
        }));
        if let Some(pairing) = &contender.pairing {
            row.extend(table::row(json!({
                "ram_policy": pairing.ram.label,
                "ram_size": ram_layout.size.to_string(),
                "ram_slots": ram_layout.geometry.slots(),
            })));
        }
        if let Some(batch) = self.header.batch {
            row.insert("batch".into(), batch.into());
        }
        if let Some(allowance) = device_layout.automatic_allowance {
            // A trace without sizes counts each expert as one byte.
            let column = if self.header.has_sizes() { "allowance_bytes" } else { "allowance_experts" };
            row.insert(column.to_owned(), allowance.bytes_per_token().into());
        }
        row
    }

    /// The columns that [`PROVENANCE_COLUMNS`] names.
    fn provenance(&self, contender: &Contender) -> Row {
        let mut row = table::row(match &contender.pairing {
            Some(Pairing { device, ram, .. }) => {
                json!({"resolved_ram_policy": ram.resolved, "resolved_policy": device.resolved})
            }
            None => json!({"resolved_policy": contender.resolved}),
        });
        row.extend(table::row(json!({
            "conditions": self.conditions,
            "model": self.header.model,
            "version": VERSION,
            "trace_sha256": self.source.sha256,
        })));
        row
    }

    /// The figures of a whole replay.
    fn whole(&self, outcome: &Outcome) -> Row {
        let mut row = self.figures(&outcome.total, outcome.ram.as_ref().map(|ram| &ram.total));
        row.extend(crate::measure::interval_columns(outcome));
        row.insert("steps".into(), outcome.steps.into());
        if let Some(prediction) = self.predict(outcome) {
            row.extend(prediction.row());
        }
        if let Some(timing) = &outcome.timing {
            row.insert("machine".to_owned(), prediction::describe(&self.machine).into());
            row.extend(prediction::timing_row(timing));
            if outcome.ram.is_some() {
                row.extend(prediction::disk_timing_row(timing));
            }
        }
        if outcome.drafted > 0 {
            let drafts = json!({"tokens": outcome.tokens, "drafted": outcome.drafted, "accepted": outcome.accepted});
            row.extend(table::row(drafts));
        }
        row
    }

    /// The figures of each part of a replay, after a column that says which part it is.
    fn parts<'a>(&'a self, outcome: &'a Outcome, breakdown: Breakdown) -> Box<dyn Iterator<Item = Row> + 'a> {
        let part = move |name: Value, counts: &Counts, ram: Option<&RamCounts>| {
            let mut row = table::row(name);
            row.extend(self.figures(counts, ram));
            row
        };
        let ram = outcome.ram.as_ref();
        match breakdown {
            Breakdown::Layer => {
                let shape = &self.header.shape;
                let on_disk = ram.map(|_| self.header.ram_shape());
                let is_on_disk = move |layer: usize| on_disk.as_ref().is_some_and(|shape| shape.pools[layer].is_some());
                let layers =
                    (0..shape.layers()).filter(move |&layer| shape.pools[layer].is_some() || is_on_disk(layer));
                Box::new(layers.map(move |layer| {
                    part(json!({"layer": layer}), &outcome.by_layer[layer], ram.map(|ram| &ram.by_layer[layer]))
                }))
            }
            Breakdown::Request => Box::new(outcome.by_request.iter().enumerate().map(move |(nth, (id, counts))| {
                let mut row = part(json!({"request": id}), counts, ram.map(|ram| &ram.by_request[nth]));
                if let Some(time) = outcome.timing.as_ref().and_then(|timing| timing.by_request.get(nth)) {
                    row.extend(table::row(json!({"tokens": time.tokens, "predicted_seconds": time.seconds})));
                }
                row
            })),
            Breakdown::Time => Box::new(outcome.by_time.iter().enumerate().map(move |(nth, (step, counts))| {
                part(json!({"first_step": step}), counts, ram.map(|ram| &ram.by_time[nth]))
            })),
        }
    }

    fn figures(&self, counts: &Counts, ram: Option<&RamCounts>) -> Row {
        let mut row = table::row(json!({"accesses": counts.accesses(), "miss_rate": counts.miss_rate()}));
        row.extend(table::row(counts));
        row.extend(table::row(json!({"fetches": counts.fetches(), "ram_reads": counts.ram_reads()})));
        if let Some(ram) = ram {
            row.extend(table::row(json!({
                "ram_hits": ram.hits,
                "ram_misses": ram.misses,
                "ram_prefetches": ram.prefetches,
                "ram_useful_prefetches": ram.useful_prefetches,
                "ram_wasted_prefetches": ram.wasted_prefetches,
                "passed_through": ram.passed_through,
                "disk_reads": ram.disk_reads,
                "disk_bytes": ram.disk_bytes,
            })));
        }
        // A trace without sizes counts each expert as one byte, which must not pass for a measurement.
        if !self.header.has_sizes() {
            for (column, value) in &mut row {
                if column.ends_with("_bytes") {
                    *value = Value::Null;
                }
            }
        }
        row
    }
}
