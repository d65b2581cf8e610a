//! Reading a whole model: its layers, one scope each, and the tensors around them.

use hotseat_backend_api::DType;
use hotseat_checkpoint::{Checkpoint, Config, Format, LayerShape, Weights};

use super::families::Family;
use super::scope::{Deferred, Names, Scope};
use super::{Ending, Layer, Model, NgramWeights, Rotation};
use crate::{Error, Result};

pub(super) struct Reader {
    pub(super) family: &'static Family,
    pub(super) config: Config,
    pub(super) is_gguf: bool,
    /// As the family does, except in some prediction heads.
    pub(super) carries_streams: bool,
    /// The types in which keys and then values will be cached.
    pub(super) kv_types: [DType; 2],
    /// The tensors that no block has taken yet.
    pub(super) weights: Weights,
    /// The different ropes of the layers so far.
    pub(super) ropes: Vec<Rotation>,
    /// The widths of what the layers so far carry to the next.
    pub(super) carried: Vec<usize>,
    /// What the layer before has left for the start of the next.
    pub(super) deferred: Vec<Deferred>,
    pub(super) ngrams: Option<NgramWeights>,
    /// What the language model's names start with in safetensors.
    root: &'static str,
    /// Whether the embedding is known to be the output matrix too, and so may be stored under that one's name.
    is_tied: bool,
}

impl Reader {
    pub(super) fn new(checkpoint: &Checkpoint, family: &'static Family) -> Result<Self> {
        const MULTIMODAL_ROOTS: [&str; 2] = ["model.language_model.", "language_model.model."];
        let config = checkpoint.config()?;
        let weights = checkpoint.weights()?;
        let is_used = |root: &&str| weights.names().any(|name| name.starts_with(root));
        // A model that was saved without its output matrix, as transformers' base class, has no root at all.
        let plain_root = if weights.get("embed_tokens.weight").is_some() { "" } else { "model." };
        let root = MULTIMODAL_ROOTS.into_iter().find(is_used).unwrap_or(plain_root);
        let is_gguf = checkpoint.format() == Format::Gguf;
        // Of the configuration classes in transformers, only Gemma's tie the weights where the file does not say.
        let is_tied_by_default = !is_gguf && checkpoint.architecture()?.starts_with("gemma");
        Ok(Self {
            family,
            is_tied: config.tied.unwrap_or(is_tied_by_default),
            config,
            is_gguf,
            carries_streams: family.carries_streams,
            kv_types: [DType::F32; 2],
            weights,
            ropes: Vec::new(),
            carried: Vec::new(),
            deferred: Vec::new(),
            ngrams: None,
            root,
        })
    }

    pub(super) fn read(mut self) -> Result<Model> {
        let experts_are_reordered = self.weights.has_reordered_experts();
        self.apply_rope_divisors()?;
        let layers = (0..self.config.layers).map(|index| self.read_layer(index)).collect::<Result<_>>()?;

        let ending_prefix = if self.is_gguf { "" } else { self.root };
        let ending = self.read_ending(ending_prefix.into(), self.family.output)?;

        let hidden = self.config.hidden;
        let embedding_name = format!("{}embed_tokens", self.root);
        let mut embedding_names = ("token_embd", embedding_name.as_str());
        // In the older multimodal layout the output matrix is under `language_model`, but transformers takes it outside too.
        let is_nested = self.root.starts_with("language_model.") && self.weights.get("lm_head.weight").is_none();
        let output_names = ("output", if is_nested { "language_model.lm_head" } else { "lm_head" });
        let is_tied = self.is_tied;
        let mut top = Scope::new(&mut self, String::new(), 0);
        // Tied weights are stored once, and transformers takes them under either name.
        if is_tied && !top.has(embedding_names) && top.has(output_names) {
            embedding_names = output_names;
        }
        let shape = [top.dimension(embedding_names, 0), hidden];
        let embedding = top.weight(embedding_names, &shape)?;
        let has_own_output = top.has(output_names) || top.config().tied == Some(false);
        let output = if has_own_output { Some(top.weight(output_names, &shape)?) } else { None };

        self.refuse_left_over_tensors()?;
        let Self { family, config, ropes, carried, ngrams, .. } = self;
        Ok(Model {
            family,
            config,
            embedding,
            layers,
            ropes,
            carried,
            ngrams,
            ending,
            prediction_head: None,
            output,
            experts_are_reordered,
            signals: None,
        })
    }

    pub(super) fn read_ending(&mut self, prefix: String, build: fn(&mut Scope) -> Result<()>) -> Result<Ending> {
        let head_reads_streams = self.family.prediction_head.as_ref().is_some_and(|head| head.carries_streams);
        let mut scope = Scope::new(self, prefix, 0);
        scope.run_deferred();
        build(&mut scope)?;
        let result = scope.block_input();
        let hidden_state = if head_reads_streams { scope.streams() } else { result };
        Ok(Ending { layer: scope.finish(), result, hidden_state })
    }

    pub(super) fn layer_prefix(&self) -> String {
        if self.is_gguf { "blk.".into() } else { format!("{}layers.", self.root) }
    }

    fn read_layer(&mut self, index: usize) -> Result<Layer> {
        let build = self.family.layer;
        let prefix = format!("{}{index}.", self.layer_prefix());
        let mut scope = Scope::new(self, prefix, index);
        scope.run_deferred();
        build(&mut scope)?;
        Ok(scope.finish())
    }

    /// GGUF stores some kinds of rope scaling as a tensor with a divisor for each frequency. They belong to the model's
    /// own rope, which is that of its first global layer, and not to one that other layers have in its place.
    fn apply_rope_divisors(&mut self) -> Result<()> {
        const DIVISORS: Names = ("rope_freqs", "rope_freqs");
        let has_sliding_rope = self.family.has_sliding_rope;
        let is_global = |shape: &LayerShape| !has_sliding_rope || shape.window.is_none();
        let Some(first_global) = self.config.layer_shapes.iter().find(|shape| is_global(shape)) else { return Ok(()) };
        let own_rope = first_global.rope.clone();
        let mut top = Scope::new(self, String::new(), 0);
        if !top.has(DIVISORS) {
            return Ok(());
        }
        let divisors = top.values(DIVISORS, &[own_rope.frequencies.len()])?;
        for shape in self.config.layer_shapes.iter_mut().filter(|shape| is_global(shape) && shape.rope == own_rope) {
            for (frequency, &divisor) in shape.rope.frequencies.iter_mut().zip(&divisors) {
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

    /// Whether a tensor belongs to a vision or an audio tower or a prediction head, or is computed anyway.
    fn is_skipped(&self, name: &str) -> bool {
        const OTHER_MODELS: [&str; 11] = [
            "visual",
            "vision_tower",
            "embed_vision",
            "vision_embedder",
            "multi_modal_projector",
            "audio_tower",
            "embed_audio",
            "v",
            "a",
            "mm",
            "mtp",
        ];
        let owner = name.strip_prefix("model.").unwrap_or(name).split('.').next().unwrap_or_default();
        OTHER_MODELS.contains(&owner)
            || name.ends_with("rotary_emb.inv_freq")
            || self.layer_of(name).is_some_and(|layer| self.is_prediction_block(layer))
    }

    pub(super) fn layer_of(&self, name: &str) -> Option<usize> {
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
