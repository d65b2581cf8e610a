//! A decode step with drafts: ask the sources, verify, and learn.

use hotseat_cache_policies::trace::Phase;

use super::choice::{Choice, Foresight, Rules};
use super::clock::{Clock, Work};
use super::experts::{RoutingMemo, UncachedExperts};
use super::forced::ForcedAcceptance;
use super::lane::{Lane, Lap};
use super::length::Weigher;
use super::record::{RecordedSource, Timing};
use super::sources::{DraftModel, LookUp, PredictionHead};
use super::{DraftRequest, DraftSource, DraftSources};
use crate::{Options, Plugins, Result, Runner, Sequence};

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
            sources.push(RecordedSource::new(LookUp::default(), timing(0.0)).serving_several());
        }
        if planned.head.is_some() {
            let head = PredictionHead::new(options.drafts.sources == DraftSources::Auto);
            sources.push(RecordedSource::new(head, timing(plan.prices.head_guess)).serving_several());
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
        let text = sequence.tokens().to_vec();
        let work = runner.executor.begin_step(0, &[]);
        let mut request = DraftRequest { text: &text, guessed: 0, sampling: None, runner, sequence };
        for source in &mut self.sources {
            source.read_prompt(&mut request)?;
        }
        runner.executor.end_drafting(work, Phase::Prefill);
        Ok(())
    }

    /// Appends each lane's token, and has its chooser choose the next and as many more as a draft foretells.
    pub(crate) fn step(&mut self, runner: &mut Runner, lanes: &mut [Lane]) -> Result<Vec<Lap>> {
        for lane in lanes.iter() {
            runner.check_append(lane.sequence, &[lane.token])?;
        }
        let has_unfolded_tokens = |lanes: &[Lane]| lanes.iter().any(|lane| lane.sequence.has_unfolded_tokens());
        let follows_trial = has_unfolded_tokens(lanes);
        let drafting = runner.executor.begin_step(0, &[]);
        let mut laps = self.choose_drafts(runner, lanes)?;
        let rows: Vec<Vec<u32>> = laps.iter().map(|lap| lap.rows().to_vec()).collect();
        // In the order of the step's rows, which is the order in which their experts are counted.
        let mut foresight = Foresight::default();
        let foreseen: Vec<Option<u32>> = rows.iter().flatten().map(|&token| foresight.add(token, runner)).collect();
        runner.executor.end_drafting(drafting, Phase::Decode);

        let folds = has_unfolded_tokens(lanes);
        if follows_trial {
            self.steps_fold = folds;
        }
        let time_before = runner.stats().decode_time;
        let (sequences, mut choosers): (Vec<_>, Vec<_>) =
            lanes.iter_mut().map(|lane| (&mut *lane.sequence, &mut *lane.chooser)).unzip();
        let drafts = sequences.into_iter().zip(rows.iter().map(Vec::as_slice));
        runner.verify(drafts, |lane, logits| laps[lane].judge(logits, choosers[lane], self.forced.as_mut()))?;
        let seconds = (runner.stats().decode_time - time_before).as_secs_f64();

        let added = &runner.executor.uncached;
        let work = Work { drafts: foreseen.len() - 1, uncached: added.iter().sum::<u32>().into(), folds };
        self.uncached.learn(&foreseen, added);
        if self.is_timed {
            self.clock.learn(work, seconds);
        }
        let seconds_each = self.clock.seconds(work) / laps.len() as f64;
        for lap in &laps {
            for (source, asked) in self.sources.iter_mut().zip(&lap.asked) {
                source.end_step(asked, &lap.yielded, seconds_each);
            }
        }
        Ok(laps)
    }

    /// Each lane's draft is weighed against the step with all the sampled tokens and the earlier lanes' drafts.
    fn choose_drafts(&mut self, runner: &mut Runner, lanes: &mut [Lane]) -> Result<Vec<Lap>> {
        let mut foresight = Foresight::default();
        let mut weigher =
            Weigher::new(&self.clock, &self.uncached, self.steps_fold, foresight.add(lanes[0].token, runner));
        for lane in &lanes[1..] {
            weigher.add_sequence(foresight.add(lane.token, runner));
        }
        let is_alone = lanes.len() == 1;
        let mut spare_rows = runner.plan().micro_batch().saturating_sub(lanes.len());

        let mut laps = Vec::new();
        for lane in lanes {
            let mut text = [lane.sequence.tokens(), &[lane.token]].concat();
            let settled = text.len();
            let rules = Rules {
                longest: self.longest.min(lane.limits.longest).min(lane.sequence.context() - settled).min(spare_rows),
                least_confidence: self.least_confidence,
                has_fixed_length: self.has_fixed_length,
                end_tokens: lane.limits.end_tokens,
                sampling: lane.chooser.sampling(),
            };
            let mut choice = Choice::new(rules, &mut weigher, foresight);
            let mut asked = Vec::new();
            for source in &mut self.sources {
                let consulted = if is_alone || source.serves_several {
                    choice.consult(source, &mut text, runner, lane.sequence)
                } else {
                    Ok(())
                };
                asked.push(std::mem::take(&mut source.asked));
                consulted?;
                text.truncate(settled);
            }

            let draft = choice.best;
            weigher.settle(draft.outlook);
            foresight = draft.foresight;
            spare_rows -= draft.tokens.len();
            text.extend_from_slice(&draft.tokens);
            laps.push(Lap { text, drafted: draft.tokens.len(), asked, ..Lap::default() });
        }
        Ok(laps)
    }
}
