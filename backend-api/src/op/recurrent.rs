//! Operations whose memory of earlier tokens has a fixed size.
//!
//! That memory is one row of a buffer of its own, so a snapshot is a read and a rollback a write.

use crate::View;

/// `output = silu(a causal convolution of each column with its own taps)`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Convolve {
    /// The activations.
    pub input: View,
    /// One row: every column's weight for the oldest token, and so on to those for the token itself.
    pub weight: View,
    /// One row: the inputs of the tokens before these, the oldest first. It is brought up to date.
    pub state: View,
    /// Whether these are the first tokens, and the state counts as zero.
    pub fresh: bool,
    /// The result.
    pub output: View,
}

impl Convolve {
    /// Describes the operation.
    pub fn new(input: View, weight: View, state: View, fresh: bool, output: View) -> Self {
        Self { input, weight, state, fresh, output }
    }

    /// The tokens that one output depends on.
    pub fn taps(&self) -> usize {
        self.weight.width / self.input.width.max(1)
    }

    pub(super) fn agrees(&self) -> bool {
        let width = self.input.width;
        [self.output.width, self.weight.width, self.state.width + width]
            == [width, self.taps() * width, self.weight.width]
    }
}

/// The heads of a gated delta net.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeltaHeads {
    /// Query and key heads.
    pub key_heads: usize,
    /// Value heads: a multiple of `key_heads`.
    pub value_heads: usize,
    /// The length of a query or key: a multiple of 8.
    pub key_dim: usize,
    /// The length of a value: a multiple of 8.
    pub value_dim: usize,
    /// Whether value heads take the key heads in turns, and not in runs.
    pub in_turns: bool,
}

impl DeltaHeads {
    /// Value heads that share a key head are neighbours.
    pub fn new(key_heads: usize, value_heads: usize, key_dim: usize, value_dim: usize) -> Self {
        Self { key_heads, value_heads, key_dim, value_dim, in_turns: false }
    }

    /// The key head that a value head uses.
    pub fn key_head(&self, value_head: usize) -> usize {
        if self.in_turns { value_head % self.key_heads } else { value_head / (self.value_heads / self.key_heads) }
    }

    /// The width of a token's queries, keys and values together.
    pub fn qkv_width(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    /// The floats of its state.
    pub fn state_floats(&self) -> usize {
        self.value_heads * self.key_dim * self.value_dim
    }

    /// Whether the heads divide as they must.
    pub fn divide(&self) -> bool {
        ![self.value_heads, self.key_dim, self.value_dim].contains(&0)
            && self.value_heads.is_multiple_of(self.key_heads)
            && (self.key_dim | self.value_dim).is_multiple_of(8)
    }
}

/// The gated delta rule. With queries and keys scaled to unit length, each token does to each head's matrix `S`:
///
/// ```text
/// S ← S × exp(rate × softplus(a + bias))
/// S ← S + k ⊗ sigmoid(b) × (v − kᵀS)
/// output = qᵀS / √key_dim
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeltaRule {
    /// The shape.
    pub heads: DeltaHeads,
    /// For each token its queries, then its keys, then its values.
    pub qkv: View,
    /// For each token every value head's `b`, then their `a`.
    pub gates: View,
    /// One row: every value head's rate, which is negative, then their biases.
    pub decay: View,
    /// One row, as `[value head][key dimension][value dimension]`. It is brought up to date.
    pub state: View,
    /// Whether these are the first tokens, and the state counts as zero.
    pub fresh: bool,
    /// For each token its value heads' results.
    pub output: View,
}

impl DeltaRule {
    /// Added to the squared length of a query or key.
    pub const EPSILON: f32 = 1e-6;

    /// Describes the operation.
    pub fn new(heads: DeltaHeads, [qkv, gates, decay]: [View; 3], state: View, fresh: bool, output: View) -> Self {
        Self { heads, qkv, gates, decay, state, fresh, output }
    }

    pub(super) fn agrees(&self) -> bool {
        let (heads, count) = (self.heads, self.heads.value_heads);
        let widths = [self.qkv, self.gates, self.decay, self.state, self.output].map(|view| view.width);
        heads.divide()
            && widths == [heads.qkv_width(), 2 * count, 2 * count, heads.state_floats(), count * heads.value_dim]
    }
}
