//! Every layout gives the matrices that loading gives, in as few reads as it allows.

use std::collections::HashMap;

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::Value;
use candle_core::{Device, Tensor};
use hotseat_checkpoint::{Progress, Quantization};
use hotseat_test_models::{CodebookModel, EXPERT_BYTES, EXPERTS, RECORDED, TinyModel};

use super::*;
use crate::disk::Piece;

/// Compares every layer, expert by expert and in runs, in both modes. Returns the number of layers.
#[track_caller]
fn compare_with_loading(model: &Model, what: &str) -> usize {
    let layers = routed_layers(model);
    for mode in MODES {
        let mut files = Files::new(mode);
        for experts in &layers {
            let loaded = experts.read().unwrap();
            let layer = experts.on_disk(&mut files).unwrap();
            let count = loaded.experts();
            assert!(experts.is_in_files() && layer.experts() == count && layer.shape() == loaded.shape(), "{what}");
            let singles = (0..count).map(|expert| expert..expert + 1);
            for run in singles.chain([0..count, 1..3]) {
                let pieces = layer.pieces(run.clone());
                assert!(pieces.iter().all(|piece| piece.buffer_bytes().is_multiple_of(layer.alignment())), "{what}");
                let buffer_bytes: usize = pieces.iter().map(Piece::buffer_bytes).sum();
                assert!(buffer_bytes <= layer.buffer_bytes(run.len()), "{what}: {run:?}");

                // Backwards, so that an expert's place in the store is not its id.
                let ids: Vec<u16> = run.clone().rev().map(|expert| expert as u16).collect();
                let matrices = read_run(&layer, run.clone()).unwrap().into_iter().rev().collect();
                let store = layer.store(&ids, matrices).unwrap();
                assert_eq!(store.shape(), loaded.shape(), "{what}");
                let mut weight_bytes = 0;
                for (index, expert) in run.rev().enumerate() {
                    let want = bytes_of(loaded.matrices(expert));
                    assert!(bytes_of(store.matrices(index)) == want, "{what}, {mode}: expert {expert} differs");
                    assert_eq!(store.biases(index), loaded.biases(expert), "{what}");
                    assert_eq!(store.scales(index), loaded.scales(expert), "{what}");
                    weight_bytes += want.iter().map(|bytes| bytes.len()).sum::<usize>();
                }
                assert_eq!(pieces.iter().map(Piece::file_bytes).sum::<usize>(), weight_bytes, "{what}");
            }
        }
    }
    layers.len()
}

#[track_caller]
fn assert_reads_as_loaded(path: &Path, what: &str) {
    assert!(compare_with_loading(&model_at(path), what) > 0, "{what} has no experts");
}

fn in_bf16(mut model: TinyModel) -> TinyModel {
    for tensor in model.tensors.values_mut() {
        *tensor = tensor.to_dtype(candle_core::DType::BF16).unwrap();
    }
    model
}

#[test]
fn every_family_in_both_formats() {
    let mut families_with_experts = 0;
    for family in RECORDED {
        let (model, _) = TinyModel::recorded(family);
        if compare_with_loading(&model_at(model.save().path()), family) > 0 {
            assert_reads_as_loaded(model.save_gguf().path(), family);
            families_with_experts += 1;
        }
    }
    assert_eq!(families_with_experts, 12);
}

#[test]
fn ggufs_other_layouts_and_mixed_types() {
    let file = TinyModel::mixtral().to_gguf();
    let mixed = |name: &str| match name {
        _ if !name.contains("ffn_") || name.contains("norm") || name.contains("inp") => GgmlDType::F32,
        _ if name.contains("down") => GgmlDType::Q5_0,
        _ if name.starts_with("blk.1.ffn_up") => GgmlDType::F16,
        _ => GgmlDType::Q8_0,
    };
    assert_reads_as_loaded(file.save_as(mixed).path(), "mixed types");
    assert_reads_as_loaded(file.clone().with_experts_apart().save_as(mixed).path(), "separate");
    assert_reads_as_loaded(file.with_scales().save().path(), "scaled");
    assert_reads_as_loaded(CodebookModel { is_tied: true }.save().path(), "codebooks");
}

#[test]
fn transposed_floats_of_both_sizes() {
    let (mut model, _) = TinyModel::recorded("qwen3_vl_moe");
    for (_, tensor) in model.tensors.iter_mut().filter(|(name, _)| name.contains("experts")) {
        *tensor = tensor.t().unwrap().contiguous().unwrap();
    }
    let (interleaved, _) = TinyModel::recorded("gpt_oss");
    for (model, what) in [(model.clone(), "F32"), (in_bf16(model), "BF16"), (in_bf16(interleaved), "interleaved")] {
        let folder = model.save();
        assert!(model_at(folder.path()).experts_are_reordered, "{what}");
        assert_reads_as_loaded(folder.path(), what);
    }
}

/// gpt-oss with its gates and ups as MXFP4 blocks and scales.
pub(super) fn packed_gpt_oss() -> TinyModel {
    let (mut model, _) = TinyModel::recorded("gpt_oss");
    let names: Vec<String> = model.tensors.keys().filter(|name| name.ends_with("gate_up_proj")).cloned().collect();
    for name in names {
        let (experts, cols, rows) = model.tensors.remove(&name).unwrap().dims3().unwrap();
        let bytes = |shape: &[usize]| {
            let values = (0..shape.iter().product()).map(|at: usize| (at * at / 3 + at / 7) as u8).collect();
            Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
        };
        model.tensors.insert(format!("{name}_blocks"), bytes(&[experts, rows, cols / 32, 16]));
        model.tensors.insert(format!("{name}_scales"), bytes(&[experts, rows, cols / 32]));
    }
    model
}

/// Puts the tensors whose names end in `ending` into a second shard, and all others into the first.
pub(super) fn save_in_two_shards(model: &TinyModel, ending: &str) -> tempfile::TempDir {
    let folder = model.save();
    std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    let shard_of = |name: &str| if name.ends_with(ending) { "second.safetensors" } else { "first.safetensors" };
    for shard in ["first.safetensors", "second.safetensors"] {
        let mut tensors = model.tensors.clone();
        tensors.retain(|name, _| shard_of(name) == shard);
        candle_core::safetensors::save(&tensors, folder.path().join(shard)).unwrap();
    }
    let weight_map: HashMap<_, _> = model.tensors.keys().map(|name| (name, shard_of(name))).collect();
    let index = serde_json::json!({"weight_map": weight_map});
    std::fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    folder
}

#[test]
fn safetensors_shards_may_part_an_expert_or_blocks_from_their_scales() {
    assert_reads_as_loaded(packed_gpt_oss().save().path(), "MXFP4");
    assert_reads_as_loaded(save_in_two_shards(&packed_gpt_oss(), "_scales").path(), "MXFP4 in shards");
    assert_reads_as_loaded(save_in_two_shards(&TinyModel::mixtral(), "3.w2.weight").path(), "shards");
}

#[test]
fn gguf_shards_may_part_a_layer() {
    let whole = TinyModel::mixtral().to_gguf();
    let folder = tempfile::tempdir().unwrap();
    let path_of = |shard: u16| folder.path().join(format!("model-{:05}-of-00002.gguf", shard + 1));
    for shard in 0..2 {
        let mut file = whole.clone();
        file.tensors.retain(|name, _| u16::from(name.contains("ffn_up_exps")) == shard);
        file.metadata.insert("split.no".into(), Value::U16(shard));
        file.metadata.insert("split.count".into(), Value::U16(2));
        std::fs::copy(file.save().path(), path_of(shard)).unwrap();
    }
    assert_reads_as_loaded(&path_of(1), "shards");
}

/// gpt-oss's gates and ups are still interleaved there, and its downs, whose rows are no whole blocks, stay in their file.
#[test]
fn quantised_experts_come_from_the_file_that_was_made() {
    let cache = tempfile::tempdir().unwrap();
    for family in ["gpt_oss", "qwen2_moe"] {
        let folder = TinyModel::recorded(family).0.save();
        let mut checkpoint = Checkpoint::open(folder.path()).unwrap();
        checkpoint.quantize_in(cache.path(), Quantization::Q8_0, &Progress::default()).unwrap();
        let model = model_of(&checkpoint);
        assert_eq!(routed_layers(&model)[0].shape.dtypes[0], DType::Q8_0);
        compare_with_loading(&model, family);
    }
}

#[test]
fn neighbours_in_the_file_make_one_read() {
    let sizes = |path: &Path, run: Range<usize>| -> Vec<usize> {
        let layer = first_layer(&model_at(path), &mut Files::new(ReadMode::Direct)).unwrap();
        layer.pieces(run).iter().map(Piece::file_bytes).collect()
    };
    let matrix = EXPERT_BYTES / 3;
    let stacked = TinyModel::mixtral().save_gguf();
    assert_eq!(sizes(stacked.path(), 2..3), [matrix; 3]);
    assert_eq!(sizes(stacked.path(), 2..6), [4 * matrix; 3]);

    // In safetensors the tensors are sorted by name, so an expert's three touch, and so do experts.
    let separate = TinyModel::mixtral().save();
    assert_eq!(sizes(separate.path(), 2..3), [EXPERT_BYTES]);
    assert_eq!(sizes(separate.path(), 0..EXPERTS), [EXPERTS * EXPERT_BYTES]);

    // Gemma's down, and then its gate and up.
    let fused = TinyModel::recorded("gemma4_text").0.save_gguf();
    let [down, gate_and_up] = sizes(fused.path(), 1..2)[..] else { panic!("a fused expert is two pieces") };
    assert_eq!(gate_and_up, 2 * down);
}

#[test]
fn an_outline_has_nothing_to_read() {
    let folder = TinyModel::mixtral().save();
    let outline = Checkpoint::open(folder.path()).unwrap().into_quantized_outline(Quantization::Q8_0).unwrap();
    let model = model_of(&outline);
    assert!(!routed_layers(&model)[0].is_in_files());
    let error = first_layer(&model, &mut Files::new(ReadMode::Direct)).err().unwrap();
    assert!(error.to_string().contains("leave out --ram-cache-mib"), "{error}");
}
