//! A sequence as a value: made, cut back, saved, restored and freed.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use candle_core::{Device, Tensor};
use hotseat_backend_api::Error::{OutOfMemory, Unsupported};
use hotseat_runner::{Runner, Segment, Sequence};

use crate::spy::Controls;
use crate::*;

const RECURRENT: &str = "qwen3_5_moe_text";
/// Recurrent too. Beyond 11 tokens its indexer chooses 2 pools of 4.
const SPARSE: &str = "qwen4_exp_text";

pub(crate) fn ids(tokens: &[u32]) -> Tensor {
    Tensor::new(tokens, &Device::Cpu).unwrap()
}

pub(crate) fn rows(logits: &Tensor) -> Logits {
    logits.to_vec2().unwrap()
}

/// As long as [`text`], and different at every position.
pub(crate) fn other_text() -> Vec<u32> {
    text().iter().map(|token| (token + 101) % VOCABULARY as u32).collect()
}

pub(crate) fn load_runner_with(model: &TinyModel, plugins: &Plugins, options: &Options) -> Runner {
    Runner::load(&Checkpoint::open(model.save().path()).unwrap(), plugins, options).unwrap()
}

pub(crate) fn load_runner(model: &TinyModel, options: &Options) -> Runner {
    load_runner_with(model, &plugins(), options)
}

fn sequence_of(runner: &mut Runner, context: usize, prompt: &[u32]) -> Sequence {
    let mut sequence = runner.new_sequence(context).unwrap();
    runner.prefill(&mut sequence, &ids(prompt)).unwrap();
    sequence
}

fn decode(runner: &mut Runner, sequence: &mut Sequence, tokens: &[u32]) -> Logits {
    rows(&runner.step([Segment::decode(sequence, &ids(tokens)).unwrap()]).unwrap()[0])
}

fn every_device() -> impl Iterator<Item = String> {
    gpus().into_iter().chain(["cpu".into()])
}

#[test]
fn a_restored_sequence_goes_on_as_the_saved_one_did() {
    for family in ["gpt_oss", "deepseek_v3", RECURRENT, SPARSE, "glm5_next"] {
        for device in every_device() {
            let mut runner = load_runner(&TinyModel::recorded(family).0, &options(&device, 16));
            let mut sequence = sequence_of(&mut runner, 40, &text()[..30]);
            let saved = runner.save(&sequence).unwrap();
            let want = decode(&mut runner, &mut sequence, &text()[30..]);
            runner.free(sequence).unwrap();

            // Another sequence may get the memory that it had.
            let _other = sequence_of(&mut runner, 40, &other_text());
            let mut restored = runner.restore(&saved, 40).unwrap();
            assert_eq!(restored.tokens(), &text()[..30]);
            assert_eq!(decode(&mut runner, &mut restored, &text()[30..]), want, "{family} on {device}");

            let mut roomier = runner.restore(&saved, 200).unwrap();
            assert_close(&decode(&mut runner, &mut roomier, &text()[30..]), &want, (family, &device));
            assert!(matches!(runner.restore(&saved, 29), Err(Error::ContextFull { needed: 30, context: 29, .. })));
        }
    }
}

#[test]
fn a_saved_sequence_takes_ram_for_its_tokens_and_not_for_its_context() {
    let mut runner = load_runner(&TinyModel::mixtral(), &options("candle0", 16));
    let sequence = sequence_of(&mut runner, 512, &text()[..10]);
    // Each token has its id, and in 3 layers a key and a value in each of 2 heads of 16 floats.
    assert_eq!(runner.save(&sequence).unwrap().bytes(), 10 * (4 + 3 * 2 * 2 * 16 * 4));
}

#[test]
fn an_indexers_keys_are_saved_for_the_complete_pools_of_a_long_sequence() {
    // More pools than are copied at once.
    const TOKENS: usize = 4402;
    let mut options = options("cpu", 512);
    options.context = Some(5000);
    let mut runner = load_runner(&TinyModel::recorded(SPARSE).0, &options);
    let prompt: Vec<u32> = (0..TOKENS as u32).map(|at| at * at % 4099 % VOCABULARY as u32).collect();
    let short = sequence_of(&mut runner, 5000, &prompt[..2]);
    let mut long = sequence_of(&mut runner, 5000, &prompt);
    let saved = runner.save(&long).unwrap();
    // A token has its id, and a key and a value in 2 heads of 32 floats. A pool has a key of 16 floats.
    assert_eq!(saved.bytes() - runner.save(&short).unwrap().bytes(), 4400 * (4 + 2 * 2 * 32 * 4) + 1100 * 16 * 4);

    let mut restored = runner.restore(&saved, 4500).unwrap();
    assert_eq!(decode(&mut runner, &mut restored, &text()), decode(&mut runner, &mut long, &text()));
}

#[test]
fn a_rejected_draft_leaves_nothing_behind_even_across_a_save() {
    for family in ["gpt_oss", RECURRENT, SPARSE] {
        let (model, _) = TinyModel::recorded(family);
        let want = score(&mut load(&model, &options("cpu", 16)), &text());
        for device in every_device() {
            let mut runner = load_runner(&model, &options(&device, 16));
            let mut sequence = sequence_of(&mut runner, 40, &text()[..30]);
            runner.snapshot(&mut sequence).unwrap();
            decode(&mut runner, &mut sequence, &other_text()[30..34]);
            let saved_with_draft = runner.save(&sequence).unwrap();
            assert_eq!(sequence.truncate(30), 30);
            let saved_after_cut = runner.save(&sequence).unwrap();

            let mut cut_after_restoring = runner.restore(&saved_with_draft, 40).unwrap();
            assert_eq!(cut_after_restoring.truncate(30), 30);
            for mut sequence in [sequence, cut_after_restoring, runner.restore(&saved_after_cut, 40).unwrap()] {
                assert_close(&decode(&mut runner, &mut sequence, &text()[30..]), &want[30..], (family, &device));
            }
        }
    }
}

#[test]
fn sequences_that_are_freed_or_dropped_leave_memory_level() {
    for gpu in gpus() {
        let mut runner = load_runner(&TinyModel::recorded(SPARSE).0, &options(&gpu, 16));
        let context = runner.plan().context();
        let mut peaks = Vec::new();
        for round in 0..6 {
            let sequence = sequence_of(&mut runner, context - round, &text()[..8]);
            if round % 2 == 0 {
                runner.free(sequence).unwrap();
            }
            peaks.push(runner.device_peaks()[0].bytes);
        }
        assert_eq!(peaks, [peaks[0]; 6], "{gpu}");
    }
}

#[test]
fn the_plan_has_room_for_the_sequences_that_it_was_told_of_and_refuses_more() {
    // 512 positions in 3 layers, each with a key and a value in 2 heads of 16 floats.
    const SEQUENCE_MIB: f64 = (512 * 3 * 2 * 2 * 16 * 4) as f64 / (1 << 20) as f64;
    let mut options = options("candle0", 16);
    options.sequences = 3;
    options.context = Some(512);
    options.gpu_layers = Some(99);
    let planned = load_runner(&TinyModel::mixtral(), &options).plan().memory().remove(1);
    assert_eq!(planned.kv_mib, 3.0 * SEQUENCE_MIB);

    options.device_bytes = Some((planned.total_mib * (1 << 20) as f64) as u64 + 1);
    let mut runner = load_runner(&TinyModel::mixtral(), &options);
    let mut sequences: Vec<_> = (0..3).map(|_| runner.new_sequence(512).unwrap()).collect();
    let refusal = runner.new_sequence(512).unwrap_err();
    assert!(matches!(refusal, Error::Backend(OutOfMemory { .. })) && refusal.to_string().contains("free one"));

    sequences.pop();
    let halves = [runner.new_sequence(256), runner.new_sequence(256)];
    assert!(halves.iter().all(Result::is_ok));
    assert!(runner.new_sequence(513).unwrap_err().to_string().contains("give 1 to 512"));
}

#[test]
fn a_back_end_that_can_neither_free_nor_save_has_its_memory_used_again() {
    // The spy declines all of the trait's optional methods for states.
    let controls = Arc::<Controls>::default();
    let (model, _) = TinyModel::recorded(SPARSE);
    let want = score(&mut load(&model, &options("cpu", 16)), &text());
    let mut runner = load_runner_with(&model, &controls.plugins(), &options("candle0", 16));
    let context = runner.plan().context();

    let first = sequence_of(&mut runner, context, &other_text());
    assert!(matches!(runner.save(&first), Err(Error::Backend(Unsupported { .. }))));
    runner.free(first).unwrap();
    let calls = controls.gpu_calls.load(Ordering::Relaxed);
    let mut second = runner.new_sequence(context / 2).unwrap();
    assert_eq!(controls.gpu_calls.load(Ordering::Relaxed), calls, "nothing is allocated");
    assert_close(&decode(&mut runner, &mut second, &text()[..16]), &want[..16], "in memory that was used before");
}

#[test]
fn a_step_that_is_refused_names_the_cause_and_touches_no_sequence() {
    let (model, _) = TinyModel::recorded(RECURRENT);
    let want = score(&mut load(&model, &options("cpu", 16)), &text());
    let mut runner = load_runner(&model, &options("cpu", 16));
    let mut innocent = sequence_of(&mut runner, 40, &text()[..10]);
    let mut short = runner.new_sequence(20).unwrap();
    let mut foreign = load_runner(&model, &options("cpu", 16)).new_sequence(20).unwrap();

    let mut refusal = |culprit: &mut Sequence, tokens: &[u32]| {
        let segments = [Segment::decode(&mut innocent, &ids(&[1])), Segment::prefill(culprit, &ids(tokens))];
        runner.step(segments.map(Result::unwrap)).unwrap_err()
    };
    assert!(matches!(refusal(&mut short, &[1; 16]), Error::StepTooLarge { tokens: 17, micro_batch: 16, .. }));
    assert!(matches!(refusal(&mut short, &[1; 21]), Error::ContextFull { needed: 21, context: 20, .. }));
    assert!(matches!(refusal(&mut short, &[257]), Error::UnknownToken { token: 257, .. }));
    assert!(matches!(refusal(&mut short, &[]), Error::EmptyPrompt));
    assert!(matches!(refusal(&mut foreign, &[1]), Error::ForeignSequence));
    assert!(matches!(runner.save(&foreign), Err(Error::ForeignSequence)));
    assert_close(&decode(&mut runner, &mut innocent, &text()[10..20]), &want[10..20], "after the refusals");
}

#[test]
fn tokens_may_be_any_integers_in_one_dimension_and_nothing_else() {
    let mut runner = load_runner(&TinyModel::mixtral(), &options("cpu", 16));
    let mut sequence = runner.new_sequence(16).unwrap();
    runner.prefill(&mut sequence, &Tensor::new(&[7i64, 9], &Device::Cpu).unwrap()).unwrap();
    for (tokens, cause) in [
        (Tensor::new(&[1.5f32], &Device::Cpu), "f32 of shape [1]"),
        (Tensor::new(&[[1u32, 2]], &Device::Cpu), "u32 of shape [1, 2]"),
        (Tensor::new(&[-1i64], &Device::Cpu), "one of them is -1"),
        (Tensor::new(&[1i64 << 32], &Device::Cpu), "one of them is 4294967296"),
    ] {
        let message = runner.prefill(&mut sequence, &tokens.unwrap()).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(sequence.tokens(), [7, 9]);
}

#[test]
fn a_recurrent_sequence_that_a_failed_step_spoilt_goes_on_only_from_a_snapshot() {
    let controls = Arc::<Controls>::default();
    let (model, _) = TinyModel::recorded(RECURRENT);
    let want = score(&mut load(&model, &options("cpu", 16)), &text());
    let mut runner = load_runner_with(&model, &controls.plugins(), &options("candle0", 16));
    let mut sequence = sequence_of(&mut runner, 40, &text()[..10]);
    runner.snapshot(&mut sequence).unwrap();
    decode(&mut runner, &mut sequence, &text()[10..12]);

    controls.fails_one_submit.store(true, Ordering::Relaxed);
    assert!(runner.prefill(&mut sequence, &ids(&text()[12..14])).is_err());
    assert!(matches!(runner.prefill(&mut sequence, &ids(&text()[12..14])), Err(Error::StateLost)));
    assert_eq!(sequence.truncate(12), 10);
    assert_close(&decode(&mut runner, &mut sequence, &text()[10..20]), &want[10..20], "from the snapshot");
}
