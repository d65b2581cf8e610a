//! The cache's memory on the device.

use hotseat_backend_api::{ExpertStore, PoolId};
use hotseat_cache_policies::Allowance;
use hotseat_cache_policies::timing::Machine;

use super::Link;
use super::governor::Governor;
use super::uploader::Uploader;
use crate::device::Device;
use crate::plan::{HOST, Plan};
use crate::{Options, Result, Speeds, Uploads};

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
    /// Absent where the allowance is fixed.
    pub(super) governor: Option<Governor>,
}

/// Allocates the plan's pools, if it has any, and settles the allowance.
pub(super) fn create(
    plan: &Plan,
    devices: &mut [Device],
    stores: Vec<Option<ExpertStore>>,
    link: Option<Link>,
    options: &Options,
) -> Result<(Option<DeviceSlots>, Allowance)> {
    let (mut pools, mut layers, mut shared_queue) = (Vec::new(), vec![None; stores.len()], false);
    for (index, (pool, device, [cached, scratch])) in plan.layout.device_pools().enumerate() {
        let device = &mut devices[device];
        let (id, writer) = device.backend.create_slots(cached + scratch, pool.slot_bytes as usize)?;
        shared_queue |= writer.shares_compute_queue();
        device.link = link.clone().filter(|_| writer.shares_compute_queue());
        pool.layers.iter().for_each(|&layer| layers[layer] = Some(LayerPool { index, id, first_scratch: cached }));
        pools.push((writer, cached + scratch));
    }
    // One thread uploads to all GPUs, so the narrowest link counts. A simulated cache has a nominal one.
    let narrowest = plan.speeds[1..].iter().min_by(|a, b| a.contended_link.total_cmp(&b.contended_link));
    let gpu = narrowest.copied().unwrap_or(Speeds::GPU.limited(options.link_limit.unwrap_or(f64::MAX)));
    let (shape, machine) =
        (plan.cache().shape(), Machine::new(gpu.contended_link, plan.speeds[HOST].read, gpu.read, 0.0));
    let per_token = match options.uploads {
        Uploads::Auto => Some((shape.token_bytes() as f64 / machine.cpu * UPLOAD_SHARE * machine.link) as u64),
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
    let ceiling = per_token.filter(|_| options.uploads == Uploads::Auto && !options.deterministic);
    let governor = ceiling.map(|ceiling| Governor::new(machine, 1.0 - gpu.host_share, shared_queue, ceiling));
    Ok((Some(DeviceSlots { uploader, layers, grant: grant.unwrap_or(0), governor }), allowance))
}
