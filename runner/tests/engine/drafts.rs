//! Replies with drafts, against the same replies without.

use std::sync::Arc;

use hotseat_cache_policies::replay::{Replayer, Settings};
use hotseat_cache_policies::trace::{Phase, Trace, Verdict};
use hotseat_cache_policies::{CacheSize, Geometry, Input};
use hotseat_runner::{DraftKind, DraftRequest, DraftSource, DraftSources, Guess, Runner};
use hotseat_test_models::RECORDED;

use crate::spy::Controls;
use crate::*;

const PROMPT: usize = 9;
const CONTEXT: usize = 90;

/// Knows a text, and is wrong at some of its positions.
struct Oracle {
    text: Vec<u32>,
    is_wrong: fn(usize) -> bool,
}

impl DraftSource for Oracle {
    fn guess(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>, Error> {
        let position = request.text().len();
        let error = u32::from((self.is_wrong)(position));
        Ok(self.text.get(position).map(|token| Guess::new((token + error) % VOCABULARY as u32, 0.9)))
    }
}

/// Runs of right guesses of every length from none to over a group of eight.
fn now_and_then(position: usize) -> bool {
    [0, 1, 3, 6, 10, 21].contains(&(position % 27))
}

fn sampler() -> Sampler {
    let mut sampling = Sampling::default();
    sampling.presence_penalty = 0.5;
    sampling.repeat_penalty = 1.2;
    sampling.penalty_window = 6;
    Sampler::new(sampling, 11)
}

#[derive(Debug, Default, PartialEq)]
struct Reply {
    tokens: Vec<u32>,
    logits: Logits,
}

fn reply(engine: &mut Engine, prompt: &[u32], sampler: &mut Sampler, most: usize) -> Reply {
    let mut reply = Reply::default();
    let mut generation = engine.generate(prompt, sampler).unwrap();
    while reply.tokens.len() < most
        && let Some(token) = generation.next()
    {
        reply.tokens.push(token.unwrap());
        reply.logits.push(generation.logits().to_vec1().unwrap());
    }
    reply
}

/// Until the context is full.
fn whole_reply(engine: &mut Engine) -> Reply {
    reply(engine, &text()[..PROMPT], &mut sampler(), usize::MAX)
}

fn plain_options(device: &str) -> Options {
    let mut options = options(device, 12);
    options.context = Some(CONTEXT);
    options.swa_full = false;
    options
}

fn fixed(mut options: Options, longest: usize) -> Options {
    options.drafts.longest = Some(longest);
    options.drafts.fixed_length = true;
    options
}

fn with_oracle(model: &TinyModel, options: &Options, plain: &Reply, is_wrong: fn(usize) -> bool) -> Engine {
    let mut engine = load(model, options);
    engine.add_draft_source(Oracle { text: [&text()[..PROMPT], &plain.tokens].concat(), is_wrong }).unwrap();
    engine
}

#[test]
fn on_the_cpu_every_family_gives_the_same_tokens_and_logits_to_the_end_of_the_context() {
    for family in RECORDED {
        let (model, _) = TinyModel::recorded(family);
        let mut options = plain_options("cpu");
        options.key_type = DType::F16;
        options.value_type = DType::F16;
        let plain = whole_reply(&mut load(&model, &options));
        assert_eq!(plain.tokens.len(), CONTEXT - PROMPT + 1);
        for longest in [2, 11] {
            let mut engine = with_oracle(&model, &fixed(options.clone(), longest), &plain, now_and_then);
            assert!(whole_reply(&mut engine) == plain, "{family} with {longest}");
            let stats = engine.stats();
            assert!(stats.accepted > 30 && stats.drafted > stats.accepted + 10, "{family}: {stats:?}");
            assert_eq!(stats.decode.tokens as usize, CONTEXT - PROMPT);
        }
    }
}

#[test]
fn the_sources_that_are_built_in_change_nothing_however_long_their_drafts() {
    for family in ["qwen4_exp_text", "glm5_next", "glm4_moe"] {
        let (model, _) = TinyModel::recorded_with_head(family);
        let plain = whole_reply(&mut load(&model, &plain_options("cpu")));
        for (kind, has_fixed_length) in
            [(DraftKind::PredictionHead, true), (DraftKind::LookUp, true), (DraftKind::LookUp, false)]
        {
            let mut options = plain_options("cpu");
            options.drafts.sources = DraftSources::Named(vec![kind, DraftKind::PredictionHead]);
            options.drafts.fixed_length = has_fixed_length;
            let mut engine = load(&model, &options);
            assert!(whole_reply(&mut engine) == plain, "{family} with {kind:?}");
            assert!(!has_fixed_length || engine.stats().drafted > 100);
        }
    }
}

#[test]
fn gpus_agree_within_rounding() {
    for gpu in gpus() {
        for family in ["qwen4_exp_text", "glm5_next", "gemma4_text"] {
            let (model, _) = TinyModel::recorded(family);
            let plain = reply(&mut load(&model, &plain_options("cpu")), &text()[..PROMPT], &mut sampler(), 30);
            let mut options = fixed(plain_options(&gpu), 9);
            options.cache = Some(CacheBudget::Bytes(8 * EXPERT_BYTES as u64));
            let mut engine = with_oracle(&model, &options, &plain, now_and_then);
            let drafted = reply(&mut engine, &text()[..PROMPT], &mut sampler(), 30);
            assert_close(&drafted.logits, &plain.logits, (&gpu, family));
        }
    }
}

#[test]
fn a_reply_that_stops_within_a_draft_leaves_the_sequence_and_the_sampler_as_they_would_be() {
    let (model, _) = TinyModel::recorded("qwen3_5_moe_text");
    let whole = whole_reply(&mut load(&model, &plain_options("cpu")));
    let two_turns = |mut engine: Engine| {
        let mut sampler = sampler();
        let first = reply(&mut engine, &text()[..PROMPT], &mut sampler, 4);
        assert_eq!(engine.tokens().len(), PROMPT + 3);
        let next_prompt = [&text()[..PROMPT], &first.tokens, &[1, 2]].concat();
        let second = reply(&mut engine, &next_prompt, &mut sampler, 10);
        let timings = engine.stats().timings();
        (second, timings.cache_n, timings.predicted_n)
    };
    let drafting = with_oracle(&model, &fixed(plain_options("cpu"), 7), &whole, |_| false);
    assert!(two_turns(drafting) == two_turns(load(&model, &plain_options("cpu"))));
}

#[test]
fn a_snapshot_may_be_taken_between_two_tokens_of_one_step() {
    let (model, _) = TinyModel::recorded("glm5_next");
    let plain = whole_reply(&mut load(&model, &plain_options("cpu")));
    let mut engine = with_oracle(&model, &fixed(plain_options("cpu"), 7), &plain, |_| false);
    let mut sampler = sampler();
    let mut generation = engine.generate(&text()[..PROMPT], &mut sampler).unwrap();
    let mut tokens: Vec<u32> = generation.by_ref().take(4).map(Result::unwrap).collect();
    generation.engine().snapshot().unwrap();
    tokens.extend(generation.map(Result::unwrap));
    assert_eq!(tokens, plain.tokens);
    assert_eq!(engine.truncate(PROMPT + 3), PROMPT + 3);
    assert!(engine.decode(tokens[3]).unwrap().to_vec1::<f32>().unwrap() == plain.logits[4]);
}

#[test]
fn the_chosen_length_is_none_for_a_source_that_is_wrong_and_the_longest_for_one_that_is_right() {
    let model = TinyModel::mixtral();
    let mut options = plain_options("cpu");
    let plain = whole_reply(&mut load(&model, &options));
    options.deterministic = true;
    options.drafts.longest = Some(7);

    let mut wrong = with_oracle(&model, &options, &plain, |_| true);
    whole_reply(&mut wrong);
    wrong.take_stats();
    assert!(whole_reply(&mut wrong) == plain);
    assert_eq!(wrong.stats().timings().draft_n, None);

    let mut right = with_oracle(&model, &options, &plain, |_| false);
    whole_reply(&mut right);
    right.take_stats();
    whole_reply(&mut right);
    // 81 tokens are ten steps of eight, and one more.
    assert_eq!([right.stats().verifying_steps, right.stats().accepted], [10, 70]);
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right_after_a_wrong_draft_too() {
    for family in ["qwen3_5_moe_text", "qwen3"] {
        let (model, _) = TinyModel::recorded(family);
        let folder = model.save();
        let mut greedy = Sampling::default();
        greedy.temperature = 0.0;
        greedy.presence_penalty = 1.0;
        let run = |options: &Options, sampling: &Sampling| {
            let mut engine = load(&model, options);
            let first = reply(&mut engine, &text()[..PROMPT], &mut sampler(), 20);
            let after_first = engine.take_stats();
            let prompt = [&text()[..PROMPT], &first.tokens].concat();
            let second = reply(&mut engine, &prompt, &mut Sampler::new(sampling.clone(), 0), 25);
            (second, after_first, engine.stats())
        };
        let mut options = fixed(plain_options("cpu"), 3);
        options.drafts.sources = DraftSources::Named(vec![DraftKind::Model]);
        options.drafts.file = Some(Arc::new(Checkpoint::open(folder.path()).unwrap()));
        let (drafted, when_sampling, when_greedy) = run(&options, &greedy);
        assert!(drafted == run(&plain_options("cpu"), &greedy).0, "{family}");
        assert!(when_sampling.accepted < when_sampling.drafted);
        assert_eq!([when_greedy.drafted, when_greedy.accepted], [18, 18], "{family}");
    }
}

#[test]
fn a_draft_model_with_another_vocabulary_is_refused_by_name() {
    let model = TinyModel::mixtral();
    let folder = model.save();
    let tokenizer = folder.path().join("tokenizer.json");
    std::fs::write(&tokenizer, std::fs::read_to_string(&tokenizer).unwrap().replace("<0x41>", "other")).unwrap();
    let draft_model = Checkpoint::open(folder.path()).unwrap();
    let name = draft_model.name().to_owned();
    let mut options = plain_options("cpu");
    options.drafts.sources = DraftSources::Auto;
    options.drafts.file = Some(Arc::new(draft_model));
    let refusal = try_load(&model, &plugins(), &options).err().unwrap().to_string();
    assert!(refusal.contains(&name) && refusal.contains(r#"its token 65 is "other" and not "A""#), "{refusal}");
}

#[test]
fn a_trace_has_the_drafts_and_their_verdicts_and_every_policy_replays_count_for_count() {
    let model = TinyModel::mixtral();
    let plain = whole_reply(&mut load(&model, &plain_options("cpu")));
    for kind in Registry::builtin().kinds().iter().filter(|kind| !kind.needs(Input::Future)) {
        let mut options = fixed(cached("cpu", 10, kind.name()), 3);
        options.context = Some(CONTEXT);
        options.micro_batch = Some(12);
        options.uploads = Uploads::Bytes(40_000);
        options.shadows = vec![policy(kind.name())];
        let mut engine = with_oracle(&model, &options, &plain, now_and_then);
        let file = tempfile::NamedTempFile::new().unwrap();
        engine.record(file.reopen().unwrap()).unwrap();
        whole_reply(&mut engine);

        let trace = Trace::read(file).unwrap();
        let stats = engine.stats();
        let kept: Vec<u32> = trace.rows().filter(|row| row.verdict.is_kept()).filter_map(|row| row.token).collect();
        assert_eq!(kept, engine.tokens());
        let rejected = trace.rows().filter(|row| row.phase == Phase::Decode && row.verdict == Verdict::Rejected);
        assert_eq!(rejected.count() as u64, stats.drafted - stats.accepted);

        let geometry = Geometry::new(&trace.header().shape, CacheSize::Bytes(engine.plan().cache().bytes()));
        let replayed =
            Replayer::new(&trace, Settings::default()).run_recorded(&Registry::builtin(), geometry, |_| ()).unwrap();
        let (_, shadow) = engine.shadows().next().unwrap();
        assert_eq!(replayed.by_request.len(), 1);
        for counts in [replayed.total, shadow] {
            let live = stats.decode;
            assert_eq!(
                [counts.hits, counts.misses, counts.uploads],
                [live.hits, live.misses, live.uploads],
                "{}",
                kind.name()
            );
        }
    }
}

#[test]
fn a_back_end_that_cannot_copy_a_state_runs_without_drafts_unless_they_are_named() {
    let (model, _) = TinyModel::recorded("qwen3_5_moe_text");
    let plugins = Arc::new(Controls { refuses_newer_operations: true, ..Controls::default() }).plugins();
    let mut options = plain_options("candle0");
    options.drafts.sources = DraftSources::Auto;
    let mut engine = try_load(&model, &plugins, &options).unwrap();
    assert!(engine.plan().drafts().is_none());
    assert!(engine.plan().warnings().iter().any(|warning| warning.contains("there are no drafts")));
    assert_eq!(reply(&mut engine, &text(), &mut sampler(), 5).tokens.len(), 5);

    options.drafts.sources = DraftSources::Named(vec![DraftKind::LookUp]);
    assert!(try_load(&model, &plugins, &options).err().unwrap().to_string().contains("--spec-type none"));
}

#[test]
fn misuse_is_an_error_that_spoils_nothing() {
    struct Wild;
    impl DraftSource for Wild {
        fn guess(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>, Error> {
            assert!(request.text().len() > 1, "a panic");
            Ok(Some(Guess::new(1_000_000, f32::NAN)))
        }
    }
    let model = TinyModel::mixtral();
    assert!(matches!(load(&model, &plain_options("cpu")).add_draft_source(Wild), Err(Error::Options(_))));

    let mut options = fixed(plain_options("cpu"), 3);
    let mut engine = load(&model, &options);
    engine.add_draft_source(Wild).unwrap();
    assert!(matches!(engine.decode_along(&[1, 2, 3]), Err(Error::Panicked(_))));
    engine.decode(1).unwrap();
    assert!(matches!(engine.decode_along(&[1, 2, 3]), Err(Error::UnknownToken { token: 1_000_000, .. })));
    assert_eq!(engine.tokens(), [1]);

    options.drafts.sources = DraftSources::Auto;
    let folder = model.save();
    assert!(matches!(
        Runner::load(&Checkpoint::open(folder.path()).unwrap(), &plugins(), &options),
        Err(Error::Options(_))
    ));
}
