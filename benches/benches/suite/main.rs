//! `cargo bench`. It needs no download. A name selects a group: `cargo bench -- matmul/Q4_K`, `-- gpu/` or `-- hybrid`.

mod gpu;
mod hybrid;
mod kernels;
mod model;
mod policies;
mod selection;
mod sparse;

use std::time::Duration;

use criterion::Criterion;

use crate::selection::Selection;

fn main() -> anyhow::Result<()> {
    let quick = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    let mut criterion = quick.sample_size(20).configure_from_args();
    let selection = Selection::of_process()?;
    kernels::all(&mut criterion);
    sparse::all(&mut criterion);
    policies::all(&mut criterion);
    model::all(&mut criterion);
    // A GPU that fails should not cost the benchmarks after it their run.
    let on_gpus = gpu::all(&mut criterion, &selection);
    criterion.final_summary();
    hybrid::all(&selection).and(on_gpus)
}
