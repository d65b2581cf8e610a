//! The small operations, in which every token stands alone.

use candle_core::Result;
use hotseat_backend_api::op::{Activation, RmsNorm, Route};

use super::Argument::{Float, Size};
use super::{Kernel, Launcher, Output, WARP, each_element, first, gating, rows};
use crate::driver::Driver;
use crate::strict::Bound;

pub(super) const NORM_THREADS: usize = 256;
/// The longest span that one warp normalises alone.
const WARP_SPAN: usize = 256;

impl<D: Driver> Launcher<D> {
    /// Copies or adds. An input of one row serves for all.
    pub(crate) fn store(&self, input: Bound, output: Output) -> Result<()> {
        let input = [first(input), Size(if input.view.rows == 1 { 0 } else { input.view.stride })];
        let width = [Size(output.rows.view.width)];
        self.launch(Kernel::Store, each_element(output.rows), &[&input, &width, &output.arguments()])
    }

    pub(crate) fn gate(&self, activation: Activation, [gate, up, output]: [Bound; 3]) -> Result<()> {
        let sizes = [output.view.width, (gate.view.width > 1).into()].map(Size);
        let arguments = [&rows(gate)[..], &rows(up), &rows(output), &sizes, &gating(activation)];
        self.launch(Kernel::Gate, each_element(output), &arguments)
    }

    pub(crate) fn rms_norm(&self, op: &RmsNorm, [input, weight, output]: [Bound; 3]) -> Result<()> {
        let spans = op.output.width / op.span;
        let span_threads = if op.span <= WARP_SPAN { WARP } else { NORM_THREADS };
        let blocks = [spans.div_ceil(NORM_THREADS / span_threads), op.output.rows, 1];
        let own = [first(weight), Size(op.span), Size(spans), Size(span_threads), Float(op.epsilon)];
        self.launch(Kernel::RmsNorm, blocks, &[&rows(input), &rows(output), &own])
    }

    pub(crate) fn route(&self, op: &Route, [logits, routing]: [Bound; 2], bias: Option<Bound>) -> Result<()> {
        let sizes = [op.logits.width, op.routing.width / 2, op.normalise.into()].map(Size);
        let (blocks, common) = ([op.routing.rows, 1, 1], [&rows(logits)[..], &rows(routing), &sizes].concat());
        let Some((how, bias)) = op.sigmoid.zip(bias) else { return self.launch(Kernel::Route, blocks, &[&common]) };
        self.launch(Kernel::RouteBySigmoid, blocks, &[&common, &[first(bias), Size(how.groups), Size(how.kept_groups)]])
    }
}
