//! Several requests at once, against each on an engine of its own.

mod memory;
mod reuse;
mod scores;

use std::collections::HashMap;

use hotseat_runner::reply::Stop;
use hotseat_runner::{CacheRam, DraftSources, Interrupt, Progress, Request, RequestId, Scheduler, Stats};
use hotseat_test_models::RECORDED;

use crate::*;

const CONTEXT: usize = 1024;
const RECURRENT: &str = "qwen3_5_moe_text";
/// With its sliding windows as rings.
const WINDOWED: &str = "gpt_oss";

/// Some tokens of one of many texts.
fn words(text: usize, len: usize) -> Vec<u32> {
    (0..len).map(|at| ((at * at * 7 + 3 + 101 * text + at * text) % (VOCABULARY - 1)) as u32).collect()
}

fn serving(device: &str, micro_batch: usize, parallel: usize) -> Options {
    let mut options = options(device, micro_batch);
    options.context = Some(CONTEXT);
    options.parallel = parallel;
    options.cache_ram = CacheRam::Bytes(64 << 20);
    options.swa_full = false;
    options
}

fn request(prompt: &[u32], tokens: usize) -> Request {
    let mut request = Request::new(prompt.to_vec(), Sampler::new(Sampling::default(), 3));
    request.most_tokens = Some(tokens);
    request
}

/// All that a request has heard.
#[derive(Default)]
struct Heard {
    reused: Option<usize>,
    tokens: Vec<u32>,
    logits: Logits,
    scores: Vec<scores::Score>,
    stop: Option<Stop>,
    error: Option<Error>,
    stats: Stats,
}

/// A scheduler, and what its requests have heard.
struct Desk {
    scheduler: Scheduler,
    heard: HashMap<RequestId, Heard>,
}

impl Desk {
    fn new(engine: Engine) -> Self {
        Self { scheduler: Scheduler::new(engine), heard: HashMap::new() }
    }

    fn add(&mut self, request: Request) -> RequestId {
        let id = self.scheduler.add(request).unwrap();
        self.heard.insert(id, Heard::default());
        id
    }

    fn step(&mut self) {
        for (id, progress) in self.scheduler.step(&Interrupt::default()) {
            let heard = self.heard.get_mut(&id).unwrap();
            match progress {
                Progress::Started { reused, .. } => assert_eq!(heard.reused.replace(reused), None),
                Progress::Token { token, logits, .. } => {
                    heard.tokens.push(token);
                    heard.logits.push(logits.to_vec1().unwrap());
                }
                Progress::Scored { position, token, logprob, likeliest, .. } => {
                    heard.scores.push(scores::Score { position, token, logprob, likeliest });
                }
                Progress::Stopped(stop) => heard.stop = Some(stop),
                Progress::Failed(error) => heard.error = Some(error),
                other => panic!("{other:?}"),
            }
            if heard.stop.is_some() || heard.error.is_some() {
                heard.stats = self.scheduler.finish(id).unwrap();
            }
        }
    }

    fn step_until(&mut self, holds: impl Fn(&Self) -> bool) {
        for _ in 0..10_000 {
            if holds(self) {
                return;
            }
            self.step();
        }
        panic!("it never happened");
    }

    /// Steps until no request is left, and gives up what one has heard.
    fn outcome(&mut self, id: RequestId) -> Heard {
        self.step_until(|desk| desk.scheduler.is_idle());
        self.heard.remove(&id).unwrap()
    }

    fn answer(&mut self, request: Request) -> Heard {
        let id = self.add(request);
        self.outcome(id)
    }
}

/// The logits from which a reply's tokens were chosen, as a plain engine computes them for that text.
fn reference(engine: &mut Engine, prompt: &[u32], reply: &[u32]) -> Logits {
    engine.truncate(0);
    score(engine, &[prompt, &reply[..reply.len() - 1]].concat()).split_off(prompt.len() - 1)
}

fn plain_engine(model: &TinyModel) -> Engine {
    let mut options = options("cpu", 64);
    options.context = Some(CONTEXT);
    load(model, &options)
}

#[test]
fn on_the_cpu_no_bit_of_a_reply_depends_on_the_others() {
    // Beyond 256 tokens, few rows attend in another order than many.
    let prompts = [words(0, 20), words(1, 530), words(2, 75), words(3, 300)];
    let fresh = |prompt: &Vec<u32>| {
        let mut request = request(prompt, 12);
        request.reuses_prompt = false;
        request.boundaries.likely = vec![prompt.len() - 9];
        request
    };
    let families = RECORDED.map(|family| (family, 256));
    for (family, micro_batch) in families.into_iter().chain([(RECURRENT, 24), (WINDOWED, 24)]) {
        let mut desk = Desk::new(load(&TinyModel::recorded(family).0, &serving("cpu", micro_batch, 4)));
        let alone = prompts.each_ref().map(|prompt| desk.answer(fresh(prompt)));
        let together = prompts.each_ref().map(|prompt| {
            desk.step();
            desk.add(fresh(prompt))
        });
        for (id, alone) in together.into_iter().zip(alone) {
            assert!(desk.outcome(id).logits == alone.logits, "{family} in steps of {micro_batch}");
        }
    }
}

#[test]
fn requests_share_their_steps_on_every_device() {
    for family in [WINDOWED, RECURRENT] {
        let (model, _) = TinyModel::recorded(family);
        let mut plain = plain_engine(&model);
        for device in gpus().into_iter().chain(["cpu".into()]) {
            let mut options = cached(&device, 12, "lru");
            options.micro_batch = Some(64);
            options.context = Some(CONTEXT);
            options.parallel = 3;
            let mut desk = Desk::new(load(&model, &options));
            let prompts = [0, 1, 2].map(|text| words(text, 5 + text));
            let ids = prompts.each_ref().map(|prompt| desk.add(request(prompt, 6)));
            desk.step_until(|desk| desk.heard[&ids[0]].tokens.len() == 2);
            for (id, prompt) in ids.into_iter().zip(&prompts) {
                let heard = desk.outcome(id);
                assert_close(&heard.logits, &reference(&mut plain, prompt, &heard.tokens), (family, &device));
                let timings = heard.stats.timings();
                assert_eq!((timings.prompt_n, timings.predicted_n), (prompt.len() as u64, 6));
            }
            let totals = desk.scheduler.engine().stats().decode;
            let shape = desk.scheduler.engine().plan().cache().shape().clone();
            assert_eq!(totals.tokens, 15);
            assert!(
                totals.accesses < 15 * (shape.cached_layers().count() * shape.top_k) as u64,
                "{family} on {device}"
            );
        }
    }
}

#[test]
fn a_reply_goes_on_between_the_pieces_of_a_long_prompt() {
    let mut desk = Desk::new(load(&TinyModel::mixtral(), &serving("cpu", 128, 2)));
    let reply = desk.add(request(&words(0, 4), 900));
    desk.step();
    let long = desk.add(request(&words(1, 1000), 1));
    let mut read = desk.scheduler.engine().stats().prefill.tokens;
    let mut replied = 0;
    while desk.heard[&long].stop.is_none() {
        desk.step();
        let now_read = desk.scheduler.engine().stats().prefill.tokens;
        if now_read > read && desk.heard[&reply].stop.is_none() {
            let now_replied = desk.heard[&reply].tokens.len();
            assert!(now_replied > replied && now_read - read <= 128);
            replied = now_replied;
        }
        read = now_read;
    }
    assert!(replied >= 1000 / 128);
}

#[test]
fn a_reply_stops_at_its_limit_or_the_context_s_and_more_requests_than_places_wait() {
    let mut options = serving("cpu", 2, 3);
    options.context = Some(45);
    let mut desk = Desk::new(load(&TinyModel::mixtral(), &options));
    let too_long = desk.scheduler.add(request(&words(0, 46), 1));
    assert!(matches!(too_long, Err(Error::ContextFull { needed: 46, context: 45, .. })));

    let ids = [0, 3, 100, 6].map(|tokens| desk.add(request(&text(), tokens)));
    desk.step();
    assert_eq!(desk.scheduler.waiting(), 1);
    let ends = ids.map(|id| desk.outcome(id)).map(|heard| (heard.tokens.len(), heard.stop.unwrap()));
    assert_eq!(ends, [(0, Stop::Limit), (3, Stop::Limit), (6, Stop::ContextFull), (6, Stop::Limit)]);
    assert_eq!(desk.scheduler.into_engine().prefill(&words(0, 45)).unwrap().dims(), [VOCABULARY]);
}

#[test]
fn one_request_s_failure_or_departure_leaves_the_others_alone() {
    const SPOILT: usize = VOCABULARY - 1;
    for mut model in [TinyModel::mixtral(), TinyModel::recorded(RECURRENT).0] {
        // Any step that has this token fails as a whole.
        let embeddings = model.tensors.get_mut("model.embed_tokens.weight").unwrap();
        let mut rows: Logits = embeddings.to_vec2().unwrap();
        rows[SPOILT].fill(f32::NAN);
        *embeddings = candle_core::Tensor::new(rows, &candle_core::Device::Cpu).unwrap();
        let with = |prompt: &[u32], change: fn(&mut Sampling)| {
            let mut sampling = Sampling::default();
            change(&mut sampling);
            let mut request = request(prompt, 10);
            request.sampler = Sampler::new(sampling, 3);
            request
        };
        let innocent = || with(&words(0, 30), |sampling| sampling.banned = vec![SPOILT as u32]);

        let mut desk = Desk::new(load(&model, &serving("cpu", 256, 5)));
        let want = desk.answer(innocent());
        let bystander = desk.add(innocent());
        let in_prompt = desk.add(request(&[1, SPOILT as u32, 2], 10));
        let in_reply = desk.add(with(&words(1, 9), |sampling| sampling.bias = vec![(SPOILT as u32, 1e3)]));
        let in_sampler = desk.add(with(&words(2, 9), |sampling| sampling.banned = (0..=SPOILT as u32).collect()));
        let leaving = desk.add(with(&words(3, 9), |sampling| sampling.banned = vec![SPOILT as u32]));
        desk.step_until(|desk| desk.heard[&leaving].tokens.len() == 3);
        assert_eq!(desk.scheduler.finish(leaving).unwrap().timings().predicted_n, 3);

        let heard = desk.outcome(bystander);
        assert_eq!((&heard.tokens, heard.stop), (&want.tokens, Some(Stop::Limit)));
        assert!(matches!(desk.outcome(in_prompt).error, Some(Error::NotFinite)));
        assert!(matches!(desk.outcome(in_reply).error, Some(Error::NotFinite)));
        assert!(matches!(desk.outcome(in_sampler).error, Some(Error::Options(_))));
    }
}

#[test]
fn a_lone_reply_has_drafts_and_can_be_copied_between_two_of_them() {
    let (model, _) = TinyModel::recorded_with_head("qwen3_5_moe_text");
    let mut plain = plain_engine(&model);
    let mut options = serving("cpu", 64, 2);
    options.drafts.sources = DraftSources::Named(vec![hotseat_runner::DraftKind::PredictionHead]);
    options.drafts.fixed_length = true;
    options.drafts.forced_acceptance = vec![0.7];
    let mut desk = Desk::new(load(&model, &options));

    let prompt = words(0, 90);
    let first = desk.add(request(&prompt, 60));
    desk.step_until(|desk| desk.heard[&first].tokens.len() == 20);
    // A second request extends the first's text as far as it has come by then, and outlasts it.
    desk.step_until(|desk| {
        let stats = desk.scheduler.engine().stats();
        stats.decode.tokens == stats.verifying_steps + stats.accepted
    });
    let longer = [&prompt[..], &desk.heard[&first].tokens, &[5, 6]].concat();
    let second = desk.add(request(&longer, 80));

    for (id, prompt) in [(first, &prompt), (second, &longer)] {
        let heard = desk.outcome(id);
        assert!(heard.stats.accepted > 0);
        assert_eq!(heard.reused, Some(if id == first { 0 } else { longer.len() - 3 }));
        assert_close(&heard.logits, &reference(&mut plain, prompt, &heard.tokens), id);
    }
}

#[test]
fn several_drafts_share_a_step_and_change_no_bit() {
    let recurrent = ["qwen3_5_moe_text", "qwen4_exp_text", "glm5_next"];
    let models = recurrent.into_iter().chain([WINDOWED]).map(|family| (family, TinyModel::recorded(family).0));
    for (family, model) in models {
        // With so few tokens to choose from, look-up is often right and often wrong.
        let requests = || {
            let mut sampling = Sampling::default();
            sampling.bias = vec![(1, 30.0), (2, 29.0)];
            [0, 1, 2].map(|text| {
                let mut request = request(&words(text, 12), 40);
                request.sampler = Sampler::new(sampling.clone(), text as u64);
                request
            })
        };
        let mut plain = Desk::new(load(&model, &serving("cpu", 32, 1)));
        let want = requests().map(|request| plain.answer(request));

        for device in gpus().into_iter().chain(["cpu".into()]) {
            let mut options = serving(&device, 32, 3);
            options.drafts.sources = DraftSources::Named(vec![hotseat_runner::DraftKind::LookUp]);
            options.drafts.fixed_length = true;
            options.drafts.longest = Some(5);
            let mut desk = Desk::new(load(&model, &options));
            let ids = requests().map(|request| desk.add(request));
            let heard = ids.map(|id| desk.outcome(id));
            for (heard, want) in heard.iter().zip(&want) {
                assert!(device != "cpu" || heard.logits == want.logits, "{family}");
                assert_close(&heard.logits, &want.logits, (family, &device));
            }
            let totals = desk.scheduler.engine().stats();
            let sum = |count: fn(&Stats) -> u64| heard.iter().map(|heard| count(&heard.stats)).sum::<u64>();
            assert!(0 < totals.accepted && totals.accepted < totals.drafted, "{family} on {device}");
            assert_eq!(totals.accepted, sum(|stats| stats.accepted));
            assert!(totals.verifying_steps < sum(|stats| stats.verifying_steps));
        }
    }
}

#[test]
fn short_prompts_that_keep_coming_do_not_starve_a_long_one() {
    let mut desk = Desk::new(load(&TinyModel::mixtral(), &serving("cpu", 32, 2)));
    let long = desk.add(request(&words(0, 320), 1));
    // Ten steps of its own, and three of the others' before each.
    for short in 1..=40 {
        if desk.scheduler.waiting() <= 1 {
            desk.add(request(&words(short, 30), 1));
        }
        desk.step();
    }
    assert_eq!(desk.heard[&long].stop, Some(Stop::Limit));
}
