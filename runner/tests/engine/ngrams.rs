//! Where an n-gram table is read from, and tables that do not fit their hash.

use candle_core::quantized::gguf_file::Value;
use hotseat_runner::LoadMode;

use crate::*;

#[test]
fn a_table_is_copied_with_the_weights_and_mapped_with_them() {
    let model = TinyModel::recorded("qwen4_exp_text").0;
    for (load_mode, place) in [(LoadMode::Auto, "in RAM"), (LoadMode::Mapped, "on disk")] {
        let mut options = options("cpu", 16);
        options.load_mode = load_mode;
        let summary = load(&model, &options).plan().to_string();
        // 256 rows of 16 floats.
        assert!(summary.contains(&format!("n-grams a table of 0.02 MiB, {place}")), "{summary}");
    }
}

#[test]
fn a_hash_that_reaches_beyond_its_table_is_refused() {
    let mut model = TinyModel::recorded("qwen4_exp_text").0;
    let mut file = model.to_gguf();
    file.metadata.insert("qwen4exp.ple.head_offsets".into(), Value::Array(vec![Value::U64(0)]));
    let refusal = Engine::load(&Checkpoint::open(file.save().path()).unwrap(), &plugins(), &options("cpu", 8));
    assert!(refusal.err().unwrap().to_string().contains("1 offsets and 4 sizes"));

    model.tensors.retain(|name, _| !name.contains("shard_1"));
    let refusal = try_load(&model, &plugins(), &options("cpu", 8)).err().unwrap().to_string();
    assert!(refusal.contains("head 2 has 61 rows from row 112 on, and the table has 128"), "{refusal}");
}
