//! Where a device's experts come from: the level below it.

use hotseat_backend_api::{Delivery, ExpertStore};

use super::{Feed, OnDisk, Order};
use crate::{Error, Result};

/// One of a model's routed experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ExpertId {
    pub(crate) layer: usize,
    pub(crate) expert: usize,
}

/// Holds every expert that a tier may be asked for.
pub(crate) trait ExpertSource: Send {
    /// The size of each of a layer's experts, which is a multiple of 4.
    fn expert_bytes(&self, layer: usize) -> usize;

    /// An expert as a slot holds it. It is asked for once for each chunk that is moved, so a source keeps the latest.
    ///
    /// After an error the source must still serve other experts, and this one when it is asked again.
    fn read(&mut self, id: ExpertId) -> Result<&[u8]>;
}

/// The host's experts, in RAM or on disk. Cloning copies no weights.
#[derive(Clone)]
pub(crate) struct HostExperts {
    /// Absent for a layer that has no experts, or has them on a GPU or on disk.
    stores: Vec<Option<ExpertStore>>,
    on_disk: Option<OnDisk>,
    /// An expert that is in its file's layout has to be tiled first. These are the bytes of the latest.
    tiled: Vec<u8>,
    tiled_id: Option<ExpertId>,
}

impl HostExperts {
    pub(crate) fn new(stores: Vec<Option<ExpertStore>>, on_disk: Option<OnDisk>) -> Self {
        Self { stores, on_disk, tiled: Vec::new(), tiled_id: None }
    }

    pub(crate) fn store(&self, layer: usize) -> Option<&ExpertStore> {
        self.stores[layer].as_ref()
    }

    pub(crate) fn on_disk(&self) -> Option<&OnDisk> {
        self.on_disk.as_ref()
    }

    fn disk_of(&self, layer: usize) -> Option<&OnDisk> {
        self.on_disk().filter(|disk| disk.has(layer))
    }

    /// Starts to read some of a layer's experts for one use, if they are on disk. The order must be ascending.
    pub(crate) fn read_ahead(&self, layer: usize, experts: &[u16], order: Order) -> Option<ReadAhead> {
        let disk = self.disk_of(layer).filter(|_| !experts.is_empty())?;
        let feed = Feed::new(disk, layer, disk.want(layer, experts), order);
        Some(ReadAhead { layer, feed, latest: None, tiled: Vec::new() })
    }
}

impl ExpertSource for HostExperts {
    fn expert_bytes(&self, layer: usize) -> usize {
        match self.disk_of(layer) {
            Some(disk) => disk.files(layer).shape().bytes(),
            None => self.store(layer).map_or(0, |store| store.shape().bytes()),
        }
    }

    fn read(&mut self, id: ExpertId) -> Result<&[u8]> {
        if self.tiled_id == Some(id) {
            return Ok(&self.tiled);
        }
        if let Some(disk) = self.disk_of(id.layer) {
            disk.wait_for_one(id)?.slot_bytes(0, &mut self.tiled);
            self.tiled_id = Some(id);
            return Ok(&self.tiled);
        }
        let Some(store) = &self.stores[id.layer] else {
            return Err(Error::Unsupported(format!("the experts of layer {} are not in RAM", id.layer)));
        };
        if store.contiguous().is_none() {
            self.tiled_id = Some(id);
        }
        Ok(store.slot_bytes(id.expert, &mut self.tiled))
    }
}

/// Experts that are read from disk in ascending order, a few ahead of their use.
pub(crate) struct ReadAhead {
    layer: usize,
    feed: Feed,
    latest: Option<Delivery>,
    tiled: Vec<u8>,
}

impl ReadAhead {
    /// Waits for an expert, and gives it as a slot holds it. They must be asked for in ascending order.
    pub(crate) fn read(&mut self, expert: u16) -> Result<&[u8]> {
        let place_in = |delivery: &Delivery| delivery.ids.binary_search(&expert).ok();
        while self.latest.as_ref().and_then(place_in).is_none() {
            self.latest = None;
            let Some(delivery) = self.feed.wait_for_more()? else {
                return Err(Error::Unsupported(format!("expert {expert} of layer {} was not read ahead", self.layer)));
            };
            self.latest = Some(delivery);
        }
        let delivery = self.latest.as_ref().expect("the loop ends with one");
        let place = place_in(delivery).expect("the loop ends with one that has the expert");
        Ok(delivery.store.slot_bytes(place, &mut self.tiled))
    }
}
