//! From the residual streams to logits, and to the hidden states that a prediction head reads.

use std::ops::Range;

use hotseat_backend_api::{MatrixId, Op, View, op};

use super::{Layer, Network};
use crate::device::Device;
use crate::executor::Executor;
use crate::model::Operand;
use crate::{Error, Result};

/// The output matrix, which the model and its prediction head share.
pub(super) struct Output {
    pub(super) device: usize,
    pub(super) matrix: MatrixId,
    /// A factor on the matrix's product.
    pub(super) scale: f32,
}

/// A loaded [`model::Ending`](crate::model::Ending), on the output's device.
pub(super) struct Ending {
    pub(super) layer: Layer,
    pub(super) result: Operand,
    pub(super) hidden_state: Operand,
}

/// What some rows have come to, row after row.
#[derive(Default)]
pub(crate) struct Outputs {
    pub(crate) logits: Vec<f32>,
    /// Empty unless there is a prediction head.
    pub(crate) hidden_states: Vec<f32>,
}

impl Ending {
    /// It may change the rows' streams, so it can be run for a row only once.
    fn run(&self, device: &mut Device, rows: &Range<usize>) -> Result<()> {
        for instruction in &self.layer.for_needed_rows {
            self.layer.run_rowwise(instruction, device, rows, false)?;
        }
        Ok(())
    }

    fn hidden_states(&self, device: &Device, rows: &Range<usize>) -> View {
        self.layer.view(self.hidden_state, device, rows)
    }
}

impl Network {
    /// Waits for the logits of some needed rows, at most as many as the logits' buffer has room for. A row can be asked
    /// for only once, here or through [`hidden_states`](Self::hidden_states).
    pub(crate) fn logits(&self, rows: &Range<usize>, executor: &mut Executor) -> Result<Outputs> {
        self.logits_after(&self.ending, rows, executor)
    }

    /// Waits for the hidden states of some needed rows whose logits nobody wants.
    pub(crate) fn hidden_states(&self, rows: &Range<usize>, executor: &mut Executor) -> Result<Vec<f32>> {
        let device = &mut executor.devices[self.output.device];
        self.ending.run(device, rows)?;
        let mut floats = Vec::new();
        device.read(&[self.ending.hidden_states(device, rows)], &mut floats)?;
        Ok(floats)
    }

    /// The floats in one token's hidden state.
    pub(crate) fn hidden_width(&self) -> usize {
        self.ending.hidden_state.width
    }

    pub(super) fn logits_after(
        &self,
        ending: &Ending,
        rows: &Range<usize>,
        executor: &mut Executor,
    ) -> Result<Outputs> {
        let Output { device, matrix, scale } = self.output;
        let device = &mut executor.devices[device];
        ending.run(device, rows)?;
        let input = ending.layer.view(ending.result, device, rows);
        let output = device.logits(rows.len());
        device.run(Op::Matmul(op::Matmul::new(input, &[matrix], output).scaled(scale)))?;
        if let Some(cap) = self.config.logit_cap {
            device.run(Op::SoftCap(op::SoftCap::new(output, cap)))?;
        }

        // One wait brings both.
        let mut views = vec![output];
        if self.has_prediction_head() {
            views.push(ending.hidden_states(device, rows));
        }
        let mut logits = Vec::new();
        device.read(&views, &mut logits)?;
        let hidden_states = logits.split_off(output.floats());
        if are_finite(&logits) { Ok(Outputs { logits, hidden_states }) } else { Err(Error::NotFinite) }
    }
}

/// The GPU idles meanwhile, so this takes only operations that every processor has for vectors. An infinity or a NaN
/// has every bit of its exponent set, so adding one to that carries into the sign.
fn are_finite(logits: &[f32]) -> bool {
    const EXPONENT: u32 = 0x7f80_0000;
    const EXPONENT_ONE: u32 = 0x0080_0000;
    const SIGN: u32 = 0x8000_0000;
    let carries =
        logits.iter().fold(0, |carries, logit| carries | (logit.to_bits() & EXPONENT).wrapping_add(EXPONENT_ONE));
    carries & SIGN == 0
}

#[test]
fn only_infinities_and_nans_are_not_finite() {
    assert!(are_finite(&[0.0, -0.0, f32::MAX, f32::MIN, f32::MIN_POSITIVE / 2.0]));
    for wrong in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -f32::NAN] {
        assert!(!are_finite(&[1.0, wrong, -1.0]));
    }
}
