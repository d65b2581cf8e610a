//! Prediction heads against the logits that transformers gave for them, and finding them in files.

use std::path::Path;
use std::sync::Arc;

use hotseat_runner::{DraftKind, DraftSources, Plan};
use hotseat_test_models::RECORDED_HEADS;

use crate::families::recorded_part;
use crate::*;

fn with_head(mut options: Options) -> Options {
    options.drafts.sources = DraftSources::Named(vec![DraftKind::PredictionHead]);
    options
}

fn open(path: &Path) -> Arc<Checkpoint> {
    Arc::new(Checkpoint::open(path).unwrap())
}

#[track_caller]
fn assert_agrees(path: &Path, want: &Logits, options: &Options, family: &str) {
    let mut engine = Engine::load(&open(path), &plugins(), options).unwrap();
    let mut got = Logits::new();
    engine.score_drafts::<Error>(&text(), |logits| Ok(logits.to_vec2().map(|rows| got.extend(rows))?)).unwrap();
    assert_close(&recorded_part(got, want), want, (family, options));
}

#[test]
fn heads_agree_in_safetensors_in_gguf_and_in_a_file_of_their_own() {
    for family in RECORDED_HEADS {
        let (model, want) = TinyModel::recorded_with_head(family);
        for micro_batch in [64, 7, 1] {
            assert_agrees(model.save().path(), &want.logits, &with_head(options("cpu", micro_batch)), family);
        }
        let mut options = with_head(options("cpu", 16));
        let mut file = model.to_gguf_with_head();
        assert_agrees(file.save().path(), &want.logits, &options, family);

        let head = file.split_off_head().save();
        options.drafts.file = Some(open(head.path()));
        assert_agrees(file.save().path(), &want.logits, &options, family);
    }
}

#[test]
fn heads_agree_on_every_gpu_wherever_their_experts_are() {
    for gpu in gpus() {
        for (family, cpu_expert_layers) in [("qwen4_exp_text", 0), ("glm5_next", 99), ("qwen3_5_moe_text", 99)] {
            let (model, want) = TinyModel::recorded_with_head(family);
            let mut options = with_head(options(&gpu, 16));
            options.cpu_expert_layers = Some(cpu_expert_layers);
            assert_agrees(model.save().path(), &want.logits, &options, family);
        }
    }
}

#[test]
fn a_head_changes_none_of_the_models_logits() {
    for family in ["glm5_next", "qwen4_exp_text", "glm4_moe"] {
        let (model, _) = TinyModel::recorded_with_head(family);
        let plain = options("cpu", 16);
        let logits = |options: &Options| {
            let mut engine = load(&model, options);
            let mut logits = vec![engine.prefill(&text().repeat(4)).unwrap().to_vec1::<f32>().unwrap()];
            logits.extend(text().repeat(2).iter().map(|&token| engine.decode(token).unwrap().to_vec1().unwrap()));
            logits
        };
        assert!(logits(&with_head(plain.clone())) == logits(&plain), "{family}");
    }
}

#[test]
fn a_head_that_does_not_suit_is_refused_if_it_was_asked_for_and_otherwise_left_out() {
    let (mut model, _) = TinyModel::recorded_with_head("qwen3_5_moe_text");
    let other_head = TinyModel::recorded_with_head("glm4_moe").0.to_gguf_with_head().split_off_head().save();
    let plan = |model: &TinyModel, options: &Options| Plan::new(&open(model.save().path()), &plugins(), options);
    let mut auto = options("cpu", 16);
    auto.drafts.sources = DraftSources::Auto;
    let assert_left_out = |plan: Plan, cause: &str| {
        assert_eq!(plan.drafts().unwrap().sources, [DraftKind::LookUp]);
        assert!(plan.warnings().iter().any(|warning| warning.contains(cause)), "{:?}", plan.warnings());
    };
    assert_eq!(plan(&model, &auto).unwrap().drafts().unwrap().sources, [DraftKind::LookUp, DraftKind::PredictionHead]);

    let mut given = auto.clone();
    given.drafts.file = Some(open(other_head.path()));
    assert!(plan(&model, &given).unwrap_err().to_string().contains("is for glm4_moe of width 64"));

    model.tensors.remove("mtp.fc.weight");
    assert_left_out(plan(&model, &auto).unwrap(), "mtp.fc.weight");
    assert!(plan(&model, &with_head(auto.clone())).unwrap_err().to_string().contains("mtp.fc.weight"));

    let (headless, _) = TinyModel::recorded("qwen3_5_moe_text");
    auto.drafts.published_head = given.drafts.file;
    assert_left_out(plan(&headless, &auto).unwrap(), "is for glm4_moe");
    let mut engine = load(&headless, &with_head(options("cpu", 16)));
    assert!(engine.plan().warnings().iter().any(|warning| warning.contains("draft-mtp has no effect")));
    assert!(matches!(engine.score_drafts::<Error>(&text(), |_| Ok(())), Err(Error::NoPredictionHead)));
}

#[test]
fn a_head_that_computes_nonsense_stops_nothing_unless_it_is_named() {
    let (mut model, _) = TinyModel::recorded_with_head("qwen3_5_text");
    let reply = |model: &TinyModel, options: &Options| -> Result<Vec<u32>, Error> {
        let mut engine = try_load(model, &plugins(), options)?;
        engine.generate(&text(), &mut Sampler::new(Sampling::default(), 3))?.take(8).collect()
    };
    let mut options = options("cpu", 16);
    let want = reply(&model, &options).unwrap();
    let spoilt = (&model.tensors["mtp.norm.weight"] * f64::NAN).unwrap();
    model.tensors.insert("mtp.norm.weight".into(), spoilt);
    options.drafts.sources = DraftSources::Auto;
    for warm_up in [true, false] {
        options.warm_up = warm_up;
        assert_eq!(reply(&model, &options).unwrap(), want);
        assert!(matches!(reply(&model, &with_head(options.clone())), Err(Error::NotFinite)));
    }
}
