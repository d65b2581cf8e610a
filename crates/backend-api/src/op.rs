//! The operations that models are written in.
//!
//! An operation writes one view, whose buffer none of its inputs may share ([`RmsNorm`] alone may work in place).

use crate::error::require;
use crate::{BufferId, DType, ExpertShape, MatrixId, PoolId, Result, StateId, View};

/// One unit of queued work.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Op<'a> {
    /// See [`Add`].
    Add(Add),
    /// See [`RmsNorm`].
    RmsNorm(RmsNorm),
    /// See [`Matmul`].
    Matmul(Matmul<'a>),
    /// See [`Attention`].
    Attention(Attention),
    /// See [`Gate`].
    Gate(Gate),
    /// See [`Route`].
    Route(Route),
    /// See [`Experts`].
    Experts(Experts<'a>),
}

/// `output += input`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Add {
    /// What is added.
    pub input: View,
    /// What it is added to.
    pub output: View,
}

impl Add {
    /// Describes the operation.
    pub fn new(input: View, output: View) -> Self {
        Self { input, output }
    }
}

/// Divides each `span` columns by their root mean square, and multiplies by a weight for each column.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// The rows to normalise.
    pub input: View,
    /// One row, as wide as the input.
    pub weight: View,
    /// The result; it may be the input itself.
    pub output: View,
    /// Columns that are normalised together: the whole row, or one head.
    pub span: usize,
    /// Added to the mean square.
    pub epsilon: f32,
}

impl RmsNorm {
    /// Describes the operation.
    pub fn new(input: View, weight: View, output: View, span: usize, epsilon: f32) -> Self {
        Self { input, weight, output, span, epsilon }
    }
}

/// `output = scale × input · weightsᵀ`, or `output +=` that.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Matmul<'a> {
    /// The activations. Their offset and stride are multiples of 4.
    pub input: View,
    /// Matrices of any types, whose products stand side by side in the output.
    pub weights: &'a [MatrixId],
    /// The result.
    pub output: View,
    /// A factor on the product.
    pub scale: f32,
    /// Whether the product is added to the output.
    pub accumulate: bool,
}

impl<'a> Matmul<'a> {
    /// A plain product.
    pub fn new(input: View, weights: &'a [MatrixId], output: View) -> Self {
        Self { input, weights, output, scale: 1.0, accumulate: false }
    }

    /// The same, times a factor.
    #[must_use]
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The same, added to the output.
    #[must_use]
    pub fn accumulating(self) -> Self {
        Self { accumulate: true, ..self }
    }

    /// Checks the views against each matrix's rows and columns.
    pub fn check_weights(&self, dims: impl Fn(MatrixId) -> Option<(usize, usize)>) -> Result<()> {
        let rows = self.weights.iter().map(|&id| dims(id).filter(|dims| dims.1 == self.input.width).map(|dims| dims.0));
        require(rows.sum::<Option<usize>>() == Some(self.output.width), || {
            format!("the weights of {self:?} do not fit")
        })
    }
}

/// What a layer remembers of earlier tokens.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum State {
    /// Keys and values, for [`Attention`].
    KvCache(KvCache),
}

/// The shape of grouped-query attention and of its cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct KvCache {
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The length of a head: a multiple of 8.
    pub head_dim: usize,
    /// The positions that it can hold.
    pub context: usize,
    /// How keys are stored.
    pub key_type: DType,
    /// How values are stored.
    pub value_type: DType,
}

impl KvCache {
    /// A cache in half precision.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize, context: usize) -> Self {
        Self { heads, kv_heads, head_dim, context, key_type: DType::F16, value_type: DType::F16 }
    }

    /// The width of a token's queries, keys and values together.
    pub fn qkv_width(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head_dim
    }

    /// Its size when full.
    pub fn bytes(&self) -> usize {
        self.context * self.kv_heads * (self.head_bytes(self.key_type) + self.head_bytes(self.value_type))
    }

    /// The size of one key or value. `Q8_0` keeps its scales as floats here, so that no two tokens share a word.
    pub fn head_bytes(&self, dtype: DType) -> usize {
        if dtype == DType::Q8_0 { self.head_dim / 32 * 36 } else { dtype.row_bytes(self.head_dim) }
    }

    /// Checks that the heads divide as they must, and that the types are `F16`, `F32` or `Q8_0`.
    pub fn check(&self) -> Result<()> {
        for dtype in [self.key_type, self.value_type] {
            require(matches!(dtype, DType::F16 | DType::F32 | DType::Q8_0), || {
                format!("a KV cache cannot be {dtype}; use f16, f32 or q8_0")
            })?;
            require(dtype != DType::Q8_0 || self.head_dim.is_multiple_of(32), || {
                format!("a q8_0 KV cache needs heads of a multiple of 32, and these have {}; use f16", self.head_dim)
            })?;
        }
        let divides = self.heads.is_multiple_of(self.kv_heads) && self.head_dim.is_multiple_of(8);
        require(divides && self.heads * self.head_dim * self.context > 0, || {
            format!("query heads must be a multiple of KV heads, and their length a multiple of 8: {self:?}")
        })
    }

    /// Checks that an operation fits this cache.
    pub fn check_use(&self, op: &Attention) -> Result<()> {
        let widths = op.qkv.width == self.qkv_width() && op.output.width == self.heads * self.head_dim;
        require(widths && op.rotation.width <= self.head_dim && op.position + op.qkv.rows <= self.context, || {
            format!("{op:?} does not fit {self:?}")
        })
    }
}

/// Which two of a head's rotated dimensions turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairs {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + n/2`.
    Halves,
}

/// Rotates queries and keys, stores keys and values from `position` on, and attends causally.
///
/// Whatever the cache held from `position` on is forgotten, which is all that a rollback needs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attention {
    /// For each token its queries, then its keys, then its values.
    pub qkv: View,
    /// For each token the cosine of each pair's angle, then the sines. Dimensions beyond its width are not rotated.
    pub rotation: View,
    /// How dimensions pair up.
    pub pairs: RopePairs,
    /// The cache.
    pub state: StateId,
    /// The first token's position.
    pub position: usize,
    /// A factor on the scores.
    pub scale: f32,
    /// For each token its heads' results.
    pub output: View,
}

impl Attention {
    /// Describes the operation.
    pub fn new(
        qkv: View,
        rotation: View,
        pairs: RopePairs,
        state: StateId,
        position: usize,
        scale: f32,
        output: View,
    ) -> Self {
        Self { qkv, rotation, pairs, state, position, scale, output }
    }
}

/// `output = silu(gate) × up`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gate {
    /// For each token its gate, then its up.
    pub input: View,
    /// The result, half as wide.
    pub output: View,
}

impl Gate {
    /// Describes the operation.
    pub fn new(input: View, output: View) -> Self {
        Self { input, output }
    }
}

/// Takes a softmax of the router's logits and keeps the top k, the lower id on a tie.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Route {
    /// One logit for each expert.
    pub logits: View,
    /// For each token k expert ids (as floats, which hold them exactly) by descending weight, then the k weights.
    pub routing: View,
    /// Whether the k weights are scaled to sum to 1.
    pub normalise: bool,
}

impl Route {
    /// Describes the operation.
    pub fn new(logits: View, routing: View, normalise: bool) -> Self {
        Self { logits, routing, normalise }
    }
}

/// `output += scale × Σ weight × expert(input)`, over each token's experts that have a slot.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Experts<'a> {
    /// Where the experts are.
    pub pool: PoolId,
    /// What they are.
    pub shape: ExpertShape,
    /// Each expert's slot, or `None` if another device computes it. Without a table, expert i is in slot i.
    pub slots: Option<&'a [Option<u32>]>,
    /// The activations. Their offset and stride are multiples of 4.
    pub input: View,
    /// What [`Route`] wrote.
    pub routing: View,
    /// The sum.
    pub output: View,
    /// A factor on what is added.
    pub scale: f32,
}

impl<'a> Experts<'a> {
    /// All routed experts, from a pool that holds a whole layer.
    pub fn new(pool: PoolId, shape: ExpertShape, input: View, routing: View, output: View, scale: f32) -> Self {
        Self { pool, shape, slots: None, input, routing, output, scale }
    }

    /// An operation on such experts, to ask [`Backend::supports`](crate::Backend::supports) about.
    pub fn sample(shape: ExpertShape) -> Self {
        let view = View::new(BufferId(0), 1, shape.hidden);
        Self::new(PoolId(0), shape, view, view.slice_columns(0..2), view, 1.0)
    }

    /// Whether its experts and its table fit a pool.
    pub fn fits_pool(&self, slots: usize, slot_bytes: usize) -> bool {
        self.shape.bytes() <= slot_bytes
            && self.slots.into_iter().flatten().flatten().all(|&slot| (slot as usize) < slots)
    }

    /// Only the experts to which the table gives a slot.
    #[must_use]
    pub fn in_slots(self, slots: &'a [Option<u32>]) -> Self {
        Self { slots: Some(slots), ..self }
    }

    /// Experts for each token.
    pub fn top_k(&self) -> usize {
        self.routing.width / 2
    }
}

impl Op<'_> {
    /// Checks all that can be known without the weights, given each buffer's length in floats, and returns the view
    /// that is written.
    pub fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let aligned = |view: View| view.offset.is_multiple_of(4) && view.stride.is_multiple_of(4);
        let (inputs, output, agrees) = match *self {
            Op::Add(op) => ([Some(op.input), None], op.output, op.input.width == op.output.width),
            Op::RmsNorm(op) => {
                let weight = op.weight.fits(buffer_floats(op.weight.buffer)) && op.weight.buffer != op.output.buffer;
                let widths = [op.input.width, op.weight.width] == [op.output.width; 2];
                let input = (op.input != op.output).then_some(op.input);
                ([input, None], op.output, weight && widths && op.output.width.is_multiple_of(op.span))
            }
            Op::Matmul(op) => ([Some(op.input), None], op.output, aligned(op.input)),
            Op::Attention(op) => ([Some(op.qkv), Some(op.rotation)], op.output, op.rotation.width.is_multiple_of(2)),
            Op::Gate(op) => ([Some(op.input), None], op.output, op.input.width == 2 * op.output.width),
            Op::Route(op) => {
                let width = op.routing.width;
                ([Some(op.logits), None], op.routing, width.is_multiple_of(2) && width / 2 <= op.logits.width)
            }
            Op::Experts(op) => {
                let widths = [op.input.width, op.output.width] == [op.shape.hidden; 2];
                ([Some(op.input), Some(op.routing)], op.output, widths && aligned(op.input) && op.top_k() > 0)
            }
        };
        let fits = |view: View| view.fits(buffer_floats(view.buffer)) && view.rows == output.rows;
        let inputs_fit = inputs.into_iter().flatten().all(|input| fits(input) && input.buffer != output.buffer);
        require(agrees && fits(output) && inputs_fit, || format!("the views of {self:?} do not fit together"))?;
        Ok(output)
    }
}
