//! Timing scattered reads in one mode.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rand::seq::SliceRandom;

use super::Landing;
use crate::Result;
use crate::disk::{DiskLayer, Piece};

/// More than a fast disk reads in the time.
const MOST_PIECES: usize = 8192;
/// Only this much of a larger piece is read. It bounds the memory, and the time that a slow disk takes to stop.
pub(super) const LONGEST_READ: usize = 4 << 20;

const TIME_FOR_LATENCY: Duration = Duration::from_millis(60);
const MOST_LONE_READS: usize = 32;

/// How many of a turn's last reads are looked for in the page cache.
const READS_LOOKED_FOR: usize = 16;
/// The share of those that may be found. A few pages always stay, because a mapped header or norm shares their folio.
const MOST_CACHED_SHARE: f64 = 0.1;

pub(super) fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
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
pub(in crate::disk) struct Trial {
    layers: Vec<DiskLayer>,
    /// In an order that is new each time, since a disk has a cache of its own.
    targets: Vec<Target>,
    /// How many reads have been started. Only a small model's targets are read more than once.
    reads: AtomicUsize,
    /// Each turn's bytes a second.
    pub(super) rates: Vec<f64>,
    /// For some reads of each turn, whether their pages may still have been in the page cache after it.
    stayed_cached: Vec<bool>,
}

impl Trial {
    pub(in crate::disk) fn new(layers: Vec<DiskLayer>) -> Self {
        let mut targets = Vec::new();
        for (index, layer) in layers.iter().enumerate() {
            let pieces = (0..layer.experts()).flat_map(|expert| layer.pieces(expert..expert + 1));
            targets.extend(pieces.map(|piece| Target { layer: index, piece }));
        }
        targets.shuffle(&mut rand::rng());
        targets.truncate(MOST_PIECES);
        Self { layers, targets, reads: AtomicUsize::new(0), rates: Vec::new(), stayed_cached: Vec::new() }
    }

    pub(in crate::disk) fn bytes(&self) -> usize {
        self.targets.iter().map(Target::read_bytes).sum()
    }

    fn nth_target(&self, read: usize) -> &Target {
        &self.targets[read % self.targets.len()]
    }

    /// Reads the next target as the file has it, and returns the number of bytes.
    fn read_next(&self, buffer: &mut Landing) -> Result<usize> {
        let target = self.nth_target(self.reads.fetch_add(1, Ordering::Relaxed));
        let layer = &self.layers[target.layer];
        let (file, range) = layer.place_of(&target.piece);
        let bytes = target.read_bytes().min((range.end - range.start) as usize);
        let out = buffer.take(bytes.next_multiple_of(layer.alignment()));
        file.read(range.start..range.start + bytes as u64, out).map_err(|failed| layer.error(&target.piece, failed))?;
        Ok(bytes)
    }

    /// Reads with a thread for each buffer until the time is up, or every target has been read.
    pub(in crate::disk) fn take_turn(&mut self, time: Duration, buffers: &mut [Landing]) -> Result<()> {
        let reads_before = *self.reads.get_mut();
        let last_read = reads_before + self.targets.len();
        let trial = &*self;
        let work = |buffer: &mut Landing| -> Result<Effort> {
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
        for read in reads.rev().take(READS_LOOKED_FOR) {
            self.stayed_cached.push(self.may_be_cached(read));
        }
        Ok(())
    }

    /// Whether the system has confirmed that the pages which were read are gone again. They stay, and so were probably
    /// there before, if another program has mapped them or has only just written them.
    pub(in crate::disk) fn has_dropped_its_pages(&self) -> bool {
        let cached = self.stayed_cached.iter().filter(|&&is_cached| is_cached).count();
        cached as f64 <= MOST_CACHED_SHARE * self.stayed_cached.len() as f64
    }

    fn may_be_cached(&self, read: usize) -> bool {
        let target = self.nth_target(read);
        let (file, range) = self.layers[target.layer].place_of(&target.piece);
        let middle = range.start + (range.end - range.start).min(LONGEST_READ as u64) / 2;
        file.has_cached(middle) != Some(false)
    }

    /// The median of what reads take one at a time, beyond their bytes at the sustained rate.
    pub(super) fn latency(&self, bytes_per_second: f64, buffer: &mut Landing) -> Result<f64> {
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
