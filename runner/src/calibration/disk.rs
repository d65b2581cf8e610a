//! The speed of the disk that holds a model, and how it is best read. It is kept in a file of its own for each disk.

use serde::{Deserialize, Serialize};

use super::{Calibration, KEY_PREFIX, path_for};
use crate::disk::{self, DiskSpeed, Files, ReadMode};
use crate::model::{Experts, Model};
use crate::{DiskReads, Result};

const VERSION: u32 = 1;

/// Fewer experts than this may all be in the disk's own cache, so their speed is not taken for a larger model's.
const SMALL_MODEL_BYTES: usize = 256 << 20;

/// A disk, as far as planning goes.
#[derive(Clone, Debug)]
pub(crate) struct Disk {
    pub(crate) speed: DiskSpeed,
    /// Whether the speed was measured on this machine.
    pub(crate) is_measured: bool,
    /// Whether it is that of a described machine. A speed that is neither is a round figure.
    pub(crate) is_described: bool,
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    disk: String,
    speed: DiskSpeed,
}

impl Disk {
    /// Round figures for an NVMe SSD on PCIe 3.
    pub(crate) fn nominal(reads: DiskReads) -> Self {
        let speed = DiskSpeed {
            mode: if reads == DiskReads::Ordinary { ReadMode::Ordinary } else { ReadMode::Direct },
            bytes_per_second: 3e9,
            bytes_per_second_beside_cpu: 3e9,
            latency_seconds: 100e-6,
            why_ordinary: None,
        };
        Self { speed, is_measured: false, is_described: false }
    }

    /// The disk that holds a model's experts, which must be in files.
    pub(crate) fn of(model: &Model, reads: DiskReads, threads: Option<usize>, how: Calibration) -> Result<Self> {
        if reads == DiskReads::Direct {
            check_direct_reads(model)?;
        }
        if how == Calibration::Nominal {
            return Ok(Self::nominal(reads));
        }
        let threads = threads.unwrap_or_else(|| num_cpus::get_physical().min(num_cpus::get()));
        let key = key(model, reads, threads);
        let kept = key.as_deref().filter(|_| how == Calibration::Kept).and_then(read);
        if let Some(speed) = kept {
            return Ok(Self::measured(speed));
        }
        let speed = disk::measure(model, reads, threads)?;
        if let Some(disk) = key {
            // Without the record it is only measured again.
            _ = write(&Record { version: VERSION, disk, speed: speed.clone() });
        }
        Ok(Self::measured(speed))
    }

    fn measured(speed: DiskSpeed) -> Self {
        Self { speed, is_measured: true, is_described: false }
    }
}

fn experts_of(model: &Model) -> impl Iterator<Item = &Experts> {
    model.layers.iter().filter_map(|layer| Some(&layer.routed.as_ref()?.experts))
}

/// Whether a model's experts are in files on this machine, as those of an outline or of a synthetic model are not.
pub(crate) fn has_expert_files(model: &Model) -> bool {
    experts_of(model).all(Experts::is_in_files)
}

/// Fails if any of the model's files refuses direct reads, which a kept speed would not show.
fn check_direct_reads(model: &Model) -> Result<()> {
    let mut files = Files::new(ReadMode::Direct).chosen_by(DiskReads::Direct);
    for experts in experts_of(model) {
        experts.on_disk(&mut files)?;
    }
    Ok(())
}

/// What a record is of. There is none where the system does not tell which disk holds the files.
fn key(model: &Model, reads: DiskReads, threads: usize) -> Option<String> {
    let option = match reads {
        DiskReads::Auto => "auto",
        DiskReads::Direct => "direct",
        DiskReads::Ordinary => "ordinary",
    };
    let expert_bytes: usize = experts_of(model).map(|experts| experts.shape.bytes() * model.config.experts).sum();
    let size = if expert_bytes < SMALL_MODEL_BYTES { "small" } else { "large" };
    Some(format!("{KEY_PREFIX} disk {option} {size} {threads} threads {}", disk::identity(model)?))
}

fn read(key: &str) -> Option<DiskSpeed> {
    let record: Record = serde_json::from_slice(&std::fs::read(path_for(key)?).ok()?).ok()?;
    let DiskSpeed { bytes_per_second, bytes_per_second_beside_cpu, latency_seconds, .. } = record.speed;
    let is_rate = |rate: f64| rate.is_normal() && rate > 0.0;
    let is_plausible = is_rate(bytes_per_second) && is_rate(bytes_per_second_beside_cpu) && latency_seconds >= 0.0;
    (record.version == VERSION && record.disk == key && is_plausible).then_some(record.speed)
}

fn write(record: &Record) -> std::io::Result<()> {
    let Some(path) = path_for(&record.disk) else { return Ok(()) };
    hotseat_checkpoint::files::write_whole(&path, &serde_json::to_vec_pretty(record)?)
}
