//! The prediction head's guesses in the course of a reply, against what transformers gives for the text alone.

use hotseat_backend_api::DType;
use hotseat_backend_cpu::CpuPlugin;
use hotseat_backend_cuda::CandleCpuPlugin;
use hotseat_checkpoint::Checkpoint;
use hotseat_test_models::{RecordedHead, TinyModel, VOCABULARY};

use crate::network::Outputs;
use crate::{Calibration, DraftKind, DraftSources, Engine, Options, Plugins};

/// Two have an indexer, and one has no recurrent state.
const FAMILIES: [&str; 4] = ["deepseek_v3", "glm5_next", "qwen3_5_moe_text", "qwen4_exp_text"];
const WRONG: u32 = 200;

fn text() -> Vec<u32> {
    (0..40).map(|at| (at * at * 7 + 3) % VOCABULARY as u32).collect()
}

fn load(family: &str, device: &str, micro_batch: usize) -> (Engine, RecordedHead) {
    let (model, recorded) = TinyModel::recorded_with_head(family);
    let mut options = Options {
        device: Some(device.into()),
        gpu_layers: Some(99),
        calibration: Calibration::Nominal,
        key_type: DType::F32,
        value_type: DType::F32,
        micro_batch: Some(micro_batch),
        ..Options::default()
    };
    options.drafts.sources = DraftSources::Named(vec![DraftKind::PredictionHead]);
    let plugins = Plugins::new(CpuPlugin).with(CandleCpuPlugin);
    (Engine::load(&Checkpoint::open(model.save().path()).unwrap(), &plugins, &options).unwrap(), recorded)
}

#[track_caller]
fn assert_close(got: &Outputs, want: &[f32], case: &str) {
    let worst = got.logits.iter().zip(want).map(|(got, want)| (got - want).abs()).fold(0.0, f32::max);
    assert!(worst < 1e-4, "{case}: off by {worst}");
}

/// Checks the guess after the sequence and the text's next token.
#[track_caller]
fn check_guess(engine: &mut Engine, recorded: &RecordedHead, family: &str) -> Outputs {
    let len = engine.tokens().len();
    let guess = engine.runner.guess_first(&mut engine.sequence, &text()[..=len]).unwrap().unwrap();
    assert_close(&guess, &recorded.logits[len - 1], &format!("{family} after {len}"));
    guess
}

#[test]
fn a_second_guess_is_made_from_the_heads_own_state() {
    for family in FAMILIES {
        let (mut engine, recorded) = load(family, "cpu", 16);
        engine.prefill(&text()[..21]).unwrap();
        let first = check_guess(&mut engine, &recorded, family);
        let second = engine.runner.guess_further(&engine.sequence, &text()[..23], &first.hidden_states).unwrap();
        assert_close(&second, &recorded.second, family);
    }
}

#[test]
fn wrong_guesses_and_rejected_drafts_leave_nothing_in_the_head() {
    for family in FAMILIES {
        let (mut engine, recorded) = load(family, "cpu", 8);
        engine.prefill(&text()[..3]).unwrap();
        for kept in [1, 3, 2, 1, 1, 4, 2, 5, 3, 1, 4, 2] {
            let len = engine.tokens().len();
            // The head is not asked in every step.
            if kept != 2 {
                let mut guess = check_guess(&mut engine, &recorded, family);
                let mut guessed = text()[..=len].to_vec();
                for _ in 0..5 {
                    guessed.push(WRONG);
                    guess = engine.runner.guess_further(&engine.sequence, &guessed, &guess.hidden_states).unwrap();
                }
            }
            let tokens = [&text()[len..len + kept], &[WRONG; 3]].concat();
            let mut judged = 0;
            let is_right = |_, _| {
                judged += 1;
                judged < kept
            };
            engine.runner.verify([(&mut engine.sequence, &tokens[..])], is_right).unwrap();
            while engine.append_accepted() {}
        }
        check_guess(&mut engine, &recorded, family);
    }
}

#[test]
fn the_head_comes_back_with_a_snapshot() {
    for family in ["glm5_next", "qwen4_exp_text"] {
        let (mut engine, recorded) = load(family, "cpu", 16);
        engine.prefill(&text()[..14]).unwrap();
        check_guess(&mut engine, &recorded, family);
        engine.snapshot().unwrap();
        engine.prefill(&[WRONG; 100]).unwrap();
        assert_eq!(engine.truncate(15), 14);
        check_guess(&mut engine, &recorded, family);
        engine.prefill(&text()[14..30]).unwrap();
        check_guess(&mut engine, &recorded, family);
    }
}

#[test]
fn the_head_reads_a_prompt_that_is_pipelined_over_two_gpus() {
    for family in FAMILIES {
        let (mut engine, recorded) = load(family, "candle0,candle0", 5);
        engine.prefill(&text()[..33]).unwrap();
        check_guess(&mut engine, &recorded, family);
    }
}
