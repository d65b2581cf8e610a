//! The small operations, in which every token stands alone.

use candle_core::Result;
use hotseat_backend_api::op::{Activation, Gating, RmsNorm, Route};

use super::Argument::{Float, Size};
use super::{Kernel, Launcher, each_element, first, rows};
use crate::driver::Driver;
use crate::strict::Bound;

impl<D: Driver> Launcher<D> {
    /// `output = scale × input`, or `+=`. An input of one row serves for all.
    pub(crate) fn store(&self, input: Bound, scale: f32, accumulate: bool, output: Bound) -> Result<()> {
        let own = [Size(output.view.width), Float(scale), Size(accumulate.into())];
        let input = [first(input), Size(if input.view.rows == 1 { 0 } else { input.view.stride })];
        self.launch(Kernel::Store, each_element(output), &[&input, &rows(output), &own])
    }

    pub(crate) fn gate(&self, activation: Activation, [gate, up, output]: [Bound; 3]) -> Result<()> {
        let Gating { slope, limit, shift, times_gate, .. } = activation.into();
        let sizes = [output.view.width, (gate.view.width > 1).into(), times_gate.into()].map(Size);
        let form = [slope, limit, shift].map(Float);
        self.launch(Kernel::Gate, each_element(output), &[&rows(gate), &rows(up), &rows(output), &sizes, &form])
    }

    pub(crate) fn rms_norm(&self, op: &RmsNorm, [input, weight, output]: [Bound; 3]) -> Result<()> {
        let own = [first(weight), Size(op.span), Float(op.epsilon)];
        self.launch(
            Kernel::RmsNorm,
            [op.output.width / op.span, op.output.rows, 1],
            &[&rows(input), &rows(output), &own],
        )
    }

    pub(crate) fn route(&self, op: &Route, [logits, routing]: [Bound; 2], bias: Option<Bound>) -> Result<()> {
        let sizes = [op.logits.width, op.routing.width / 2, op.normalise.into()].map(Size);
        let (blocks, common) = ([op.routing.rows, 1, 1], [&rows(logits)[..], &rows(routing), &sizes].concat());
        let Some((how, bias)) = op.sigmoid.zip(bias) else { return self.launch(Kernel::Route, blocks, &[&common]) };
        self.launch(Kernel::RouteBySigmoid, blocks, &[&common, &[first(bias), Size(how.groups), Size(how.kept_groups)]])
    }
}
