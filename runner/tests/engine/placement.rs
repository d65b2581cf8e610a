//! Several devices, and plans that hold.

use std::sync::Arc;

use hotseat_runner::Plan;

use crate::oracle::oracle;
use crate::spy::{Call, Controls};
use crate::*;

#[test]
fn layers_over_devices_of_different_back_ends_agree() {
    let (model, devices) = (TinyModel::mixtral(), [&gpus()[..], &["candle0".into()]].concat());
    let want = oracle(&model);
    for (slots, cpu_expert_layers, overrides) in [(12, 99, None), (0, 0, None), (0, 1, Some(r"blk\.1\."))] {
        let mut options = cached(&devices.join(","), slots, "lru");
        (options.split, options.micro_batch, options.cpu_expert_layers) =
            (vec![1.0; devices.len()], Some(7), Some(cpu_expert_layers));
        options.tensor_overrides.extend(overrides.map(|pattern| (pattern.into(), "CPU".into())));
        let mut engine = load(&model, &options);
        let mut got = vec![engine.prefill(&text()[..30]).unwrap()];
        got.extend(text()[30..].iter().map(|&token| engine.decode(token).unwrap()));
        assert_close(&Vec::from_iter(got.iter().map(|logits| logits.to_vec1().unwrap())), &want[29..], &options);
        assert_eq!((engine.stats().prefill.tokens, engine.plan().cache().pools().len() > 1), (30, slots > 0));
        assert_eq!(engine.device_peaks().len(), devices.len());
    }
}

#[test]
fn prefill_keeps_every_device_at_work() {
    let (controls, mut options) = (Arc::<Controls>::default(), options("candle0,candle0", 8));
    (options.split, options.cpu_expert_layers, options.warm_up) = (vec![1.0, 3.0], Some(0), false);
    try_load(&TinyModel::mixtral(), &controls.plugins(), &options).unwrap().prefill(&text()[..25]).unwrap();
    let calls = controls.calls.lock().unwrap();
    let submitted_between_waits = calls
        .split(|&call| call == Call::GpuRead)
        .map(|calls| calls.iter().filter(|&&call| call == Call::GpuSubmit).count());
    assert_eq!(submitted_between_waits.take(4).collect::<Vec<_>>(), [1, 2, 2, 1]);
}

#[test]
fn every_family_stays_within_its_plan() {
    for (gpu, family) in
        gpus().iter().flat_map(|gpu| ["gpt_oss", "deepseek_v3", "qwen3_5_moe_text"].map(|family| (gpu, family)))
    {
        let (folder, mut options) = (TinyModel::recorded(family).0.save(), cached(gpu, 5, "lru"));
        options.micro_batch = Some(64);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        let planned = Plan::new(&checkpoint, &plugins(), &options).unwrap().memory()[1].total_mib;
        let mut engine = Engine::load(&checkpoint, &plugins(), &options).unwrap();
        engine.generate(&text(), &mut Sampler::new(Sampling::default(), 1)).unwrap().take(4).for_each(drop);
        assert!(engine.device_peak_bytes() as f64 <= planned * hotseat_cache_policies::MIB, "{gpu}, {family}");
    }
}
