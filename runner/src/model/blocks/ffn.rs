//! Gated feed-forward networks that every token passes through.

use hotseat_backend_api::op::Activation;

use crate::Result;
use crate::model::scope::{Names, Projection, Scope};

/// The tensors of `down(silu(gate(x)) × up(x))`.
struct FfnNames<'a> {
    gate: Names<'a>,
    up: Names<'a>,
    down: Names<'a>,
    /// One row, whose sigmoid scales the whole result.
    overall_gate: Option<Names<'a>>,
}

const DENSE: FfnNames = FfnNames {
    gate: ("ffn_gate", "mlp.gate_proj"),
    up: ("ffn_up", "mlp.up_proj"),
    down: ("ffn_down", "mlp.down_proj"),
    overall_gate: None,
};

impl Scope<'_> {
    pub(super) fn is_dense(&self) -> bool {
        self.has(DENSE.gate) || self.config().experts == 0
    }

    pub(super) fn dense_ffn(&mut self) -> Result<()> {
        self.gated_ffn(&DENSE)
    }

    /// The expert that every token uses, if the layer has one under this prefix.
    pub(super) fn shared_expert(&mut self, prefix: &str) -> Result<()> {
        const OVERALL_GATE: Names = ("ffn_gate_inp_shexp", "mlp.shared_expert_gate");
        let names = FfnNames {
            gate: ("ffn_gate_shexp", &format!("{prefix}.gate_proj")),
            up: ("ffn_up_shexp", &format!("{prefix}.up_proj")),
            down: ("ffn_down_shexp", &format!("{prefix}.down_proj")),
            overall_gate: self.has(OVERALL_GATE).then_some(OVERALL_GATE),
        };
        if self.has(names.gate) { self.gated_ffn(&names) } else { Ok(()) }
    }

    fn gated_ffn(&mut self, names: &FfnNames) -> Result<()> {
        let width = self.dimension(names.gate, 0);
        let mut projections =
            vec![Projection { names: names.gate, rows: width }, Projection { names: names.up, rows: width }];
        if let Some(names) = names.overall_gate {
            projections.push(Projection { names, rows: 1 });
        }
        let projected = self.linear(self.block_input(), &projections)?;

        let [gate, up] = projected.split([width, width]);
        let mut result = self.gate(gate, up, Activation::Silu);
        if names.overall_gate.is_some() {
            let [_, overall_gate] = projected.split([2 * width, 1]);
            result = self.gate(overall_gate, result, Activation::Sigmoid);
        }
        self.add_to_residual(result, names.down)
    }
}
