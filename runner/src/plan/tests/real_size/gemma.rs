//! Gemma 3 27B and Gemma 4 26B-A4B.

use hotseat_backend_api::DType;

use super::header::Header;
use super::parts::{Experts, Extent, Heads, Parts, ends_period};

const NORMS: [&str; 4] = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"];

fn begin(architecture: &'static str, layers: usize, hidden: usize, vocabulary: usize, context: usize) -> Parts {
    let mut model = Parts::new(architecture, layers, hidden, context);
    model.file.sizes(&[("attention.sliding_window", 1024)]);
    model.file.set("rope.freq_base", 1e6f32);
    model.file.set("rope.freq_base_swa", 1e4f32);
    model.file.typed("token_embd", &[vocabulary, hidden], DType::Q6_K);
    model.norms(&["output_norm"]);
    model
}

pub(super) fn gemma3_27b(extent: Extent) -> Header {
    const WIDTH: usize = 21_504;
    let layers = extent.like_layers(62);
    let heads = Heads { queries: 32, keys: 16, dim: 128 };
    // Even a sample has the whole vocabulary. No other model here has a larger one, or a larger matrix.
    let mut model = begin("gemma3", layers, 5376, 262_208, 131_072);
    model.set_heads(heads);
    model.file.sizes(&[("feed_forward_length", WIDTH)]);
    model.file.set("rope.scaling.type", "linear");
    model.file.set("rope.scaling.factor", 8f32);
    if extent == Extent::Sample {
        model.file.set("attention.sliding_window_pattern", extent.period(6));
    }
    for layer in 0..layers {
        model.file.layer = Some(layer);
        model.norms(&NORMS);
        model.attention(heads);
        model.head_norms(heads);
        model.ffn("", WIDTH);
    }
    model.file
}

pub(super) fn gemma4_26b(extent: Extent) -> Header {
    const HIDDEN: usize = 2816;
    const WIDTH: usize = 2112;
    const SLIDING: Heads = Heads { queries: 16, keys: 8, dim: 256 };
    const GLOBAL: Heads = Heads { queries: 16, keys: 2, dim: 512 };
    let layers = extent.layers(30);
    let experts = Experts { count: extent.experts(128), used: 8, width: 704 };
    let slides = |layer| !ends_period(layer, extent.period(6));
    let heads = |layer| if slides(layer) { SLIDING } else { GLOBAL };

    let mut model = begin("gemma4", layers, HIDDEN, extent.vocabulary(262_144), 262_144);
    model.set_experts(experts);
    model.file.sizes(&[
        ("feed_forward_length", WIDTH),
        ("attention.head_count", GLOBAL.queries),
        ("attention.shared_kv_layers", 0),
        ("embedding_length_per_layer_input", 0),
    ]);
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        model.file.sizes(&[(key, GLOBAL.dim), (&format!("{key}_swa"), SLIDING.dim)]);
    }
    model.file.set("attention.head_count_kv", Vec::from_iter((0..layers).map(|layer| heads(layer).keys)));
    model.file.set("attention.sliding_window_pattern", Vec::from_iter((0..layers).map(slides)));
    model.file.set("final_logit_softcapping", 30f32);
    // A quarter of a global head's pairs turn.
    model.file.vector("rope_freqs.weight", [vec![1.0; 64], vec![1e30; 192]].concat());

    for layer in 0..layers {
        model.file.layer = Some(layer);
        model.norms(&NORMS);
        model.norms(&["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]);
        model.file.norms(&["layer_output_scale"], 1);
        if slides(layer) {
            model.attention(SLIDING);
        } else {
            model.projection("attn_q", GLOBAL.queries * GLOBAL.dim);
            model.keys_and_output(GLOBAL);
        }
        model.head_norms(heads(layer));
        model.ffn("", WIDTH);
        model.file.matrix("ffn_gate_up_exps", &[experts.count, 2 * experts.width, HIDDEN]);
        model.router_and_down(experts);
        model.file.vector("ffn_gate_inp.scale", vec![1.0; HIDDEN]);
        model.file.vector("ffn_down_exps.scale", vec![1.0; experts.count]);
    }
    model.file
}
