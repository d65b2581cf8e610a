//! Replies that are kept to a form, through the sampler.

mod chats;
mod grammars;
mod schemas;

use hotseat_checkpoint::Tokenizer;
use hotseat_runner::candle_core::{Device, Tensor};
use hotseat_runner::constraint::{Constraint, Form, Vocabulary};
use hotseat_runner::{DraftRequest, DraftSource, Guess};
use serde_json::{Value, json};

use crate::*;

const END: u32 = VOCABULARY as u32 - 1;
/// Rows of the embedding beyond the tokenizer's last id.
const PADDING: usize = 40;

/// A tokenizer of single bytes, an end token and some more tokens, which stands in for a model.
struct Speaker {
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
}

impl Speaker {
    fn new() -> Self {
        Self::with_tokens(&[], false)
    }

    fn with_tokens(tokens: &[&str], are_special: bool) -> Self {
        let folder = TinyModel::mixtral().save();
        let path = folder.path().join("tokenizer.json");
        let mut file: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let added = file["added_tokens"].as_array_mut().unwrap();
        for (id, token) in (VOCABULARY..).zip(tokens) {
            let mut entry = added[0].clone();
            entry["id"] = id.into();
            entry["content"] = (*token).into();
            entry["special"] = are_special.into();
            added.push(entry);
        }
        std::fs::write(path, file.to_string()).unwrap();
        let tokenizer = Checkpoint::open(folder.path()).unwrap().tokenizer().unwrap();
        Self { vocabulary: Vocabulary::new(&tokenizer).unwrap(), tokenizer }
    }

    fn constraint(&self, form: &Form) -> Constraint {
        Constraint::new(&self.vocabulary, form).unwrap()
    }

    /// Logits that are 0, except for these tokens.
    fn logits(&self, preferred: &[(u32, f32)]) -> Tensor {
        let mut logits = vec![0.0; self.tokenizer.id_count() + PADDING];
        for &(token, logit) in preferred {
            logits[token as usize] = logit;
        }
        Tensor::new(logits, &Device::Cpu).unwrap()
    }

    /// Whether a model that wants to write `text` and then stop gets to.
    fn may_write(&self, constraint: &Constraint, text: &str) -> bool {
        let mut greedy = Sampling::default();
        greedy.temperature = 0.0;
        let mut sampler = constrained(greedy, 0, constraint);
        let mut wanted = self.tokenizer.encode(text).unwrap().into_iter().chain([END]);
        wanted.all(|token| sampler.sample(&self.logits(&[(token, 1.0)]), &[]).unwrap() == token)
    }

    #[track_caller]
    fn assert_allows(&self, constraint: &Constraint, allowed: &[&str], refused: &[&str]) {
        for text in allowed {
            assert!(self.may_write(constraint, text), "{text:?} is refused");
        }
        for text in refused {
            assert!(!self.may_write(constraint, text), "{text:?} is allowed");
        }
    }

    /// The tokens of a model that writes at random, up to its end token. It has a liking for closing what it has opened.
    fn babble(&self, constraint: &Constraint, seed: u64) -> Vec<u32> {
        let closers = b"\"]}".map(u32::from).into_iter().chain(END..self.tokenizer.id_count() as u32);
        let logits = self.logits(&closers.map(|token| (token, 2.5)).collect::<Vec<_>>());
        let mut sampler = constrained(unfiltered(), seed, constraint);
        let mut tokens = Vec::new();
        while !tokens.last().is_some_and(|last| self.tokenizer.end_tokens().contains(last)) {
            assert!(tokens.len() < 5000, "it runs on: {}", self.text(&tokens));
            tokens.push(sampler.sample(&logits, &[]).unwrap());
        }
        tokens
    }

    fn text(&self, tokens: &[u32]) -> String {
        String::from_utf8(tokens.iter().flat_map(|&token| self.tokenizer.bytes(token)).collect()).unwrap()
    }
}

fn unfiltered() -> Sampling {
    let mut sampling = Sampling::default();
    sampling.temperature = 1.0;
    sampling.top_k = 0;
    sampling.top_p = 1.0;
    sampling.min_p = 0.0;
    sampling
}

fn constrained(sampling: Sampling, seed: u64, constraint: &Constraint) -> Sampler {
    let mut sampler = Sampler::new(sampling, seed);
    sampler.constrain(constraint.clone());
    sampler
}

fn gbnf(source: &str) -> Form {
    Form::gbnf(source).unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
    match result {
        Err(Error::Constraint(message)) => assert!(message.contains(cause), "{cause}: {message}"),
        other => panic!("{cause}: {:.300}", format!("{other:?}")),
    }
}

/// The same language as one terminal, and with recursion, for which the sampler checks the likeliest tokens one by one.
const LETTERS: [&str; 2] = ["root ::= [a-z]+", "root ::= [a-z] root?"];

#[test]
fn a_sampler_can_still_be_sent_and_shared() {
    fn require<T: Send + Sync + Clone + std::fmt::Debug>() {}
    require::<Sampler>();
    require::<Form>();
}

#[test]
fn the_filters_choose_among_the_allowed_tokens() {
    let speaker = Speaker::new();
    let padding = VOCABULARY as u32 + 3;
    let logits =
        speaker.logits(&[(padding, 40.0), (b'1'.into(), 30.0), (END, 30.0), (b'x'.into(), 2.0), (b'y'.into(), 2.0)]);
    for grammar in LETTERS {
        let mut sampling = Sampling::default();
        sampling.top_k = 2;
        sampling.bias = vec![(b'2'.into(), f32::INFINITY)];
        let constraint = speaker.constraint(&gbnf(grammar));
        let first = |seed| constrained(sampling.clone(), seed, &constraint).sample(&logits, &[]).unwrap();
        let drawn: std::collections::BTreeSet<u32> = (0..40).map(first).collect();
        assert_eq!(Vec::from_iter(drawn), b"xy".map(u32::from), "{grammar}");
    }
}

#[test]
fn a_ban_on_the_end_holds_until_nothing_else_can_follow() {
    let speaker = Speaker::with_tokens(&["<|im_end|>"], true);
    let other_end = END + 1;
    let logits = speaker.logits(&[(other_end, 9.0)]);
    for grammar in [r#"root ::= "a" "b"?"#, r#"root ::= "a" "b"? | "\x7f" root"#] {
        let constraint = speaker.constraint(&gbnf(grammar));
        let reply = |banned: &[u32]| {
            let mut sampling = Sampling::default();
            sampling.temperature = 0.0;
            sampling.banned = banned.to_vec();
            let mut sampler = constrained(sampling, 0, &constraint);
            (0..4).map(|_| sampler.sample(&logits, &[])).collect::<Result<Vec<_>, _>>()
        };
        assert_eq!(reply(&[]).unwrap(), [b'a'.into(), other_end, other_end, other_end]);
        assert_eq!(reply(&[END, other_end]).unwrap(), [b'a'.into(), b'b'.into(), END, END]);
        assert!(reply(&[b'a'.into(), 0x7f]).unwrap_err().to_string().contains("banned"));
    }
}

#[test]
fn a_special_token_is_no_text_and_any_other_added_token_is() {
    let form = gbnf("root ::= .*");
    for is_special in [false, true] {
        let speaker = Speaker::with_tokens(&["<think>"], is_special);
        assert_eq!(speaker.may_write(&speaker.constraint(&form), "a<think>é"), !is_special);
    }
}

/// Knows a text, and is wrong at every fifth position.
struct Oracle(Vec<u32>);

impl DraftSource for Oracle {
    fn guess(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>, Error> {
        let position = request.text().len();
        let error = u32::from(position.is_multiple_of(5));
        Ok(self.0.get(position).map(|token| Guess::new((token + error) % VOCABULARY as u32, 0.9)))
    }
}

fn with_drafts(text: Vec<u32>) -> Engine {
    let mut options = options("cpu", 12);
    options.drafts.longest = Some(6);
    options.drafts.fixed_length = true;
    let mut engine = load(&TinyModel::mixtral(), &options);
    engine.add_draft_source(Oracle(text)).unwrap();
    engine
}

#[test]
fn drafts_change_nothing_wherever_the_caller_stops() {
    const LENGTH: usize = 70;
    let speaker = Speaker::new();
    let prompt = &text()[..9];
    let digits = json!({"type": "array", "items": {"type": "integer", "maximum": 99, "minimum": 0}, "minItems": 9, "maxItems": 9});
    for form in [Form::json_schema(&digits).unwrap(), gbnf(r#"root ::= "(" [a-z]{20} root? ")""#)] {
        let sampler = || constrained(Sampling::default(), 5, &speaker.constraint(&form));
        let mut plain_engine = load(&TinyModel::mixtral(), &options("cpu", 12));
        let plain: Vec<u32> =
            plain_engine.generate(prompt, &mut sampler()).unwrap().take(LENGTH).map(Result::unwrap).collect();

        // A generation that is dropped leaves the sampler with tokens that were sampled ahead, and never handed out.
        for at_a_time in [LENGTH, 2, 7] {
            let mut text = prompt.to_vec();
            let mut engine = with_drafts([prompt, &plain].concat());
            let mut sampler = sampler();
            while text.len() < prompt.len() + LENGTH {
                let generation = engine.generate(&text.clone(), &mut sampler).unwrap();
                text.extend(generation.take(at_a_time).map(Result::unwrap));
            }
            assert_eq!(text[prompt.len()..], plain, "{at_a_time} at a time");
            assert!(engine.stats().accepted > 10);
        }
    }
}

#[test]
fn a_failure_within_a_draft_loses_no_token_and_leaves_the_engine_sound() {
    let speaker = Speaker::new();
    let prompt = &text()[..6];
    let dead_end = gbnf("root ::= \"abc\" stuck | \"x\"\nstuck ::= stuck");
    let mut sampling = Sampling::default();
    sampling.banned = vec![b'x'.into()];
    let mut sampler = constrained(sampling, 0, &speaker.constraint(&dead_end));
    let mut engine = with_drafts([prompt, &b"abcd".map(u32::from)].concat());
    let mut tokens: Vec<_> = engine.generate(prompt, &mut sampler).unwrap().take(9).collect();
    assert_refused(tokens.pop().unwrap(), "cannot be kept to");
    assert_eq!(speaker.text(&tokens.into_iter().map(Result::unwrap).collect::<Vec<_>>()), "abc");

    let reply = |engine: &mut Engine| -> Vec<u32> {
        engine
            .generate(&text(), &mut Sampler::new(Sampling::default(), 1))
            .unwrap()
            .take(8)
            .map(Result::unwrap)
            .collect()
    };
    assert_eq!(reply(&mut engine), reply(&mut load(&TinyModel::mixtral(), &options("cpu", 12))));
}
