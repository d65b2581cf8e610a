//! A simulated GPU that computes nothing, and takes as long as a stated [`Card`] would.
//!
//! Under it the real runner, uploader and CPU pool run in real time, so a machine without a GPU can show how well they
//! overlap. It checks every call as a real back end does. What it returns is finite, and means nothing.
//!
//! Its queues are only the instants at which each will be free, so it has no thread. The calling thread pays what a
//! driver would cost it, and sleeps where it would wait. Uploads take the link's time but read no RAM, so they do not
//! slow the CPU as real ones do.
//!
//! ```
//! use hotseat_backend_api::{OpenOptions, Plugin, View};
//! use hotseat_backend_paced::{Card, PacedPlugin};
//!
//! let mut card = Card::rtx_4070();
//! card.link = 1e9;
//! let plugin = PacedPlugin::new([card]);
//! let mut gpu = plugin.open(&plugin.devices()[0], &OpenOptions::default())?;
//!
//! let view = View::new(gpu.create_buffer(250_000)?, 1, 250_000);
//! gpu.read(&[view], &mut Vec::new())?;
//! assert_eq!(plugin.meters()[0].busy().from_device.as_millis(), 1);
//! # Ok::<(), hotseat_backend_api::Error>(())
//! ```

mod backend;
mod buffers;
mod card;
mod clock;
mod cost;
mod meter;
mod overlap;
mod queues;
mod slots;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use card::Card;
use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, Error, Extensions, OpenOptions, Plugin, Result};
pub use meter::{Busy, Entry, Meter, Task};

use crate::backend::PacedBackend;
use crate::clock::{Clock, WallClock};
use crate::queues::Gpu;

/// Simulated GPUs, named `paced0`, `paced1` and so on. By default they are [`Card::rtx_4070`] and
/// [`Card::rtx_5060_ti`].
#[derive(Clone)]
pub struct PacedPlugin {
    gpus: Vec<Arc<Gpu>>,
}

impl PacedPlugin {
    /// What its devices' ids start with.
    pub const NAME: &str = "paced";

    /// One device for each card.
    pub fn new(cards: impl IntoIterator<Item = Card>) -> Self {
        Self::with_clock(cards, &(Arc::new(WallClock) as Arc<dyn Clock>))
    }

    fn with_clock(cards: impl IntoIterator<Item = Card>, clock: &Arc<dyn Clock>) -> Self {
        Self { gpus: cards.into_iter().map(|card| Arc::new(Gpu::new(card, Arc::clone(clock)))).collect() }
    }

    /// For each device, what tells how it spends its time.
    pub fn meters(&self) -> Vec<Meter> {
        self.gpus.iter().cloned().map(Meter).collect()
    }
}

impl Default for PacedPlugin {
    fn default() -> Self {
        Self::new([Card::rtx_4070(), Card::rtx_5060_ti()])
    }
}

fn describe(index: usize, card: &Card) -> DeviceInfo {
    let name = format!("simulated {} on a {} GB/s link", card.name, card.link / 1e9);
    let mut info = DeviceInfo::new(format!("{}{index}", PacedPlugin::NAME), name, DeviceKind::Simulated);
    info.extensions = Extensions::ALL;
    info.memory = Some(card.memory);
    info.free_memory = Some(card.memory);
    info
}

impl Plugin for PacedPlugin {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        self.gpus.iter().enumerate().map(|(index, gpu)| describe(index, &gpu.card)).collect()
    }

    fn open(&self, device: &DeviceInfo, _: &OpenOptions) -> Result<Box<dyn Backend>> {
        let Some((info, gpu)) = self.devices().into_iter().zip(&self.gpus).find(|(info, _)| info.id == device.id)
        else {
            return Err(Error::Invalid(format!("{} is not one of this plugin's simulated devices", device.id)));
        };
        gpu.card.check()?;
        Ok(Box::new(PacedBackend::new(info, Arc::clone(gpu))))
    }
}
