//! One suite for every back end: each operation against a slow, obvious twin, at awkward sizes.
//!
//! Every view has an offset and gaps between its rows, and the gaps must come back untouched.

mod cases;
mod extended;
mod optional;
mod overlap;
mod reference;
mod sequences;
mod spot_check;

use std::io::Write;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

#[doc(hidden)]
pub use self::spot_check::spot_check;
use crate::{Backend, DeviceInfo, Error, Op, Plugin, View};

/// A case that a back end got wrong.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// It returned an error.
    #[error(transparent)]
    Backend(#[from] Error),
    /// It returned the wrong numbers.
    #[error("{0}")]
    Mismatch(String),
}

/// Runs every case, and stops at the first that fails.
///
/// A back end may decline the cases for several sequences, such as those that save and free states, by returning
/// [`Error::Unsupported`]. It may also do without an expert cache, [`Overlap`](crate::Overlap), the operations
/// that only save time, and what only some model families need.
pub fn run(backend: &mut dyn Backend) -> Result<(), Failure> {
    let rig = &mut Rig::new(backend);
    run_required(rig)?;
    let extended_cases = extended::CASES.iter().map(|case| &case.run);
    for case in OPTIONAL_CASES.iter().chain(&sequences::CASES).chain(extended_cases) {
        match case(rig) {
            Err(Failure::Backend(Error::Unsupported { .. })) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

/// As [`run`] without the cases of [`run_extended`], but to decline a case for several sequences is a failure.
pub fn run_with_sequences(backend: &mut dyn Backend) -> Result<(), Failure> {
    let rig = &mut Rig::new(backend);
    run_required(rig)?;
    run_optional(rig)?;
    for case in sequences::CASES {
        case(rig)?;
    }
    Ok(())
}

/// Runs the cases for what only some model families need, or those of them whose names contain `filter`. To decline one
/// is a failure.
#[doc(hidden)]
pub fn run_extended(backend: &mut dyn Backend, filter: &str) -> Result<(), Failure> {
    let mut cases = extended::CASES.iter().filter(|case| case.name.contains(filter)).peekable();
    if cases.peek().is_none() {
        return Err(Failure::Mismatch(format!("no case has `{filter}` in its name")));
    }
    for case in cases {
        // Each has random numbers of its own, so that it fails alike alone and among the others.
        (case.run)(&mut Rig::new(backend))?;
    }
    Ok(())
}

/// Runs only the cases for what a back end may do without, and has not declined: [`Overlap`](crate::Overlap) and the
/// operations that only save time.
#[doc(hidden)]
pub fn run_only_optional(backend: &mut dyn Backend) -> Result<(), Failure> {
    run_optional(&mut Rig::new(backend))
}

/// Runs only the cases for [`Experts::chosen`](crate::op::Experts::chosen).
#[doc(hidden)]
pub fn run_only_known_routing(backend: &mut dyn Backend) -> Result<(), Failure> {
    cases::experts_whose_routing_is_known(&mut Rig::new(backend))
}

const OPTIONAL_CASES: [fn(&mut Rig) -> Outcome; 4] =
    [optional::fused, optional::products_see_the_latest_input, optional::picked_rows, overlap::cases];

fn run_optional(rig: &mut Rig) -> Outcome {
    for case in OPTIONAL_CASES {
        case(rig)?;
    }
    Ok(())
}

fn run_required(rig: &mut Rig) -> Outcome {
    cases::elementwise(rig)?;
    cases::matmul(rig)?;
    cases::matmul_of_long_rows(rig)?;
    cases::matmul_in_heads(rig)?;
    cases::attention(rig)?;
    cases::convolve(rig)?;
    cases::delta_rule(rig)?;
    cases::route(rig)?;
    cases::experts(rig)?;
    cases::experts_of_a_large_batch(rig)?;
    cases::experts_whose_routing_is_known(rig)?;
    cases::slots(rig)?;
    cases::misuse(rig)
}

/// Says that the running test was skipped, and why.
///
/// # Panics
/// If `CI` is `true`: there a skipped test is a failure.
#[doc(hidden)]
pub fn skip(reason: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "CI may skip no test, but {reason}");
    // Not `eprintln!`, whose output the test harness hides.
    _ = writeln!(std::io::stderr(), "SKIPPED {}: {reason}", std::thread::current().name().unwrap_or("a test"));
}

/// The devices that a test should run on. If there are none, it calls [`skip`].
#[doc(hidden)]
pub fn devices_or_skip(plugin: &dyn Plugin) -> Vec<DeviceInfo> {
    let devices = plugin.devices();
    if devices.is_empty() {
        skip(&format!("there is no {} device", plugin.name()));
    }
    devices
}

type Outcome = Result<(), Failure>;
type Rows = Vec<Vec<f32>>;

const MARGIN: usize = 8;
const GAP_VALUE: f32 = 777.0;

struct Rig<'a> {
    backend: &'a mut dyn Backend,
    rng: ChaCha8Rng,
}

impl<'a> Rig<'a> {
    fn new(backend: &'a mut dyn Backend) -> Self {
        Self { backend, rng: ChaCha8Rng::seed_from_u64(0) }
    }

    fn random(&mut self, rows: usize, width: usize) -> Rows {
        (0..rows).map(|_| (0..width).map(|_| self.rng.random_range(-1.0..1.0)).collect()).collect()
    }

    /// Puts rows on the device, with a margin on either side of each.
    fn put(&mut self, rows: &[Vec<f32>]) -> Result<View, Failure> {
        let width = rows[0].len();
        let stride = width.next_multiple_of(4) + 2 * MARGIN;
        let whole = View::new(self.backend.create_buffer(rows.len() * stride)?, rows.len(), stride);
        let view = whole.slice_columns(MARGIN..MARGIN + width);
        self.backend.write(whole, &vec![GAP_VALUE; whole.floats()])?;
        self.backend.write(view, &rows.concat())?;
        Ok(view)
    }

    fn put_random(&mut self, rows: usize, width: usize) -> Result<(Rows, View), Failure> {
        let rows = self.random(rows, width);
        let view = self.put(&rows)?;
        Ok((rows, view))
    }

    /// Runs an operation, and [compares](Self::compare) its output.
    fn expect(&mut self, case: &str, op: Op, output: View, want: &[Vec<f32>], tolerance: f32) -> Result<(), Failure> {
        if !self.backend.supports(&op) {
            return Err(Failure::Mismatch(format!("{case}: declined")));
        }
        self.backend.enqueue(&op)?;
        self.compare(case, output, want, tolerance)
    }

    /// Reads a view that [`put`](Self::put) made, and requires each row's error to be within `tolerance` of the row's
    /// length.
    fn compare(&mut self, case: &str, output: View, want: &[Vec<f32>], tolerance: f32) -> Outcome {
        let whole = View::new(output.buffer, output.rows, output.stride);
        let mut read = Vec::new();
        self.backend.read(&[output, whole], &mut read)?;
        let (got, whole) = read.split_at(output.floats());
        if whole.iter().filter(|&&value| value == GAP_VALUE).count() != whole.len() - got.len() {
            return Err(Failure::Mismatch(format!("{case}: wrote outside its view")));
        }
        for (row, (got, want)) in got.chunks(output.width).zip(want).enumerate() {
            let difference: Vec<f32> = got.iter().zip(want).map(|(got, want)| got - want).collect();
            let error = (reference::dot(&difference, &difference) / reference::dot(want, want)).sqrt();
            if error.is_nan() || error > tolerance {
                return Err(Failure::Mismatch(format!("{case}: row {row} is off by {error:e}, over {tolerance:e}")));
            }
        }
        Ok(())
    }
}
