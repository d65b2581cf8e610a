//! Gated feed-forward networks that every token passes through.

use hotseat_backend_api::op::Activation;

use crate::Result;
use crate::model::reader::{Names, Scope};
use crate::model::{Stage, Step};

const DENSE: [Names; 3] = [("ffn_gate", "mlp.gate_proj"), ("ffn_up", "mlp.up_proj"), ("ffn_down", "mlp.down_proj")];

impl Scope<'_> {
    pub(super) fn is_dense(&self) -> bool {
        self.has(DENSE[0]) || self.config().experts == 0
    }

    pub(super) fn dense_ffn(&mut self) -> Result<()> {
        self.gated_ffn(DENSE, None)
    }

    /// The expert that every token uses, if the layer has one under this prefix. It may have a gate of its own.
    pub(super) fn shared_expert(&mut self, prefix: &str) -> Result<()> {
        const GATE: Names = ("ffn_gate_inp_shexp", "mlp.shared_expert_gate");
        let [gate, up, down] = ["gate", "up", "down"].map(|part| format!("{prefix}.{part}_proj"));
        let names = [("ffn_gate_shexp", &*gate), ("ffn_up_shexp", &*up), ("ffn_down_shexp", &*down)];
        if self.has(names[0]) { self.gated_ffn(names, self.has(GATE).then_some(GATE)) } else { Ok(()) }
    }

    fn gated_ffn(&mut self, [gate, up, down]: [Names; 3], overall_gate: Option<Names>) -> Result<()> {
        let width = self.dimension(gate, 0);
        let parts: Vec<_> =
            [(gate, width), (up, width)].into_iter().chain(overall_gate.map(|names| (names, 1))).collect();
        let [gate, up, overall] = self.linear(self.normed(), &parts, Stage::Projected)?.split([width, width, 1]);
        let mut result = Stage::Mixed.first(width);
        self.push(Step::Gate { gate, up, activation: Activation::Silu, output: result });
        if overall_gate.is_some() {
            let up = std::mem::replace(&mut result, Stage::Gated.first(width));
            self.push(Step::Gate { gate: overall, up, activation: Activation::Sigmoid, output: result });
        }
        self.add_to_residual(result, down)
    }
}
