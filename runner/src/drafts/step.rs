//! A decode step with a draft: ask the sources, verify, and learn.

use candle_core::Tensor;
use hotseat_cache_policies::trace::Phase;

use super::choice::{Choice, Draft, Foresight, Rules};
use super::clock::{Clock, Work};
use super::experts::{RoutingMemo, UncachedExperts};
use super::forced::ForcedAcceptance;
use super::length::Weigher;
use super::record::{RecordedSource, Timing};
use super::sources::{DraftModel, LookUp, PredictionHead};
use super::{DraftRequest, DraftSource, DraftSources};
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
    pub(crate) end_tokens: &'a [u32],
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
    /// Whether folding a trial's tokens is left to the next step. A prediction head's guess may see to it instead.
    steps_fold: bool,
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
        let is_timed = !options.deterministic;
        let timing = |planned_seconds| Timing { planned_seconds, is_timed };
        let planned = &plan.outline.drafts;
        let mut sources = Vec::new();
        if planned.looks_up {
            sources.push(RecordedSource::new(LookUp::default(), timing(0.0)));
        }
        if planned.head.is_some() {
            let head = PredictionHead::new(options.drafts.sources == DraftSources::Auto);
            sources.push(RecordedSource::new(head, timing(plan.prices.head_guess)));
        }
        if let Some(file) = options.drafts.file.as_ref().filter(|_| planned.model.is_some()) {
            let model = DraftModel::load(file, plan, plugins, options)?;
            sources.push(RecordedSource::new(model, timing(plan.prices.model_guess)));
        }
        let drafter = Self {
            sources,
            longest: plan.longest_draft(),
            least_confidence: options.drafts.least_confidence,
            has_fixed_length: options.drafts.fixed_length,
            is_timed,
            forced: ForcedAcceptance::new(&options.drafts.forced_acceptance, runner.vocabulary()),
            clock: if is_timed { Clock::new(&plan.prices) } else { Clock::stopped(&plan.prices) },
            uncached: UncachedExperts::new(plan.prices.uncached),
            steps_fold: false,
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
        let timing = Timing { planned_seconds: 0.0, is_timed: self.is_timed };
        self.sources.insert(0, RecordedSource::new(source, timing));
    }

    pub(crate) fn read_prompt(&mut self, runner: &mut Runner, sequence: &mut Sequence) -> Result<()> {
        self.text = sequence.tokens().to_vec();
        let work = runner.executor.begin_step(0, &[]);
        let mut request = DraftRequest { text: &self.text, guessed: 0, sampling: None, runner, sequence };
        for source in &mut self.sources {
            source.read_prompt(&mut request)?;
        }
        runner.executor.end_drafting(work, Phase::Prefill);
        Ok(())
    }

    /// Appends a sampled token, and has the chooser choose the next and as many more as a draft foretells.
    pub(crate) fn step(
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
        let follows_trial = sequence.has_unfolded_tokens();
        self.text.clear();
        self.text.extend_from_slice(sequence.tokens());
        self.text.push(token);
        let draft = self.choose_draft(runner, sequence, limits, chooser.sampling())?;
        self.text.extend_from_slice(&draft.tokens);
        runner.executor.end_drafting(drafting, Phase::Decode);

        let folds = sequence.has_unfolded_tokens();
        if follows_trial {
            self.steps_fold = folds;
        }
        let time_before = runner.stats().decode_time;
        let mut yielded = Vec::new();
        runner.verify(sequence, &self.text[position..], |logits| {
            let forced =
                self.forced.as_mut().and_then(|forced| forced.next_token(&yielded, &self.sources, &draft.tokens));
            let token = chooser.choose(logits, &self.text[..=position + yielded.len()], forced)?;
            let is_drafted = draft.tokens.get(yielded.len()) == Some(&token);
            yielded.push(token);
            Ok(is_drafted)
        })?;
        let seconds = (runner.stats().decode_time - time_before).as_secs_f64();

        let added = &runner.executor.uncached;
        let work = Work { drafts: draft.tokens.len(), uncached: added.iter().sum::<u32>().into(), folds };
        self.uncached.learn(&draft.foreseen, added);
        if self.is_timed {
            self.clock.learn(work, seconds);
        }
        for source in &mut self.sources {
            source.end_step(&yielded, self.clock.seconds(work));
        }
        Ok(())
    }

    /// The text ends with the sampled token, and is left so.
    fn choose_draft(
        &mut self,
        runner: &mut Runner,
        sequence: &mut Sequence,
        limits: &DraftLimits,
        sampling: Option<&Sampling>,
    ) -> Result<Draft> {
        let settled = self.text.len();
        let rules = Rules {
            longest: self.longest.min(limits.longest).min(sequence.context() - settled),
            least_confidence: self.least_confidence,
            has_fixed_length: self.has_fixed_length,
            end_tokens: limits.end_tokens,
            sampling,
        };
        let mut foresight = Foresight::default();
        let foreseen = foresight.add(self.text[settled - 1], runner);
        let weigher = Weigher::new(&self.clock, &self.uncached, self.steps_fold, foreseen);
        let mut choice = Choice::new(rules, weigher, foresight);
        for source in &mut self.sources {
            choice.consult(source, &mut self.text, runner, sequence)?;
            self.text.truncate(settled);
        }
        Ok(choice.best)
    }
}
