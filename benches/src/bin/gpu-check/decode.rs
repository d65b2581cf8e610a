//! The kernels for one token. Each reads its weights or its state once, so the card's bandwidth is its limit.

use anyhow::{Context, Result};
use hotseat_backend_api::DType;
use hotseat_benches::cases::{Case, HIDDEN, TOP_K, mixers, rowwise, weights};
use hotseat_benches::{Rig, Rigs};

use crate::report::{Report, figure, share};

/// Measures and reports the card's bandwidth, in bytes a second.
pub(crate) fn bandwidth(report: &mut Report, rigs: &mut Rigs) -> Result<f64> {
    let bandwidth = rigs.run(|rig| rowwise::bandwidth(rig)?.rate(rig))?.context("the device declines to add")?;
    report.paragraph(&format!(
        "**{} GB/s**, read and written in adding buffers of {} MiB in all. It is the limit for decoding, though a \
         kernel that only reads may pass it a little.",
        figure(bandwidth / 1e9),
        rigs.sizes.working_set_bytes >> 20,
    ));
    Ok(bandwidth)
}

pub(crate) fn report(report: &mut Report, rigs: &mut Rigs, dtypes: &[DType], bandwidth: Option<f64>) -> Result<()> {
    let sizes = rigs.sizes;
    report.table(&["Kernel, one token", "GB/s", "Of the bandwidth"]);
    let mut row = |name: &str, set_up: &dyn Fn(&mut Rig) -> Result<Case>| {
        report.measured_row(name, || match rigs.run(|rig| set_up(rig)?.rate(rig))? {
            Some(rate) => Ok(vec![figure(rate / 1e9), share(rate, bandwidth)]),
            None => Ok(vec!["declined".into()]),
        });
    };
    for &dtype in dtypes {
        row(&format!("product, {dtype}, {} × {HIDDEN}", sizes.matrix_rows), &|rig| weights::product(rig, dtype, 1));
    }
    row(&format!("{TOP_K} experts, Q4_K"), &|rig| weights::experts(rig, DType::Q4_K, 1));
    let grouped = mixers::grouped_heads(DType::F16, sizes.depth);
    row(&format!("attention at depth {}", sizes.depth), &|rig| mixers::attention(rig, grouped, 1));
    let latent = mixers::latent_heads(sizes.depth);
    row(&format!("latent attention at depth {}", sizes.depth), &|rig| mixers::attention(rig, latent, 1));
    row("delta rule", &|rig| mixers::delta_rule(rig, 1));
    Ok(())
}
