//! How fast a model's disk gives up its experts, and in which mode.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use hotseat_backend_api::HostMemory;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use super::{DiskLayer, DiskReads, Files, Piece, READERS, ReadMode, not_in_files};
use crate::Result;
use crate::model::{Experts, Model};

/// Layers enough to scatter the reads over the whole model, without opening each of a hundred shards.
const MOST_LAYERS: usize = 16;
/// More than a fast disk reads in the time.
const MOST_PIECES: usize = 8192;
/// Only this much of a larger piece is read. It bounds the memory, and the time that a slow disk takes to stop.
const LONGEST_READ: usize = 4 << 20;

/// The modes take turns, so that a passing load on the disk does not decide between them.
const ROUNDS: u32 = 3;
/// For all rounds together. No round starts once this has passed.
const TIME_FOR_RATE: Duration = Duration::from_millis(360);
const TIME_FOR_LATENCY: Duration = Duration::from_millis(60);
const MOST_LONE_READS: usize = 32;

/// With fewer bytes to read, a comparison of the modes would be one of noise.
const LEAST_BYTES_TO_COMPARE: usize = 64 << 20;
/// Ordinary reads spend CPU time on a copy, so they must be this many times as fast in every round.
const CLEARLY_FASTER: f64 = 1.25;
/// How many of a turn's last reads are looked for in the page cache.
const READS_LOOKED_FOR: usize = 16;

/// What [`measure`] found. A read of `bytes` alone takes `latency_seconds + bytes / bytes_per_second`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DiskSpeed {
    pub(crate) mode: ReadMode,
    /// With every reader busy.
    pub(crate) bytes_per_second: f64,
    /// What a read alone takes beyond its bytes at that rate.
    pub(crate) latency_seconds: f64,
    /// Why the mode is ordinary, unless that was asked for. It is a clause that can follow "because".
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

/// Reads scattered pieces of the model for less than half a second, or on a very slow disk for one round.
pub(crate) fn measure(model: &Model, option: DiskReads) -> Result<DiskSpeed> {
    measure_with(model, option, Files::new(ReadMode::Direct))
}

pub(super) fn measure_with(model: &Model, option: DiskReads, direct_files: Files) -> Result<DiskSpeed> {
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

    let buffer_bytes = trials.iter().map(Trial::longest_read).max().unwrap_or(0);
    let mut buffers = (0..READERS).map(|_| touched_buffer(buffer_bytes)).collect::<Result<Vec<_>>>()?;
    let turn = TIME_FOR_RATE / (ROUNDS * trials.len() as u32);
    let started = Instant::now();
    for _ in 0..ROUNDS {
        for trial in &mut trials {
            trial.take_turn(turn, &mut buffers)?;
        }
        if started.elapsed() >= TIME_FOR_RATE {
            break;
        }
    }

    // Ordinary reads that the page cache may have served say nothing of the disk. Direct ones then stand for them.
    let direct = &trials[0];
    let ordinary = trials.get(1).filter(|ordinary| ordinary.has_dropped_its_pages);
    let why_slower = ordinary.and_then(|ordinary| why_direct_is_slower(&direct.rates, &ordinary.rates));
    let why_ordinary = if option == DiskReads::Auto { refusal.or(why_slower) } else { None };
    let is_ordinary = option == DiskReads::Ordinary || why_ordinary.is_some();
    let chosen = if is_ordinary { ordinary.unwrap_or(direct) } else { direct };
    let bytes_per_second = median(&chosen.rates);
    Ok(DiskSpeed {
        mode: if is_ordinary { ReadMode::Ordinary } else { ReadMode::Direct },
        bytes_per_second,
        latency_seconds: chosen.latency(bytes_per_second, &mut buffers[0])?,
        why_ordinary,
    })
}

/// Returns nothing unless ordinary reads were clearly faster in every round. Rates are in bytes a second.
pub(super) fn why_direct_is_slower(direct: &[f64], ordinary: &[f64]) -> Option<String> {
    let always_loses = direct.iter().zip(ordinary).all(|(direct, ordinary)| *ordinary > CLEARLY_FASTER * direct);
    let [direct, ordinary] = [direct, ordinary].map(|rates| median(rates) / 1e9);
    always_loses.then(|| format!("direct reads measured {direct:.2} GB/s, and ordinary ones {ordinary:.2}"))
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

/// Its pages exist before the first read, as a cache's do once it is full.
fn touched_buffer(bytes: usize) -> Result<HostMemory> {
    let mut buffer = HostMemory::for_weights(bytes)?;
    buffer.fill(1);
    Ok(buffer)
}

/// At least one layer, and at most [`MOST_LAYERS`] that are evenly spread.
fn open_layers(model: &Model, files: &mut Files) -> Result<Vec<DiskLayer>> {
    let routed: Vec<&Experts> = model.layers.iter().filter_map(|layer| Some(&layer.routed.as_ref()?.experts)).collect();
    if routed.is_empty() {
        return Err(not_in_files());
    }
    routed.iter().step_by(routed.len().div_ceil(MOST_LAYERS)).map(|experts| experts.on_disk(files)).collect()
}

/// A piece of one of a trial's layers.
struct Target {
    layer: usize,
    piece: Piece,
}

impl Target {
    fn read_bytes(&self) -> usize {
        self.piece.buffer_bytes().min(LONGEST_READ)
    }
}

/// What one thread did in one turn.
struct Effort {
    bytes: usize,
    started: Instant,
    ended: Instant,
}

/// The measurement of one mode.
struct Trial {
    layers: Vec<DiskLayer>,
    /// In an order that is new each time, since a disk has a cache of its own.
    targets: Vec<Target>,
    /// How many reads have been started. Only a small model's targets are read more than once.
    reads: AtomicUsize,
    /// Each turn's bytes a second.
    rates: Vec<f64>,
    /// Whether the system has confirmed after every turn that the pages which were read are gone. Pages stay if another
    /// program has mapped them or has only just written them.
    has_dropped_its_pages: bool,
}

impl Trial {
    fn new(layers: Vec<DiskLayer>) -> Self {
        let mut targets = Vec::new();
        for (index, layer) in layers.iter().enumerate() {
            let pieces = (0..layer.experts()).flat_map(|expert| layer.pieces(expert..expert + 1));
            targets.extend(pieces.map(|piece| Target { layer: index, piece }));
        }
        targets.shuffle(&mut rand::rng());
        targets.truncate(MOST_PIECES);
        Self { layers, targets, reads: AtomicUsize::new(0), rates: Vec::new(), has_dropped_its_pages: true }
    }

    fn bytes(&self) -> usize {
        self.targets.iter().map(Target::read_bytes).sum()
    }

    fn longest_read(&self) -> usize {
        self.targets.iter().map(Target::read_bytes).max().unwrap_or(0)
    }

    fn nth_target(&self, read: usize) -> &Target {
        &self.targets[read % self.targets.len()]
    }

    /// Reads the next target as the file has it, and returns the number of bytes.
    fn read_next(&self, buffer: &mut [u8]) -> Result<usize> {
        let target = self.nth_target(self.reads.fetch_add(1, Ordering::Relaxed));
        let layer = &self.layers[target.layer];
        let (file, range) = layer.place_of(&target.piece);
        let bytes = target.read_bytes().min((range.end - range.start) as usize);
        let out = &mut buffer[..bytes.next_multiple_of(layer.alignment())];
        file.read(range.start..range.start + bytes as u64, out).map_err(|failed| layer.error(&target.piece, failed))?;
        Ok(bytes)
    }

    /// Reads with a thread for each buffer until the time is up, or every target has been read.
    fn take_turn(&mut self, time: Duration, buffers: &mut [HostMemory]) -> Result<()> {
        let reads_before = *self.reads.get_mut();
        let last_read = reads_before + self.targets.len();
        let trial = &*self;
        let work = |buffer: &mut HostMemory| -> Result<Effort> {
            let started = Instant::now();
            let mut bytes = trial.read_next(buffer)?;
            while started.elapsed() < time && trial.reads.load(Ordering::Relaxed) < last_read {
                bytes += trial.read_next(buffer)?;
            }
            Ok(Effort { bytes, started, ended: Instant::now() })
        };
        let efforts = std::thread::scope(|scope| {
            let threads: Vec<_> = buffers.iter_mut().map(|buffer| scope.spawn(|| work(buffer))).collect();
            let results = threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            results.collect::<Result<Vec<_>>>()
        })?;

        let bytes: usize = efforts.iter().map(|effort| effort.bytes).sum();
        let started = efforts.iter().map(|effort| effort.started).min().expect("there is a reader");
        let ended = efforts.iter().map(|effort| effort.ended).max().expect("there is a reader");
        self.rates.push(bytes as f64 / (ended - started).max(Duration::from_micros(1)).as_secs_f64());

        let reads = reads_before..*self.reads.get_mut();
        self.has_dropped_its_pages &= reads.rev().take(READS_LOOKED_FOR).all(|read| self.is_uncached(read));
        Ok(())
    }

    fn is_uncached(&self, read: usize) -> bool {
        let target = self.nth_target(read);
        let (file, range) = self.layers[target.layer].place_of(&target.piece);
        let middle = range.start + (range.end - range.start).min(LONGEST_READ as u64) / 2;
        file.has_cached(middle) == Some(false)
    }

    /// The median of what reads take one at a time, beyond their bytes at the sustained rate.
    fn latency(&self, bytes_per_second: f64, buffer: &mut [u8]) -> Result<f64> {
        let started = Instant::now();
        let mut excesses = Vec::new();
        while excesses.is_empty() || (excesses.len() < MOST_LONE_READS && started.elapsed() < TIME_FOR_LATENCY) {
            let read_started = Instant::now();
            let bytes = self.read_next(buffer)?;
            excesses.push(read_started.elapsed().as_secs_f64() - bytes as f64 / bytes_per_second);
        }
        Ok(median(&excesses).max(0.0))
    }
}
