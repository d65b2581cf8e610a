//! What a device can do in a second: measured once for each device and driver, and kept in the user's cache folder.

mod by_type;
mod disk;
mod measure;
mod measure_types;

use std::path::{Path, PathBuf};

#[cfg(test)]
pub(crate) use by_type::Rates;
pub(crate) use by_type::{Form, TypeSpeeds, Wanted, type_speeds};
pub(crate) use disk::{Disk, has_expert_files};
use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind};
pub(crate) use measure_types::shape_factor;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::plugins::Choice;

const VERSION: u32 = 1;

/// How the key of every record begins. The first release put its own version here; were that to follow the package's,
/// each upgrade would lose the records that users have.
const KEY_PREFIX: &str = "0.1.0";

/// Where the planner gets a device's speeds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Calibration {
    /// From the cache folder, after measuring them if they are not there.
    #[default]
    Kept,
    /// By measuring them again.
    Fresh,
    /// Round figures for a desktop and its GPU. Nothing is measured, read or written.
    Nominal,
}

/// A device's rates, in bytes a second, and its latencies, in seconds. Weights are `Q4_K`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Speeds {
    /// Experts computed for one token.
    pub read: f64,
    /// Experts computed for a large batch, each counted once for every token that it meets.
    pub batch: f64,
    /// What the smallest operation takes.
    pub operation: f64,
    /// From a write to the end of a read that waits for it.
    pub round_trip: f64,
    /// Uploads; none for the host.
    pub link: f64,
    /// Uploads while the CPU computes experts.
    pub contended_link: f64,
    /// The share of its own rate that the CPU keeps meanwhile.
    pub host_share: f64,
    /// Whether these were measured on this machine.
    pub measured: bool,
}

impl Speeds {
    pub(crate) const HOST: Self = Self {
        read: 40e9,
        batch: 400e9,
        operation: 1e-6,
        round_trip: 0.0,
        link: 0.0,
        contended_link: 0.0,
        host_share: 1.0,
        measured: false,
    };
    /// On PCIe 4 with four lanes.
    pub(crate) const GPU: Self = Self {
        read: 300e9,
        batch: 8e12,
        operation: 5e-6,
        round_trip: 50e-6,
        link: 8e9,
        contended_link: 8e9,
        host_share: 0.9,
        measured: false,
    };

    pub(crate) fn nominal(device: &DeviceInfo) -> Self {
        if device.kind == DeviceKind::Cpu { Self::HOST } else { Self::GPU }
    }

    /// The same behind a link of at most this rate.
    pub(crate) fn limited(self, link: f64) -> Self {
        let contended_link = self.contended_link.min(link);
        let host_share = if contended_link < self.contended_link {
            1.0 - (1.0 - self.host_share) * contended_link / self.contended_link
        } else {
            self.host_share
        };
        Self { link: self.link.min(link), contended_link, host_share, ..self }
    }

    fn is_plausible(&self, device: &DeviceInfo) -> bool {
        let links = [self.link, self.contended_link].into_iter().filter(|_| device.kind != DeviceKind::Cpu);
        [self.read, self.batch, self.operation, self.round_trip, self.host_share]
            .into_iter()
            .chain(links)
            .all(|figure| figure.is_normal() && figure > 0.0)
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    device: String,
    speeds: Speeds,
}

/// The speeds of a GPU, or with none those of the host. A GPU is opened for the purpose, so that the memory that this
/// takes is given back; where more than `room` would be needed, or it has no slots, its speeds are nominal.
pub(crate) fn speeds(
    host: &mut dyn Backend,
    gpu: Option<&Choice>,
    how: Calibration,
    room: Option<u64>,
) -> Result<Speeds> {
    let info = gpu.map_or(host.device(), |gpu| &gpu.info).clone();
    if how == Calibration::Nominal {
        return Ok(Speeds::nominal(&info));
    }
    // A link is measured beside the host's threads, whose number is in the host's name.
    let device = key(&info, gpu.map_or("", |_| &host.device().name));
    if gpu.is_none() && how == Calibration::Fresh {
        by_type::forget(&device);
    }
    // A simulated GPU's figures are a program's to change, and are no record of this machine.
    let path = if info.kind == DeviceKind::Simulated { None } else { path_for(&device) };
    let kept = path.as_deref().filter(|_| how == Calibration::Kept).and_then(read);
    if let Some(record) = kept.filter(|record| record.device == device && record.speeds.is_plausible(&info)) {
        return Ok(record.speeds);
    }
    let speeds = match gpu {
        None => measure::host(host)?,
        Some(_) if room.into_iter().chain(info.free_memory).any(|room| room < measure::device_bytes(&info)) => {
            return Ok(Speeds::GPU);
        }
        Some(gpu) => match measure::gpu(host, &mut *gpu.open(&Default::default())?) {
            Err(hotseat_backend_api::Error::Unsupported { .. }) => return Ok(Speeds::GPU),
            measured => measured?,
        },
    };
    // Without the record they are only measured again.
    _ = path.map(|path| write(&path, &Record { version: VERSION, device, speeds }));
    Ok(speeds)
}

/// What a record is of: a device, and for a GPU the name of the host that it is `beside`.
fn key(device: &DeviceInfo, beside: &str) -> String {
    [KEY_PREFIX, &device.name, &device.driver, device.bus.as_deref().unwrap_or_default(), beside].join(" ")
}

fn path_for(device: &str) -> Option<PathBuf> {
    const LONGEST_NAME: usize = 200;
    let words: Vec<_> = device.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let name: String = words.join("-").chars().take(LONGEST_NAME).collect();
    Some(hotseat_checkpoint::files::cache_folder().ok()?.join("calibration").join(name + ".json"))
}

fn read(path: &Path) -> Option<Record> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok().filter(|record: &Record| record.version == VERSION)
}

fn write(path: &Path, record: &Record) -> std::io::Result<()> {
    hotseat_checkpoint::files::write_whole(path, &serde_json::to_vec_pretty(record)?)
}
