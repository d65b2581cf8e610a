//! How a layer makes its [signals](crate::signals): by its own router's product once more, and by the next router.
//!
//! The scores take a second product because the first lands in scratch, which the next layer overwrites, while a layer
//! that no cache serves is read only at the end of the step. A layer gets a copy of the next router's weights, since
//! that router may be on another device, and so that the plan counts what the look-ahead takes. Where both layers are on
//! the host, the loader lets them share one matrix.

use super::instruction::{SigmoidRouter, VectorIndex};
use super::{Instruction, Layer, Model, Operand};
use crate::Signals;
use crate::signals::SignalLayout;

/// A norm that is part of a router, and not shared with the experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RouterNorm {
    pub(crate) streams: Operand,
    pub(crate) weight: VectorIndex,
    pub(crate) epsilon: f32,
}

/// A router, as indices into the weights of the layer that runs it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Router {
    pub(crate) norm: Option<RouterNorm>,
    /// What its product reads.
    pub(crate) input: Operand,
    /// An index into [`Layer::products`].
    pub(crate) weights: usize,
    pub(crate) scale: f32,
    /// The columns of its product: a logit for each expert, and perhaps a shared expert's gate.
    pub(crate) width: usize,
    pub(crate) bias: Option<VectorIndex>,
    pub(crate) sigmoid: Option<SigmoidRouter>,
}

/// The routers that a layer runs for its decoded tokens, straight after it has routed them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SignalRouters {
    pub(crate) scores: Option<Router>,
    pub(crate) look_ahead: Option<Router>,
}

impl Model {
    /// Has each layer with experts compute these signals, for up to `tokens` decoded tokens in a step.
    pub(crate) fn add_signals(&mut self, signals: Signals, tokens: usize) {
        if signals == Signals::default() {
            return;
        }
        let routers: Vec<Option<Router>> = self.layers.iter().map(Layer::router).collect();
        for (index, own) in routers.iter().enumerate() {
            let Some(own) = own else { continue };
            let [layer, later_layers @ ..] = &mut self.layers[index..] else { continue };
            if signals.scores {
                layer.signals.scores = Some(*own);
            }
            let mut later_routers = later_layers.iter().zip(&routers[index + 1..]);
            if signals.look_ahead
                && let Some((next_layer, Some(next))) = later_routers.find(|(_, router)| router.is_some())
            {
                layer.signals.look_ahead = Some(Router { input: own.input, ..layer.copy_router(next, next_layer) });
            }
        }
        self.signals = Some(SignalLayout {
            computed: signals,
            tokens,
            experts: self.config.experts,
            is_by_sigmoid: routers.iter().map(|router| router.is_some_and(|router| router.sigmoid.is_some())).collect(),
        });
    }
}

impl Layer {
    /// Finds the router among the instructions, by following its logits back from the choice.
    fn router(&self) -> Option<Router> {
        let (logits, sigmoid) = self.instructions.iter().find_map(|instruction| match *instruction {
            Instruction::Route { logits, sigmoid, .. } => Some((logits, sigmoid)),
            _ => None,
        })?;
        let holds_logits = |output: Operand| output.of == logits.of && output.start == logits.start;
        let bias = self.instructions.iter().find_map(|instruction| match *instruction {
            Instruction::Bias { bias, output } if holds_logits(output) => Some(bias),
            _ => None,
        });
        self.instructions.iter().find_map(|instruction| match *instruction {
            Instruction::Product { input, weights, scale, output } if holds_logits(output) => {
                Some(Router { norm: self.router_norm, input, weights, scale, width: output.width, bias, sigmoid })
            }
            _ => None,
        })
    }

    /// Adds the weights of another layer's router to this layer's own.
    fn copy_router(&mut self, router: &Router, owner: &Self) -> Router {
        self.products.push(owner.products[router.weights].clone());
        let weights = self.products.len() - 1;
        let mut copy_vector = |vector: VectorIndex| {
            self.vectors.push(owner.vectors[vector].clone());
            self.vectors.len() - 1
        };
        Router {
            weights,
            norm: router.norm.map(|norm| RouterNorm { weight: copy_vector(norm.weight), ..norm }),
            bias: router.bias.map(&mut copy_vector),
            sigmoid: router.sigmoid.map(|sigmoid| SigmoidRouter { bias: copy_vector(sigmoid.bias), ..sigmoid }),
            ..*router
        }
    }
}
