//! A decode step with a draft: ask the sources, verify, and learn.

use std::time::Instant;

use candle_core::Tensor;
use hotseat_cache_policies::trace::Phase;

use super::clock::{Clock, Work};
use super::experts::{RoutingMemo, UncachedExperts};
use super::forced::ForcedAcceptance;
use super::length::Weigher;
use super::record::RecordedSource;
use super::sources::{DraftModel, LookUp, PredictionHead};
use super::{DraftRequest, DraftSource, Guess};
use crate::poison::contain;
use crate::{Options, Plugins, Result, Runner, Sampling, Sequence};

/// Says which token follows each position of a step.
pub(crate) trait Chooser {
    /// The settings that it samples with, if it does.
    fn sampling(&self) -> Option<&Sampling>;

    /// The token after `history`, whose logits these are. If one is `forced`, it is that.
    fn choose(&mut self, logits: Tensor, history: &[u32], forced: Option<u32>) -> Result<u32>;
}

/// Where a reply is going to end.
pub(crate) struct DraftLimits<'a> {
    pub(crate) longest: usize,
    /// Nothing follows these, so they need not go through the model.
    pub(crate) end_tokens: &'a [u32],
}

/// The draft that a step is to verify.
struct Chosen {
    /// The source that it is from. Where its length is 0, this is the last that made a guess, if any did.
    source: Option<usize>,
    length: usize,
    /// For the sampled token and at least each of the draft's, the uncached experts that it is foreseen to add.
    foreseen: Vec<Option<u32>>,
}

pub(crate) struct Drafter {
    /// The cheapest first, since a good draft from one spares asking the next.
    sources: Vec<RecordedSource>,
    longest: usize,
    least_confidence: f32,
    has_fixed_length: bool,
    /// If not, the plan's prices stand, so that a run repeats.
    is_timed: bool,
    forced: Option<ForcedAcceptance>,
    clock: Clock,
    uncached: UncachedExperts,
    /// The sequence, the sampled token and any guesses.
    text: Vec<u32>,
}

impl Drafter {
    /// There is none if the runner's plan has no drafts.
    pub(crate) fn load(runner: &mut Runner, plugins: &Plugins, options: &Options) -> Result<Option<Self>> {
        let plan = runner.plan();
        if plan.longest_draft() == 0 {
            return Ok(None);
        }
        let planned = &plan.outline.drafts;
        let mut sources = Vec::new();
        if planned.looks_up {
            sources.push(RecordedSource::new(LookUp::default(), 0.0));
        }
        if planned.head.is_some() {
            sources.push(RecordedSource::new(PredictionHead::default(), plan.prices.head_guess));
        }
        if let Some(file) = options.drafts.file.as_ref().filter(|_| planned.model.is_some()) {
            sources.push(RecordedSource::new(DraftModel::load(file, plan, plugins, options)?, plan.prices.model_guess));
        }
        let drafter = Self {
            sources,
            longest: plan.longest_draft(),
            least_confidence: options.drafts.least_confidence,
            has_fixed_length: options.drafts.fixed_length,
            is_timed: !options.deterministic,
            forced: ForcedAcceptance::new(&options.drafts.forced_acceptance, runner.vocabulary()),
            clock: Clock::new(&plan.prices),
            uncached: UncachedExperts::new(plan.prices.uncached),
            text: Vec::new(),
        };
        // A forced routing has nothing to do with the tokens' ids.
        if !drafter.has_fixed_length && options.routing.is_none() {
            runner.routing_memo = Some(RoutingMemo::new(plan));
        }
        Ok(Some(drafter))
    }

    /// A program knows its texts best, so its source is asked first.
    pub(super) fn add_source(&mut self, source: impl DraftSource + 'static) {
        self.sources.insert(0, RecordedSource::new(source, 0.0));
    }

    pub(super) fn read_prompt(&mut self, runner: &mut Runner, sequence: &mut Sequence) -> Result<()> {
        self.text = sequence.tokens().to_vec();
        let work = runner.executor.begin_step(0, &[]);
        let mut request = DraftRequest { text: &self.text, guessed: 0, sampling: None, runner, sequence };
        for recorded in &mut self.sources {
            contain(|| recorded.source.read_prompt(&mut request))?;
        }
        runner.executor.end_drafting(work, Phase::Prefill);
        Ok(())
    }

    /// Appends a sampled token, and has the chooser choose the next and as many more as a draft foretells.
    pub(super) fn step(
        &mut self,
        runner: &mut Runner,
        sequence: &mut Sequence,
        token: u32,
        limits: &DraftLimits,
        chooser: &mut dyn Chooser,
    ) -> Result<()> {
        runner.check_append(sequence, &[token])?;
        let drafting = runner.executor.begin_step(0, &[]);
        let position = sequence.tokens().len();
        self.text.clear();
        self.text.extend_from_slice(sequence.tokens());
        self.text.push(token);
        let longest = self.longest.min(limits.longest).min(sequence.context() - self.text.len());
        let chosen = self.choose_draft(runner, sequence, &DraftLimits { longest, ..*limits }, chooser.sampling())?;
        let guesses: &[Guess] = chosen.source.map_or(&[], |source| &self.sources[source].guesses);
        self.text.extend(guesses[..chosen.length].iter().map(|guess| guess.token));
        runner.executor.end_drafting(drafting, Phase::Decode);

        let folds = sequence.has_unfolded_tokens();
        let time_before = runner.stats().decode_time;
        let mut yielded = Vec::new();
        runner.verify(sequence, &self.text[position..], |logits| {
            let guessed = yielded.len();
            let guess = guesses.get(guessed).map(|guess| guess.token);
            let forced = self.forced.as_mut().and_then(|forced| forced.next_token(guessed, guess));
            let token = chooser.choose(logits, &self.text[..=position + guessed], forced)?;
            yielded.push(token);
            Ok(guessed < chosen.length && guess == Some(token))
        })?;
        let seconds = (runner.stats().decode_time - time_before).as_secs_f64();

        let added = &runner.executor.uncached;
        let work = Work { drafts: chosen.length, uncached: added.iter().sum::<u32>().into(), folds };
        self.uncached.learn(&chosen.foreseen, added);
        if self.is_timed {
            self.clock.learn(work, seconds);
        }
        for source in &mut self.sources {
            source.end_step(&yielded, self.clock.seconds(work));
        }
        Ok(())
    }

    /// Asks each source for as long as that is expected to pay. The text is left as it was.
    fn choose_draft(
        &mut self,
        runner: &mut Runner,
        sequence: &mut Sequence,
        limits: &DraftLimits,
        sampling: Option<&Sampling>,
    ) -> Result<Chosen> {
        let settled = self.text.len();
        let mut experts_of_token = Vec::new();
        let of_token = foresee(runner, self.text[settled - 1], &mut experts_of_token);
        let mut weigher = Weigher::new(&self.clock, &self.uncached, sequence.is_recurrent(), of_token);
        let mut best = weigher.plain;
        let mut chosen = Chosen { source: None, length: 0, foreseen: vec![of_token] };

        for (index, recorded) in self.sources.iter_mut().enumerate() {
            recorded.guesses.clear();
            if self.has_fixed_length && chosen.length > 0 {
                continue;
            }
            let mut draft = weigher.plain;
            let mut experts = experts_of_token.clone();
            let mut foreseen = vec![of_token];
            while draft.length() < limits.longest {
                let prospect = recorded.prospect(weigher.plain_seconds());
                let is_asked = self.has_fixed_length
                    || recorded.is_due()
                    || weigher.is_worth_extending(draft, prospect, limits.longest, best);
                if !is_asked {
                    break;
                }
                let mut request =
                    DraftRequest { text: &self.text, guessed: draft.length(), sampling, runner, sequence };
                let guess = ask(recorded, &mut request, self.is_timed)?;
                weigher.seconds_spent += recorded.guess_seconds();
                let is_usable = |guess: &Guess| {
                    guess.confidence >= self.least_confidence && !limits.end_tokens.contains(&guess.token)
                };
                let Some(guess) = guess.filter(is_usable) else { break };

                recorded.guesses.push(guess);
                self.text.push(guess.token);
                let of_guess = foresee(runner, guess.token, &mut experts);
                foreseen.push(of_guess);
                draft = weigher.with_guess(draft, recorded.acceptance.of_guess(guess.confidence), of_guess);
                if self.has_fixed_length || weigher.is_better(draft, best) {
                    best = draft;
                    chosen = Chosen { source: Some(index), length: draft.length(), foreseen: foreseen.clone() };
                } else if chosen.length == 0 {
                    chosen.source = Some(index);
                }
            }
            self.text.truncate(settled);
        }
        Ok(chosen)
    }
}

/// A source may be a program's own, so neither its panic nor a wild guess goes any further.
fn ask(recorded: &mut RecordedSource, request: &mut DraftRequest, is_timed: bool) -> Result<Option<Guess>> {
    let start = Instant::now();
    let guess = contain(|| recorded.source.guess(request))?;
    recorded.note_guess(is_timed.then(|| start.elapsed().as_secs_f64()));
    let Some(Guess { token, confidence }) = guess else { return Ok(None) };
    request.runner.check_tokens(&[token])?;
    let confidence = if confidence.is_nan() { 0.0 } else { confidence.clamp(0.0, 1.0) };
    Ok(Some(Guess { token, confidence }))
}

fn foresee(runner: &Runner, token: u32, chosen: &mut Vec<bool>) -> Option<u32> {
    runner.routing_memo.as_ref()?.foresee(token, &runner.executor.offload.vram, chosen)
}
