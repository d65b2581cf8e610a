//! Taking tensors under either format's names, and making steps of them.

use hotseat_checkpoint::{Checkpoint, Config, Format, Tensor, Weights};

use super::families::Family;
use super::{Layer, Model, Slot, Stage, Step, Weight};
use crate::{Error, Result};

/// A tensor's name in GGUF and in safetensors, without its layer's prefix and without `.weight`.
pub(super) type Names<'a> = (&'a str, &'a str);

const BIAS_ENDINGS: [&str; 2] = [".bias", "_bias"];

pub(super) struct Reader {
    family: &'static Family,
    config: Config,
    is_gguf: bool,
    weights: Weights,
    /// What the language model's names start with in safetensors.
    root: &'static str,
}

/// Builds a layer from the tensors whose names start with a prefix.
pub(super) struct Scope<'a> {
    reader: &'a mut Reader,
    prefix: String,
    pub(super) index: usize,
    pub(super) layer: Layer,
}

impl Reader {
    pub(super) fn new(checkpoint: &Checkpoint, family: &'static Family) -> Result<Self> {
        const MULTIMODAL_ROOT: &str = "model.language_model.";
        let (config, weights) = (checkpoint.config()?, checkpoint.weights()?);
        let root =
            if weights.names().any(|name| name.starts_with(MULTIMODAL_ROOT)) { MULTIMODAL_ROOT } else { "model." };
        Ok(Self { family, config, is_gguf: checkpoint.format() == Format::Gguf, weights, root })
    }

    fn layer_prefix(&self) -> String {
        if self.is_gguf { "blk.".into() } else { format!("{}layers.", self.root) }
    }

    fn scope(&mut self, prefix: String, index: usize) -> Scope<'_> {
        Scope { reader: self, prefix, index, layer: Layer::default() }
    }

    /// A tensor that is left over at the end would have changed the result.
    pub(super) fn read(mut self) -> Result<Model> {
        const OUTPUT: Names = ("output", "lm_head");
        const ROPE_DIVISORS: Names = ("rope_freqs", "rope_freqs");
        let (build, prefix, count) = (self.family.layer, self.layer_prefix(), self.config.layers);
        let layer = |index| {
            let mut scope = self.scope(format!("{prefix}{index}."), index);
            build(&mut scope).map(|()| scope.layer)
        };
        let layers = (0..count).map(layer).collect::<Result<_>>()?;

        let (hidden, [embedding, norm]) =
            (self.config.hidden, ["embed_tokens", "norm"].map(|name| format!("{}{name}", self.root)));
        let mut top = self.scope(String::new(), 0);
        let shape = [top.dimension(("token_embd", &embedding), 0), hidden];
        let embedding = top.weight(("token_embd", &embedding), &shape)?;
        let output =
            (top.has(OUTPUT) || top.config().tied == Some(false)).then(|| top.weight(OUTPUT, &shape)).transpose()?;
        let output_norm = top.norm_weight(("output_norm", &norm), hidden)?;
        if top.has(ROPE_DIVISORS) {
            let divisors = top.values(ROPE_DIVISORS, &[top.config().rope.frequencies.len()])?;
            self.config
                .rope
                .frequencies
                .iter_mut()
                .zip(divisors)
                .for_each(|(frequency, by)| *frequency /= f64::from(by));
        }
        if let Some(name) = self.weights.names().find(|name| !self.is_skipped(name)) {
            return Err(Error::Unsupported(format!(
                "the model has a tensor {name}, which Hotseat has no use for in this family"
            )));
        }
        Ok(Model { config: self.config, embedding, layers, output_norm, output })
    }

    /// Vision towers, and blocks for multi-token prediction, which may follow the last layer.
    fn is_skipped(&self, name: &str) -> bool {
        const OTHER_MODELS: [&str; 6] = ["model.visual.", "visual.", "v.", "mm.", "mtp.", "model.mtp."];
        let prefix = self.layer_prefix();
        let layer = name.strip_prefix(&prefix).and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
        let predicts = |layer: usize| {
            let marked = |mark| self.weights.get(&format!("{prefix}{layer}.{mark}.weight")).is_some();
            let declared = self.config.layers..self.config.layers + self.config.prediction_layers;
            declared.contains(&layer) || layer >= declared.end && ["eh_proj", "nextn.eh_proj"].into_iter().any(marked)
        };
        OTHER_MODELS.iter().any(|start| name.starts_with(start))
            || name.ends_with("rotary_emb.inv_freq")
            || layer.is_some_and(predicts)
    }
}

impl Scope<'_> {
    pub(super) fn config(&self) -> &Config {
        &self.reader.config
    }

    pub(super) fn is_gguf(&self) -> bool {
        self.reader.is_gguf
    }

    /// The full name with the first of the endings that exists, or else with the first.
    fn name(&self, (gguf, safetensors): Names, endings: [&str; 2]) -> String {
        let [usual, other] =
            endings.map(|ending| format!("{}{}{ending}", self.prefix, if self.is_gguf() { gguf } else { safetensors }));
        if self.reader.weights.get(&other).is_some() { other } else { usual }
    }

    fn peek(&self, names: Names) -> Option<&Tensor> {
        self.reader.weights.get(&self.name(names, [".weight", ""]))
    }

    pub(super) fn has(&self, names: Names) -> bool {
        self.peek(names).is_some()
    }

    /// A size that only a tensor's shape tells. If it is absent, reading the tensor will say so.
    pub(super) fn dimension(&self, names: Names, axis: usize) -> usize {
        self.peek(names).and_then(|tensor| tensor.shape().get(axis).copied()).unwrap_or(0)
    }

    fn take(&mut self, names: Names) -> Result<Tensor> {
        Ok(self.reader.weights.take(&self.name(names, [".weight", ""]))?)
    }

    /// A matrix that every token reads.
    pub(super) fn weight(&mut self, names: Names, shape: &[usize]) -> Result<Weight> {
        let weight = Weight::new(self.take(names)?, shape)?;
        self.layer.tensors.push((names.0.into(), weight.bytes()));
        Ok(weight)
    }

    /// A matrix of routed experts, which are placed apart from the rest of their layer.
    pub(super) fn expert_weight(&mut self, names: Names, shape: &[usize]) -> Result<Weight> {
        Weight::new(self.take(names)?, shape)
    }

    /// Passes over a tensor, if it is there, whose contents the file also has in another form.
    pub(super) fn discard(&mut self, names: Names) {
        let _may_be_absent = self.take(names);
    }

    pub(super) fn has_bias(&self, names: Names) -> bool {
        self.reader.weights.get(&self.name(names, BIAS_ENDINGS)).is_some()
    }

    pub(super) fn values(&mut self, names: Names, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(self.take(names)?.values(shape)?)
    }

    /// The bias that goes with a weight, if it has one.
    pub(super) fn bias(&mut self, names: Names, shape: &[usize]) -> Result<Option<Tensor>> {
        let bias = self.reader.weights.take(&self.name(names, BIAS_ENDINGS)).ok();
        bias.iter().try_for_each(|bias| bias.check(shape))?;
        Ok(bias)
    }

    pub(super) fn norm_weight(&mut self, names: Names, len: usize) -> Result<Vec<f32>> {
        let offset = if self.reader.family.centred_norms && !self.is_gguf() { 1.0 } else { 0.0 };
        Ok(self.values(names, &[len])?.into_iter().map(|weight| weight + offset).collect())
    }

    pub(super) fn push(&mut self, step: Step) {
        self.layer.steps.push(step);
        if matches!(step, Step::Attend { .. } | Step::Convolve { .. } | Step::DeltaRule { .. }) {
            self.layer.mixing = self.layer.steps.len();
        }
    }

    pub(super) fn vector(&mut self, values: Vec<f32>) -> usize {
        self.layer.vectors.push(values);
        self.layer.vectors.len() - 1
    }

    pub(super) fn normed(&self) -> Slot {
        Stage::Normed.first(self.config().hidden)
    }

    pub(super) fn residual(&self) -> Slot {
        Stage::Residual.first(self.config().hidden)
    }

    /// Normalises the residual stream for the block that comes next.
    pub(super) fn norm(&mut self, names: Names) -> Result<()> {
        let &Config { hidden: span, norm_epsilon: epsilon, .. } = self.config();
        let weight = self.norm_weight(names, span).map(|weight| self.vector(weight))?;
        self.push(Step::Norm { input: self.residual(), weight, span, epsilon, output: self.normed() });
        Ok(())
    }

    pub(super) fn norm_in_place(&mut self, slot: Slot, weight: Vec<f32>, span: usize, epsilon: f32) {
        let weight = self.vector(weight);
        self.push(Step::Norm { input: slot, weight, span, epsilon, output: slot });
    }

    fn scale_into(&self, output: Slot) -> f32 {
        if output.stage == Stage::Residual { self.config().residual_scale } else { 1.0 }
    }

    pub(super) fn product(&mut self, input: Slot, weights: Vec<Weight>, output: Slot) {
        self.push(Step::Product { input, weights: self.layer.products.len(), scale: self.scale_into(output), output });
        self.layer.products.push(weights);
    }

    /// Adds the biases of the weights, with these names and rows, whose products start the output.
    pub(super) fn add_biases(&mut self, parts: &[(Names, usize)], output: Slot) -> Result<()> {
        let (mut all, mut start, scale) = (Vec::new(), 0, self.scale_into(output));
        for &(names, rows) in parts {
            if let Some(bias) = self.bias(names, &[rows])? {
                all.resize(start, 0.0);
                all.extend(bias.values(&[rows])?.iter().map(|bias| bias * scale));
            }
            start += rows;
        }
        if !all.is_empty() {
            let ([output], bias) = (output.split([all.len()]), self.vector(all));
            self.push(Step::Bias { bias, output });
        }
        Ok(())
    }

    /// The products of the weights with these names and rows, side by side at the start of a stage, with any biases.
    pub(super) fn linear(&mut self, input: Slot, parts: &[(Names, usize)], stage: Stage) -> Result<Slot> {
        let weights =
            parts.iter().map(|&(names, rows)| self.weight(names, &[rows, input.width])).collect::<Result<_>>()?;
        let output = stage.first(parts.iter().map(|(_, rows)| rows).sum());
        self.product(input, weights, output);
        self.add_biases(parts, output).map(|()| output)
    }

    /// Ends a block.
    pub(super) fn add_to_residual(&mut self, input: Slot, names: Names) -> Result<()> {
        self.linear(input, &[(names, self.config().hidden)], Stage::Residual).map(drop)
    }
}
