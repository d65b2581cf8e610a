//! The small operations, in which every token stands alone.

use candle_core::Result;
use hotseat_backend_api::op::{Activation, AddNorm, GatedNorm, Hadamard, RmsNorm, RopePairs, Route, SoftCap};

use super::Argument::{self, Float, Size};
use super::{Kernel, Launcher, Output, WARP, each_element, first, gating, rows, rows_or_null};
use crate::driver::Driver;
use crate::strict::{Bind, Bound};

pub(super) const NORM_THREADS: usize = 256;
/// The longest span that one warp normalises alone.
const WARP_SPAN: usize = 256;

/// How a kernel that normalises is launched.
struct Norm<'a> {
    blocks: [usize; 3],
    /// `NORM_PARAMETERS` of `norm.cuh`.
    arguments: [Argument<'a>; 5],
}

impl<'a> Norm<'a> {
    fn new(tokens: usize, weight: Bound<'a>, span: usize, epsilon: f32) -> Self {
        let spans = weight.view.width / span;
        let span_threads = if span <= WARP_SPAN { WARP } else { NORM_THREADS };
        Self {
            blocks: [spans.div_ceil(NORM_THREADS / span_threads), tokens, 1],
            arguments: [first(weight), Size(span), Size(spans), Size(span_threads), Float(epsilon)],
        }
    }
}

impl<D: Driver> Launcher<D> {
    /// Copies or adds. An input of one row serves for all.
    pub(crate) fn store(&self, input: Bound, output: Output) -> Result<()> {
        let input = [first(input), Size(if input.view.rows == 1 { 0 } else { input.view.stride })];
        let width = [Size(output.rows.view.width)];
        self.launch(Kernel::Store, each_element(output.rows), &[&input, &width, &output.arguments()])
    }

    pub(crate) fn gate(&self, activation: Activation, bound: [Bound; 3]) -> Result<()> {
        self.scaled_gate(activation, bound, None)
    }

    /// `overall` has one more gate for each row, whose sigmoid scales it.
    pub(crate) fn scaled_gate(&self, activation: Activation, bound: [Bound; 3], overall: Option<Bound>) -> Result<()> {
        let [gate, up, output] = bound;
        let overall = rows_or_null(overall);
        let sizes = [output.view.width, (gate.view.width > 1).into()].map(Size);
        let arguments = [&rows(gate)[..], &rows(up), &rows(output), &overall, &sizes, &gating(activation)];
        self.launch(Kernel::Gate, each_element(output), &arguments)
    }

    pub(crate) fn soft_cap(&self, op: &SoftCap, values: Bound) -> Result<()> {
        self.launch(Kernel::SoftCap, each_element(values), &[&rows(values), &[Size(op.values.width), Float(op.cap)]])
    }

    pub(crate) fn hadamard(&self, op: &Hadamard, bind: Bind) -> Result<()> {
        let heads = match op.rope {
            Some(rope) => {
                let halves = rope.pairs == RopePairs::Halves;
                [rope.first_column, rope.end_column(), rope.head_dim, rope.rotation.width / 2, halves.into()]
            }
            None => [0, 0, Hadamard::SPAN, 0, 0],
        };
        let output = bind(op.output);
        let rotation = rows_or_null(op.rope.map(|rope| bind(rope.rotation)));
        let arguments =
            [&rows(bind(op.input))[..], &rows(output), &rotation, &[Size(op.output.width)], &heads.map(Size)];
        self.launch(Kernel::Hadamard, each_element(output), &arguments)
    }

    pub(crate) fn rms_norm(&self, op: &RmsNorm, [input, weight, output]: [Bound; 3]) -> Result<()> {
        let norm = Norm::new(op.output.rows, weight, op.span, op.epsilon);
        self.launch(Kernel::RmsNorm, norm.blocks, &[&norm.arguments, &rows(input), &rows(output)])
    }

    pub(crate) fn add_norm(&self, op: &AddNorm, [addend, sum, weight, output]: [Bound; 4]) -> Result<()> {
        let norm = Norm::new(op.output.rows, weight, op.output.width, op.epsilon);
        self.launch(Kernel::AddNorm, norm.blocks, &[&norm.arguments, &rows(addend), &rows(sum), &rows(output)])
    }

    pub(crate) fn gated_norm(&self, op: &GatedNorm, [input, weight, gate, output]: [Bound; 4]) -> Result<()> {
        let norm = Norm::new(op.output.rows, weight, op.span, op.epsilon);
        let arguments = [&norm.arguments[..], &rows(input), &rows(gate), &rows(output), &gating(op.activation)];
        self.launch(Kernel::GatedNorm, norm.blocks, &arguments)
    }

    pub(crate) fn gather(&self, [input, numbers, output]: [Bound; 3]) -> Result<()> {
        let own = [first(numbers), Size(input.view.rows), Size(output.view.width)];
        self.launch(Kernel::Gather, each_element(output), &[&rows(input), &rows(output), &own])
    }

    pub(crate) fn scatter_add(&self, [input, numbers, output]: [Bound; 3]) -> Result<()> {
        let own = [first(numbers), Size(output.view.rows), Size(output.view.width)];
        self.launch(Kernel::ScatterAdd, each_element(input), &[&rows(input), &rows(output), &own])
    }

    pub(crate) fn route(&self, op: &Route, [logits, routing]: [Bound; 2], bias: Option<Bound>) -> Result<()> {
        let sizes = [op.logits.width, op.routing.width / 2, op.normalise.into()].map(Size);
        let (blocks, common) = ([op.routing.rows, 1, 1], [&rows(logits)[..], &rows(routing), &sizes].concat());
        let Some((how, bias)) = op.sigmoid.zip(bias) else { return self.launch(Kernel::Route, blocks, &[&common]) };
        self.launch(Kernel::RouteBySigmoid, blocks, &[&common, &[first(bias), Size(how.groups), Size(how.kept_groups)]])
    }
}
