//! An n-gram table that is still in its checkpoint.

use hotseat_checkpoint::{NgramHash, Ngrams};

use super::Weight;

pub(crate) struct NgramWeights {
    pub(crate) sizes: Ngrams,
    /// It has not been checked against the table, since an outline may lack it.
    pub(crate) hash: NgramHash,
    /// Consecutive runs of the table's rows. There is at least one.
    pub(crate) shards: Vec<Weight>,
}

impl NgramWeights {
    /// The floats that a token looks up: a row for each head.
    pub(crate) fn width(&self) -> usize {
        self.sizes.heads() * self.shards[0].cols
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.shards.iter().map(Weight::bytes).sum()
    }
}
