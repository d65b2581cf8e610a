//! Whether an n-gram table is read from RAM or from disk.
//!
//! A token reads only a few of its rows, so of all that RAM could hold it is worth the least. It is placed last, and
//! changes no other choice.

use super::layout::Layout;
use super::{HOST, Plan, Planner, mib};

impl Planner<'_> {
    /// Tells whether the table is copied into RAM, and if so adds it to the host's weights.
    pub(super) fn place_ngram_table(&self, layout: &mut Layout) -> bool {
        let bytes = self.outline.ngram_table_bytes;
        // Where nobody knows how much RAM there is, tens of gigabytes are not taken on trust.
        let is_ram_known = self.available_ram() < u64::MAX;
        let is_copied =
            bytes > 0 && is_ram_known && self.copies_weights(layout) && bytes <= self.room_for_extras(layout);
        if is_copied {
            layout.footprints[HOST].weights += bytes;
        }
        is_copied
    }
}

impl Plan {
    pub(super) fn describe_ngram_table(&self) -> Option<String> {
        let bytes = self.outline.ngram_table_bytes;
        let place = match (self.ngram_table_in_ram, self.repack) {
            (true, _) => "in RAM",
            (false, true) => "on disk, since RAM has no room; each step fetches its rows together",
            (false, false) => "on disk, mapped like the weights; each step fetches its rows together",
        };
        (bytes > 0).then(|| format!("a table of {}, {place}", mib(bytes)))
    }
}
