//! Prediction heads whose logits transformers has computed (see `fixtures/heads.py`), and their forms in GGUF.
//!
//! The names and keys are those that llama.cpp's `conversion/qwen.py`, `qwen4exp.py` and `glm.py` write.

use std::collections::HashMap;

use candle_core::Tensor;
use candle_core::quantized::gguf_file::Value;
use serde_json::from_value;

use crate::recorded::generate;
use crate::{GgufFile, LAYERS, TinyModel};

/// Those of [`RECORDED`](crate::RECORDED) that have one.
pub const RECORDED_HEADS: [&str; 8] = [
    "deepseek_v3",
    "glm4_moe",
    "glm4_moe_lite",
    "glm5_next",
    "qwen3_5_moe_text",
    "qwen3_5_text",
    "qwen3_next",
    "qwen4_exp_text",
];

/// How the names of the tensors around a head's block end in safetensors, and what GGUF calls them after `nextn.`.
const AROUND_BLOCK: [(&str, &str); 11] = [
    ("mtp.fc", "eh_proj"),
    ("mtp.pre_fc_norm_embedding", "enorm"),
    ("mtp.pre_fc_norm_hidden", "hnorm"),
    ("mtp.norm", "shared_head_norm"),
    ("mtp.hyper_connection_mixer.hc_norm", "hc_head_norm"),
    ("mtp.hyper_connection_mixer.input_mix_weight_down", "hc_head_down"),
    ("mtp.hyper_connection_mixer.input_mix_weight_up", "hc_head_up"),
    (".eh_proj", "eh_proj"),
    (".enorm", "enorm"),
    (".hnorm", "hnorm"),
    (".shared_head.norm", "shared_head_norm"),
];
/// The layer of every recorded model that has attention, as a head does.
const ATTENTION_LAYER: usize = 1;

/// The first few of a head's logits, on the text of [`TinyModel::recorded`].
pub struct RecordedHead {
    /// Row `i` is its guess at token `i + 2`.
    pub logits: Vec<Vec<f32>>,
    /// Its guess at token 23, made from its own state in row 20 in place of the model's in row 21.
    pub second: Vec<f32>,
}

impl TinyModel {
    /// One of [`RECORDED_HEADS`], with its head's tensors.
    pub fn recorded_with_head(model_type: &str) -> (Self, RecordedHead) {
        let (mut model, _) = Self::recorded(model_type);
        let path = format!("{}/fixtures/heads/{model_type}.json", env!("CARGO_MANIFEST_DIR"));
        let mut file: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let recipes: HashMap<String, _> = from_value(file["tensors"].take()).unwrap();
        for (name, recipe) in recipes {
            model.tensors.insert(name.clone(), generate(&name, recipe));
        }
        let logits = from_value(file["logits"].take()).unwrap();
        (model, RecordedHead { logits, second: from_value(file["second"].take()).unwrap() })
    }

    /// [`to_gguf`](Self::to_gguf) for a model with a head, which becomes the block after the last.
    pub fn to_gguf_with_head(&self) -> GgufFile {
        let mut tensors = self.tensors.clone();
        if let Some(of_embedding) = tensors.remove("mtp.fc_embedding.weight") {
            let of_hidden_state = tensors.remove("mtp.fc_hidden.weight").unwrap();
            tensors.insert("mtp.fc.weight".into(), Tensor::cat(&[of_embedding, of_hidden_state], 1).unwrap());
        }
        let mut around_block = Vec::new();
        let mut model = Self { tensors: HashMap::new(), ..self.clone() };
        for (name, tensor) in tensors {
            match AROUND_BLOCK.iter().find(|(ending, _)| name.trim_end_matches(".weight").ends_with(ending)) {
                Some((_, in_gguf)) => {
                    let is_centred = name.starts_with("mtp.") && name.contains("norm");
                    let tensor = if is_centred { (tensor + 1.0).unwrap() } else { tensor };
                    around_block.push((format!("blk.{LAYERS}.nextn.{in_gguf}.weight"), tensor));
                }
                None => {
                    _ = model.tensors.insert(name.replace("mtp.layers.0", &format!("model.layers.{LAYERS}")), tensor)
                }
            }
        }

        let mut file = model.to_gguf();
        file.tensors.extend(around_block);
        for value in file.metadata.values_mut() {
            if let Value::Array(by_layer) = value
                && by_layer.len() == LAYERS
                && !matches!(by_layer[0], Value::U64(_))
            {
                by_layer.push(by_layer[ATTENTION_LAYER].clone());
            }
        }
        let architecture = self.architecture();
        file.metadata.insert(format!("{architecture}.block_count"), Value::U32(LAYERS as u32 + 1));
        file.metadata.insert(format!("{architecture}.nextn_predict_layers"), Value::U32(1));
        file
    }
}

impl GgufFile {
    /// Takes the head out into a file of its own, which has the embeddings and the output too, and no keys for n-grams.
    pub fn split_off_head(&mut self) -> Self {
        let is_of_head = |name: &str| name.starts_with(&format!("blk.{LAYERS}."));
        let mut head = self.clone();
        head.tensors.retain(|name, _| is_of_head(name) || ["token_embd.weight", "output.weight"].contains(&&**name));
        head.metadata.retain(|key, _| !key.contains(".ple."));
        self.tensors.retain(|name, _| !is_of_head(name));
        head
    }
}
