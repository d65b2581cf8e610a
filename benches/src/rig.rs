//! An open device on which cases are set up and timed.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, Op, OpenOptions, Plugin, View};
use serde::Serialize;

/// The memory that is taken to be free where the driver does not tell.
const ASSUMED_FREE: u64 = 2 << 30;

/// How large the cases are.
#[derive(Clone, Copy, Serialize)]
pub struct Sizes {
    /// What these sizes are called. Times can be compared only where that is the same.
    pub name: &'static str,
    /// The bytes that a case passes over before it reads any again, so that no cache on the card serves it.
    pub working_set_bytes: usize,
    /// The rows of a dense matrix.
    pub matrix_rows: usize,
    /// The tokens of a batch.
    pub batch: usize,
    /// The positions in a KV cache.
    pub depth: usize,
}

impl Sizes {
    /// For every GPU in hardware.
    pub const STANDARD: Self =
        Self { name: "standard", working_set_bytes: 384 << 20, matrix_rows: 8192, batch: 1024, depth: 8192 };
    /// For a software adapter, which would otherwise take hours. They show only that the cases run.
    pub const TINY: Self = Self { name: "tiny", working_set_bytes: 1 << 20, matrix_rows: 128, batch: 16, depth: 64 };

    /// The sizes for a device.
    pub fn of(device: &DeviceInfo) -> Self {
        if device.kind == DeviceKind::Software { Self::TINY } else { Self::STANDARD }
    }
}

/// Opens a device for one case after another.
pub struct Rigs<'a> {
    plugin: &'a dyn Plugin,
    device: &'a DeviceInfo,
    open: Option<Rig>,
    /// The device memory that the cases may fill, in bytes.
    room: u64,
    /// The sizes of every case.
    pub sizes: Sizes,
    /// The timed passes of each, of which the fastest counts.
    pub passes: usize,
}

impl<'a> Rigs<'a> {
    /// Opens nothing yet.
    pub fn new(plugin: &'a dyn Plugin, device: &'a DeviceInfo) -> Self {
        let room = device.free_memory.unwrap_or(ASSUMED_FREE) / 2;
        let passes = if device.kind == DeviceKind::Software { 1 } else { 5 };
        Self { plugin, device, open: None, room, sizes: Sizes::of(device), passes }
    }

    /// Shrinks the working set to what a small card has room for, after which the sizes are this card's own.
    pub fn fit_to_memory(&mut self) {
        let most_bytes = (self.room / 2).max(1 << 20) as usize;
        self.sizes.working_set_bytes = self.sizes.working_set_bytes.min(most_bytes);
    }

    /// Runs a case. A back end frees no weights, so the device is opened again when it is full, as after a failure.
    pub fn run<T>(&mut self, case: impl FnOnce(&mut Rig) -> Result<T>) -> Result<T> {
        let mut rig = match self.open.take() {
            Some(rig) => rig,
            None => self.open_rig()?,
        };
        let result = case(&mut rig)?;
        // A back end warns when it takes a slower kernel in place of the one that was to be timed.
        let warnings = rig.backend.take_warnings();
        ensure!(warnings.is_empty(), "{}", warnings.join("; "));
        if rig.backend.usage().peak_bytes + 2 * self.sizes.working_set_bytes as u64 <= self.room {
            self.open = Some(rig);
        }
        Ok(result)
    }

    fn open_rig(&self) -> Result<Rig> {
        let mut backend = self.plugin.open(self.device, &OpenOptions::default())?;
        let probe = View::new(backend.create_buffer(4)?, 1, 4);
        let is_software = self.device.kind == DeviceKind::Software;
        let least_pass = if is_software { Duration::ZERO } else { Duration::from_millis(30) };
        Ok(Rig { backend, sizes: self.sizes, probe, least_pass, passes: self.passes })
    }
}

/// An open device.
pub struct Rig {
    /// Its back end.
    pub backend: Box<dyn Backend>,
    /// The sizes of its cases.
    pub sizes: Sizes,
    /// A few floats. Reading them waits for all that is queued.
    probe: View,
    /// The least time of a timed pass, which makes the wait at its end a small part of it.
    least_pass: Duration,
    passes: usize,
}

impl Rig {
    /// A new buffer.
    pub fn zeros(&mut self, rows: usize, width: usize) -> Result<View> {
        Ok(View::new(self.backend.create_buffer(rows * width)?, rows, width))
    }

    pub(crate) fn holding(&mut self, rows: usize, values: &[f32]) -> Result<View> {
        let view = self.zeros(rows, values.len() / rows)?;
        self.backend.write(view, values)?;
        Ok(view)
    }

    /// Values from -1 to 1. Multiplying zeros takes less power, so a card might clock higher than it does in use.
    pub fn activations(&mut self, rows: usize, width: usize) -> Result<View> {
        let values: Vec<f32> = (0..rows * width).map(|at| (at % 17) as f32 / 8.0 - 1.0).collect();
        self.holding(rows, &values)
    }

    /// Operations that each pass over `bytes` of their own, and together over the working set.
    pub fn copies<T>(&mut self, bytes: usize, mut make: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.sizes.working_set_bytes.div_ceil(bytes)).map(|_| make(self)).collect()
    }

    /// Whether the back end runs all of these.
    pub fn supports(&mut self, ops: &[Op]) -> bool {
        ops.iter().all(|op| self.backend.supports(op))
    }

    /// The time from queuing the first of some operations to the end of the last.
    pub fn time<'a>(&mut self, ops: impl IntoIterator<Item = &'a Op<'a>>) -> Result<Duration> {
        let start = Instant::now();
        for op in ops {
            self.backend.enqueue(op)?;
        }
        self.backend.read(&[self.probe], &mut Vec::new())?;
        Ok(start.elapsed())
    }

    /// The mean time of one of these operations in seconds, or none if the back end declines them.
    pub fn seconds_each(&mut self, ops: &[Op]) -> Result<Option<f64>> {
        if !self.supports(ops) {
            return Ok(None);
        }
        let seconds = self.seconds_a_run(|rig, runs| rig.time(ops.iter().cycle().take(runs * ops.len())))?;
        Ok(Some(seconds / ops.len() as f64))
    }

    /// The seconds for one run of some work. `pass` times as many runs as it is told to.
    pub fn seconds_a_run(&mut self, mut pass: impl FnMut(&mut Self, usize) -> Result<Duration>) -> Result<f64> {
        // The first pass compiles and allocates.
        pass(self, 1)?;
        let mut runs = 1;
        loop {
            let mut fastest = Duration::MAX;
            for _ in 0..self.passes {
                fastest = fastest.min(pass(self, runs)?);
            }
            if fastest >= self.least_pass {
                return Ok(fastest.as_secs_f64() / runs as f64);
            }
            runs *= self.least_pass.div_duration_f64(fastest).ceil().clamp(2.0, 16.0) as usize;
        }
    }

    /// How much is done in a second by operations that each do `work`, or none if the back end declines them.
    pub fn rate(&mut self, ops: &[Op], work: usize) -> Result<Option<f64>> {
        Ok(self.seconds_each(ops)?.map(|seconds| work as f64 / seconds))
    }
}
