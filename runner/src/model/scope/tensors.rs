//! Taking a layer's tensors, under either format's names.

use hotseat_checkpoint::Tensor;
use hotseat_checkpoint::location::Location;

use super::{Projection, Scope};
use crate::Result;
use crate::model::Weight;

/// A tensor's name in GGUF and in safetensors, without its layer's prefix and without `.weight`.
pub(in crate::model) type Names<'a> = (&'a str, &'a str);

/// How a tensor's full name usually ends, and how it ends in some files.
struct Endings {
    usual: &'static str,
    other: &'static str,
}

const WEIGHT: Endings = Endings { usual: ".weight", other: "" };
const BIAS: Endings = Endings { usual: ".bias", other: "_bias" };

impl Scope<'_> {
    /// The name under which the file has a tensor, or under which to report it missing.
    fn full_name(&self, (in_gguf, in_safetensors): Names, endings: &Endings) -> String {
        let name = if self.is_gguf() { in_gguf } else { in_safetensors };
        let other = format!("{}{name}{}", self.prefix, endings.other);
        if self.reader.weights.get(&other).is_some() {
            other
        } else {
            format!("{}{name}{}", self.prefix, endings.usual)
        }
    }

    fn peek(&self, names: Names) -> Option<&Tensor> {
        self.reader.weights.get(&self.full_name(names, &WEIGHT))
    }

    fn take(&mut self, names: Names) -> Result<Tensor> {
        let name = self.full_name(names, &WEIGHT);
        Ok(self.reader.weights.take(&name)?)
    }

    pub(in crate::model) fn has(&self, names: Names) -> bool {
        self.peek(names).is_some()
    }

    pub(in crate::model) fn has_bias(&self, names: Names) -> bool {
        self.reader.weights.get(&self.full_name(names, &BIAS)).is_some()
    }

    /// A size that only a tensor's shape tells. It is 0 if the tensor is absent, which reading it will then report.
    pub(in crate::model) fn dimension(&self, names: Names, axis: usize) -> usize {
        self.peek(names).and_then(|tensor| tensor.shape().get(axis).copied()).unwrap_or(0)
    }

    /// Where a file has a tensor that has not been taken yet.
    pub(in crate::model) fn location(&self, names: Names) -> Option<Location> {
        self.peek(names)?.location()
    }

    /// A matrix that every token reads.
    pub(in crate::model) fn weight(&mut self, names: Names, shape: &[usize]) -> Result<Weight> {
        let mut weight = self.weight_apart(names, shape)?;
        if let Some(scales) = self.scales(names, 1)? {
            weight.scale = scales[0];
        }
        let (gguf_name, _) = names;
        self.layer.tensors.push((gguf_name.into(), weight.bytes()));
        Ok(weight)
    }

    /// The matrices that multiply the block's input.
    pub(in crate::model) fn weights_of(&mut self, projections: &[Projection]) -> Result<Vec<Weight>> {
        let cols = self.block_input().width;
        projections.iter().map(|projection| self.weight(projection.names, &[projection.rows, cols])).collect()
    }

    /// A matrix that is placed apart from the rest of its layer, as routed experts are.
    pub(in crate::model) fn weight_apart(&mut self, names: Names, shape: &[usize]) -> Result<Weight> {
        Weight::new(self.take(names)?, shape)
    }

    /// A table of any size that belongs to this layer, but is named without the layer's prefix.
    pub(in crate::model) fn table_of_model(&mut self, name: &str) -> Result<Weight> {
        let tensor = self.reader.weights.take(&format!("{name}{}", WEIGHT.usual))?;
        let shape = tensor.shape().to_vec();
        Weight::new(tensor, &shape)
    }

    /// The factors that GGUF may give a matrix, or each of a stack of `count`. `NVFP4` needs them, since its
    /// blocks' own scales have only eight bits and so a narrow range.
    pub(in crate::model) fn scales(&mut self, (gguf_name, _): Names, count: usize) -> Result<Option<Vec<f32>>> {
        if !self.is_gguf() {
            return Ok(None);
        }
        // This one is for rounding activations to four bits, which no back end here does.
        self.discard((&format!("{gguf_name}.input_scale"), ""));
        let names = (&*format!("{gguf_name}.scale"), "");
        self.has(names).then(|| self.values(names, &[count])).transpose()
    }

    pub(in crate::model) fn integers(&mut self, name: &str) -> Result<Vec<u64>> {
        Ok(self.reader.weights.take_integers(&format!("{}{name}", self.prefix))?)
    }

    /// Passes over a tensor, if it is there, whose contents the file also has in another form.
    pub(in crate::model) fn discard(&mut self, names: Names) {
        let _may_be_absent = self.take(names);
    }

    /// A small tensor, read now as floats.
    pub(in crate::model) fn values(&mut self, names: Names, shape: &[usize]) -> Result<Vec<f32>> {
        Ok(self.take(names)?.values(shape)?)
    }

    /// The bias that goes with a weight, if it has one.
    pub(in crate::model) fn bias(&mut self, names: Names, shape: &[usize]) -> Result<Option<Vec<f32>>> {
        if !self.has_bias(names) {
            return Ok(None);
        }
        let name = self.full_name(names, &BIAS);
        Ok(Some(self.reader.weights.take(&name)?.values(shape)?))
    }

    pub(in crate::model) fn norm_weight(&mut self, names: Names, len: usize) -> Result<Vec<f32>> {
        let is_centred = self.reader.family.centred_norms && !self.is_gguf();
        let offset = if is_centred { 1.0 } else { 0.0 };
        Ok(self.values(names, &[len])?.into_iter().map(|weight| weight + offset).collect())
    }
}
