//! The settings and tensors that several families share, under llama.cpp's names.

use hotseat_backend_api::DType;

use super::header::Header;

/// The length of a delta net's heads, in every family here.
pub(super) const DELTA_DIM: usize = 128;
/// The taps of every convolution.
pub(super) const TAPS: usize = 4;

/// How much of a model a header describes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extent {
    Whole,
    /// A few layers, which have every kind of block between them, with 10 experts each and a small vocabulary. Their
    /// matrices keep their sizes.
    Sample,
}

impl Extent {
    fn of(self, whole: usize, sample: usize) -> usize {
        if self == Self::Whole { whole } else { sample }
    }

    /// One of each of two kinds, and a last one, of which a prompt's tokens skip a part.
    pub(super) fn layers(self, whole: usize) -> usize {
        self.of(whole, 3)
    }

    /// The same where all layers have the same matrices.
    pub(super) fn like_layers(self, whole: usize) -> usize {
        self.of(whole, 2)
    }

    pub(super) fn vocabulary(self, whole: usize) -> usize {
        self.of(whole, 4096)
    }

    /// The number of layers of which the last is of the rarer kind.
    pub(super) fn period(self, whole: usize) -> usize {
        self.of(whole, 2)
    }

    pub(super) fn leading_dense_layers(self, whole: usize) -> usize {
        self.of(whole, 1)
    }

    pub(super) fn experts(self, whole: usize) -> usize {
        self.of(whole, 10)
    }
}

pub(super) fn ends_period(layer: usize, period: usize) -> bool {
    (layer + 1).is_multiple_of(period)
}

#[derive(Clone, Copy)]
pub(super) struct Heads {
    pub(super) queries: usize,
    pub(super) keys: usize,
    pub(super) dim: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Experts {
    pub(super) count: usize,
    pub(super) used: usize,
    pub(super) width: usize,
}

/// A header whose blocks read and write a residual stream of this width.
pub(super) struct Parts {
    pub(super) file: Header,
    hidden: usize,
}

impl Parts {
    pub(super) fn new(architecture: &'static str, blocks: usize, hidden: usize, context: usize) -> Self {
        let mut file = Header::new(architecture);
        file.sizes(&[("block_count", blocks), ("embedding_length", hidden), ("context_length", context)]);
        file.set("attention.layer_norm_rms_epsilon", 1e-6f32);
        Self { file, hidden }
    }

    pub(super) fn set_heads(&mut self, heads: Heads) {
        self.file.sizes(&[
            ("attention.head_count", heads.queries),
            ("attention.head_count_kv", heads.keys),
            ("attention.key_length", heads.dim),
            ("attention.value_length", heads.dim),
        ]);
    }

    pub(super) fn set_experts(&mut self, experts: Experts) {
        self.file.sizes(&[
            ("expert_count", experts.count),
            ("expert_used_count", experts.used),
            ("expert_feed_forward_length", experts.width),
        ]);
    }

    pub(super) fn untied_ends(&mut self, vocabulary: usize) {
        self.file.matrix("token_embd", &[vocabulary, self.hidden]);
        self.file.typed("output", &[vocabulary, self.hidden], DType::Q6_K);
    }

    /// Norms of the residual stream's width.
    pub(super) fn norms(&mut self, names: &[&str]) {
        self.file.norms(names, self.hidden);
    }

    /// A matrix that reads the residual stream.
    pub(super) fn projection(&mut self, name: &str, rows: usize) {
        self.file.matrix(name, &[rows, self.hidden]);
    }

    pub(super) fn attention(&mut self, heads: Heads) {
        self.projection("attn_q", heads.queries * heads.dim);
        self.projection("attn_v", heads.keys * heads.dim);
        self.keys_and_output(heads);
    }

    pub(super) fn keys_and_output(&mut self, heads: Heads) {
        self.projection("attn_k", heads.keys * heads.dim);
        self.file.matrix("attn_output", &[self.hidden, heads.queries * heads.dim]);
    }

    pub(super) fn head_norms(&mut self, heads: Heads) {
        self.file.norms(&["attn_q_norm", "attn_k_norm"], heads.dim);
    }

    /// A dense FFN, or by its suffix a shared expert.
    pub(super) fn ffn(&mut self, suffix: &str, width: usize) {
        self.projection(&format!("ffn_gate{suffix}"), width);
        self.projection(&format!("ffn_up{suffix}"), width);
        self.file.matrix(&format!("ffn_down{suffix}"), &[self.hidden, width]);
    }

    pub(super) fn experts(&mut self, experts: Experts) {
        self.file.matrix("ffn_gate_exps", &[experts.count, experts.width, self.hidden]);
        self.file.matrix("ffn_up_exps", &[experts.count, experts.width, self.hidden]);
        self.router_and_down(experts);
    }

    pub(super) fn router_and_down(&mut self, experts: Experts) {
        self.file.typed("ffn_gate_inp", &[experts.count, self.hidden], DType::F32);
        self.file.matrix("ffn_down_exps", &[experts.count, self.hidden, experts.width]);
    }
}
