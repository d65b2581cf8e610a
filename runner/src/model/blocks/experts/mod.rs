//! A router and its experts.
//!
//! An expert is three matrices, `down(activation(gate(x), up(x)))`, and files store a layer's experts in three ways:
//!
//! | Layout | Tensors | Read in |
//! |---|---|---|
//! | Separate | One for each matrix of each expert | `separate.rs` |
//! | Stacked | Three: all gates, all ups and all downs | `stacked.rs` |
//! | Fused | Two: each expert's gate and up together, and all downs | `stacked.rs` |

mod separate;
mod stacked;

use hotseat_backend_api::ExpertShape;
use hotseat_checkpoint::Router;
pub(in crate::model) use separate::SeparateNames;
pub(in crate::model) use stacked::FusedNames;

use super::ffn::SHARED_EXPERT_GATE;
use crate::model::instruction::SigmoidRouter;
use crate::model::scope::{Names, Projection, Scope};
use crate::model::{Experts, Instruction, Operand, Weight};
use crate::{Error, Result};

/// What safetensors call a family's mixture, and what its files leave unsaid. GGUF has one set of names for all.
#[derive(Clone, Copy)]
pub(in crate::model) struct Mixture {
    pub(in crate::model) router: &'static str,
    pub(in crate::model) separate: SeparateNames,
    pub(in crate::model) fused: FusedNames,
    /// Whether the rows of gate and up alternate in the fused tensor, where usually all of the gate's come first.
    pub(in crate::model) interleaved: bool,
    /// A tensor with a factor on each expert's result, if the family has one.
    pub(in crate::model) result_scales: Option<&'static str>,
    /// The prefix of the expert that every token uses.
    pub(in crate::model) shared: &'static str,
    /// Whether the chosen weights are scaled to sum to 1, unless the file says.
    pub(in crate::model) normalise: bool,
}

impl Default for Mixture {
    fn default() -> Self {
        Self {
            router: "mlp.gate",
            separate: SeparateNames { prefix: "mlp.experts", gate: "gate_proj", up: "up_proj", down: "down_proj" },
            fused: FusedNames { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" },
            interleaved: false,
            result_scales: None,
            shared: "mlp.shared_expert",
            normalise: true,
        }
    }
}

impl Scope<'_> {
    /// Routed experts and any shared one, or a dense FFN in a layer that has one in their place.
    pub(in crate::model) fn ffn(&mut self, mixture: Mixture) -> Result<()> {
        if self.is_dense() {
            return self.dense_ffn();
        }
        let shared_gate = self.route(&mixture, self.block_input())?;
        self.run_routed_experts(&mixture)?;
        self.shared_expert(mixture.shared, shared_gate)
    }

    /// Gives the block's input to the experts that the router has chosen. What follows in the layer runs beside them.
    pub(super) fn run_routed_experts(&mut self, mixture: &Mixture) -> Result<()> {
        let experts = self.routed_experts(mixture)?;
        self.push_experts(experts, self.config().router.scale * self.config().residual_scale)
    }

    fn routed_experts(&mut self, mixture: &Mixture) -> Result<Experts> {
        if self.has_fused_experts(mixture) {
            self.fused_experts(mixture)
        } else if !self.is_gguf() {
            self.separate_experts_in_safetensors(mixture.separate)
        } else if self.has_separate_experts_in_gguf() {
            self.separate_experts_in_gguf()
        } else {
            self.stacked_experts()
        }
    }

    /// Also returns the gate of the shared expert, if it has one. That is one more row of the router's matrix: files keep
    /// both as floats beside quantised experts, so anywhere else it would be a product of its own.
    pub(super) fn route(&mut self, mixture: &Mixture, input: Operand) -> Result<Option<Operand>> {
        let experts = self.config().experts;
        let mut projections = vec![Projection { names: ("ffn_gate_inp", mixture.router), rows: experts }];
        let has_shared_gate = self.has(SHARED_EXPERT_GATE);
        if has_shared_gate {
            projections.push(Projection { names: SHARED_EXPERT_GATE, rows: 1 });
        }
        let [logits, shared_gate] = self.linear(input, &projections)?.split([experts, 1]);
        let normalise = self.config().router.normalise.unwrap_or(mixture.normalise);
        let sigmoid = self.sigmoid_router()?;
        self.push(Instruction::Route { logits, normalise, sigmoid });
        Ok(has_shared_gate.then_some(shared_gate))
    }

    /// Returns nothing if the router weighs by softmax.
    fn sigmoid_router(&mut self) -> Result<Option<SigmoidRouter>> {
        const BIAS: Names = ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias");
        let experts = self.config().experts;
        let Router { sigmoid, groups, kept_groups, .. } = self.config().router;
        // Where the file does not say, the bias tells: only routing by sigmoid has one.
        let is_by_sigmoid = sigmoid.unwrap_or(self.has(BIAS));
        if !is_by_sigmoid {
            if kept_groups < groups {
                return Err(Error::Unsupported("routing in groups is supported by sigmoid, but not by softmax".into()));
            }
            return Ok(None);
        }
        let bias = if self.has(BIAS) { self.values(BIAS, &[experts])? } else { vec![0.0; experts] };
        Ok(Some(SigmoidRouter { bias: self.vector(bias), groups, kept_groups }))
    }

    /// The shape of one expert, without biases, from the weights that hold its matrices.
    fn expert_shape(&self, gate: &Weight, up: &Weight, down: &Weight) -> ExpertShape {
        let mut shape = ExpertShape::new(self.config().hidden, down.cols, [gate.dtype, up.dtype, down.dtype]);
        shape.activation = self.config().expert_activation;
        shape
    }
}
