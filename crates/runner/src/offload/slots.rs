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
const NOMINAL_LINK: f64 = 8e9;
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
    options: &Options,
) -> Result<(Option<DeviceSlots>, Allowance)> {
    let link = options.link_limit.map(Link::new);
    let (mut pools, mut layers, mut speed) = (Vec::new(), vec![None; stores.len()], None);
    let mut shared_queue = false;
    for (index, (pool, [cached, scratch])) in plan.device_pools().enumerate() {
        let device = &mut devices[plan.placement.layers[pool.layers[0]].device];
        let (id, mut writer) = device.backend.create_slots(cached + scratch, pool.slot_bytes as usize)?;
        if speed.is_none() && options.uploads == Uploads::Auto && !options.deterministic {
            speed = Some(measure_link(&mut *writer, pool.slot_bytes as usize)?);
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
    let uploader = Uploader::start(pools, stores, link, shared_queue && grant.is_some())?;
    Ok((Some(DeviceSlots { uploader, layers, grant: grant.unwrap_or(0) }), allowance))
}

/// The best of a few writes of zeros to an empty slot, in bytes a second.
fn measure_link(writer: &mut dyn SlotWriter, slot_bytes: usize) -> Result<f64> {
    const ROUNDS: usize = 3;
    const ROUND_BYTES: usize = 4 << 20;
    let zeros = vec![0; slot_bytes.min(ROUND_BYTES)];
    let writes = (ROUND_BYTES / zeros.len()).min(8);
    (0..ROUNDS).try_fold(0.0, |best: f64, _| {
        let start = Instant::now();
        (0..writes).try_for_each(|_| writer.write(0, 0, &zeros))?;
        writer.finish()?;
        Ok(best.max((writes * zeros.len()) as f64 / start.elapsed().as_secs_f64()))
    })
}
