//! Hotseat's back end for any vendor's GPU, through Vulkan, Metal or Direct3D 12.
//!
//! Weights stay quantised and tiled on the device, exactly as the host holds them. Subgroups, halves and packed
//! dot products are used where the adapter has them; `HOTSEAT_WGPU_FEATURES` narrows that to `none`, or to a list of
//! `subgroups`, `f16` and `int8`.
//!
//! ```no_run
//! use hotseat_backend_api::{OpenOptions, Plugin, conformance};
//!
//! let plugin = hotseat_backend_wgpu::WgpuPlugin::default();
//! for device in plugin.devices() {
//!     conformance::run(&mut *plugin.open(&device, &OpenOptions::default())?)?;
//!     println!("{} conforms", device.name);
//! }
//! # Ok::<(), conformance::Failure>(())
//! ```

mod backend;
mod clock;
mod codebooks;
mod dispatch;
mod features;
mod gpu;
mod kernels;
mod kv_memory;
mod ops;
mod readback;
mod recorder;
mod staging;
#[cfg(test)]
mod tests;
mod vulkan;
mod weights;

use std::sync::OnceLock;

use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, Error, OpenOptions, Plugin, Result};

use crate::backend::WgpuBackend;
use crate::features::Features;

/// Offers the devices `wgpu0`, `wgpu1` and so on, discrete cards first and software adapters last.
#[derive(Default)]
pub struct WgpuPlugin {
    adapters: OnceLock<Vec<wgpu::Adapter>>,
}

fn kind_of(adapter: &wgpu::Adapter) -> DeviceKind {
    match adapter.get_info().device_type {
        wgpu::DeviceType::DiscreteGpu => DeviceKind::Discrete,
        wgpu::DeviceType::Cpu => DeviceKind::Software,
        _ => DeviceKind::Integrated,
    }
}

fn find_adapters() -> Vec<wgpu::Adapter> {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    (descriptor.backends, descriptor.flags) = (wgpu::Backends::PRIMARY, wgpu::InstanceFlags::empty());
    let instance = wgpu::Instance::new(descriptor.with_env());
    let mut adapters: Vec<wgpu::Adapter> = Vec::new();
    for adapter in pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY)) {
        // Windows shows each card through both Vulkan and Direct3D.
        let card = adapter.get_info();
        let same_card = |seen: wgpu::AdapterInfo| {
            seen.backend != card.backend && (seen.vendor, seen.device) == (card.vendor, card.device)
        };
        if !adapters.iter().map(wgpu::Adapter::get_info).any(same_card) {
            adapters.push(adapter);
        }
    }
    adapters.sort_by_key(|adapter| (!kind_of(adapter).is_real_gpu(), kind_of(adapter) != DeviceKind::Discrete));
    adapters
}

impl WgpuPlugin {
    fn adapters(&self) -> impl Iterator<Item = (String, &wgpu::Adapter)> {
        self.adapters
            .get_or_init(find_adapters)
            .iter()
            .enumerate()
            .map(|(index, adapter)| (format!("wgpu{index}"), adapter))
    }

    fn open_backend(&self, device: &DeviceInfo, narrow: fn(Features) -> Result<Features>) -> Result<WgpuBackend> {
        let found = self.adapters().find(|(id, _)| *id == device.id);
        let (_, adapter) = found.ok_or_else(|| Error::Invalid(format!("there is no device {}", device.id)))?;
        WgpuBackend::open(adapter, device.clone(), narrow(Features::of(adapter))?)
    }
}

impl Plugin for WgpuPlugin {
    fn name(&self) -> &'static str {
        "wgpu"
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        let describe = |(id, adapter): (String, &wgpu::Adapter)| {
            let info = adapter.get_info();
            let mut device = DeviceInfo::new(id, format!("{}, {}", info.name, info.backend), kind_of(adapter));
            (device.memory, device.free_memory) = vulkan::total_and_free(adapter);
            (device.driver, device.vendor) = (format!("{} {}", info.driver, info.driver_info), Some(info.vendor));
            device.bus = Some(info.device_pci_bus_id).filter(|bus| !bus.is_empty());
            device
        };
        self.adapters().map(describe).collect()
    }

    fn trouble(&self) -> Option<String> {
        self.adapters()
            .next()
            .is_none()
            .then(|| "no Vulkan, Metal or Direct3D 12 driver was found; install your GPU's".into())
    }

    fn open(&self, device: &DeviceInfo, _: &OpenOptions) -> Result<Box<dyn Backend>> {
        Ok(Box::new(self.open_backend(device, Features::narrowed_by_environment)?))
    }
}
