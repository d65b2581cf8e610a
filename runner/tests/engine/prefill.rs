//! Large micro-batches, long contexts, and the time line.

use std::collections::BTreeSet;
use std::sync::Arc;

use hotseat_cache_policies::trace::Trace;
use hotseat_runner::Timeline;
use hotseat_test_models::{EXPERTS, LAYERS, TOP_K};
use serde_json::json;

use crate::spy::{Controls, Readiness};
use crate::*;

pub(crate) fn long_model() -> TinyModel {
    let mut model = TinyModel::mixtral();
    (model.config["max_position_embeddings"], model.config["sliding_window"]) = (8192.into(), 8192.into());
    model
}

pub(crate) fn long_text(len: u32) -> Vec<u32> {
    (0..len).map(|at| (at * at + 5 * at) % VOCABULARY as u32).collect()
}

/// Repeats every expert's units, so that the CPU's work outweighs handing it the activations. Answers stay the same.
pub(crate) fn with_wider_experts(mut model: TinyModel, times: usize) -> TinyModel {
    model.config["intermediate_size"] = (times as u64 * model.config["intermediate_size"].as_u64().unwrap()).into();
    for (name, matrix) in model.tensors.iter_mut().filter(|(name, _)| name.contains(".experts.")) {
        let is_down = name.contains(".w2.");
        let wider = if is_down { matrix.repeat((1, times)).unwrap() / times as f64 } else { matrix.repeat((times, 1)) };
        *matrix = wider.unwrap();
    }
    model
}

#[test]
fn streaming_shares_the_experts_and_leaves_the_answer_and_the_cache_alone() {
    const WIDER: usize = 16;
    let (model, prompt) = (with_wider_experts(long_model(), WIDER), long_text(600));
    let want = score(&mut load(&model, &options("cpu", 512)), &[&text()[..], &prompt, &text()].concat());
    for gpu in gpus() {
        let mut options = cached(&gpu, 4 * WIDER, "lru");
        (options.micro_batch, options.stream_from, options.deterministic) = (Some(1024), Some(100), true);
        let mut engine = load(&model, &options);
        let decode = |engine: &mut Engine| -> Logits {
            text().iter().map(|&token| engine.decode(token).unwrap().to_vec1().unwrap()).collect()
        };
        let mut got = decode(&mut engine);
        let resident: Vec<_> = engine.resident().collect();
        got.extend(score(&mut engine, &prompt));
        assert_eq!(engine.resident().collect::<Vec<_>>(), resident);
        got.extend(decode(&mut engine));
        assert_close(&got, &want, &gpu);

        // In some layer more than both halves hold, each at most once, and some left for the CPU.
        let counters = engine.take_stats().prefill;
        assert_eq!((counters.accesses, counters.hits), ((LAYERS * EXPERTS) as u64, 4));
        assert!((13..counters.misses).contains(&counters.uploads), "{counters:?}");
        engine.prefill(&prompt[..99]).unwrap();
        assert_eq!(engine.stats().prefill.uploads, 0);
    }
}

/// A routing in which the tokens take the experts in turn, so that every expert is as busy as the next.
fn even_routing(tokens: usize) -> Trace {
    let header = json!({
        "format": "hotseat-trace",
        "version": 1,
        "model": "even",
        "layers": LAYERS,
        "experts": EXPERTS,
        "top_k": TOP_K,
        "expert_bytes": vec![1; LAYERS],
    });
    let mut lines = vec![header.to_string()];
    for token in 0..tokens {
        let experts: Vec<usize> = (0..TOP_K).map(|nth| (token * TOP_K + nth) % EXPERTS).collect();
        lines.push(json!({"request": 0, "phase": "decode", "experts": [vec![experts; LAYERS]]}).to_string());
    }
    Trace::read(lines.join("\n").as_bytes()).unwrap()
}

#[test]
fn activations_stay_on_the_gpu_when_every_expert_is_streamed() {
    let model = long_model();
    let prompt = long_text(600);
    // At nominal speeds, handing any of these experts' tokens to the CPU costs more than streaming it.
    let routing = Arc::new(even_routing(prompt.len()));
    let forced = |device: &str| {
        let mut options = options(device, 1024);
        options.stream_from = Some(100);
        options.routing = Some(Arc::clone(&routing));
        options.deterministic = true;
        options
    };
    let want = score(&mut load(&model, &forced("cpu")), &prompt);
    for gpu in gpus() {
        let controls = Arc::<Controls>::default();
        let mut engine = try_load(&model, &controls.plugins(), &forced(&gpu)).unwrap();
        controls.floats_read.lock().unwrap().clear();
        assert_close(&score(&mut engine, &prompt), &want, &gpu);
        assert_eq!(engine.stats().prefill.uploads, engine.stats().prefill.misses);

        // Each layer's ids and weights come back, and after them only logits.
        let reads = controls.floats_read.lock().unwrap();
        let (routing, logits) = reads.split_at(LAYERS);
        assert_eq!(routing, [prompt.len() * 2 * TOP_K; LAYERS]);
        assert_eq!(logits.iter().sum::<usize>(), prompt.len() * VOCABULARY);
    }
}

#[test]
fn only_the_tokens_of_the_cpus_experts_cross_to_the_host() {
    let model = with_wider_experts(long_model(), 16);
    let hidden = model.config["hidden_size"].as_u64().unwrap() as usize;
    let prompt = long_text(600);
    let want = score(&mut load(&model, &options("cpu", 512)), &prompt);
    for gpu in gpus() {
        for refuses_newer_operations in [false, true] {
            let overlap = (!refuses_newer_operations).then_some(Readiness::Never);
            let controls = Arc::new(Controls { overlap, refuses_newer_operations, ..Controls::default() });
            let mut options = options(&gpu, 1024);
            options.stream_from = Some(100);
            options.warm_up = false;
            // Otherwise a software adapter's slow uploads could leave every expert to the CPU.
            options.deterministic = true;
            let mut engine = try_load(&model, &controls.plugins(), &options).unwrap();
            assert_close(&score(&mut engine, &prompt), &want, &gpu);

            // The reads are of routings, of inputs, and last of the logits.
            let mut inputs = controls.floats_read.lock().unwrap().clone();
            inputs.retain(|&floats| ![2 * TOP_K, VOCABULARY].map(|width| width * prompt.len()).contains(&floats));
            let tokens: Vec<usize> = inputs.iter().map(|floats| floats / hidden).collect();
            let is_whole = |&tokens: &usize| tokens == prompt.len();
            assert!(
                !tokens.is_empty() && tokens.iter().all(|tokens| is_whole(tokens) == refuses_newer_operations),
                "{tokens:?}"
            );
        }
    }
}

#[test]
fn experts_cross_before_the_routing_is_known_unless_it_is_there_already() {
    let model = long_model();
    let prompt = long_text(600);
    let want = score(&mut load(&model, &options("cpu", 512)), &prompt);
    let gpu = &gpus()[0];
    for readiness in [Readiness::Never, Readiness::Always] {
        let controls = Arc::new(Controls { overlap: Some(readiness), poses_as_discrete: true, ..Controls::default() });
        let mut options = options(gpu, 1024);
        options.stream_from = Some(100);
        options.warm_up = false;
        options.timeline = Timeline::recording();
        let mut engine = try_load(&model, &controls.plugins(), &options).unwrap();
        assert_close(&score(&mut engine, &prompt), &want, readiness);

        let spans = options.timeline.spans();
        let first = |name: &str| spans.iter().position(|span| span.name == name).unwrap();
        assert_eq!(first("streamed experts") < first("for the GPU"), readiness == Readiness::Never);
        assert!(engine.stats().prefill.uploads <= (LAYERS * EXPERTS) as u64, "an expert crossed twice");
    }
}

#[test]
fn nothing_is_streamed_over_a_link_too_slow_to_pay() {
    let model = TinyModel::mixtral();
    let controls = Arc::new(Controls { poses_as_discrete: true, ..Default::default() });
    for gpu in gpus() {
        let mut options = options(&gpu, 64);
        // At 100 bytes a second no real processor is slow enough for a batch to pay.
        options.link_limit = Some(100.0);
        let mut engine = try_load(&model, &controls.plugins(), &options).unwrap();
        assert!(engine.streams_from().unwrap() > 4096);
        assert_close(&score(&mut engine, &text()), &crate::oracle::oracle(&model), &gpu);
        assert_eq!(engine.stats().prefill.uploads, 0);
    }
}

#[test]
fn a_micro_batch_of_4096_works_and_attention_takes_no_more_memory_at_depth() {
    let (mut model, prompt) = (long_model(), long_text(4096));
    model.config["num_hidden_layers"] = 2.into();
    model.tensors.retain(|name, _| !name.contains("layers.2."));
    let run = |device: &str, micro_batch| {
        let mut options = options(device, micro_batch);
        (options.stream_from, options.context) = (Some(64), Some(4096));
        let mut engine = load(&model, &options);
        engine.prefill(&prompt[..micro_batch.min(4095)]).unwrap();
        let shallow = engine.device_peak_bytes();
        let logits = engine.prefill(&prompt[micro_batch.min(4095)..]).unwrap().to_vec1().unwrap();
        assert_eq!(engine.device_peak_bytes(), shallow, "{device}");
        vec![logits]
    };
    let want = run("cpu", 256);
    for (device, micro_batch) in
        gpus().into_iter().flat_map(|gpu| [(gpu.clone(), 4096), (gpu, 512)]).chain([("cpu".into(), 4096)])
    {
        assert_close(&run(&device, micro_batch), &want, (&device, micro_batch));
    }
}

#[test]
fn a_quantised_kv_cache_is_refused_for_heads_that_it_does_not_fit() {
    let mut options = options("cpu", 8);
    options.key_type = DType::Q8_0;
    assert!(
        try_load(&TinyModel::mixtral(), &plugins(), &options).err().unwrap().to_string().contains("multiple of 32")
    );
}

#[test]
fn the_time_line_shows_every_kind_of_work_within_its_step() {
    for gpu in gpus() {
        let mut options = cached(&gpu, 8, "lru");
        (options.timeline, options.deterministic, options.warm_up) = (Timeline::recording(), true, false);
        score(&mut load(&TinyModel::mixtral(), &options), &text()[..5]);
        let mut json = Vec::new();
        options.timeline.write_chrome_trace(&mut json).unwrap();
        let trace: serde_json::Value = serde_json::from_slice(&json).unwrap();
        let events = || trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
        let names: BTreeSet<_> = events().map(|event| event["name"].as_str().unwrap()).collect();
        assert!(
            names.is_superset(&["decode", "for the GPU", "kernels", "experts", "admission"].into()),
            "{gpu}: {names:?}"
        );
        let spans = |name| {
            events()
                .filter(move |event| event["name"] == name)
                .map(|event| ["ts", "dur"].map(|key| event[key].as_f64().unwrap()))
        };
        assert_eq!((spans("decode").count(), spans("for the GPU").count()), (5, 5 * (LAYERS + 1)));
        assert!(
            spans("experts")
                .all(|[start, _]| spans("decode").any(|[first, length]| (first..first + length).contains(&start)))
        );
    }
}
