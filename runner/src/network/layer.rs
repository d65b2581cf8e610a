//! A loaded layer, and the operations that its steps become.

use std::ops::Range;

use hotseat_backend_api::{ExpertShape, MatrixId, Op, PoolId, StateId, View, op};

use crate::Result;
use crate::device::Device;
use crate::model::{Stage, Step};
use crate::plan::Place;

pub(super) struct Layer {
    pub(super) index: usize,
    pub(super) place: Place,
    /// What every token takes.
    pub(super) mixing: Vec<Step>,
    /// What follows, up to the routed experts.
    pub(super) feeding: Vec<Step>,
    pub(super) routed: Option<Routed>,
    pub(super) products: Vec<Vec<MatrixId>>,
    pub(super) vectors: Vec<View>,
    pub(super) cache: Option<StateId>,
    /// The states of a convolution and of a delta rule, or none.
    pub(super) recurrent: Vec<View>,
}

pub(super) struct Routed {
    pub(super) shape: ExpertShape,
    /// On the device where the experts live.
    pub(super) pool: PoolId,
    pub(super) scale: f32,
    /// What the layer's device does while the experts are computed.
    pub(super) beside: Vec<Step>,
}

impl Layer {
    /// Queues steps for some tokens of a batch that starts at `position`.
    pub(super) fn run(
        &self,
        steps: &[Step],
        device: &mut Device,
        tokens: &Range<usize>,
        position: usize,
    ) -> Result<()> {
        let (stages, vector, fresh) = (device.stages(tokens), |index: usize| self.vectors[index], position == 0);
        let view = |slot| stages.view(slot);
        for &step in steps {
            let op = match step {
                Step::Norm { input, weight, span, epsilon, output } => {
                    Op::RmsNorm(op::RmsNorm::new(view(input), vector(weight), view(output), span, epsilon))
                }
                Step::Product { input, weights, scale, output } => {
                    let product = op::Matmul::new(view(input), &self.products[weights], view(output)).scaled(scale);
                    Op::Matmul(if output.stage == Stage::Residual { product.accumulating() } else { product })
                }
                Step::Bias { bias, output } => Op::Add(op::Add::new(vector(bias), view(output))),
                Step::Gate { gate, up, activation, output } => {
                    Op::Gate(op::Gate::new(view(gate), view(up), activation, view(output)))
                }
                Step::Attend { qkv, pairs, scale, sinks, output } => {
                    let cache = self.cache.expect("a layer that attends has a cache");
                    let mut attention =
                        op::Attention::new(view(qkv), stages.rotation, pairs, cache, position, scale, view(output));
                    attention.sinks = sinks.map(vector);
                    Op::Attention(attention)
                }
                Step::Convolve { input, weight, output } => {
                    Op::Convolve(op::Convolve::new(view(input), vector(weight), self.recurrent[0], fresh, view(output)))
                }
                Step::DeltaRule { heads, qkv, gates, decay, output } => Op::DeltaRule(op::DeltaRule::new(
                    heads,
                    [view(qkv), view(gates), vector(decay)],
                    self.recurrent[1],
                    fresh,
                    view(output),
                )),
                Step::Route { logits, normalise, bias, groups, kept_groups } => {
                    let route = op::Route::new(view(logits), device.routing(self.index, tokens), normalise);
                    Op::Route(bias.map_or(route, |bias| route.by_sigmoid(vector(bias), groups, kept_groups)))
                }
            };
            device.run(op)?;
        }
        Ok(())
    }
}
