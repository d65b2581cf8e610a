//! The blocks that families share, read from tensors under either format's names.

use hotseat_backend_api::op::RopePairs;
use hotseat_backend_api::{ExpertStore, Matrix};
use hotseat_checkpoint::{Checkpoint, Config, Format, Tensor, Weights};

use super::{Attention, Ffn, Layer, Model, Norm};
use crate::{Error, Result};

/// A tensor's name in GGUF and in safetensors, without its layer's prefix and without `.weight`.
type Names<'a> = (&'a str, &'a str);

/// How queries and keys are normalised.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum QkNorm {
    None,
    EachHead,
    AllHeads,
}

/// Where safetensors keep a layer's experts. GGUF has one way for all families.
#[derive(Clone, Copy)]
pub(super) enum ExpertNames {
    /// `PREFIX.N.NAME` for gate, up and down.
    Separate(&'static str, [&'static str; 3]),
    /// One tensor with each expert's gate and then its up, and one with every down.
    Fused([&'static str; 2]),
}

pub(super) struct Reader {
    pub(super) config: Config,
    format: Format,
    weights: Weights,
}

/// Reads the tensors whose names start with a prefix.
pub(super) struct Scope<'a> {
    reader: &'a mut Reader,
    prefix: String,
}

impl Reader {
    pub(super) fn new(checkpoint: &Checkpoint) -> Result<Self> {
        Ok(Self { config: checkpoint.config()?, format: checkpoint.format(), weights: checkpoint.weights()? })
    }

    pub(super) fn layer(&mut self, layer: usize) -> Scope<'_> {
        let prefix =
            if self.format == Format::Gguf { format!("blk.{layer}.") } else { format!("model.layers.{layer}.") };
        Scope { reader: self, prefix }
    }

    /// Reads the two ends of the model. A tensor that is then left over would have changed the result.
    pub(super) fn finish(mut self, layers: Vec<Layer>) -> Result<Model> {
        const EMBEDDING: Names = ("token_embd", "model.embed_tokens");
        const OUTPUT: Names = ("output", "lm_head");
        let hidden = self.config.hidden;
        let mut top = Scope { reader: &mut self, prefix: String::new() };
        let shape = [top.dimension(EMBEDDING, 0), hidden];
        let embedding = top.matrix(EMBEDDING, &shape)?;
        let output = top.has(OUTPUT).then(|| top.matrix(OUTPUT, &shape)).transpose()?;
        let output_norm = top.norm(("output_norm", "model.norm"))?;
        if let Some(name) = self.weights.names().find(|name| !name.ends_with("rotary_emb.inv_freq")) {
            return Err(Error::Unsupported(format!(
                "the model has a tensor {name}, which Hotseat has no use for in this family"
            )));
        }
        Ok(Model { config: self.config, embedding, layers, output_norm, output })
    }
}

impl Scope<'_> {
    pub(super) fn config(&self) -> &Config {
        &self.reader.config
    }

    pub(super) fn is_gguf(&self) -> bool {
        self.reader.format == Format::Gguf
    }

    fn name(&self, (gguf, safetensors): Names) -> String {
        format!("{}{}.weight", self.prefix, if self.is_gguf() { gguf } else { safetensors })
    }

    fn has(&self, names: Names) -> bool {
        self.reader.weights.get(&self.name(names)).is_some()
    }

    /// A size that only a tensor's shape tells. If it is absent, reading the tensor will say so.
    fn dimension(&self, names: Names, axis: usize) -> usize {
        self.reader.weights.get(&self.name(names)).and_then(|tensor| tensor.shape().get(axis).copied()).unwrap_or(0)
    }

    fn take(&mut self, names: Names) -> Result<Tensor> {
        Ok(self.reader.weights.take(&self.name(names))?)
    }

    fn matrix(&mut self, names: Names, shape: &[usize]) -> Result<Matrix> {
        Ok(self.take(names)?.matrix(shape)?)
    }

    fn norm(&mut self, names: Names) -> Result<Norm> {
        let hidden = self.config().hidden;
        Ok(Norm { columns: 0..hidden, span: hidden, weight: self.take(names)?.vector(hidden)? })
    }

    /// Puts the usual norm before each block.
    pub(super) fn pre_norm_layer(&mut self, attention: Attention, ffn: Ffn) -> Result<Layer> {
        let attention_norm = self.norm(("attn_norm", "input_layernorm"))?;
        Ok(Layer { attention_norm, attention, ffn_norm: self.norm(("ffn_norm", "post_attention_layernorm"))?, ffn })
    }

    /// Grouped-query attention. For some families GGUF reorders query and key rows, so that `gguf_pairs` differs from
    /// the halves that transformers rotates.
    pub(super) fn attention(&mut self, qk_norm: QkNorm, gguf_pairs: RopePairs) -> Result<Attention> {
        let &Config { hidden, heads, kv_heads, head_dim, .. } = self.config();
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let mut norm = |names, columns: std::ops::Range<usize>| -> Result<Norm> {
            let span = if qk_norm == QkNorm::EachHead { head_dim } else { columns.len() };
            Ok(Norm { weight: self.take(names)?.vector(span)?.repeat(columns.len() / span), columns, span })
        };
        let mut qk_norms = Vec::new();
        if qk_norm != QkNorm::None {
            let mut query = norm(("attn_q_norm", "self_attn.q_norm"), 0..queries)?;
            let key = norm(("attn_k_norm", "self_attn.k_norm"), queries..queries + keys)?;
            if query.span == key.span {
                query.columns.end = key.columns.end;
                query.weight.extend(key.weight);
                qk_norms = vec![query];
            } else {
                qk_norms = vec![query, key];
            }
        }
        Ok(Attention {
            qkv: [
                self.matrix(("attn_q", "self_attn.q_proj"), &[queries, hidden])?,
                self.matrix(("attn_k", "self_attn.k_proj"), &[keys, hidden])?,
                self.matrix(("attn_v", "self_attn.v_proj"), &[keys, hidden])?,
            ],
            qk_norms,
            pairs: if self.is_gguf() { gguf_pairs } else { RopePairs::Halves },
            output: self.matrix(("attn_output", "self_attn.o_proj"), &[hidden, queries])?,
        })
    }

    /// Routed experts, or a dense FFN in a layer that has one in their place.
    pub(super) fn ffn(&mut self, router: &str, names: ExpertNames, normalise: bool) -> Result<Ffn> {
        const DENSE: [Names; 3] =
            [("ffn_gate", "mlp.gate_proj"), ("ffn_up", "mlp.up_proj"), ("ffn_down", "mlp.down_proj")];
        if self.has(DENSE[0]) {
            return self.gated(DENSE).map(Ffn::Dense);
        }
        let &Config { hidden, experts, .. } = self.config();
        let router = self.matrix(("ffn_gate_inp", router), &[experts, hidden])?;
        let experts = match names {
            _ if self.is_gguf() => self.stacked_experts()?,
            ExpertNames::Fused(names) => self.fused_experts(names)?,
            ExpertNames::Separate(prefix, names) => (0..experts)
                .map(|expert| {
                    self.gated(
                        names.map(|name| format!("{prefix}.{expert}.{name}")).each_ref().map(|name| ("", &**name)),
                    )
                })
                .collect::<Result<_>>()?,
        };
        Ok(Ffn::Routed { router, normalise, experts: ExpertStore::new(experts)? })
    }

    fn gated(&mut self, [gate, up, down]: [Names; 3]) -> Result<[Matrix; 3]> {
        let (hidden, width) = (self.config().hidden, self.dimension(gate, 0));
        Ok([
            self.matrix(gate, &[width, hidden])?,
            self.matrix(up, &[width, hidden])?,
            self.matrix(down, &[hidden, width])?,
        ])
    }

    /// Cuts a tensor of `[experts, parts × rows, cols]` into matrices, expert by expert.
    fn unstack(&mut self, names: Names, parts: usize, [rows, cols]: [usize; 2]) -> Result<Vec<Matrix>> {
        let experts = self.config().experts;
        let all = self.matrix(names, &[experts, parts * rows, cols])?;
        (0..experts * parts).map(|at| Ok(all.slice_rows(at * rows..(at + 1) * rows)?)).collect()
    }

    fn stacked_experts(&mut self) -> Result<Vec<[Matrix; 3]>> {
        let (hidden, width) = (self.config().hidden, self.dimension(("ffn_down_exps", ""), 2));
        let downs = self.unstack(("ffn_down_exps", ""), 1, [hidden, width])?;
        let gates = self.unstack(("ffn_gate_exps", ""), 1, [width, hidden])?;
        let ups = self.unstack(("ffn_up_exps", ""), 1, [width, hidden])?;
        Ok(gates.into_iter().zip(ups).zip(downs).map(|((gate, up), down)| [gate, up, down]).collect())
    }

    fn fused_experts(&mut self, [gate_up, down]: [&str; 2]) -> Result<Vec<[Matrix; 3]>> {
        let (hidden, width) = (self.config().hidden, self.dimension((down, down), 2));
        let downs = self.unstack((down, down), 1, [hidden, width])?;
        let pairs = self.unstack((gate_up, gate_up), 2, [width, hidden])?;
        Ok(pairs.chunks(2).zip(downs).map(|(pair, down)| [pair[0].clone(), pair[1].clone(), down]).collect())
    }
}
