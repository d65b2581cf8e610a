//! What a prediction head has before and after its block.

use super::OUTPUT_NORM;
use crate::model::scope::{Names, Scope};
use crate::model::{Operand, Weight};
use crate::{Error, Result};

/// What the tensors around a head's block are called, in each of the two ways in which safetensors hold one.
pub(in crate::model) struct HeadNames {
    /// What their names start with, if they lie apart from the model's layers. The block is then `layers.0.` under it.
    pub(in crate::model) own_prefix: Option<&'static str>,
    pub(in crate::model) embedding_norm: Names<'static>,
    hidden_norm: Names<'static>,
    projection: Names<'static>,
}

impl HeadNames {
    /// Qwen's.
    pub(in crate::model) const APART: Self = Self {
        own_prefix: Some("mtp."),
        embedding_norm: ("nextn.enorm", "pre_fc_norm_embedding"),
        hidden_norm: ("nextn.hnorm", "pre_fc_norm_hidden"),
        projection: ("nextn.eh_proj", "fc"),
    };
    /// DeepSeek's and GLM's.
    pub(in crate::model) const AS_A_LAYER: Self = Self {
        own_prefix: None,
        embedding_norm: ("nextn.enorm", "enorm"),
        hidden_norm: ("nextn.hnorm", "hnorm"),
        projection: ("nextn.eh_proj", "eh_proj"),
    };
}

impl Scope<'_> {
    /// Starts each stream with a projection of a token's embedding and of that stream of a hidden state, each
    /// normalised. Returns where the host is to write them: `embedding | stream 0 | embedding | stream 1 | ...`.
    pub(in crate::model) fn join_embedding_and_hidden_state(&mut self, names: &HeadNames) -> Result<Operand> {
        let hidden = self.config().hidden;
        let streams = self.streams();
        let embedding_norm = self.norm_weight(names.embedding_norm, hidden)?;
        let hidden_norm = self.norm_weight(names.hidden_norm, streams.width)?;
        let norms: Vec<&[f32]> =
            hidden_norm.chunks_exact(hidden).flat_map(|stream| [&embedding_norm, stream]).collect();

        let input = self.scratch(2 * streams.width);
        self.norm_in_place(input, norms.concat(), hidden, self.config().norm_epsilon);
        let projection = self.joint_projection(names)?;
        self.product_of_each_into(input, projection, streams);

        // These repeat the model's own.
        self.discard(("nextn.embed_tokens", "embed_tokens"));
        self.discard(("nextn.shared_head_head", "shared_head.head"));
        Ok(input)
    }

    /// Flash-Next is published with a matrix for the embedding and another for the hidden state.
    fn joint_projection(&mut self, names: &HeadNames) -> Result<Weight> {
        const OF_EMBEDDING: Names = ("nextn.fc_embedding", "fc_embedding");
        const OF_HIDDEN_STATE: Names = ("nextn.fc_hidden", "fc_hidden");
        let hidden = self.config().hidden;
        if !self.has(OF_EMBEDDING) {
            return self.weight(names.projection, &[hidden, 2 * hidden]);
        }
        let of_embedding = self.weight(OF_EMBEDDING, &[hidden, hidden])?;
        let of_hidden_state = self.weight(OF_HIDDEN_STATE, &[hidden, hidden])?;
        let problem = "the prediction head's fc_embedding and fc_hidden are of different weight types";
        of_embedding.beside(&of_hidden_state).ok_or_else(|| Error::Unsupported(problem.into()))
    }

    /// The head's last norm. A GGUF file may leave it out, and the model's own then serves.
    pub(in crate::model) fn prediction_norm(&mut self, in_safetensors: &str) -> Result<()> {
        let own = ("nextn.shared_head_norm", in_safetensors);
        if self.has(own) || !self.is_gguf() {
            return self.norm(own);
        }
        self.set_prefix(String::new());
        self.norm(OUTPUT_NORM)
    }
}
