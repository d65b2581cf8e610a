//! Light operations, and what the cases for a block's handover to the next share.

use crate::conformance::cases::{self, FLOAT, map_rows};
use crate::conformance::optional::Reader;
use crate::conformance::{Failure, Outcome, Rig, Rows, reference};
use crate::op::{Activation, Gate, NextNorm, NormAdd, SoftCap};
use crate::{Op, View};

pub(super) const EPSILON: f32 = 0.01;

pub(super) fn activations(rig: &mut Rig) -> Outcome {
    rig.require_extension("GELU", |claimed| claimed.gelu)?;
    let width = 96;
    let mut both = map_rows(&rig.random(5, 2 * width), |_, row| reference::add_scaled(row, 2.0, row));
    both[0][..4].copy_from_slice(&[-2000.0, -20.0, 20.0, 0.0]);
    let view = rig.put(&both)?;
    let (_, output) = rig.put_random(5, width)?;
    for activation in [Activation::Gelu, Activation::ClampedSilu { limit: 1.5 }] {
        let want = map_rows(&both, |_, row| reference::gate(activation, &row[..width], &row[width..]));
        let op = Gate::new(view.slice_columns(0..width), view.slice_columns(width..2 * width), activation, output);
        rig.expect(&format!("gate, {activation:?}"), Op::Gate(op), output, &want, FLOAT)?;
    }
    Ok(())
}

pub(super) fn soft_cap(rig: &mut Rig) -> Outcome {
    let cap = 0.7;
    for (rows, width) in [(3, 257), (1, 262_144)] {
        let mut values = rig.random(rows, width);
        values[0][..2].copy_from_slice(&[-1e4, 1e4]);
        let view = rig.put(&values)?;
        let want = map_rows(&values, |_, row| row.iter().map(|value| cap * (value / cap).tanh()).collect());
        rig.offer("a soft cap", Op::SoftCap(SoftCap::new(view, cap)))?;
        rig.compare("a soft cap", view, &want, FLOAT)?;
    }
    Ok(())
}

/// The dilated convolution of an n-gram layer is one of ten taps, most of them zero.
pub(super) fn long_convolution(rig: &mut Rig) -> Outcome {
    cases::convolve_with(rig, 200, 10)
}

/// A block's result, in one part or two.
pub(super) struct BlockResult {
    pub(super) addend: View,
    pub(super) extra: Option<View>,
    /// Both together.
    pub(super) total: Rows,
}

impl BlockResult {
    pub(super) fn random(rig: &mut Rig, rows: usize, width: usize, has_extra: bool) -> Result<Self, Failure> {
        let (mut total, addend) = rig.put_random(rows, width)?;
        let mut extra = None;
        if has_extra {
            let (more, view) = rig.put_random(rows, width)?;
            total = map_rows(&total, |at, row| reference::add_scaled(row, 1.0, &more[at]));
            extra = Some(view);
        }
        Ok(Self { addend, extra, total })
    }

    pub(super) fn expect_cleared(&self, rig: &mut Rig, case: &str) -> Outcome {
        let mut left = Vec::new();
        rig.backend.read(&[self.addend], &mut left)?;
        if left.iter().any(|&value| value != 0.0) {
            return Err(Failure::Mismatch(format!("{case}: the addend was not cleared")));
        }
        Ok(())
    }
}

/// A normalised result, and a product that reads it, for which a back end may have rounded it already.
pub(super) struct Normed {
    pub(super) norm: NextNorm,
    weight: Vec<f32>,
    reader: Option<Reader>,
    product: View,
}

impl Normed {
    pub(super) fn random(rig: &mut Rig, rows: usize, width: usize, span: usize) -> Result<Self, Failure> {
        let (weight, weight_view) = rig.put_random(1, width)?;
        let (_, output) = rig.put_random(rows, width)?;
        let (_, product) = rig.put_random(rows, 64)?;
        let norm = NextNorm::new(weight_view, span, EPSILON, output);
        Ok(Self { norm, weight: weight.concat(), reader: Reader::of_width(rig, width)?, product })
    }

    /// Requires the output to be the norm of `input`.
    pub(super) fn expect(&self, rig: &mut Rig, case: &str, input: &Rows) -> Outcome {
        let want = map_rows(input, |_, row| reference::rms_norm(row, &self.weight, self.norm.span, EPSILON));
        if let Some(reader) = &self.reader {
            reader.expect(rig, case, self.norm.output, &want, self.product)?;
        }
        rig.compare(&format!("the norm after {case}"), self.norm.output, &want, FLOAT)
    }
}

pub(super) fn norm_add(rig: &mut Rig) -> Outcome {
    for (rows, width, has_extra, has_next) in [(1, 2816, true, true), (37, 96, false, true), (3, 200, true, false)] {
        let case = format!("norm and add of {rows} × {width}");
        let result = BlockResult::random(rig, rows, width, has_extra)?;
        let (weight, weight_view) = rig.put_random(1, width)?;
        let (start, sum) = rig.put_random(rows, width)?;
        let normed = Normed::random(rig, rows, width, width)?;
        let scale = 0.6;
        let plain = NormAdd::new(result.addend, weight_view, EPSILON, sum);
        rig.offer(
            &case,
            Op::NormAdd(NormAdd { extra: result.extra, scale, next: has_next.then_some(normed.norm), ..plain }),
        )?;

        let want = map_rows(&start, |at, row| {
            let term = reference::rms_norm(&result.total[at], &weight[0], width, EPSILON);
            reference::add_scaled(row, 1.0, &term).iter().map(|sum| scale * sum).collect()
        });
        if has_next {
            normed.expect(rig, &case, &want)?;
        }
        rig.compare(&case, sum, &want, FLOAT)?;
        result.expect_cleared(rig, &case)?;
    }
    Ok(())
}
