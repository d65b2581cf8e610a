//! `cargo bench`. It needs no download. A name selects a group: `cargo bench -- matmul/Q4_K`, or `cargo bench -- hybrid`.

mod hybrid;
mod kernels;
mod model;
mod policies;
mod sparse;

use std::time::Duration;

use criterion::Criterion;

fn main() -> anyhow::Result<()> {
    let quick = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    let mut criterion = quick.sample_size(20).configure_from_args();
    kernels::all(&mut criterion);
    sparse::all(&mut criterion);
    policies::all(&mut criterion);
    model::all(&mut criterion);
    criterion.final_summary();
    hybrid::all()
}
