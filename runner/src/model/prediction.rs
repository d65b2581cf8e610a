//! Reading a prediction head (MTP): one more block, which guesses the token after the next.
//!
//! ```text
//! x[i]     = eh_proj(enorm(embedding(token[i + 1])) | hnorm(hidden state[i]))
//! guess[i] = output(norm(block(x)[i]))                 a guess at token i + 2
//! ```
//!
//! The embeddings and the output matrix are the model's. So the head may be in the model's file or in another.

use hotseat_backend_api::DType;
use hotseat_checkpoint::{Checkpoint, Config};

use super::families::{self, HeadRecipe};
use super::reader::Reader;
use super::scope::Scope;
use super::{Ending, Layer, Model, Operand};
use crate::{Error, Result};

pub(crate) struct PredictionHead {
    /// The piece of the block's scratch that the host writes embeddings and hidden states to.
    pub(crate) input: Operand,
    pub(crate) block: Layer,
    pub(crate) ending: Ending,
}

/// What a file holds of a model.
#[derive(Clone, Copy)]
pub(crate) struct Contents {
    /// Whether Hotseat knows the prediction heads of its family.
    pub(crate) may_have_head: bool,
    pub(crate) has_head: bool,
    pub(crate) has_layers: bool,
}

impl Contents {
    pub(crate) fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let reader = Reader::new(checkpoint, families::find(&checkpoint.architecture()?)?)?;
        Ok(Self {
            may_have_head: reader.family.prediction_head.is_some(),
            has_head: reader.find_head().is_some(),
            has_layers: reader.weights.names().any(|name| reader.layer_of(name) == Some(0)),
        })
    }
}

/// What the names of a head's tensors start with.
struct HeadPrefixes {
    block: String,
    /// For those around the block.
    others: String,
}

impl Model {
    /// Gives it the head that a checkpoint has, which may be its own. After an error it is as it was.
    pub(crate) fn read_prediction_head(&mut self, checkpoint: &Checkpoint, kv_types: [DType; 2]) -> Result<()> {
        let name = checkpoint.name();
        let mut reader = Reader::new(checkpoint, families::find(&checkpoint.architecture()?)?)?;
        let Some((recipe, prefixes)) = reader.find_head() else {
            return Err(Error::Options(format!("{name} has no prediction head")));
        };
        let its_model = describe(reader.family.name(), &reader.config);
        let this_model = describe(self.family.name(), &self.config);
        let its_vocabulary = reader.weights.get("token_embd.weight").and_then(|embedding| embedding.shape().first());
        if its_model != this_model || its_vocabulary.is_some_and(|&tokens| tokens != self.vocabulary()) {
            let its_vocabulary = its_vocabulary.map(|tokens| format!(" and {tokens} tokens")).unwrap_or_default();
            return Err(Error::Options(format!(
                "the prediction head in {name} is for {its_model}{its_vocabulary}, and the model is {this_model} and {} \
                 tokens; use the head that is published with the model",
                self.vocabulary()
            )));
        }

        // A head has the last layer's rope, which the options may have changed from the file's.
        if let Some(own) = reader.config.layer_shapes.last_mut()
            && let Some(last_layer) = self.config.layer_shapes.last()
            && own.head_dim == last_layer.head_dim
            && own.rope.frequencies.len() == last_layer.rope.frequencies.len()
        {
            own.rope.clone_from(&last_layer.rope);
            own.attention_scale = last_layer.attention_scale;
        }
        reader.kv_types = kv_types;
        reader.ropes.clone_from(&self.ropes);
        reader.carried.clone_from(&self.carried);
        self.prediction_head = Some(reader.read_head(recipe, prefixes)?);
        self.ropes = reader.ropes;
        self.carried = reader.carried;
        Ok(())
    }
}

/// All that a head must share with its model, but the vocabulary.
fn describe(family: &str, config: &Config) -> String {
    let Config { hidden, experts, top_k, .. } = config;
    let streams = config.streams.map_or(1, |streams| streams.count);
    format!("{family} of width {hidden} with {streams} stream(s), top {top_k} of {experts} experts")
}

impl Reader {
    /// Many files declare a head and leave its tensors out, so only those tell. Of several heads it is the first.
    fn find_head(&self) -> Option<(&'static HeadRecipe, HeadPrefixes)> {
        let recipe = self.family.prediction_head.as_ref()?;
        let (in_gguf, in_safetensors) = recipe.names.embedding_norm;
        let mark = format!("{}.weight", if self.is_gguf { in_gguf } else { in_safetensors });
        if let Some(own) = recipe.names.own_prefix.filter(|_| !self.is_gguf) {
            self.weights.get(&format!("{own}{mark}"))?;
            return Some((recipe, HeadPrefixes { block: format!("{own}layers.0."), others: own.into() }));
        }
        let marked = self.weights.names().filter(|name| name.ends_with(&mark));
        let layer = marked.filter_map(|name| self.layer_of(name)).min()?;
        let prefix = format!("{}{layer}.", self.layer_prefix());
        Some((recipe, HeadPrefixes { block: prefix.clone(), others: prefix }))
    }

    fn read_head(&mut self, recipe: &HeadRecipe, prefixes: HeadPrefixes) -> Result<PredictionHead> {
        let index = self.config.layers;
        let mut shape = self.config.layer_shapes[index - 1].clone();
        shape.indexer = self.config.prediction_indexer;
        self.config.layer_shapes.push(shape);
        self.carries_streams = recipe.carries_streams;

        let mut scope = Scope::new(self, prefixes.others.clone(), index);
        let input = scope.join_embedding_and_hidden_state(&recipe.names)?;
        scope.set_prefix(prefixes.block.clone());
        (recipe.block)(&mut scope)?;
        let block = scope.finish();
        let ending = self.read_ending(prefixes.others, recipe.ending)?;

        // A head's rows are made again after a rejected guess, which only attention and its indexer allow.
        if block.memory.recurrent.len() > usize::from(block.memory.indexer.is_some()) {
            return Err(Error::Unsupported("the prediction head is recurrent, which is not supported".into()));
        }
        let is_left_over = |name: &&str| name.starts_with(&prefixes.block) && !name.ends_with("rotary_emb.inv_freq");
        match self.weights.names().find(is_left_over) {
            Some(name) => Err(Error::Unsupported(format!(
                "the prediction head has a tensor {name}, which Hotseat has no use for"
            ))),
            None => Ok(PredictionHead { input, block, ending }),
        }
    }
}
