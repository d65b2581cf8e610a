//! Finding and opening NVIDIA's GPUs.

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda::cudarc::driver::{CudaContext, DriverError, sys};
use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, Error, OpenOptions, Plugin, Result};

use super::cuda::Cuda;
use super::cuda_toolkit::{Toolkit, Version};
use crate::backend::{CandleBackend, Way, explain};
use crate::kernels::Cores;

/// Offers the devices `cuda0`, `cuda1` and so on, numbered as `CUDA_VISIBLE_DEVICES` leaves them.
///
/// A card that the toolkit or the driver cannot serve is left out, and [`Plugin::trouble`] says why.
#[derive(Clone, Copy, Debug, Default)]
pub struct CudaPlugin;

/// A card that the driver counts.
enum Card {
    Usable(DeviceInfo),
    /// With a sentence that names it, the cause and the remedy.
    Hidden(String),
}

/// Only the code: without a working driver, asking for its description fails too.
fn refusal(error: DriverError) -> String {
    format!("the CUDA driver answers {:?}; check that `nvidia-smi` works", error.0)
}

fn examine(ordinal: usize) -> Result<Card, DriverError> {
    use sys::CUdevice_attribute::*;
    let context = CudaContext::new(ordinal)?;
    let is_integrated = context.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
    let kind = if is_integrated { DeviceKind::Integrated } else { DeviceKind::Discrete };
    let mut device = super::describe(format!("cuda{ordinal}"), context.name()?, kind);

    let driver = Version::of_driver()?;
    let (major, minor) = context.compute_capability()?;
    let mismatch = match Toolkit::loaded() {
        Ok(toolkit) => toolkit.mismatch(driver, Version::new(major, minor)),
        Err(error) => Some(format!("NVRTC answers {:?}; install the CUDA toolkit again", error.0)),
    };
    if let Some(mismatch) = mismatch {
        return Ok(Card::Hidden(format!("{} ({}) is not used: {mismatch}", device.id, device.name)));
    }

    let (free, total) = context.mem_get_info()?;
    device.memory = Some(total as u64);
    device.free_memory = Some(free as u64);
    device.driver = format!("CUDA {}", driver.number());
    let domain = context.attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
    let bus = context.attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
    let slot = context.attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?;
    device.bus = Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.0"));
    Ok(Card::Usable(device))
}

/// What the driver has to offer.
#[derive(Clone, Default)]
struct Listing {
    usable: Vec<DeviceInfo>,
    /// Why there are no more.
    troubles: Vec<String>,
    hides_a_card: bool,
}

/// To examine a card takes a context, and to create one is slow. So questions about a listing do not repeat it.
static LATEST_LISTING: Mutex<Option<Listing>> = Mutex::new(None);

impl Listing {
    fn fresh() -> Self {
        let mut listing = Self::default();
        match CudaContext::device_count() {
            Ok(count) => {
                for ordinal in 0..count as usize {
                    listing.add(ordinal);
                }
            }
            Err(error) => listing.troubles.push(refusal(error)),
        }
        *LATEST_LISTING.lock().unwrap_or_else(PoisonError::into_inner) = Some(listing.clone());
        listing
    }

    fn latest() -> Self {
        let latest = LATEST_LISTING.lock().unwrap_or_else(PoisonError::into_inner).clone();
        latest.unwrap_or_else(Self::fresh)
    }

    fn add(&mut self, ordinal: usize) {
        let trouble = match examine(ordinal) {
            Ok(Card::Usable(device)) => return self.usable.push(device),
            Ok(Card::Hidden(trouble)) => trouble,
            Err(error) => format!("cuda{ordinal} is not used: {}", refusal(error)),
        };
        self.troubles.push(trouble);
        self.hides_a_card = true;
    }
}

fn open_driver(device: &DeviceInfo) -> Result<Arc<Cuda>> {
    let ordinal = device.id.strip_prefix("cuda").and_then(|number| number.parse().ok());
    let ordinal = ordinal.ok_or_else(|| Error::Invalid(format!("there is no device {}", device.id)))?;
    Cuda::open(ordinal).map(Arc::new).map_err(|error| explain(device, &error))
}

impl CudaPlugin {
    /// Opens a device and trusts all its kernels. It is for tests with a mock of the driver, on which they do not run.
    #[doc(hidden)]
    pub fn open_unchecked(device: &DeviceInfo) -> Result<Box<dyn Backend>> {
        Ok(Box::new(CandleBackend::running(Way::Kernels(Cores::Tensor), open_driver(device)?, device.clone())))
    }
}

impl Plugin for CudaPlugin {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        Listing::fresh().usable
    }

    fn trouble(&self) -> Option<String> {
        let troubles = Listing::latest().troubles;
        (!troubles.is_empty()).then(|| troubles.join(". "))
    }

    fn hides_a_card(&self) -> bool {
        Listing::latest().hides_a_card
    }

    fn open(&self, device: &DeviceInfo, _: &OpenOptions) -> Result<Box<dyn Backend>> {
        Ok(Box::new(CandleBackend::checked(open_driver(device)?, device.clone())?))
    }
}
