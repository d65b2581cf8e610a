//! The operations that do two in one. For one token their limit is the cost of a launch, and for a batch the bandwidth.

use anyhow::{Context, Result};
use hotseat_backend_api::Op;
use hotseat_backend_api::op::Add;
use hotseat_benches::cases::HIDDEN;
use hotseat_benches::cases::fused::{Fusion, add_norm, gated_norm, scaled_gate};
use hotseat_benches::{Rig, Rigs};

use crate::report::{Report, figure, share};

struct Case {
    name: &'static str,
    /// How many rows the fused operation reads or writes for each token.
    rows_moved: usize,
    /// Sets it up for so many tokens.
    set_up: fn(&mut Rig, usize) -> Result<Fusion>,
}

const CASES: [Case; 3] = [
    Case { name: "add and norm", rows_moved: 4, set_up: add_norm },
    Case { name: "gated norm", rows_moved: 3, set_up: gated_norm },
    Case { name: "scaled gate", rows_moved: 3, set_up: scaled_gate },
];

pub(crate) fn report(report: &mut Report, rigs: &mut Rigs, bandwidth: Option<f64>) -> Result<()> {
    let launch = rigs.run(smallest_operation)?;
    report.paragraph(&format!(
        "For one token the limit is the smallest operation, which takes **{} µs**. For a batch it is the bandwidth.",
        figure(launch * 1e6)
    ));
    let batch = format!("{} tokens, GB/s", rigs.sizes.batch);
    report.table(&["Operation", "One token, µs", "As two operations, µs", &batch, "Of the bandwidth"]);
    for case in &CASES {
        report.measured_row(case.name, || rigs.run(|rig| measure(rig, case, bandwidth)));
    }
    Ok(())
}

fn smallest_operation(rig: &mut Rig) -> Result<f64> {
    let add = Op::Add(Add::new(rig.zeros(1, 4)?, rig.zeros(1, 4)?));
    rig.seconds_each(&[add])?.context("the device declines to add")
}

fn measure(rig: &mut Rig, case: &Case, bandwidth: Option<f64>) -> Result<Vec<String>> {
    let one_token = (case.set_up)(rig, 1)?;
    let apart = 2.0 * rig.seconds_each(&one_token.apart)?.context("the device declines a required operation")?;
    let Some(fused) = rig.seconds_each(&[one_token.fused])? else {
        return Ok(vec!["declined".into(), figure(apart * 1e6)]);
    };
    let tokens = rig.sizes.batch;
    let bytes = case.rows_moved * tokens * HIDDEN * size_of::<f32>();
    let ops = rig.copies(bytes, |rig| Ok((case.set_up)(rig, tokens)?.fused))?;
    let rate = rig.rate(&ops, bytes)?.context("the device declines a batch, but not one token")?;
    Ok(vec![figure(fused * 1e6), figure(apart * 1e6), figure(rate / 1e9), share(rate, bandwidth)])
}
