//! A GPU that fails, at any point, gives its error: no hang, no panic, and no quiet change of device.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use hotseat_backend_api::Error::{Device, OutOfMemory};

use crate::oracle::oracle;
use crate::spy::Controls;
use crate::*;

/// Loads, streams a prompt, and decodes with uploads in the foreground and the background.
fn exercise(controls: &Arc<Controls>, checkpoint: &Checkpoint, gpu: &str) -> Result<(), Error> {
    let mut options = cached(gpu, 6, "lru");
    (options.micro_batch, options.stream_from, options.on_miss, options.warm_up) =
        (Some(64), Some(8), Some(OnMiss::Split(0.5)), false);
    let mut engine = Engine::load(checkpoint, &controls.plugins(), &options)?;
    engine.prefill(&[&text()[..], &text()[..24]].concat())?;
    text()[..2].iter().try_for_each(|&token| engine.decode(token).map(drop))
}

#[test]
fn a_missing_driver_a_full_device_and_a_lost_one_are_reported() {
    let folder = TinyModel::mixtral().save();
    let (checkpoint, healthy) = (Checkpoint::open(folder.path()).unwrap(), Arc::<Controls>::default());
    exercise(&healthy, &checkpoint, "candle0").unwrap();
    let failure = |calls: usize| match (calls, calls % 2, String::from("the GPU")) {
        (0, _, device) => Device { device, detail: "its driver is missing".into() },
        (_, 0, device) => OutOfMemory { device, detail: "the driver refused an allocation".into() },
        (_, _, device) => Device { device, detail: "the device was lost".into() },
    };
    // How many background uploads have been made by the end is a race, so the last few calls are left out.
    for calls in 0..healthy.gpu_calls.load(Ordering::Relaxed) - 8 {
        let controls = Arc::new(Controls { failure: Some((calls, failure(calls))), ..Controls::default() });
        let error = exercise(&controls, &checkpoint, "candle0").err().map(|error| error.to_string());
        assert_eq!(error, Some(failure(calls).to_string()), "after {calls} calls");
    }
}

#[test]
fn a_policy_that_panics_is_an_error_until_the_cache_is_reset() {
    use hotseat_cache_policies::{Event, Key, Policy, PolicyKind, Slots};
    struct Faulty;
    impl Policy for Faulty {
        fn decode(&mut self, event: &Event, slots: &mut Slots) {
            event.misses.iter().for_each(|&miss| _ = slots.admit(miss, None));
            assert!(event.step > 0, "my mistake");
        }

        fn adopt(&mut self, _: Key, _: usize) {}
    }
    let (model, mut registry, mut options) = (TinyModel::mixtral(), Registry::builtin(), cached("candle0", 6, "lru"));
    registry.register(PolicyKind::new("faulty", "", |_| Faulty));
    options.policy = registry.resolve("faulty").ok();
    let mut engine = load(&model, &options);
    for _ in 0..2 {
        assert!(matches!(engine.decode(1), Err(Error::Panicked(message)) if message == "my mistake"));
    }
    engine.reset_cache().unwrap();
    registry.register(PolicyKind::new("unbuildable", "", |_| -> Faulty { panic!("in its constructor") }));
    options.policy = registry.resolve("unbuildable").ok();
    assert!(matches!(engine.set_policy(options.policy.as_ref().unwrap()), Err(Error::Panicked(_))));
    assert!(matches!(try_load(&model, &plugins(), &options), Err(Error::Panicked(_))));
    assert_close(&score(&mut engine, &text()), &oracle(&model), "after the reset");
}

#[test]
fn experts_that_a_gpu_declines_stay_on_the_cpu_and_it_is_said() {
    let (model, controls) =
        (TinyModel::mixtral(), Arc::new(Controls { declines_experts: true, ..Controls::default() }));
    for (gpu_layers, cpu_expert_layers) in [(None, None), (Some(99), Some(1))] {
        let mut options = cached("candle0", 12, "lru");
        (options.gpu_layers, options.cpu_expert_layers) = (gpu_layers, cpu_expert_layers);
        let mut engine = try_load(&model, &controls.plugins(), &options).unwrap();
        assert_close(&score(&mut engine, &text()), &oracle(&model), &options);
        assert!(engine.plan().warnings()[0].contains("stay on the CPU") && engine.plan().cache().slots() == 0);
    }
    assert!(!controls.calls.lock().unwrap().contains(&crate::spy::Call::GpuExperts));
}

#[test]
fn a_step_that_failed_can_be_tried_again() {
    let (model, controls, mut options) =
        (TinyModel::mixtral(), Arc::<Controls>::default(), cached("candle0", 6, "lru"));
    options.deterministic = true;
    let (mut engine, mut got) = (try_load(&model, &controls.plugins(), &options).unwrap(), Logits::new());
    for token in text() {
        controls.fails_one_submit.store(true, Ordering::Relaxed);
        assert!(engine.decode(token).is_err());
        got.extend(score(&mut engine, &[token]));
    }
    assert_close(&got, &oracle(&model), "after a failure at every token");
}

#[test]
fn options_beyond_their_range_are_named() {
    type Spoil = fn(&mut Options);
    let cases: [(&str, Spoil); 5] = [
        ("link_limit is 0", |options| options.link_limit = Some(0.0)),
        ("micro_batch is 0", |options| options.micro_batch = Some(0)),
        ("context", |options| options.context = Some(usize::MAX)),
        ("share is NaN", |options| options.on_miss = Some(OnMiss::Split(f64::NAN))),
        ("split is -1", |options| options.split = vec![-1.0]),
    ];
    for (cause, spoil) in cases {
        let mut options = cached("candle0", 6, "lru");
        spoil(&mut options);
        let message = try_load(&TinyModel::mixtral(), &plugins(), &options).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_trace_that_fails_while_a_cache_state_is_read_leaves_no_slot_empty() {
    /// Takes this many more lines.
    struct FillingDisk(usize);
    impl std::io::Write for FillingDisk {
        fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
            self.0 = self.0.checked_sub(1).ok_or(std::io::ErrorKind::StorageFull)?;
            Ok(line.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let model = TinyModel::mixtral();
    let mut options = cached("candle0", 12, "lru");
    options.uploads = Uploads::Bytes(0);
    let mut engine = load(&model, &options);
    engine.record(FillingDisk(5)).unwrap();
    let state = hotseat_cache_policies::trace::Trace::synthetic(3, 8, 3, 20, 0).unwrap();
    assert!(matches!(engine.keep_cache_state(Some(&state)), Err(Error::Trace(_))));
    assert_eq!(engine.allowance().bytes_per_token(), Some(0));

    engine.record(std::io::sink()).unwrap();
    assert_close(&score(&mut engine, &text()), &oracle(&model), "after the failure");
    assert!(engine.stats().decode.hits > 0);
}
