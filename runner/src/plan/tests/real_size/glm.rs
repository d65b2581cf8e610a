//! GLM-4.5, GLM-4.5-Air and GLM-5.3-Flash. Each counts a block for multi-token prediction, whose tensors are left out.

use hotseat_backend_api::DType;

use super::header::Header;
use super::parts::{DELTA_DIM, Experts, Extent, Heads, Parts, TAPS, ends_period};

struct Glm {
    layers: usize,
    hidden: usize,
    dense_layers: usize,
    dense_width: usize,
    experts: Experts,
}

impl Glm {
    fn begin(&self, architecture: &'static str, vocabulary: usize, context: usize) -> Parts {
        let mut model = Parts::new(architecture, self.layers + 1, self.hidden, context);
        model.set_experts(self.experts);
        model.file.sizes(&[
            ("nextn_predict_layers", 1),
            ("leading_dense_block_count", self.dense_layers),
            ("feed_forward_length", self.dense_width),
            ("expert_shared_count", 1),
            ("expert_group_count", 1),
            ("expert_group_used_count", 1),
            ("expert_gating_func", 2),
        ]);
        model.file.set("expert_weights_scale", 2.5f32);
        model.file.set("expert_weights_norm", true);
        model.untied_ends(vocabulary);
        model.norms(&["output_norm"]);
        model
    }

    fn ffn(&self, model: &mut Parts, layer: usize) {
        if layer < self.dense_layers {
            model.ffn("", self.dense_width);
        } else {
            model.experts(self.experts);
            model.file.vector("exp_probs_b.bias", vec![0.0; self.experts.count]);
            model.ffn("_shexp", self.experts.width);
        }
    }

    /// `finish_attention` adds what only some models have.
    fn glm4_moe(&self, extent: Extent, finish_attention: fn(&mut Parts, Heads)) -> Header {
        let heads = Heads { queries: 96, keys: 8, dim: 128 };
        let mut model = self.begin("glm4moe", extent.vocabulary(151_552), 131_072);
        model.set_heads(heads);
        model.file.sizes(&[("rope.dimension_count", 64)]);
        model.file.set("rope.freq_base", 1e6f32);
        for layer in 0..self.layers {
            model.file.layer = Some(layer);
            model.norms(&["attn_norm", "post_attention_norm"]);
            model.attention(heads);
            for (name, count) in [("q", heads.queries), ("k", heads.keys), ("v", heads.keys)] {
                model.file.vector(&format!("attn_{name}.bias"), vec![0.0; count * heads.dim]);
            }
            finish_attention(&mut model, heads);
            self.ffn(&mut model, layer);
        }
        model.file
    }
}

pub(super) fn glm4_air(extent: Extent) -> Header {
    let experts = Experts { count: extent.experts(128), used: 8, width: 1408 };
    Glm { layers: extent.layers(46), hidden: 4096, dense_layers: 1, dense_width: 10_944, experts }
        .glm4_moe(extent, |_, _| ())
}

pub(super) fn glm4_355b(extent: Extent) -> Header {
    let glm = Glm {
        layers: extent.layers(92),
        hidden: 5120,
        dense_layers: extent.leading_dense_layers(3),
        dense_width: 12_288,
        experts: Experts { count: extent.experts(160), used: 8, width: 1536 },
    };
    glm.glm4_moe(extent, Parts::head_norms)
}

const FLASH_HIDDEN: usize = 4096;
const FLASH_HEADS: usize = 64;

pub(super) fn glm5_flash(extent: Extent) -> Header {
    let glm = Glm {
        layers: extent.layers(45),
        hidden: FLASH_HIDDEN,
        dense_layers: extent.leading_dense_layers(3),
        dense_width: 12_288,
        experts: Experts { count: extent.experts(288), used: 8, width: 2048 },
    };
    let has_attention = |layer| layer == glm.layers || ends_period(layer, extent.period(4));
    let mut model = glm.begin("glm5-next", extent.vocabulary(154_880), 1 << 20);
    model.file.sizes(&[
        ("attention.head_count", FLASH_HEADS),
        ("attention.q_lora_rank", 1536),
        ("attention.kv_lora_rank", 512),
        ("attention.key_length", 512),
        ("attention.value_length", 512),
        ("attention.key_length_mla", 256),
        ("attention.value_length_mla", 256),
        ("attention.indexer.head_count", 32),
        ("attention.indexer.key_length", 128),
        ("attention.indexer.top_k", 2048),
        ("attention.indexer.kpool", 4),
        ("rope.dimension_count", 0),
        ("ssm.conv_kernel", TAPS),
        ("kda.head_dim", DELTA_DIM),
        ("hyper_connection.count", 4),
        ("hyper_connection.sinkhorn_iterations", 20),
    ]);
    let kv_heads = (0..=glm.layers).map(|layer| usize::from(has_attention(layer)));
    model.file.set("attention.head_count_kv", Vec::from_iter(kv_heads));
    model.file.set("attention.layer_norm_epsilon", 1e-6f32);
    model.file.set("hyper_connection.epsilon", 1e-6f32);
    model.file.set("kda.gate_lower_bound", -5f32);
    model.file.set("swiglu_clamp_exp", vec![10f32; glm.layers + 1]);
    model.file.set("swiglu_clamp_shexp", vec![10f32; glm.layers + 1]);

    for layer in 0..glm.layers {
        model.file.layer = Some(layer);
        model.norms(&["attn_norm", "ffn_norm"]);
        for mixer in ["hc_attn", "hc_ffn"] {
            model.file.matrix(&format!("{mixer}_fn"), &[24, 4 * FLASH_HIDDEN]);
            model.file.norms(&[&format!("{mixer}_base")], 24);
            model.file.norms(&[&format!("{mixer}_scale")], 3);
        }
        if has_attention(layer) {
            sparse_latent_attention(&mut model);
        } else {
            delta_net(&mut model);
        }
        glm.ffn(&mut model, layer);
    }
    model.file
}

fn sparse_latent_attention(model: &mut Parts) {
    model.projection("attn_q_a", 1536);
    model.file.norms(&["attn_q_a_norm"], 1536);
    model.file.matrix("attn_q_b", &[FLASH_HEADS * 256, 1536]);
    model.projection("attn_kv_a_mqa", 512);
    model.file.norms(&["attn_kv_a_norm"], 512);
    model.file.matrix("attn_k_b", &[FLASH_HEADS, 512, 256]);
    model.file.matrix("attn_v_b", &[FLASH_HEADS, 256, 512]);
    model.file.matrix("attn_output", &[FLASH_HIDDEN, FLASH_HEADS * 256]);

    model.file.matrix("indexer.attn_q_b", &[32 * 128, 1536]);
    model.projection("indexer.attn_k", 128);
    model.file.norms(&["indexer.k_norm"], 128);
    model.file.vector("indexer.k_norm.bias", vec![0.0; 128]);
    model.projection("indexer.proj", 32);
    model.projection("indexer_compressor_gate", 128);
    model.file.typed("indexer_compressor_ape", &[4, 128], DType::F32);
}

fn delta_net(model: &mut Parts) {
    const WIDTH: usize = FLASH_HEADS * DELTA_DIM;
    model.attention(Heads { queries: FLASH_HEADS, keys: FLASH_HEADS, dim: DELTA_DIM });
    for part in ["q", "k", "v"] {
        model.file.typed(&format!("ssm_conv1d_{part}"), &[WIDTH, 1, TAPS], DType::F32);
    }
    for part in ["f", "g"] {
        model.projection(&format!("ssm_{part}_a"), DELTA_DIM);
        model.file.matrix(&format!("ssm_{part}_b"), &[WIDTH, DELTA_DIM]);
    }
    model.projection("ssm_beta", FLASH_HEADS);
    model.file.vector("ssm_a", vec![-1.0; FLASH_HEADS]);
    model.file.vector("ssm_dt.bias", vec![0.0; WIDTH]);
    model.file.norms(&["ssm_norm"], DELTA_DIM);
}
