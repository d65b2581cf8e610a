//! A router and its experts, in every layout that files have them in.

use hotseat_backend_api::{ExpertShape, ExpertStore, Matrix};
use hotseat_checkpoint::{Config, Router};

use crate::model::reader::{Names, Scope};
use crate::model::{Experts, Routed, Stage, Step, Weight};
use crate::{Error, Result};

const FUSED_IN_GGUF: [&str; 2] = ["ffn_gate_up_exps", "ffn_down_exps"];
const STACKED_IN_GGUF: [&str; 3] = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];
/// Mixtral's first GGUF files have `NAME.N` for each expert.
const SEPARATE_IN_GGUF: [&str; 3] = ["ffn_gate", "ffn_up", "ffn_down"];

/// What safetensors call a family's mixture, and what its files leave unsaid. GGUF has one set of names for all.
#[derive(Clone, Copy)]
pub(in crate::model) struct Mixture {
    pub(in crate::model) router: &'static str,
    /// `PREFIX.N.NAME` for gate, up and down.
    pub(in crate::model) separate: (&'static str, [&'static str; 3]),
    /// One tensor with each expert's gate and up, and one with every down.
    pub(in crate::model) fused: [&'static str; 2],
    /// Whether the rows of gate and up alternate there.
    pub(in crate::model) interleaved: bool,
    pub(in crate::model) shared: &'static str,
    /// Whether the chosen weights sum to 1, unless the file says.
    pub(in crate::model) normalise: bool,
}

impl Default for Mixture {
    fn default() -> Self {
        Self {
            router: "mlp.gate",
            separate: ("mlp.experts", ["gate_proj", "up_proj", "down_proj"]),
            fused: ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
            interleaved: false,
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
        self.route(mixture)?;
        let fused = [0, 1].map(|part| (FUSED_IN_GGUF[part], mixture.fused[part]));
        let experts = if self.has(fused[0]) {
            self.fused_experts(fused, mixture.interleaved && !self.is_gguf())?
        } else if !self.is_gguf() {
            let (prefix, parts) = mixture.separate;
            self.separate_experts(|expert| parts.map(|part| format!("{prefix}.{expert}.{part}")))?
        } else if self.has(("ffn_gate.0", "")) {
            self.separate_experts(|expert| SEPARATE_IN_GGUF.map(|part| format!("{part}.{expert}")))?
        } else {
            self.stacked_experts()?
        };
        let scale = self.config().router.scale * self.config().residual_scale;
        self.layer.routed = Some(Routed { experts, scale, after: self.layer.steps.len() });
        self.shared_expert(mixture.shared)
    }

    fn route(&mut self, mixture: Mixture) -> Result<()> {
        const BIAS: Names = ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias");
        let &Config { experts, router: Router { sigmoid, normalise, groups, kept_groups, .. }, .. } = self.config();
        let logits = self.linear(self.normed(), &[(("ffn_gate_inp", mixture.router), experts)], Stage::Projected)?;
        let bias = match sigmoid.unwrap_or(self.has(BIAS)) {
            true if self.has(BIAS) => Some(self.values(BIAS, &[experts])?),
            true => Some(vec![0.0; experts]),
            false if kept_groups < groups => {
                return Err(Error::Unsupported("routing in groups is supported by sigmoid, but not by softmax".into()));
            }
            false => None,
        };
        let bias = bias.map(|bias| self.vector(bias));
        self.push(Step::Route { logits, normalise: normalise.unwrap_or(mixture.normalise), bias, groups, kept_groups });
        Ok(())
    }

    /// `names` gives an expert's gate, up and down, as this file's format calls them.
    fn separate_experts(&mut self, names: impl Fn(usize) -> [String; 3]) -> Result<Experts> {
        let hidden = self.config().hidden;
        let [first_gate, ..] = names(0);
        let width = self.dimension((&first_gate, &first_gate), 0);
        let mut all = Vec::new();
        for [gate, up, down] in (0..self.config().experts).map(names) {
            all.push([
                self.expert_weight((&gate, &gate), &[width, hidden])?,
                self.expert_weight((&up, &up), &[width, hidden])?,
                self.expert_weight((&down, &down), &[hidden, width])?,
            ]);
        }
        let shape = self.shape(all[0].each_ref(), false);
        for (expert, weights) in all.iter().enumerate() {
            let dtypes = weights.each_ref().map(|weight| weight.dtype);
            if dtypes != shape.dtypes {
                return Err(Error::Unsupported(format!(
                    "in layer {} expert 0 is stored as {:?} and expert {expert} as {dtypes:?}, but a layer's experts must be alike; use a newer conversion of the model",
                    self.index, shape.dtypes,
                )));
            }
        }
        let make = move || {
            let matrices = all.iter().map(|[gate, up, down]| Ok([gate.read()?, up.read()?, down.read()?]));
            Ok(ExpertStore::new(matrices.collect::<Result<_>>()?)?.with_activation(shape.activation))
        };
        Ok(Experts { shape, make: Box::new(make) })
    }

    fn stacked_experts(&mut self) -> Result<Experts> {
        let [gate, up, down] = STACKED_IN_GGUF.map(|name| (name, ""));
        let (hidden, width) = (self.config().hidden, self.dimension(down, 2));
        let stacks = vec![
            self.stack(gate, [width, hidden])?,
            self.stack(up, [width, hidden])?,
            self.stack(down, [hidden, width])?,
        ];
        Ok(self.unstack(stacks))
    }

    fn fused_experts(&mut self, [gate_up, down]: [Names; 2], interleaved: bool) -> Result<Experts> {
        let (hidden, width) = (self.config().hidden, self.dimension(down, 2));
        let (down, mut gate_up) = (self.stack(down, [hidden, width])?, self.stack(gate_up, [2 * width, hidden])?);
        if interleaved {
            let source = move |row: usize| row - row % (2 * width) + row % width * 2 + row / width % 2;
            gate_up.biases = (0..gate_up.biases.len()).map(|row| gate_up.biases[source(row)]).collect();
            gate_up.weight = gate_up.weight.gather(gate_up.weight.rows, source);
        }
        Ok(self.unstack(vec![gate_up, down]))
    }

    fn stack(&mut self, names: Names, [rows, cols]: [usize; 2]) -> Result<Stack> {
        let experts = self.config().experts;
        let weight = self.expert_weight(names, &[experts, rows, cols])?;
        let biases = self.bias(names, &[experts, rows])?.map(|biases| biases.values(&[experts, rows])).transpose()?;
        Ok(Stack { weight, biases: biases.unwrap_or_default() })
    }

    /// The first stack starts with the gates, and the last has the downs.
    fn unstack(&self, stacks: Vec<Stack>) -> Experts {
        let (experts, last) = (self.config().experts, stacks.len() - 1);
        let biased = stacks.iter().any(|stack| !stack.biases.is_empty());
        let shape = self.shape([0, last - 1, last].map(|stack| &stacks[stack].weight), biased);
        let make = move || {
            let all = stacks.iter().map(|stack| stack.weight.read()).collect::<Result<Vec<_>>>()?;
            let cut = |stack: usize, expert: usize, first: usize, rows: usize| {
                let start = expert * all[stack].rows() / experts + first;
                all[stack].slice_rows(start..start + rows)
            };
            let up_starts_at = if last == 1 { shape.width } else { 0 };
            let expert = |at| -> Result<[Matrix; 3]> {
                Ok([
                    cut(0, at, 0, shape.width)?,
                    cut(last - 1, at, up_starts_at, shape.width)?,
                    cut(last, at, 0, shape.hidden)?,
                ])
            };
            let store =
                ExpertStore::new((0..experts).map(expert).collect::<Result<_>>()?)?.with_activation(shape.activation);
            let biases = (0..experts).flat_map(|at| {
                stacks.iter().flat_map(move |stack| stack.biases.chunks(stack.weight.rows / experts).nth(at))
            });
            Ok(if biased { store.with_biases(biases.flatten().copied().collect())? } else { store })
        };
        Experts { shape, make: Box::new(make) }
    }

    fn shape(&self, parts: [&Weight; 3], biased: bool) -> ExpertShape {
        let mut shape = ExpertShape::new(self.config().hidden, parts[2].cols, parts.map(|part| part.dtype));
        (shape.activation, shape.biased) = (self.config().expert_activation, biased);
        shape
    }
}

/// Some rows of every expert, one expert after another.
struct Stack {
    weight: Weight,
    /// One for each row, or none.
    biases: Vec<f32>,
}
