//! Choosing experts, and running them.

use crate::{BufferId, DType, ExpertShape, PoolId, View};

/// Keeps each token's top k experts, the lower id on a tie.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Route {
    /// One logit for each expert.
    pub logits: View,
    /// For each token k expert ids (as floats, which hold them exactly) by descending weight, then the k weights.
    pub routing: View,
    /// Whether the k weights are scaled to sum to 1.
    pub normalise: bool,
    /// Without it, the weights are a softmax of the logits and the largest are chosen.
    pub sigmoid: Option<SigmoidRouting>,
}

/// A weight is the sigmoid of its logit. Experts are chosen by weight plus bias, from the groups whose two best
/// experts sum highest.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SigmoidRouting {
    /// One row, with a bias for each expert.
    pub bias: View,
    /// Equal groups of consecutive experts.
    pub groups: usize,
    /// How many of them a token may use.
    pub kept_groups: usize,
}

impl Route {
    /// Routing by softmax.
    pub fn new(logits: View, routing: View, normalise: bool) -> Self {
        Self { logits, routing, normalise, sigmoid: None }
    }

    /// The same by sigmoid.
    #[must_use]
    pub fn by_sigmoid(self, bias: View, groups: usize, kept_groups: usize) -> Self {
        Self { sigmoid: Some(SigmoidRouting { bias, groups, kept_groups }), ..self }
    }

    pub(super) fn agrees(&self) -> bool {
        let (experts, top_k) = (self.logits.width, self.routing.width / 2);
        let has_room = |SigmoidRouting { bias, groups, kept_groups }| {
            let whole = experts.is_multiple_of(groups) && (groups == 1 || experts >= 2 * groups);
            bias.width == experts && whole && kept_groups <= groups && top_k <= experts / groups * kept_groups
        };
        self.routing.width.is_multiple_of(2) && top_k <= experts && self.sigmoid.is_none_or(has_room)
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
        let is_whole =
            |((rows, cols), dtype): ((usize, usize), DType)| rows > 0 && cols.is_multiple_of(dtype.block_weights());
        self.shape.dims().into_iter().zip(self.shape.dtypes).all(is_whole)
            && self.shape.bytes() <= slot_bytes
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
