//! The gated delta net: a short convolution, a recurrence over one matrix for each head, and a gated norm.

use hotseat_backend_api::op::Activation;
use hotseat_checkpoint::DeltaNet;

use crate::model::reader::{Names, Scope};
use crate::model::{Memory, Stage, Step};
use crate::{Error, Result};

const RATE: Names = ("ssm_a", "linear_attn.A_log");
const STEP_BIAS: Names = ("ssm_dt.bias", "linear_attn.dt_bias");
const STEP_BIAS_IN_OLLAMA: Names = ("ssm_dt", STEP_BIAS.1);

impl Scope<'_> {
    pub(in crate::model) fn is_recurrent(&self) -> bool {
        self.has(RATE)
    }

    pub(in crate::model) fn delta_net(&mut self) -> Result<()> {
        let missing =
            || Error::Unsupported("the model has linear attention, but its configuration has no sizes for it".into());
        let DeltaNet { heads, taps, .. } = self.config().delta_net.ok_or_else(missing)?;
        let (count, width, values) = (heads.value_heads, heads.qkv_width(), heads.value_heads * heads.value_dim);
        let parts = [
            (("attn_qkv", "linear_attn.in_proj_qkv"), width),
            (("attn_gate", "linear_attn.in_proj_z"), values),
            (("ssm_beta", "linear_attn.in_proj_b"), count),
            (("ssm_alpha", "linear_attn.in_proj_a"), count),
        ];
        let [input, gate, gates] =
            self.linear(self.normed(), &parts, Stage::Projected)?.split([width, values, 2 * count]);
        self.layer.memory = Memory::Recurrent([(taps - 1) * width, heads.state_floats()]);

        let by_column = self.values(("ssm_conv1d", "linear_attn.conv1d"), &[width, taps])?;
        let weight = self.vector((0..taps * width).map(|at| by_column[at % width * taps + at / width]).collect());
        let qkv = Stage::Mixed.first(width);
        self.push(Step::Convolve { input, weight, output: qkv });

        let mut decay = self.values(RATE, &[count])?;
        if !self.is_gguf() {
            decay.iter_mut().for_each(|rate| *rate = -rate.exp());
        }
        let step_bias = if self.has(STEP_BIAS_IN_OLLAMA) { STEP_BIAS_IN_OLLAMA } else { STEP_BIAS };
        decay.extend(self.values(step_bias, &[count])?);
        let (decay, up, output) = (self.vector(decay), Stage::Gated.first(values), Stage::Mixed.first(values));
        self.push(Step::DeltaRule { heads, qkv, gates, decay, output: up });

        // This norm alone is not centred on zero.
        let norm = self.values(("ssm_norm", "linear_attn.norm"), &[heads.value_dim])?.repeat(count);
        self.norm_in_place(up, norm, heads.value_dim, self.config().norm_epsilon);
        self.push(Step::Gate { gate, up, activation: Activation::Silu, output });
        self.add_to_residual(output, ("ssm_out", "linear_attn.out_proj"))
    }
}
