//! A delta net whose memory fades channel by channel (Kimi's delta attention, KDA).
//!
//! It has a forget gate for every channel, and both those and its output gates come through a product of low rank.

use hotseat_checkpoint::DeltaNet;

use super::ATTENTION_OUTPUT;
use super::attention::{FUSED, KEY, QUERY, VALUE};
use crate::model::scope::{Names, Projection, Scope};
use crate::model::{Instruction, Operand};
use crate::{Error, Result};

const RATE: Names = ("ssm_a", "self_attn.A_log");
const CONVOLUTIONS: [Names; 3] = [
    ("ssm_conv1d_q", "self_attn.q_conv1d"),
    ("ssm_conv1d_k", "self_attn.k_conv1d"),
    ("ssm_conv1d_v", "self_attn.v_conv1d"),
];

impl Scope<'_> {
    pub(in crate::model) fn has_channel_decay(&self) -> bool {
        self.has(RATE)
    }

    pub(in crate::model) fn channel_delta_net(&mut self) -> Result<()> {
        let DeltaNet { heads, taps, .. } = self.delta_net_sizes()?;
        let Some(least_log) = self.config().least_log_decay else {
            return Err(Error::Unsupported("the model's linear attention has no lower bound on its decay".into()));
        };
        let width = heads.value_heads * heads.value_dim;
        let rank = heads.key_dim;
        let mut projections = if self.has(FUSED) {
            vec![Projection { names: FUSED, rows: 3 * width }]
        } else {
            [QUERY, KEY, VALUE].map(|names| Projection { names, rows: width }).into()
        };
        projections.extend([
            Projection { names: ("ssm_f_a", "self_attn.f_a_proj"), rows: rank },
            Projection { names: ("ssm_g_a", "self_attn.g_a_proj"), rows: rank },
            Projection { names: ("ssm_beta", "self_attn.b_proj"), rows: heads.value_heads },
        ]);
        let projected = self.linear(self.block_input(), &projections)?;
        let [qkv, low_rank, write_gates] = projected.split([3 * width, 2 * rank, heads.value_heads]);
        let [forget_gates, output_gates] = self.expand_gates(low_rank, width)?;

        let mut all_taps = Vec::new();
        for names in CONVOLUTIONS {
            all_taps.extend(self.values(names, &[width, taps])?);
        }
        let qkv = self.convolve(qkv, &all_taps, 1);

        let mut decay: Vec<f32> = self.decay_rates(RATE, heads)?.iter().map(|rate| -rate).collect();
        decay.extend(self.values(("ssm_dt.bias", "self_attn.dt_bias"), &[width])?);
        let decay = self.vector(decay);
        let state = self.delta_state(heads);
        let output = self.scratch(width);
        self.push(Instruction::ChannelDeltaRule {
            heads,
            qkv,
            write_gates,
            forget_gates,
            decay,
            least_log,
            state,
            output,
        });

        let result = self.norm_and_gate_values(output, ("ssm_norm", "self_attn.o_norm"), output_gates)?;
        self.add_to_residual(result, ATTENTION_OUTPUT)
    }

    /// Returns the forget gates and the output gates, from the two halves of `low_rank`.
    fn expand_gates(&mut self, low_rank: Operand, width: usize) -> Result<[Operand; 2]> {
        let rank = low_rank.width / 2;
        let forget = self.weight(("ssm_f_b", "self_attn.f_b_proj"), &[width, rank])?;
        let output = self.weight(("ssm_g_b", "self_attn.g_b_proj"), &[width, rank])?;
        // As the two heads of one matrix they are one product.
        if let Some(both) = forget.above(&output) {
            return Ok(self.product(low_rank, vec![both.in_heads(2)]).split([width; 2]));
        }
        let [for_forget, for_output] = low_rank.split([rank; 2]);
        Ok([self.product(for_forget, vec![forget]), self.product(for_output, vec![output])])
    }
}
