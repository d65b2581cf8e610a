//! The host's one copy of a layer's routed experts.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use crate::error::require;
use crate::op::Activation;
use crate::tiling::tiled_bytes;
use crate::{DType, Error, HostBytes, HostMemory, Layout, Matrix, Result};

/// Experts that are copied together: few enough that the file's pages and their copy overlap by little.
const EXPERTS_AT_ONCE: usize = 16;

/// The floats that an expert's three factors take, with the padding that keeps the next expert aligned for any load.
const SCALE_FLOATS: usize = 16;

/// The sizes and types of a gated feed-forward network: `down(activation(gate(x), up(x)))`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ExpertShape {
    /// The length of its input and of its output.
    pub hidden: usize,
    /// The length of the activation between them.
    pub width: usize,
    /// The types of gate, up and down.
    pub dtypes: [DType; 3],
    /// How gate and up are joined.
    pub activation: Activation,
    /// Whether each of the three products has a bias.
    pub biased: bool,
    /// Whether each expert has a factor on each of its three products, which applies before any bias. It is an
    /// [extension](crate::Extensions::expert_scales).
    pub scaled: bool,
}

impl ExpertShape {
    /// With SiLU, and without biases.
    pub fn new(hidden: usize, width: usize, dtypes: [DType; 3]) -> Self {
        Self { hidden, width, dtypes, activation: Activation::Silu, biased: false, scaled: false }
    }

    /// Rows and columns of gate, up and down.
    pub fn dims(&self) -> [(usize, usize); 3] {
        [(self.width, self.hidden), (self.width, self.hidden), (self.hidden, self.width)]
    }

    /// Where gate, up and down lie in one tiled, contiguous expert.
    pub fn parts(&self) -> [Range<usize>; 3] {
        let mut end = 0;
        std::array::from_fn(|part| {
            let (start, (rows, cols)) = (end, self.dims()[part]);
            end += tiled_bytes(self.dtypes[part], rows, cols);
            start..end
        })
    }

    /// Where the biases of gate, up and down lie among an expert's biases, which follow its weights as floats.
    pub fn biases(&self) -> Option<[Range<usize>; 3]> {
        let Self { hidden, width, .. } = *self;
        self.biased.then_some([0..width, width..2 * width, 2 * width..2 * width + hidden])
    }

    fn bias_floats(&self) -> usize {
        self.biases().map_or(0, |biases| biases[2].end)
    }

    /// Where the factors of gate, up and down start among the floats that follow an expert's weights: after its biases.
    pub fn scales(&self) -> Option<usize> {
        self.scaled.then_some(self.bias_floats())
    }

    /// The size of one expert.
    pub fn bytes(&self) -> usize {
        let scale_floats = if self.scaled { SCALE_FLOATS } else { 0 };
        self.parts()[2].end + (self.bias_floats() + scale_floats) * size_of::<f32>()
    }
}

/// A layer's experts, read by CPU kernels and by uploads alike. Cloning copies nothing.
#[derive(Clone, Debug)]
pub struct ExpertStore {
    shape: ExpertShape,
    experts: Arc<[[Matrix; 3]]>,
    biases: Arc<[f32]>,
    /// Empty unless the shape is scaled.
    scales: Arc<[[f32; 3]]>,
    /// All experts, one after another, once they are tiled.
    contiguous: Option<HostBytes>,
}

impl ExpertStore {
    /// Leaves each expert's gate, up and down where they are.
    pub fn new(experts: Vec<[Matrix; 3]>) -> Result<Self> {
        let first = experts.first().ok_or_else(|| Error::Invalid("a routed layer needs an expert".into()))?;
        let dtypes = first.each_ref().map(Matrix::dtype);
        let shape = ExpertShape::new(first[0].cols(), first[0].rows(), dtypes);
        let fits = |expert: &[Matrix; 3]| {
            expert.each_ref().map(|m| (m.rows(), m.cols())) == shape.dims()
                && expert.each_ref().map(Matrix::dtype) == dtypes
        };
        require(experts.iter().all(fits), || format!("the experts of a layer differ from the first, {shape:?}"))?;
        Ok(Self { shape, experts: experts.into(), biases: Arc::default(), scales: Arc::default(), contiguous: None })
    }

    /// The same with another activation than SiLU.
    #[must_use]
    pub fn with_activation(mut self, activation: Activation) -> Self {
        self.shape.activation = activation;
        self
    }

    /// The same with biases: for each expert those of gate, up and down.
    pub fn with_biases(self, biases: Vec<f32>) -> Result<Self> {
        let shape = ExpertShape { biased: true, ..self.shape };
        require(biases.len() == self.experts() * shape.bias_floats(), || {
            format!("{} biases do not fit {shape:?}", biases.len())
        })?;
        Ok(Self { shape, biases: biases.into(), contiguous: None, ..self })
    }

    /// One expert's biases, as [`ExpertShape::biases`] divides them.
    pub fn biases(&self, expert: usize) -> &[f32] {
        &self.biases[expert * self.shape.bias_floats()..][..self.shape.bias_floats()]
    }

    /// The same with factors: for each expert those on the products with gate, up and down.
    pub fn with_scales(self, scales: Vec<[f32; 3]>) -> Result<Self> {
        require(scales.len() == self.experts(), || {
            format!("{} scales do not fit {} experts", scales.len(), self.experts())
        })?;
        Ok(Self { shape: ExpertShape { scaled: true, ..self.shape }, scales: scales.into(), contiguous: None, ..self })
    }

    /// One expert's factors on its products with gate, up and down. They are 1 unless the shape is scaled.
    pub fn scales(&self, expert: usize) -> [f32; 3] {
        if self.shape.scaled { self.scales[expert] } else { [1.0; 3] }
    }

    /// The same experts, each tiled and contiguous. A mapped file's pages are released.
    pub fn to_tiled(&self) -> Result<Self> {
        if self.contiguous.is_some() {
            return Ok(self.clone());
        }
        let (shape, size) = (self.shape, self.shape.bytes());
        let mut memory = HostMemory::for_weights(self.experts() * size)?;
        for (batch, out) in memory.chunks_mut(EXPERTS_AT_ONCE * size).enumerate() {
            let first = batch * EXPERTS_AT_ONCE;
            out.par_chunks_mut(size).enumerate().for_each(|(expert, out)| self.write_tiled(first + expert, out));
            self.experts[first..].iter().take(EXPERTS_AT_ONCE).flatten().for_each(|matrix| matrix.bytes().release());
        }
        let all = memory.freeze()?;
        let part = |expert: usize, part: usize| {
            let (range, (rows, cols)) = (&shape.parts()[part], shape.dims()[part]);
            let bytes = all.slice(expert * size + range.start..expert * size + range.end);
            Matrix::new(shape.dtypes[part], rows, cols, Layout::Tiled, bytes.expect("the memory was sized for it"))
        };
        let experts =
            (0..self.experts()).map(|e| Ok([part(e, 0)?, part(e, 1)?, part(e, 2)?])).collect::<Result<_>>()?;
        Ok(Self { experts, contiguous: Some(all), ..self.clone() })
    }

    /// The same experts, with every matrix [`widened`](Matrix::widened). Uploads still take the narrow bytes.
    pub fn widened(&self) -> Result<Self> {
        let sizes = self.experts[0].each_ref().map(Matrix::wide_bytes);
        let size: usize = sizes.iter().sum();
        if size == 0 || self.experts[0].iter().any(|matrix| matrix.wide().is_some()) {
            return Ok(self.clone());
        }
        let range_of = |part: usize, expert: usize| {
            let start = expert * size + sizes[..part].iter().sum::<usize>();
            start..start + sizes[part]
        };
        let mut memory = HostMemory::for_weights(self.experts() * size)?;
        for (batch, out) in self.experts.chunks(EXPERTS_AT_ONCE).zip(memory.chunks_mut(EXPERTS_AT_ONCE * size)) {
            batch.par_iter().zip(out.par_chunks_mut(size)).for_each(|(matrices, out)| {
                for (part, matrix) in matrices.iter().enumerate() {
                    matrix.write_wide(&mut out[range_of(part, 0)]);
                }
            });
            for matrix in batch.iter().flatten().filter(|matrix| matrix.wide_bytes() > 0) {
                matrix.bytes().release();
            }
        }
        let all = memory.freeze()?;
        let widened = |expert: usize, part: usize| {
            let wide = all.slice(range_of(part, expert)).expect("the memory was sized for it");
            self.experts[expert][part].with_wide(wide)
        };
        let experts = (0..self.experts()).map(|expert| std::array::from_fn(|part| widened(expert, part))).collect();
        Ok(Self { experts, ..self.clone() })
    }

    /// The shape that all its experts share.
    pub fn shape(&self) -> ExpertShape {
        self.shape
    }

    /// The number of experts.
    pub fn experts(&self) -> usize {
        self.experts.len()
    }

    /// One expert's gate, up and down.
    pub fn matrices(&self, expert: usize) -> &[Matrix; 3] {
        &self.experts[expert]
    }

    /// All the experts as one range of memory, once they are tiled.
    pub fn contiguous(&self) -> Option<&HostBytes> {
        self.contiguous.as_ref()
    }

    /// The bytes that a slot holds: borrowed if the store is tiled, and otherwise permuted into `scratch`.
    pub fn slot_bytes<'a>(&'a self, expert: usize, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let size = self.shape.bytes();
        if let Some(all) = &self.contiguous {
            return &all[expert * size..][..size];
        }
        scratch.resize(size, 0);
        self.write_tiled(expert, scratch);
        scratch
    }

    fn write_tiled(&self, expert: usize, out: &mut [u8]) {
        for (matrix, range) in self.experts[expert].iter().zip(self.shape.parts()) {
            matrix.write_tiles(0, &mut out[range]);
        }
        let biases: &[u8] = bytemuck::cast_slice(self.biases(expert));
        let (bias_bytes, scale_bytes) = out[self.shape.parts()[2].end..].split_at_mut(biases.len());
        bias_bytes.copy_from_slice(biases);
        if self.shape.scaled {
            let mut padded = [0.0; SCALE_FLOATS];
            padded[..3].copy_from_slice(&self.scales[expert]);
            scale_bytes.copy_from_slice(bytemuck::cast_slice(&padded));
        }
    }
}
