//! How fast a model's disk gives up its experts, and in which mode.

mod busy;
mod landing;
mod trial;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

pub(super) use landing::Landing;
use serde::{Deserialize, Serialize};
pub(super) use trial::Trial;
use trial::{LONGEST_READ, median};

use super::{DiskLayer, DiskReads, Files, READERS, ReadMode, not_in_files};
use crate::Result;
use crate::model::{Experts, Model};

/// Layers enough to scatter the reads over the whole model, without opening each of a hundred shards.
const MOST_LAYERS: usize = 16;

/// The modes take turns, so that a passing load on the disk does not decide between them.
const ROUNDS: u32 = 3;
/// For all rounds together. No round starts once this has passed.
const TIME_FOR_RATE: Duration = Duration::from_millis(360);

/// With fewer bytes to read, a comparison of the modes would be one of noise.
const LEAST_BYTES_TO_COMPARE: usize = 64 << 20;
/// Ordinary reads spend CPU time on a copy, so they must be this many times as fast in every round.
const CLEARLY_FASTER: f64 = 1.25;

/// What [`measure`] found. A read of `bytes` alone takes `latency_seconds + bytes / bytes_per_second`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DiskSpeed {
    pub(crate) mode: ReadMode,
    /// With every reader busy.
    pub(crate) bytes_per_second: f64,
    /// The same while the CPU's threads are busy too, which is what predictions use.
    pub(crate) bytes_per_second_beside_cpu: f64,
    /// What a read alone takes beyond its bytes at that rate.
    pub(crate) latency_seconds: f64,
    /// Why the mode is ordinary, unless that was asked for. It is a clause that can follow "since".
    pub(crate) why_ordinary: Option<String>,
}

/// A name to keep a measurement under, of letters, digits and hyphens. It stands for the file systems that hold the
/// experts, and for the size of their pieces to a factor of two, since small reads are far slower than large ones.
pub(crate) fn identity(model: &Model) -> Option<String> {
    let layers = open_layers(model, &mut Files::new(ReadMode::Ordinary)).ok()?;
    let mut volumes = BTreeSet::new();
    let mut sizes = Vec::new();
    for layer in &layers {
        for piece in layer.pieces(0..1) {
            let (file, _) = layer.place_of(&piece);
            volumes.insert(file.volume()?);
            sizes.push(piece.file_bytes().min(LONGEST_READ));
        }
    }
    let typical_size = sizes.iter().sum::<usize>().checked_div(sizes.len())?;
    Some(format!("{}-reads-{}", Vec::from_iter(volumes).join("-"), typical_size.next_power_of_two()))
}

/// Reads scattered pieces of the model for less than a second, or on a very slow disk for two rounds. `threads` is
/// the number that will compute.
pub(crate) fn measure(model: &Model, option: DiskReads, threads: usize) -> Result<DiskSpeed> {
    measure_with(model, option, threads, Files::new(ReadMode::Direct))
}

pub(super) fn measure_with(model: &Model, option: DiskReads, threads: usize, direct_files: Files) -> Result<DiskSpeed> {
    let mut direct_files = direct_files.chosen_by(option);
    let direct = Trial::new(open_layers(model, &mut direct_files)?);
    let refusal = direct_files.refusal().map(str::to_owned);
    let tries_ordinary = match option {
        DiskReads::Auto => direct.bytes() >= LEAST_BYTES_TO_COMPARE,
        DiskReads::Direct => false,
        DiskReads::Ordinary => true,
    };
    let mut trials = vec![direct];
    if tries_ordinary && refusal.is_none() {
        trials.push(Trial::new(open_layers(model, &mut Files::new(ReadMode::Ordinary))?));
    }

    let model_bytes = trials.iter().map(Trial::bytes).max().unwrap_or(0);
    let mut buffers = (0..READERS).map(|_| Landing::new(model_bytes)).collect::<Result<Vec<_>>>()?;
    take_rounds(&mut trials, &mut buffers)?;

    // Ordinary reads that the page cache may have served say nothing of the disk. Direct ones then stand for them.
    let direct = &trials[0];
    let ordinary = trials.get(1).filter(|ordinary| ordinary.has_dropped_its_pages());
    let why_slower = ordinary.and_then(|ordinary| why_direct_is_slower(&direct.rates, &ordinary.rates));
    let why_ordinary = if option == DiskReads::Auto { refusal.or(why_slower) } else { None };
    let is_ordinary = option == DiskReads::Ordinary || why_ordinary.is_some();
    let takes_ordinary_figures = is_ordinary && ordinary.is_some();
    let chosen = if takes_ordinary_figures { &mut trials[1] } else { &mut trials[0] };
    let bytes_per_second = median(&chosen.rates);
    let latency_seconds = chosen.latency(bytes_per_second, &mut buffers[0])?;

    let mut bytes_per_second_beside_cpu = bytes_per_second;
    if chosen.bytes() >= LEAST_BYTES_TO_COMPARE {
        chosen.rates.clear();
        busy::beside_busy_threads(threads, || take_rounds(std::slice::from_mut(chosen), &mut buffers))?;
        bytes_per_second_beside_cpu = median(&chosen.rates).min(bytes_per_second);
    }
    Ok(DiskSpeed {
        mode: if is_ordinary { ReadMode::Ordinary } else { ReadMode::Direct },
        bytes_per_second,
        bytes_per_second_beside_cpu,
        latency_seconds,
        why_ordinary,
    })
}

/// Adds a rate to each trial for each round.
fn take_rounds(trials: &mut [Trial], buffers: &mut [Landing]) -> Result<()> {
    let turn = TIME_FOR_RATE / (ROUNDS * trials.len() as u32);
    let started = Instant::now();
    for _ in 0..ROUNDS {
        for trial in trials.iter_mut() {
            trial.take_turn(turn, buffers)?;
        }
        if started.elapsed() >= TIME_FOR_RATE {
            break;
        }
    }
    Ok(())
}

/// Returns nothing unless ordinary reads were clearly faster in every round. Rates are in bytes a second.
pub(super) fn why_direct_is_slower(direct: &[f64], ordinary: &[f64]) -> Option<String> {
    let always_loses = direct.iter().zip(ordinary).all(|(direct, ordinary)| *ordinary > CLEARLY_FASTER * direct);
    let [direct, ordinary] = [direct, ordinary].map(|rates| median(rates) / 1e9);
    always_loses.then(|| format!("direct reads measured {direct:.2} GB/s, and ordinary ones {ordinary:.2}"))
}

/// At least one layer, and at most [`MOST_LAYERS`] that are evenly spread.
pub(super) fn open_layers(model: &Model, files: &mut Files) -> Result<Vec<DiskLayer>> {
    let routed: Vec<&Experts> = model.layers.iter().filter_map(|layer| Some(&layer.routed.as_ref()?.experts)).collect();
    if routed.is_empty() {
        return Err(not_in_files());
    }
    routed.iter().step_by(routed.len().div_ceil(MOST_LAYERS)).map(|experts| experts.on_disk(files)).collect()
}
