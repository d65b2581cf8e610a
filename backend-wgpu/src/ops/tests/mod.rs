//! What the conformance suite cannot see of the operations: how many launches they take, and how large those are.

mod bounded_work;
mod handovers;
mod known_routing;
mod launches;
mod wide_subgroups;

use hotseat_backend_api::{Backend, DType, ExpertStore, Matrix, MatrixId, Op, Result, View, conformance};

use crate::WgpuPlugin;
use crate::backend::WgpuBackend;

/// Runs a test on each device with all its features. `int8` is on even where the driver only emulates it.
fn on_every_device(test: impl Fn(&mut WgpuBackend) -> Result<()>) -> Result<()> {
    let plugin = WgpuPlugin::default();
    for device in conformance::devices_or_skip(&plugin) {
        let with_int8 = |mut features: crate::features::Features| {
            features.int8 = true;
            Ok(features)
        };
        test(&mut plugin.open_backend(&device, with_int8)?)?;
    }
    Ok(())
}

fn zeros(backend: &mut WgpuBackend, rows: usize, width: usize) -> Result<View> {
    Ok(View::new(backend.create_buffer(rows * width)?, rows, width))
}

/// A new buffer of values that differ from row to row and from column to column.
fn waves(backend: &mut WgpuBackend, rows: usize, width: usize) -> Result<View> {
    let view = zeros(backend, rows, width)?;
    let values: Vec<f32> = (0..view.floats()).map(|at| (at as f32).sin()).collect();
    backend.write(view, &values)?;
    Ok(view)
}

fn read(backend: &mut WgpuBackend, view: View) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    backend.read(&[view], &mut values)?;
    Ok(values)
}

/// Requires results that are not all zeros, and differ by no more than sums in another order do.
#[track_caller]
fn assert_close(got: &[f32], want: &[f32]) {
    let largest = want.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
    assert!(largest > 0.0 && got.len() == want.len());
    for (at, (got, want)) in got.iter().zip(want).enumerate() {
        assert!((got - want).abs() <= 1e-5 * largest, "{got} is not {want}, at {at}");
    }
}

fn matrix(backend: &mut WgpuBackend, dtype: DType, rows: usize, cols: usize) -> Result<[MatrixId; 1]> {
    Ok([backend.load_matrix(&Matrix::random(dtype, rows, cols, 0)?)?])
}

fn random_experts(experts: usize, hidden: usize, width: usize) -> Result<ExpertStore> {
    let mut matrices = Vec::new();
    for expert in 0..experts as u64 {
        let matrix = |rows, cols, nth| Matrix::random(DType::Q8_0, rows, cols, 3 * expert + nth);
        matrices.push([matrix(width, hidden, 0)?, matrix(width, hidden, 1)?, matrix(hidden, width, 2)?]);
    }
    ExpertStore::new(matrices)
}

/// Queues operations, none of which may be declined, and counts their launches.
fn launches_of(backend: &mut WgpuBackend, ops: &[Op]) -> Result<u64> {
    let before = backend.usage().launches;
    for op in ops {
        assert!(backend.supports(op), "{op:?}");
        backend.enqueue(op)?;
    }
    Ok(backend.usage().launches - before)
}
