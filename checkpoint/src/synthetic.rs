//! Random weights in the shape of a real model.

mod glm5_next;
mod qwen3;
mod qwen3_5;
mod qwen4_exp;

use hotseat_backend_api::{DType, HostBytes, Matrix};

use crate::gguf::{Metadata, Value};
use crate::{Error, Result, Tensor, Weights};

const MOST_LAYERS: usize = 256;
const SHAPES: [Shape; 4] = [qwen3::SHAPE, qwen3_5::SHAPE, qwen4_exp::SHAPE, glm5_next::SHAPE];

/// Settings under GGUF's keys, without the architecture's prefix.
type Settings = Vec<(&'static str, Value)>;

/// A real model's sizes and weight types.
struct Shape {
    name: &'static str,
    /// GGUF's name for its family.
    architecture: &'static str,
    layers: usize,
    /// The fewest layers that it can be cut to.
    least_layers: usize,
    /// Its whole-number settings, under GGUF's keys.
    sizes: &'static [(&'static str, usize)],
    /// Its other settings, for a number of layers.
    settings: fn(usize) -> Settings,
    add_tensors: fn(&mut Builder) -> Result<()>,
}

impl Shape {
    /// The number of layers that a specification asks for, if it names this shape.
    fn parse_layers(&self, specification: &str) -> Option<usize> {
        match specification.to_ascii_lowercase().strip_prefix(self.name)? {
            "" => Some(self.layers),
            rest => rest
                .strip_prefix(":layers=")?
                .parse()
                .ok()
                .filter(|layers| (self.least_layers..=MOST_LAYERS).contains(layers)),
        }
    }

    fn metadata(&self, layers: usize) -> Metadata {
        let mut settings = (self.settings)(layers);
        settings.push(("block_count", Value::Integer(layers as i64)));
        settings.extend(self.sizes.iter().map(|&(key, size)| (key, Value::Integer(size as i64))));
        let prefixed = settings.into_iter().map(|(key, value)| (format!("{}.{key}", self.architecture), value));
        let mut metadata = Metadata(prefixed.collect());
        metadata.0.insert("general.architecture".into(), Value::String(self.architecture.into()));
        metadata
    }
}

/// The settings of a model with one residual stream and a plain rope.
fn plain_settings(rope_base: f64) -> Settings {
    vec![
        ("attention.layer_norm_rms_epsilon", Value::Float(1e-6)),
        ("rope.freq_base", Value::Float(rope_base)),
        // Large, so that routing follows the token, and not the average that random attention tends to.
        ("embedding_scale", Value::Float(500.0)),
    ]
}

fn integers(values: impl IntoIterator<Item = usize>) -> Value {
    Value::Array(values.into_iter().map(|value| Value::Integer(value as i64)).collect())
}

pub(crate) fn generate(specification: &str) -> Result<(Metadata, Weights)> {
    for shape in &SHAPES {
        if let Some(layers) = shape.parse_layers(specification) {
            let mut builder = Builder { layers, weights: Weights::default(), seed: 0 };
            (shape.add_tensors)(&mut builder)?;
            return Ok((shape.metadata(layers), builder.weights));
        }
    }
    let names =
        SHAPES.map(|shape| format!("`{}` ({} to {MOST_LAYERS} layers)", shape.name, shape.least_layers)).join(", ");
    Err(Error::Unavailable {
        name: specification.into(),
        problem: format!("the synthetic models are {names}; add `:layers=N` for that many layers"),
    })
}

/// Collects a model's tensors.
struct Builder {
    layers: usize,
    weights: Weights,
    seed: u64,
}

impl Builder {
    /// The layers that meet a condition.
    fn layers_where(&self, condition: impl Fn(usize) -> bool) -> Vec<usize> {
        (0..self.layers).filter(|&layer| condition(layer)).collect()
    }

    /// Adds the embeddings, the last norm and the output matrix, in the types of a `Q4_K_M` file.
    fn ends(&mut self, vocabulary: usize, hidden: usize) -> Result<()> {
        self.ends_with_norm(vocabulary, hidden, "output_norm", hidden)
    }

    fn ends_with_norm(&mut self, vocabulary: usize, hidden: usize, norm: &str, norm_len: usize) -> Result<()> {
        self.shared_matrix("token_embd", DType::Q4_K, &[vocabulary, hidden])?;
        self.constants(vec![format!("{norm}.weight")], &[norm_len], 1.0)?;
        self.shared_matrix("output", DType::Q6_K, &[vocabulary, hidden])
    }

    /// Adds a tensor of random weights that belongs to no layer.
    fn shared_matrix(&mut self, name: &str, dtype: DType, shape: &[usize]) -> Result<()> {
        self.windows(vec![format!("{name}.weight")], dtype, shape)
    }

    /// Gives some layers a tensor of random weights.
    fn matrix(&mut self, layers: &[usize], name: &str, dtype: DType, shape: &[usize]) -> Result<()> {
        self.windows(names_in(layers, &format!("{name}.weight")), dtype, shape)
    }

    /// Gives some layers the weights of a norm that scales nothing.
    fn norm(&mut self, layers: &[usize], name: &str, len: usize) -> Result<()> {
        self.constant(layers, &format!("{name}.weight"), &[len], 1.0)
    }

    /// Gives some layers a tensor that repeats one value. The name is taken whole, with any suffix.
    fn constant(&mut self, layers: &[usize], name: &str, shape: &[usize], value: f32) -> Result<()> {
        self.constants(names_in(layers, name), shape, value)
    }

    fn constants(&mut self, names: Vec<String>, shape: &[usize], value: f32) -> Result<()> {
        self.seed += 1;
        let bytes = HostBytes::copy_of(&value.to_le_bytes().repeat(shape.iter().product()))?;
        for name in names {
            self.weights.insert(Tensor::new(name, shape.into(), DType::F32, bytes.clone()));
        }
        Ok(())
    }

    /// Each tensor is a window onto one random matrix, a row further on, so making them takes no longer for many layers
    /// than for one. Loading gives every layer memory of its own.
    fn windows(&mut self, names: Vec<String>, dtype: DType, shape: &[usize]) -> Result<()> {
        self.seed += 1;
        if names.is_empty() {
            return Ok(());
        }
        let (&cols, outer) = shape.split_last().expect("a tensor has a dimension");
        let rows: usize = outer.iter().product();
        let random = Matrix::random(dtype, rows + names.len(), cols, self.seed)?;
        for (first_row, name) in names.into_iter().enumerate() {
            let bytes = random.slice_rows(first_row..first_row + rows)?.bytes().clone();
            self.weights.insert(Tensor::new(name, shape.into(), dtype, bytes));
        }
        Ok(())
    }
}

fn names_in(layers: &[usize], name: &str) -> Vec<String> {
    layers.iter().map(|layer| format!("blk.{layer}.{name}")).collect()
}
