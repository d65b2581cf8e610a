//! Experts that reach a CPU while its operation runs, as those do that are being read from a disk.

use crate::ExpertStore;

/// Hands out the experts of one [`Backend::enqueue_fed`](crate::Backend::enqueue_fed), each once.
pub trait ExpertFeed {
    /// Whether they come in ascending order. If not, the back end must keep each one's results until it has them all.
    fn is_ascending(&self) -> bool;

    /// Whether [`next_delivery`](Self::next_delivery) would have to wait now.
    fn would_wait(&self) -> bool;

    /// Waits for more experts, and returns nothing when no more will come. The caller drops a delivery before it asks
    /// for the next, so that its memory can be used again.
    fn next_delivery(&mut self) -> Option<Delivery>;
}

/// Some of a layer's experts.
#[derive(Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// Their ids in the layer, in ascending order.
    pub ids: Vec<u16>,
    /// Their weights, in the same order.
    pub store: ExpertStore,
}

impl Delivery {
    /// The store has one expert for each id.
    pub fn new(ids: Vec<u16>, store: ExpertStore) -> Self {
        Self { ids, store }
    }
}
