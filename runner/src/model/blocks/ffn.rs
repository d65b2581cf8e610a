//! Gated feed-forward networks that every token passes through.

use crate::Result;
use crate::model::scope::{Names, Projection, Scope};
use crate::model::{Instruction, Operand};

/// The tensors of `down(activation(gate(x), up(x)))`.
pub(super) struct FfnNames<'a> {
    gate: Names<'a>,
    up: Names<'a>,
    down: Names<'a>,
}

pub(super) const DENSE: FfnNames = FfnNames {
    gate: ("ffn_gate", "mlp.gate_proj"),
    up: ("ffn_up", "mlp.up_proj"),
    down: ("ffn_down", "mlp.down_proj"),
};

/// One row, whose sigmoid scales the whole result of a shared expert.
pub(super) const SHARED_EXPERT_GATE: Names = ("ffn_gate_inp_shexp", "mlp.shared_expert_gate");

impl Scope<'_> {
    pub(super) fn is_dense(&self) -> bool {
        self.has(DENSE.gate) || self.config().experts == 0
    }

    pub(super) fn dense_ffn(&mut self) -> Result<()> {
        self.gated_ffn(&DENSE, None, self.residual())
    }

    /// The expert that every token uses, if the layer has one under this prefix. `overall_gate` is the product with
    /// [`SHARED_EXPERT_GATE`], if the layer has that.
    pub(super) fn shared_expert(&mut self, prefix: &str, overall_gate: Option<Operand>) -> Result<()> {
        let names = FfnNames {
            gate: ("ffn_gate_shexp", &format!("{prefix}.gate_proj")),
            up: ("ffn_up_shexp", &format!("{prefix}.up_proj")),
            down: ("ffn_down_shexp", &format!("{prefix}.down_proj")),
        };
        // With only the overall gate, reading the expert fails and names what is missing.
        if self.has(names.gate) || overall_gate.is_some() {
            self.gated_ffn(&names, overall_gate, self.residual())
        } else {
            Ok(())
        }
    }

    pub(super) fn gated_ffn(&mut self, names: &FfnNames, overall_gate: Option<Operand>, output: Operand) -> Result<()> {
        let activation = self.config().dense_activation;
        let width = self.dimension(names.gate, 0);
        let projections = [Projection { names: names.gate, rows: width }, Projection { names: names.up, rows: width }];
        let [gate, up] = self.linear(self.block_input(), &projections)?.split([width, width]);
        let result = match overall_gate {
            None => self.gate(gate, up, activation),
            Some(overall) => {
                let unscaled = self.scratch(width);
                let output = self.scratch(width);
                self.push(Instruction::ScaledGate { gate, up, activation, overall, unscaled, output });
                output
            }
        };
        self.linear_into(result, &[Projection { names: names.down, rows: output.width }], output)
    }
}
