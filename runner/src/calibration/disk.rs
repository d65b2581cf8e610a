//! The speed of the disk that holds a model, and how it is best read.

use serde::{Deserialize, Serialize};

use crate::DiskReads;
use crate::disk::ReadMode;

/// A disk, as far as planning goes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Disk {
    pub(crate) mode: ReadMode,
    /// In reads of the size of an expert's matrices, a few at a time.
    pub(crate) bytes_per_second: f64,
    /// What a read takes beyond its bytes.
    pub(crate) latency_seconds: f64,
    /// Why the mode is not direct, unless that was asked for.
    pub(crate) why_ordinary: Option<String>,
    pub(crate) is_measured: bool,
}

impl Disk {
    /// Round figures for an NVMe SSD on PCIe 3.
    pub(crate) fn nominal(reads: DiskReads) -> Self {
        Self {
            mode: if reads == DiskReads::Ordinary { ReadMode::Ordinary } else { ReadMode::Direct },
            bytes_per_second: 3e9,
            latency_seconds: 100e-6,
            why_ordinary: None,
            is_measured: false,
        }
    }
}
