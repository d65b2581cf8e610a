//! A recorded run, replayed, counts what the run did.

use std::sync::Arc;

use hotseat_cache_policies::replay::{Replayer, Settings};
use hotseat_cache_policies::trace::Trace;
use hotseat_cache_policies::{CacheSize, Event, Geometry, Input, Key, Policy, PolicyKind, Slots};

use crate::*;

/// Two requests that say the same, with `between` in the middle of the second.
fn record(options: &Options, between: impl Fn(&mut Engine)) -> (Engine, Trace) {
    let (mut engine, file) = (load(&TinyModel::mixtral(), options), tempfile::NamedTempFile::new().unwrap());
    engine.record(file.reopen().unwrap()).unwrap();
    for request in 0..2 {
        engine.truncate(0);
        engine.prefill(&text()[..10]).unwrap();
        for (nth, &token) in text()[10..].iter().enumerate() {
            engine.decode(token).unwrap();
            if (request, nth) == (1, 10) {
                between(&mut engine);
            }
        }
    }
    (engine, Trace::read(file).unwrap())
}

fn assert_replay_matches(options: &Options, between: impl Fn(&mut Engine)) {
    let (engine, trace) = record(options, between);
    let geometry = Geometry::new(&trace.header().shape, CacheSize::Bytes(engine.plan().cache().bytes()));
    let replayed =
        Replayer::new(&trace, Settings::default()).run_recorded(&Registry::builtin(), geometry, |_| ()).unwrap();
    let (live, total) = (engine.stats().decode, replayed.total);
    assert_eq!(
        [total.hits, total.misses, total.uploads, total.upload_bytes, total.useful_prefetches],
        [live.hits + live.late, live.misses, live.uploads, live.upload_bytes, live.useful_prefetches],
        "{options:?}"
    );
    assert!(total.hits > 0 && replayed.by_request.len() == 2);
}

#[test]
fn every_policy_replays_count_for_count() {
    for kind in Registry::builtin().kinds().iter().filter(|kind| !kind.needs(Input::Future)) {
        for (uploads, on_miss) in [(Uploads::Unlimited, OnMiss::Cpu), (Uploads::Bytes(40_000), OnMiss::Split(0.3))] {
            let mut options = cached("cpu", 10, kind.name());
            (options.uploads, options.on_miss, options.micro_batch) = (uploads, Some(on_miss), Some(4));
            assert_replay_matches(&options, |_| ());
        }
    }
}

#[test]
fn an_allowance_that_does_not_pay_is_cut_and_replays() {
    /// It keeps fetching experts that the routing never uses.
    struct Wasteful;
    impl Policy for Wasteful {
        fn decode(&mut self, event: &Event, slots: &mut Slots) {
            let (key, victim) =
                (slots.geometry().key(event.layer, 3 + event.step as usize % 5), slots.resident().next());
            _ = slots.admit_over(key, || victim);
        }

        fn adopt(&mut self, _: Key, _: usize) {}
    }
    let mut registry = Registry::builtin();
    registry.register(PolicyKind::new("wasteful", "", |_| Wasteful));
    let routing = concat!(
        r#"{"format": "hotseat-trace", "version": 1, "layers": 3, "experts": 8, "top_k": 3, "expert_bytes": [4, 4, 4]}"#,
        "\n",
        r#"{"request": 0, "phase": "decode", "experts": [[[0, 1, 2], [0, 1, 2], [0, 1, 2]]]}"#,
        "\n",
    );
    let mut options = cached("candle0", 3, "lru");
    (options.uploads, options.policy) = (Uploads::Auto, registry.resolve("wasteful").ok());
    options.routing = Some(Arc::new(Trace::read(routing.as_bytes()).unwrap()));
    let (mut engine, file) = (load(&TinyModel::mixtral(), &options), tempfile::NamedTempFile::new().unwrap());
    engine.record(file.reopen().unwrap()).unwrap();
    let mut allowances = vec![engine.allowance()];
    for &token in text().iter().cycle().take(512) {
        engine.decode(token).unwrap();
        allowances.push(engine.allowance());
    }
    assert!(allowances[0].bytes_per_token() > Some(0));
    let trace = Trace::read(file).unwrap();
    let geometry = Geometry::new(&trace.header().shape, CacheSize::Bytes(engine.plan().cache().bytes()));
    let replayed = Replayer::new(&trace, Settings::default()).run_recorded(&registry, geometry, |_| ()).unwrap().total;
    assert!(allowances.iter().any(|allowance| allowance.bytes_per_token() == Some(0)), "{allowances:?}");
    assert_eq!([replayed.misses, replayed.uploads], [engine.stats().decode.misses, engine.stats().decode.uploads]);
}

#[test]
fn swaps_resets_and_resident_layers_replay_too() {
    for gpu in gpus() {
        let mut options = cached(&gpu, 8, "default");
        (options.gpu_layers, options.cpu_expert_layers, options.uploads) = (Some(99), Some(2), Uploads::Auto);
        options.on_miss = Some(OnMiss::Upload);
        assert_replay_matches(&options, |engine| engine.set_policy(&policy("arc:per-layer")).unwrap());
        assert_replay_matches(&options, |engine| engine.reset_cache().unwrap());
    }
}

fn experts(trace: &Trace) -> Vec<Vec<&[u16]>> {
    trace.rows().map(|row| row.experts().collect()).collect()
}

#[test]
fn every_placement_records_the_same_routing() {
    let (_, want) = record(&options("cpu", 4), |_| ());
    assert!(want.has_weights() && want.rows().map(|row| row.token.unwrap()).eq(text().repeat(2)));
    for gpu in gpus() {
        let mut options = options(&gpu, 16);
        (options.gpu_layers, options.cpu_expert_layers) = (Some(3), Some(2));
        assert_eq!(experts(&record(&options, |_| ()).1), experts(&want));
    }
}

#[test]
fn a_forced_routing_is_what_runs() {
    let forced = Arc::new(Trace::synthetic(5, 8, 2, 60, 0).unwrap());
    for device in gpus().into_iter().chain(["cpu".into()]) {
        let mut options = options(&device, 4);
        (options.routing, options.gpu_layers, options.cpu_expert_layers) =
            (Some(Arc::clone(&forced)), Some(99), Some(1));
        let (_, trace) = record(&options, |_| ());
        let decoded =
            experts(&trace).into_iter().enumerate().filter(|(row, _)| row % 40 >= 10).map(|(_, layers)| layers);
        assert!(decoded.eq(experts(&forced).into_iter().map(|layers| layers[..3].to_vec())), "{device}");
    }
}
