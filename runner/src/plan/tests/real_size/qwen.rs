//! Qwen3-VL, Qwen3-Next and Qwen3.8-Flash-Next.

use hotseat_backend_api::DType;

use super::header::Header;
use super::parts::{DELTA_DIM, Experts, Extent, Heads, Parts, TAPS, ends_period};

const CONTEXT: usize = 262_144;
const QWEN3_VOCABULARY: usize = 151_936;
const DELTA_KEY_HEADS: usize = 16;

/// `add_ffn` adds one layer's.
fn qwen3_vl(mut model: Parts, extent: Extent, layers: usize, heads: Heads, add_ffn: impl Fn(&mut Parts)) -> Header {
    model.set_heads(heads);
    model.file.sizes(&[("n_deepstack_layers", 3)]);
    model.file.set("rope.freq_base", 5e6f32);
    model.file.set("rope.dimension_sections", vec![24usize, 20, 20, 0]);
    model.untied_ends(extent.vocabulary(QWEN3_VOCABULARY));
    model.norms(&["output_norm"]);
    for layer in 0..layers {
        model.file.layer = Some(layer);
        model.norms(&["attn_norm", "ffn_norm"]);
        model.attention(heads);
        model.head_norms(heads);
        add_ffn(&mut model);
    }
    model.file
}

pub(super) fn qwen3_vl_32b(extent: Extent) -> Header {
    let layers = extent.like_layers(64);
    let model = Parts::new("qwen3vl", layers, 5120, CONTEXT);
    qwen3_vl(model, extent, layers, Heads { queries: 64, keys: 8, dim: 128 }, |model| model.ffn("", 25_600))
}

fn qwen3_vl_moe(extent: Extent, layers: usize, hidden: usize, queries: usize, experts: Experts) -> Header {
    let mut model = Parts::new("qwen3vlmoe", layers, hidden, CONTEXT);
    model.set_experts(experts);
    qwen3_vl(model, extent, layers, Heads { queries, keys: 4, dim: 128 }, |model| model.experts(experts))
}

pub(super) fn qwen3_vl_30b(extent: Extent) -> Header {
    qwen3_vl_moe(extent, extent.like_layers(48), 2048, 32, Experts { count: extent.experts(128), used: 8, width: 768 })
}

pub(super) fn qwen3_vl_235b(extent: Extent) -> Header {
    qwen3_vl_moe(extent, extent.like_layers(94), 4096, 64, Experts { count: extent.experts(128), used: 8, width: 1536 })
}

/// A model of delta nets and gated attention, with a gated shared expert.
struct Hybrid {
    hidden: usize,
    period: usize,
    heads: Heads,
    value_heads: usize,
    experts: Experts,
}

impl Hybrid {
    fn begin(&self, architecture: &'static str, layers: usize) -> Parts {
        let mut model = Parts::new(architecture, layers, self.hidden, CONTEXT);
        model.set_heads(self.heads);
        model.set_experts(self.experts);
        model.file.set("rope.freq_base", 1e7f32);
        model.file.sizes(&[
            ("full_attention_interval", self.period),
            ("rope.dimension_count", 64),
            ("expert_shared_feed_forward_length", self.experts.width),
            ("ssm.conv_kernel", TAPS),
            ("ssm.state_size", DELTA_DIM),
            ("ssm.group_count", DELTA_KEY_HEADS),
            ("ssm.time_step_rank", self.value_heads),
            ("ssm.inner_size", self.value_heads * DELTA_DIM),
        ]);
        model
    }

    fn attention(&self, model: &mut Parts) {
        model.projection("attn_q", 2 * self.heads.queries * self.heads.dim);
        model.projection("attn_v", self.heads.keys * self.heads.dim);
        model.keys_and_output(self.heads);
        model.head_norms(self.heads);
    }

    /// Without the matrices for the decay and the rate of learning, which the two families store differently.
    fn delta_net(&self, model: &mut Parts) {
        let values = self.value_heads * DELTA_DIM;
        let channels = 2 * DELTA_KEY_HEADS * DELTA_DIM + values;
        model.projection("attn_qkv", channels);
        model.projection("attn_gate", values);
        model.file.typed("ssm_conv1d", &[channels, TAPS], DType::F32);
        model.file.vector("ssm_a", vec![-1.0; self.value_heads]);
        model.file.vector("ssm_dt.bias", vec![0.0; self.value_heads]);
        model.file.norms(&["ssm_norm"], DELTA_DIM);
        model.file.matrix("ssm_out", &[self.hidden, values]);
    }

    fn ffn(&self, model: &mut Parts) {
        model.experts(self.experts);
        model.ffn("_shexp", self.experts.width);
        model.file.typed("ffn_gate_inp_shexp", &[self.hidden], DType::F32);
    }
}

pub(super) fn qwen3_next_80b(extent: Extent) -> Header {
    let layers = extent.layers(48);
    let hybrid = Hybrid {
        hidden: 2048,
        period: extent.period(4),
        heads: Heads { queries: 16, keys: 2, dim: 256 },
        value_heads: 32,
        experts: Experts { count: extent.experts(512), used: 10, width: 512 },
    };
    let mut model = hybrid.begin("qwen3next", layers);
    model.untied_ends(extent.vocabulary(QWEN3_VOCABULARY));
    model.norms(&["output_norm"]);
    for layer in 0..layers {
        model.file.layer = Some(layer);
        model.norms(&["attn_norm", "post_attention_norm"]);
        if ends_period(layer, hybrid.period) {
            hybrid.attention(&mut model);
        } else {
            hybrid.delta_net(&mut model);
            model.projection("ssm_ba", 2 * hybrid.value_heads);
        }
        hybrid.ffn(&mut model);
    }
    model.file
}

const FLASH_HIDDEN: usize = 2560;
const STREAMS: usize = 4;
const ALL_STREAMS: usize = STREAMS * FLASH_HIDDEN;
const STREAM_RANK: usize = 320;

pub(super) fn flash_next(extent: Extent) -> Header {
    let layers = extent.layers(48);
    let hybrid = Hybrid {
        hidden: FLASH_HIDDEN,
        period: extent.period(4),
        heads: Heads { queries: 24, keys: 2, dim: 256 },
        value_heads: 48,
        experts: Experts { count: extent.experts(512), used: 10, width: 640 },
    };
    let mut model = hybrid.begin("qwen4exp", layers);
    model.file.sizes(&[
        ("hyper_connection.count", STREAMS),
        ("hyper_connection.low_rank", STREAM_RANK),
        ("attention.indexer.head_count", 4),
        ("attention.indexer.key_length", 128),
        ("attention.indexer.top_k", 2048),
    ]);
    let pools = (0..layers).map(|layer| if ends_period(layer, hybrid.period) { 4usize } else { 0 });
    model.file.set("attention.compress_ratios", Vec::from_iter(pools));
    model.file.set("rope.dimension_sections", vec![11usize, 11, 10, 0]);
    model.untied_ends(extent.vocabulary(248_320));
    stream_mixer(&mut model.file, "output_hc");
    ngrams(&mut model.file, extent);

    for layer in 0..layers {
        model.file.layer = Some(layer);
        for mixer in ["hc_attn", "hc_ffn"] {
            stream_mixer(&mut model.file, mixer);
            model.file.matrix(&format!("{mixer}_inject"), &[STREAMS, ALL_STREAMS]);
        }
        if ends_period(layer, hybrid.period) {
            hybrid.attention(&mut model);
            model.projection("indexer.q_proj", 4 * 128);
            model.projection("indexer.k_proj", 128);
            model.file.norms(&["indexer.q_norm", "indexer.k_norm"], 128);
        } else {
            hybrid.delta_net(&mut model);
            model.projection("ssm_alpha", hybrid.value_heads);
            model.projection("ssm_beta", hybrid.value_heads);
        }
        hybrid.ffn(&mut model);
    }
    model.file
}

fn stream_mixer(file: &mut Header, name: &str) {
    file.norms(&[&format!("{name}_norm")], ALL_STREAMS);
    file.matrix(&format!("{name}_down"), &[STREAM_RANK, ALL_STREAMS]);
    file.matrix(&format!("{name}_up"), &[ALL_STREAMS, STREAM_RANK]);
}

/// The table has its real size, but the hash's constants are made up. A sample's table is small, since a machine with
/// room to spare would read all of it into RAM.
fn ngrams(file: &mut Header, extent: Extent) {
    const HEADS: usize = 16;
    const LAYER: usize = 1;
    let rows = if extent == Extent::Whole { 320_001_536 } else { 65_536 };
    let rows_per_head = (rows / HEADS) as u64;
    file.sizes(&[
        ("embedding_length_per_layer_input", 160),
        ("ple.ngram_size", 3),
        ("ple.heads_per_ngram", HEADS / 2),
        ("ple.conv_kernel", TAPS),
        ("ple.eos_token_id", extent.vocabulary(248_045) - 1),
    ]);
    file.set("ple.layers", vec![LAYER]);
    file.set("ple.layer_multipliers", vec![31_415_926_535_897u64, 27_182_818_284_591, 16_180_339_887_499]);
    file.set("ple.head_offsets", Vec::from_iter((0..HEADS as u64).map(|head| head * rows_per_head)));
    file.set("ple.head_vocab_sizes", vec![rows_per_head; HEADS]);
    file.typed("per_layer_token_embd", &[rows, 160], DType::IQ4_NL);

    file.layer = Some(LAYER);
    file.matrix("ple_key", &[ALL_STREAMS, HEADS * 160]);
    file.matrix("ple_value", &[FLASH_HIDDEN, HEADS * 160]);
    file.norms(&["ple_norm_key", "ple_norm_query", "ple_norm_conv"], ALL_STREAMS);
    file.typed("ple_conv1d", &[ALL_STREAMS, TAPS], DType::F32);
}
