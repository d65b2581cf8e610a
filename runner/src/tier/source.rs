//! Where a tier's experts come from: the level below it.

use hotseat_backend_api::ExpertStore;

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

/// The experts in the host's RAM. Cloning copies no weights.
#[derive(Clone)]
pub(crate) struct HostExperts {
    /// Absent for a layer that has no experts, or has them on a GPU.
    stores: Vec<Option<ExpertStore>>,
    /// An expert that is mapped from its file has to be tiled first. These are the bytes of the latest.
    tiled: Vec<u8>,
    tiled_id: Option<ExpertId>,
}

impl HostExperts {
    pub(crate) fn new(stores: Vec<Option<ExpertStore>>) -> Self {
        Self { stores, tiled: Vec::new(), tiled_id: None }
    }

    pub(crate) fn store(&self, layer: usize) -> Option<&ExpertStore> {
        self.stores[layer].as_ref()
    }
}

impl ExpertSource for HostExperts {
    fn expert_bytes(&self, layer: usize) -> usize {
        self.store(layer).map_or(0, |store| store.shape().bytes())
    }

    fn read(&mut self, id: ExpertId) -> Result<&[u8]> {
        let Some(store) = &self.stores[id.layer] else {
            return Err(Error::Unsupported(format!("the experts of layer {} are not in RAM", id.layer)));
        };
        if store.contiguous().is_none() {
            if self.tiled_id == Some(id) {
                return Ok(&self.tiled);
            }
            self.tiled_id = Some(id);
        }
        Ok(store.slot_bytes(id.expert, &mut self.tiled))
    }
}
