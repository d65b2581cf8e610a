//! Hotseat's back end for any vendor's GPU, through Vulkan, Metal or Direct3D 12.
//!
//! Weights stay quantised and tiled on the device, exactly as the host holds them. Subgroups, halves, packed
//! dot products and cooperative matrices are used where the adapter has them; `HOTSEAT_WGPU_FEATURES` narrows that to
//! `none`, or to a list of `subgroups`, `f16`, `int8` and `matrices`.
//!
//! A few kernels are checked when a device is first opened. A feature that fails is switched off with a warning.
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
mod batch;
mod clock;
mod codebooks;
mod dispatch;
mod features;
mod gpu;
mod kernels;
mod kv_memory;
mod memory;
mod noop;
mod ops;
mod overlap;
mod readback;
mod receipts;
mod recorder;
mod staging;
#[cfg(test)]
mod tests;
mod trust;
mod vulkan;
mod weights;
mod writer;

use std::sync::OnceLock;

use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, Error, Extensions, OpenOptions, Plugin, Result};

use crate::backend::WgpuBackend;
use crate::features::Features;
use crate::memory::Memory;
use crate::trust::{Verdict, Verdicts};

/// Offers the devices `wgpu0`, `wgpu1` and so on, discrete cards first and software adapters last.
#[derive(Default)]
pub struct WgpuPlugin {
    adapters: OnceLock<Vec<wgpu::Adapter>>,
    verdicts: Verdicts,
    #[cfg(test)]
    faults: tests::Faults,
}

fn kind_of(adapter: &wgpu::Adapter) -> DeviceKind {
    match adapter.get_info().device_type {
        _ if noop::is_noop(adapter) => DeviceKind::Simulated,
        wgpu::DeviceType::DiscreteGpu => DeviceKind::Discrete,
        wgpu::DeviceType::Cpu => DeviceKind::Software,
        _ => DeviceKind::Integrated,
    }
}

fn features_of(adapter: &wgpu::Adapter) -> Features {
    let mut features = Features::of(adapter);
    // It stands for a desktop card, whose packed dot products decide how many kernels a product takes.
    features.int8 |= noop::is_noop(adapter);
    features
}

fn instance_descriptor(backends: wgpu::Backends) -> wgpu::InstanceDescriptor {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.backends = backends;
    descriptor.flags = wgpu::InstanceFlags::empty();
    descriptor
}

fn find_adapters() -> Vec<wgpu::Adapter> {
    let instance = wgpu::Instance::new(instance_descriptor(wgpu::Backends::PRIMARY).with_env());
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
    /// Offers one simulated device, `wgpu0`, for measuring the host's own time. It runs no kernel, but what is written
    /// to it can be read back.
    #[doc(hidden)]
    pub fn noop() -> Self {
        Self { adapters: noop::adapters().into(), ..Self::default() }
    }

    fn adapters(&self) -> impl Iterator<Item = (String, &wgpu::Adapter)> {
        self.adapters
            .get_or_init(find_adapters)
            .iter()
            .enumerate()
            .map(|(index, adapter)| (format!("wgpu{index}"), adapter))
    }

    fn adapter(&self, device: &DeviceInfo) -> Result<&wgpu::Adapter> {
        let found = self.adapters().find(|(id, _)| *id == device.id);
        let (_, adapter) = found.ok_or_else(|| Error::Invalid(format!("there is no device {}", device.id)))?;
        Ok(adapter)
    }

    /// Opens a device without examining it, with those of its features that `narrow` leaves.
    fn open_backend(&self, device: &DeviceInfo, narrow: impl Fn(Features) -> Result<Features>) -> Result<WgpuBackend> {
        let adapter = self.adapter(device)?;
        let backend = WgpuBackend::open(adapter, device.clone(), narrow(features_of(adapter))?)?;
        #[cfg(test)]
        let backend = self.faults.inject_into(backend);
        Ok(backend)
    }

    fn verdict(&self, device: &DeviceInfo) -> Result<Verdict> {
        let adapter = self.adapter(device)?;
        let wanted = features_of(adapter).narrowed_by_environment()?;
        if noop::is_noop(adapter) {
            return Ok(Verdict::Trusted { features: wanted, warnings: Vec::new() });
        }
        self.verdicts.of(device, wanted, |features| self.open_backend(device, |_| Ok(features)))
    }
}

impl Plugin for WgpuPlugin {
    fn name(&self) -> &'static str {
        "wgpu"
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        let describe = |(id, adapter): (String, &wgpu::Adapter)| {
            let info = adapter.get_info();
            let name =
                if noop::is_noop(adapter) { noop::NAME.into() } else { format!("{}, {}", info.name, info.backend) };
            let mut device = DeviceInfo::new(id, name, kind_of(adapter));
            let memory = Memory::of(adapter);
            device.memory = memory.total;
            device.free_memory = memory.free;
            device.driver = format!("{} {}", info.driver, info.driver_info);
            device.extensions = Extensions::ALL;
            device.vendor = Some(info.vendor);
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
        match self.verdict(device)? {
            Verdict::Trusted { features, warnings } => {
                let mut backend = self.open_backend(device, |_| Ok(features))?;
                backend.warnings = warnings;
                Ok(Box::new(backend))
            }
            Verdict::Untrusted(error) => Err(error),
        }
    }
}
