//! Reading a whole model: its layers, one scope each, and the tensors around them.

use hotseat_checkpoint::{Checkpoint, Config, Format, Rope, Weights};

use super::families::Family;
use super::scope::{Names, Scope};
use super::{Layer, Model};
use crate::{Error, Result};

pub(super) struct Reader {
    pub(super) family: &'static Family,
    pub(super) config: Config,
    pub(super) is_gguf: bool,
    /// The tensors that no block has taken yet.
    pub(super) weights: Weights,
    /// The different ropes of the layers so far.
    pub(super) ropes: Vec<Rope>,
    /// What the language model's names start with in safetensors.
    root: &'static str,
}

impl Reader {
    pub(super) fn new(checkpoint: &Checkpoint, family: &'static Family) -> Result<Self> {
        const MULTIMODAL_ROOT: &str = "model.language_model.";
        let config = checkpoint.config()?;
        let weights = checkpoint.weights()?;
        let is_multimodal = weights.names().any(|name| name.starts_with(MULTIMODAL_ROOT));
        let root = if is_multimodal { MULTIMODAL_ROOT } else { "model." };
        Ok(Self { family, config, is_gguf: checkpoint.format() == Format::Gguf, weights, ropes: Vec::new(), root })
    }

    pub(super) fn read(mut self) -> Result<Model> {
        const OUTPUT: Names = ("output", "lm_head");
        let layers = (0..self.config.layers).map(|index| self.read_layer(index)).collect::<Result<_>>()?;

        let hidden = self.config.hidden;
        let embedding_name = format!("{}embed_tokens", self.root);
        let embedding_names = ("token_embd", embedding_name.as_str());
        let norm_name = format!("{}norm", self.root);
        let mut top = Scope::new(&mut self, String::new(), 0);
        let shape = [top.dimension(embedding_names, 0), hidden];
        let embedding = top.weight(embedding_names, &shape)?;
        let has_own_output = top.has(OUTPUT) || top.config().tied == Some(false);
        let output = if has_own_output { Some(top.weight(OUTPUT, &shape)?) } else { None };
        let output_norm = top.norm_weight(("output_norm", &norm_name), hidden)?;

        self.apply_rope_divisors()?;
        self.refuse_left_over_tensors()?;
        Ok(Model { config: self.config, embedding, layers, ropes: self.ropes, output_norm, output })
    }

    fn layer_prefix(&self) -> String {
        if self.is_gguf { "blk.".into() } else { format!("{}layers.", self.root) }
    }

    fn read_layer(&mut self, index: usize) -> Result<Layer> {
        let build = self.family.layer;
        let prefix = format!("{}{index}.", self.layer_prefix());
        let mut scope = Scope::new(self, prefix, index);
        build(&mut scope)?;
        Ok(scope.finish())
    }

    /// GGUF stores some kinds of rope scaling as a tensor with a divisor for each frequency. They belong to the model's
    /// own rope, and not to one that some of its layers have in its place.
    fn apply_rope_divisors(&mut self) -> Result<()> {
        const DIVISORS: Names = ("rope_freqs", "rope_freqs");
        let pairs = self.config.rope.frequencies.len();
        let mut top = Scope::new(self, String::new(), 0);
        if !top.has(DIVISORS) {
            return Ok(());
        }
        let divisors = top.values(DIVISORS, &[pairs])?;
        if let Some(rope) = self.ropes.iter_mut().find(|rope| **rope == self.config.rope) {
            for (frequency, divisor) in rope.frequencies.iter_mut().zip(divisors) {
                *frequency /= f64::from(divisor);
            }
        }
        Ok(())
    }

    /// A tensor that no block took would have changed the result.
    fn refuse_left_over_tensors(&self) -> Result<()> {
        match self.weights.names().find(|name| !self.is_skipped(name)) {
            Some(name) => Err(Error::Unsupported(format!(
                "the model has a tensor {name}, which Hotseat has no use for in this family"
            ))),
            None => Ok(()),
        }
    }

    /// Whether a tensor belongs to a vision tower or a block for multi-token prediction, or is computed anyway.
    fn is_skipped(&self, name: &str) -> bool {
        const OTHER_MODELS: [&str; 6] = ["model.visual.", "visual.", "v.", "mm.", "mtp.", "model.mtp."];
        OTHER_MODELS.iter().any(|start| name.starts_with(start))
            || name.ends_with("rotary_emb.inv_freq")
            || self.layer_of(name).is_some_and(|layer| self.is_prediction_block(layer))
    }

    fn layer_of(&self, name: &str) -> Option<usize> {
        let rest = name.strip_prefix(&self.layer_prefix())?;
        rest.split('.').next()?.parse().ok()
    }

    /// Such blocks follow the last layer. Some files do not declare them, and they are then known by one of their tensors.
    fn is_prediction_block(&self, layer: usize) -> bool {
        const MARKS: [&str; 2] = ["eh_proj", "nextn.eh_proj"];
        let declared = self.config.layers..self.config.layers + self.config.prediction_layers;
        let has = |mark: &str| self.weights.get(&format!("{}{layer}.{mark}.weight", self.layer_prefix())).is_some();
        declared.contains(&layer) || (layer >= declared.end && MARKS.into_iter().any(has))
    }
}
