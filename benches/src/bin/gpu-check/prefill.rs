//! The kernels for a batch. Each uses its weights many times over, so the card's arithmetic is its limit.

use anyhow::Result;
use hotseat_backend_api::DType;
use hotseat_benches::cases::{Case, HIDDEN, TOP_K, mixers, weights};
use hotseat_benches::{Rig, Rigs, Sizes};

use crate::report::{Report, figure, share};

struct Measured {
    name: String,
    /// Operations a second, or none if the kernel is declined, or the text of its failure.
    rate: Result<Option<f64>, String>,
}

pub(crate) fn report(report: &mut Report, rigs: &mut Rigs) -> Result<()> {
    let Sizes { batch, depth, matrix_rows, .. } = rigs.sizes;
    let mut kernels = Vec::new();
    let mut measure = |name: String, set_up: &dyn Fn(&mut Rig) -> Result<Case>| {
        kernels.push(Measured { rate: report.measure(&name, || rigs.run(|rig| set_up(rig)?.rate(rig))), name });
    };
    for dtype in [DType::Q4_K, DType::Q6_K, DType::Q8_0, DType::F16] {
        measure(format!("product, {dtype}, {matrix_rows} × {HIDDEN}"), &|rig| weights::product(rig, dtype, batch));
    }
    let expert_count = weights::expert_count(batch);
    measure(format!("top {TOP_K} of {expert_count} experts, Q4_K"), &|rig| weights::experts(rig, DType::Q4_K, batch));
    for depth in [batch, depth] {
        let cache = mixers::grouped_heads(DType::F16, depth);
        measure(format!("attention up to depth {depth}"), &|rig| mixers::attention(rig, cache, batch));
    }
    measure("delta rule".into(), &|rig| mixers::delta_rule(rig, batch));

    let best = kernels.iter().filter_map(|kernel| *kernel.rate.as_ref().ok()?).reduce(f64::max);
    report.paragraph(
        "The limit is the best rate in this table, since no driver tells a card's peak. A multiply-add counts as two \
         operations, also in integers.",
    );
    report.table(&[&format!("Kernel, {batch} tokens"), "TFLOPS", "Of the best"]);
    for Measured { name, rate } in kernels {
        match rate {
            Ok(Some(rate)) => report.row(&name, &[figure(rate / 1e12), share(rate, best)]),
            Ok(None) => report.row(&name, &["declined".into()]),
            Err(failure) => report.row(&name, &[failure]),
        }
    }
    Ok(())
}
