//! The cache's memory on the device.

use std::time::Instant;

use hotseat_backend_api::{ExpertStore, PoolId, SlotWriter};
use hotseat_cache_policies::Allowance;

use super::Link;
use super::uploader::Uploader;
use crate::device::Device;
use crate::plan::Plan;
use crate::{Options, Result, Uploads};

/// Stands in for a link that is not measured: PCIe 4 with four lanes.
pub(super) const NOMINAL_LINK: f64 = 8e9;
/// A desktop's CPU reads experts at about this rate.
const NOMINAL_HOST: f64 = 40e9;
/// The CPU computes about half of a token's experts, and uploads may fill half of that time.
const UPLOAD_SHARE: f64 = 0.25;

/// Where a layer's cached experts are. The cache's slots come first, and then scratch slots for awaited misses.
#[derive(Clone, Copy)]
pub(super) struct LayerPool {
    /// Its number in the uploader.
    pub(super) index: usize,
    pub(super) id: PoolId,
    pub(super) first_scratch: usize,
}

pub(super) struct DeviceSlots {
    pub(super) uploader: Uploader,
    pub(super) layers: Vec<Option<LayerPool>>,
    /// What may be uploaded while the CPU computes one layer.
    pub(super) grant: usize,
}

/// Allocates the plan's pools, if it has any, and settles the allowance.
pub(super) fn create(
    plan: &Plan,
    devices: &mut [Device],
    stores: Vec<Option<ExpertStore>>,
    link: Option<Link>,
    options: &Options,
) -> Result<(Option<DeviceSlots>, Allowance)> {
    let (mut pools, mut layers, mut speed) = (Vec::new(), vec![None; stores.len()], None);
    let mut shared_queue = false;
    for (index, (pool, [cached, scratch])) in plan.device_pools().enumerate() {
        let device = &mut devices[plan.placement.layers[pool.layers[0]].device];
        let (id, mut writer) = device.backend.create_slots(cached + scratch, pool.slot_bytes as usize)?;
        if speed.is_none() && options.uploads == Uploads::Auto && !options.deterministic {
            speed = stores[pool.layers[0]].as_ref().map(|store| measure_link(&mut *writer, store)).transpose()?;
        }
        shared_queue |= writer.shares_compute_queue();
        device.link = link.clone().filter(|_| writer.shares_compute_queue());
        pool.layers.iter().for_each(|&layer| layers[layer] = Some(LayerPool { index, id, first_scratch: cached }));
        pools.push((writer, cached + scratch));
    }
    let shape = plan.geometry.shape();
    let speed = speed.unwrap_or(NOMINAL_LINK).min(options.link_limit.unwrap_or(f64::MAX));
    let per_token = match options.uploads {
        Uploads::Auto => Some((shape.token_bytes() as f64 / NOMINAL_HOST * UPLOAD_SHARE * speed) as u64),
        Uploads::Bytes(bytes) => Some(bytes),
        Uploads::Unlimited => None,
    };
    let allowance = per_token.map_or(Allowance::Unlimited, Allowance::BytesPerToken);
    if pools.is_empty() {
        return Ok((None, allowance));
    }
    // Twice a layer's share, so that a burst drains faster than the next can form.
    let grant = per_token.map(|bytes| (bytes as usize).saturating_mul(2).div_ceil(shape.cached_layers().count()));
    let uploader = Uploader::start(pools, stores, link, shared_queue && grant.is_some(), options.timeline.clone())?;
    Ok((Some(DeviceSlots { uploader, layers, grant: grant.unwrap_or(0) }), allowance))
}

/// The best of a few rounds of uploads to a slot that is not yet in use, in bytes a second. They are real experts,
/// since where the bytes lie decides how fast they go.
pub(super) fn measure_link(writer: &mut dyn SlotWriter, store: &ExpertStore) -> Result<f64> {
    const ROUNDS: usize = 3;
    const ROUND_BYTES: usize = 8 << 20;
    let (bytes, mut scratch) = (store.shape().bytes(), Vec::new());
    let writes = ROUND_BYTES.div_ceil(bytes).min(store.experts());
    (0..ROUNDS).try_fold(0.0, |best: f64, _| {
        let start = Instant::now();
        (0..writes).try_for_each(|expert| writer.write(0, 0, store.slot_bytes(expert, &mut scratch)))?;
        writer.finish()?;
        Ok(best.max((writes * bytes) as f64 / start.elapsed().as_secs_f64()))
    })
}
