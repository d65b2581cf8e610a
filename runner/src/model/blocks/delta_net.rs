//! The gated delta net: a short convolution, a recurrence over one matrix for each head, and a gated norm.

use hotseat_backend_api::op::{Activation, DeltaHeads};
use hotseat_checkpoint::DeltaNet;

use crate::model::memory::RecurrentState;
use crate::model::scope::{Names, Projection, Scope};
use crate::model::{Instruction, Operand, Weight};
use crate::{Error, Result};

const RATE: Names = ("ssm_a", "linear_attn.A_log");
const STEP_BIAS: Names = ("ssm_dt.bias", "linear_attn.dt_bias");
const STEP_BIAS_IN_OLLAMA: Names = ("ssm_dt", STEP_BIAS.1);

impl Scope<'_> {
    pub(in crate::model) fn is_recurrent(&self) -> bool {
        self.has(RATE)
    }

    pub(super) fn delta_net_sizes(&self) -> Result<DeltaNet> {
        let problem = "the model has linear attention, but its configuration has no sizes for it";
        self.config().delta_net.ok_or_else(|| Error::Unsupported(problem.into()))
    }

    pub(in crate::model) fn delta_net(&mut self) -> Result<()> {
        let DeltaNet { heads, taps, .. } = self.delta_net_sizes()?;
        let value_width = heads.value_heads * heads.value_dim;
        let mut weights = self.qkv_and_output_gate(heads)?;
        weights.extend(self.write_and_forget_gates(heads)?);
        let projected = self.product(self.block_input(), weights);
        let [qkv, output_gate, gates] = projected.split([heads.qkv_width(), value_width, 2 * heads.value_heads]);

        let taps = self.values(("ssm_conv1d", "linear_attn.conv1d"), &[qkv.width, taps])?;
        let qkv = self.convolve(qkv, &taps, 1);
        let values = self.delta_rule(heads, qkv, gates)?;
        let result = self.norm_and_gate_values(values, ("ssm_norm", "linear_attn.norm"), output_gate)?;
        self.add_to_residual(result, ("ssm_out", "linear_attn.out_proj"))
    }

    /// Files have them apart, joined, or (Qwen3-Next) joined and grouped by key head.
    fn qkv_and_output_gate(&mut self, heads: DeltaHeads) -> Result<Vec<Weight>> {
        const JOINED: Names = ("attn_qkv_gate", "linear_attn.in_proj_qkv_gate");
        const GROUPED: Names = ("ssm_in", "linear_attn.in_proj_qkvz");
        let hidden = self.config().hidden;
        let value_width = heads.value_heads * heads.value_dim;
        let both = [heads.qkv_width() + value_width, hidden];
        if self.has(JOINED) {
            return Ok(vec![self.weight(JOINED, &both)?]);
        }
        if self.has(GROUPED) {
            let values = value_width / heads.key_heads;
            return Ok(self
                .weight(GROUPED, &both)?
                .deinterleave([heads.key_dim, heads.key_dim, values, values])
                .into());
        }
        self.weights_of(&[
            Projection { names: ("attn_qkv", "linear_attn.in_proj_qkv"), rows: heads.qkv_width() },
            Projection { names: ("attn_gate", "linear_attn.in_proj_z"), rows: value_width },
        ])
    }

    /// These come in the same three forms.
    fn write_and_forget_gates(&mut self, heads: DeltaHeads) -> Result<Vec<Weight>> {
        const JOINED: Names = ("ssm_beta_alpha", "linear_attn.in_proj_b_a");
        const GROUPED: Names = ("ssm_ba", "linear_attn.in_proj_ba");
        let both = [2 * heads.value_heads, self.config().hidden];
        if self.has(JOINED) {
            return Ok(vec![self.weight(JOINED, &both)?]);
        }
        if self.has(GROUPED) {
            return Ok(self.weight(GROUPED, &both)?.deinterleave([heads.value_heads / heads.key_heads; 2]).into());
        }
        self.weights_of(&[
            Projection { names: ("ssm_beta", "linear_attn.in_proj_b"), rows: heads.value_heads },
            Projection { names: ("ssm_alpha", "linear_attn.in_proj_a"), rows: heads.value_heads },
        ])
    }

    /// Each value head's rate of decay, as a negative number.
    pub(super) fn decay_rates(&mut self, names: Names, heads: DeltaHeads) -> Result<Vec<f32>> {
        let stored = self.values(names, &[heads.value_heads])?;
        // Safetensors hold the logarithm of the rate's magnitude.
        Ok(if self.is_gguf() { stored } else { stored.iter().map(|log| -log.exp()).collect() })
    }

    /// Gives each sequence the matrices that a delta rule updates.
    pub(super) fn delta_state(&mut self, heads: DeltaHeads) -> usize {
        // A token meets the state three times: with its key, in the update, and with its query.
        let floats = heads.state_floats();
        self.recurrent_state(RecurrentState::new(floats, 3 * floats))
    }

    fn delta_rule(&mut self, heads: DeltaHeads, qkv: Operand, gates: Operand) -> Result<Operand> {
        let rates = self.decay_rates(RATE, heads)?;
        let bias_names = if self.has(STEP_BIAS_IN_OLLAMA) { STEP_BIAS_IN_OLLAMA } else { STEP_BIAS };
        let biases = self.values(bias_names, &[heads.value_heads])?;
        let decay = self.vector([rates, biases].concat());
        let state = self.delta_state(heads);
        let output = self.scratch(heads.value_heads * heads.value_dim);
        self.push(Instruction::DeltaRule { heads, qkv, gates, decay, state, output });
        Ok(output)
    }

    pub(super) fn norm_and_gate_values(&mut self, values: Operand, norm: Names, gate: Operand) -> Result<Operand> {
        let DeltaNet { heads, sigmoid_gate, .. } = self.delta_net_sizes()?;
        // This norm alone is never centred on zero.
        let norm = self.values(norm, &[heads.value_dim])?.repeat(heads.value_heads);
        let weight = self.vector(norm);
        let output = self.scratch(values.width);
        self.push(Instruction::GatedNorm {
            input: values,
            weight,
            span: heads.value_dim,
            epsilon: self.config().norm_epsilon,
            gate,
            activation: if sigmoid_gate { Activation::Sigmoid } else { Activation::Silu },
            output,
        });
        Ok(output)
    }
}
