//! One step: schedule its segments, run the model, and post-process.

use std::ops::Range;
use std::time::Instant;

use candle_core::{DType, Tensor};
use hotseat_cache_policies::trace::{Control, Phase, Verdict};

use super::Runner;
use super::schedule::{Schedule, SegmentShape};
use crate::executor::OpenStep;
use crate::groups::groups;
use crate::network::{Batch, Span};
use crate::poison::contain;
use crate::{Error, Result, Segment, Sequence};

/// A step that has been checked and laid out.
pub(super) struct Scheduled {
    pub(super) schedule: Schedule,
    /// The token of each row.
    tokens: Vec<u32>,
    /// What policies and traces are told that it is. A forced routing brings its own ids, or none.
    ids: Vec<Option<u32>>,
}

/// Takes the index of a segment, and the next few rows of its logits as `[rows, vocabulary]`.
pub(crate) type Deliver<'a, E> = &'a mut dyn FnMut(usize, Tensor) -> Result<(), E>;

impl Runner {
    /// Appends each segment's tokens to its sequence, in one pass through the model. Returns each segment's wanted
    /// logits as `[rows, vocabulary]`, in the order of the segments.
    ///
    /// On the CPU alone, each weight is read once, and a decoded token's logits are the same, bit for bit, whatever else
    /// is in the step. A GPU takes the decoded tokens apart from the prompts, in groups of at most eight, and their
    /// logits are the same within rounding.
    ///
    /// A step has at most [`Plan::micro_batch`](crate::Plan::micro_batch) tokens in all. For the expert cache, all of
    /// its decoded tokens are one event in each layer.
    ///
    /// If the model fails, no sequence has grown. If it had begun to run, a recurrent sequence must be
    /// [truncated](crate::Sequence::truncate) before it goes on, unless it has a snapshot of its whole length.
    pub fn step<'a>(&mut self, segments: impl IntoIterator<Item = Segment<'a>>) -> Result<Vec<Tensor>> {
        let mut segments: Vec<Segment> = segments.into_iter().collect();
        let mut pieces: Vec<Vec<Tensor>> = vec![Vec::new(); segments.len()];
        self.step_delivering::<Error>(&mut segments, &mut |segment, logits| {
            pieces[segment].push(logits);
            Ok(())
        })?;
        let join = |pieces: &Vec<Tensor>| match pieces.as_slice() {
            [] => Tensor::zeros((0, self.vocabulary()), DType::F32, &candle_core::Device::Cpu),
            pieces => Tensor::cat(pieces, 0),
        };
        Ok(pieces.iter().map(join).collect::<Result<_, _>>()?)
    }

    /// A step that hands its logits over as they come, since all of a micro-batch's may take gigabytes.
    pub(crate) fn step_delivering<E: From<Error>>(
        &mut self,
        segments: &mut [Segment],
        deliver: Deliver<E>,
    ) -> Result<(), E> {
        if segments.is_empty() {
            return Ok(());
        }
        let scheduled = self.schedule(segments)?;
        let mut open_step = self.run(&scheduled, segments)?;
        let hidden_states = self.deliver_logits(&scheduled.schedule, segments, &mut open_step, deliver)?;
        Ok(self.post_process(&scheduled, segments, &hidden_states, open_step)?)
    }

    pub(super) fn check_interrupt(&self) -> Result<()> {
        if self.interrupt.is_raised() { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// Whether anything looks at the routing of a prompt's tokens: a policy or an observer.
    pub(super) fn is_observed(&self) -> bool {
        self.plan.cache().slots() > 0 || self.plan.ram_cache().is_some() || self.observers.need_every_layer()
    }

    /// Refuses a step that cannot run, before any sequence is touched.
    pub(super) fn schedule(&mut self, segments: &[Segment]) -> Result<Scheduled> {
        let mut shapes = Vec::new();
        for segment in segments {
            self.check_append(segment.sequence, &segment.tokens)?;
            shapes.push(SegmentShape { phase: segment.phase, tokens: segment.tokens.len(), wanted: segment.wanted() });
        }
        let schedule = Schedule::new(&shapes);
        if schedule.rows().len() > self.plan.micro_batch() {
            return Err(Error::StepTooLarge { tokens: schedule.rows().len(), micro_batch: self.plan.micro_batch() });
        }
        self.check_interrupt()?;

        let mut tokens = Vec::new();
        for placed in &schedule.segments {
            tokens.extend_from_slice(&segments[placed.segment].tokens);
        }
        let mut ids: Vec<Option<u32>> = tokens.iter().copied().map(Some).collect();
        self.executor.routing.begin_step(&schedule.decoded)?;
        if let Some(forced) = &mut self.forced {
            forced.overrule(Phase::Prefill, &schedule.prompts, &mut self.executor.routing, &mut ids);
            forced.overrule(Phase::Decode, &schedule.decoded, &mut self.executor.routing, &mut ids);
        }
        Ok(Scheduled { schedule, tokens, ids })
    }

    /// Takes the rows through every layer. The live cache reacts to the decoded ones on the way.
    pub(super) fn run(
        &mut self,
        Scheduled { schedule, tokens, ids }: &Scheduled,
        segments: &mut [Segment],
    ) -> Result<OpenStep> {
        self.allocator.free_dropped(&mut self.executor.devices)?;
        let is_draft: Vec<bool> = verdicts(schedule, segments).iter().map(|verdict| verdict.is_draft()).collect();
        let requests = self.requests_of_decoded_rows(schedule, segments);
        for cache in self.executor.offload.caches() {
            cache.set_requests(&requests);
        }
        let decoded_ids = &ids[schedule.decoded.clone()];
        let open_step = self.executor.begin_step_with_drafts(schedule.prompts.len(), decoded_ids, &is_draft);
        for segment in segments.iter_mut() {
            self.ready(segment.sequence, segment.tokens.len())?;
        }

        let mut spans = Vec::new();
        let mut follows_trial = false;
        for placed in &schedule.segments {
            let Segment { sequence, trial, .. } = &segments[placed.segment];
            for rows in groups(&placed.rows, &schedule.decoded) {
                let pending = &tokens[placed.rows.start..rows.start];
                let in_trial = trial.map(|_| pending.len());
                let span = Span::new(rows, sequence.tokens(), pending, sequence.memory());
                spans.push(Span { in_trial, follows_trial, ..span });
            }
            follows_trial |= trial.is_some();
        }
        // The last layer's router must run for every row whose routing is looked at, and a prediction head reads every
        // row's result.
        let needs_all_rows = self.is_observed() || self.network.has_prediction_head();
        let batch = Batch {
            tokens,
            spans,
            decoded: schedule.decoded.clone(),
            needed_rows: if needs_all_rows { schedule.rows() } else { schedule.needed_rows() },
            is_forced: self.forced.is_some(),
            is_warm_up: false,
        };
        let outcome = self.poison.guard(|| self.network.forward(&batch, &mut self.executor));
        outcome.map_err(|error| self.explain(error, segments))?;
        Ok(open_step)
    }

    /// Names a KV cache that has overflowed as the cause of a failed step, if one has.
    fn explain(&mut self, mut error: Error, segments: &[Segment]) -> Error {
        for Segment { sequence, tokens, .. } in segments {
            let written = sequence.tokens().len() + tokens.len();
            error = sequence.memory().explain(error, written, &mut self.executor.devices);
        }
        error
    }

    /// The number that policies are told for each.
    fn requests_of_decoded_rows(&mut self, schedule: &Schedule, segments: &mut [Segment]) -> Vec<u32> {
        let mut requests = Vec::new();
        for placed in schedule.segments.iter().filter(|placed| schedule.decoded.contains(&placed.rows.start)) {
            let request = self.observers.requests.number(&mut segments[placed.segment].sequence.request);
            requests.resize(requests.len() + placed.rows.len(), request);
        }
        requests
    }

    /// Does what earlier steps have put off, and readies a sequence for this many tokens.
    pub(super) fn ready(&mut self, sequence: &mut Sequence, tokens: usize) -> Result<()> {
        self.fold(sequence)?;
        sequence.begin_step(tokens, &mut self.executor.devices)?;
        self.keep_head_near(sequence)
    }

    /// Returns every row's hidden state if there is a prediction head, and otherwise nothing.
    fn deliver_logits<E: From<Error>>(
        &mut self,
        schedule: &Schedule,
        segments: &[Segment],
        open_step: &mut OpenStep,
        deliver: Deliver<E>,
    ) -> Result<Vec<f32>, E> {
        let mut hidden_states = Vec::new();
        for pass in self.logit_passes(schedule) {
            self.read_hidden_states_up_to(pass.start, &mut hidden_states)?;
            let logits = self.logits(&pass, segments, &mut hidden_states)?;

            let delivering = Instant::now();
            for placed in &schedule.segments {
                let own = placed.wanted.start.max(pass.start)..placed.wanted.end.min(pass.end);
                if !own.is_empty() {
                    deliver(placed.segment, logits.narrow(0, own.start - pass.start, own.len()).map_err(Error::from)?)?;
                }
            }
            open_step.exclude(delivering.elapsed());
        }
        self.read_hidden_states_up_to(schedule.rows().end, &mut hidden_states)?;
        Ok(hidden_states)
    }

    /// The wanted rows, in the ranges whose logits are computed together.
    pub(super) fn logit_passes(&self, schedule: &Schedule) -> Vec<Range<usize>> {
        let device = &self.executor.devices[self.network.output_device()];
        let groups = device.row_groups(&schedule.rows(), &schedule.decoded);
        schedule.logit_passes(&groups, self.plan.buffers.logit_rows)
    }

    /// One pass's logits, as `[rows, vocabulary]`. If there is a prediction head, its hidden states are appended.
    pub(super) fn logits(
        &mut self,
        pass: &Range<usize>,
        segments: &[Segment],
        hidden_states: &mut Vec<f32>,
    ) -> Result<Tensor> {
        let outcome = contain(|| self.network.logits(pass, &mut self.executor));
        let outputs = outcome.map_err(|error| self.explain(error, segments))?;
        hidden_states.extend(outputs.hidden_states);
        Ok(Tensor::from_vec(outputs.logits, (pass.len(), self.vocabulary()), &candle_core::Device::Cpu)?)
    }

    /// Adds those of the rows before `end` that have not come with their logits, if there is a prediction head.
    pub(super) fn read_hidden_states_up_to(&mut self, end: usize, hidden_states: &mut Vec<f32>) -> Result<()> {
        let rows = hidden_states.len() / self.network.hidden_width()..end;
        if self.network.has_prediction_head() && !rows.is_empty() {
            hidden_states.extend(contain(|| self.network.hidden_states(&rows, &mut self.executor))?);
        }
        Ok(())
    }

    /// Shows the routing to all who follow it, appends the tokens to their sequences, and counts the step. With a
    /// prediction head, `hidden_states` has one for each row up to the last that stays.
    pub(super) fn post_process(
        &mut self,
        scheduled: &Scheduled,
        segments: &mut [Segment],
        hidden_states: &[f32],
        open_step: OpenStep,
    ) -> Result<()> {
        let verdicts = verdicts(&scheduled.schedule, segments);
        if self.observers.need_every_layer() {
            let outcome = contain(|| self.network.complete_routing(&scheduled.schedule.rows(), &mut self.executor));
            outcome.map_err(|error| self.explain(error, segments))?;
        }
        if self.is_observed() {
            self.show_routing(scheduled, &verdicts, segments)?;
        }
        if self.observers.recorder.is_on() {
            self.record_step(scheduled, &verdicts, segments)?;
        }
        if let Some(memo) = &mut self.routing_memo {
            memo.remember(&scheduled.tokens, &self.executor.routing);
        }
        for placed in &scheduled.schedule.segments {
            let segment = &mut segments[placed.segment];
            if self.network.has_prediction_head() {
                let width = self.network.hidden_width();
                let own = &hidden_states[placed.rows.start * width..][..segment.kept() * width];
                let position = segment.sequence.tokens().len();
                segment.sequence.hidden_states.extend(position, own, width);
            }
            segment.end();
        }
        match self.executor.end_step(open_step) {
            Some(allowance) => self.observers.recorder.control(&Control::Allowance(allowance)),
            None => Ok(()),
        }
    }

    /// The live caches have seen the decoded rows during the run, and see the prompts only now. So shadows and traces get
    /// them in that order too.
    fn show_routing(
        &mut self,
        Scheduled { schedule, ids, .. }: &Scheduled,
        verdicts: &[Verdict],
        segments: &mut [Segment],
    ) -> Result<()> {
        let requests = self.requests_of_decoded_rows(schedule, segments);
        let Schedule { decoded, prompts, .. } = schedule;
        let routing = &self.executor.routing;
        let offload = &mut self.executor.offload;
        self.poison.guard(|| {
            if !decoded.is_empty() {
                for cache in offload.caches() {
                    cache.end_verifying_step(verdicts);
                }
                self.observers.show_decode_step(
                    &routing.of_rows(decoded),
                    &requests,
                    &ids[decoded.clone()],
                    verdicts,
                    &offload.vram.cache,
                );
            }
            for placed in schedule.segments.iter().filter(|placed| prompts.contains(&placed.rows.start)) {
                let request = self.observers.requests.number(&mut segments[placed.segment].sequence.request);
                let tokens = routing.of_rows(&placed.rows);
                let ids = &ids[placed.rows.clone()];
                self.observers.show_prompt(&tokens, request, ids, &offload.vram.cache);
                for cache in offload.caches() {
                    tokens.show_as_prompt(cache, request, ids);
                }
            }
            Ok(())
        })
    }

    fn record_step(
        &mut self,
        Scheduled { schedule, ids, .. }: &Scheduled,
        verdicts: &[Verdict],
        segments: &mut [Segment],
    ) -> Result<()> {
        let recorder = &mut self.observers.recorder;
        let routing = &self.executor.routing;
        // The request of each row.
        let mut requests = Vec::new();
        for placed in &schedule.segments {
            let request = recorder.number(&mut segments[placed.segment].sequence.request);
            requests.resize(placed.rows.end, request);
        }

        let decoded = &schedule.decoded;
        if !decoded.is_empty() {
            recorder.decode_step(
                &requests[decoded.clone()],
                &ids[decoded.clone()],
                verdicts,
                &routing.of_rows(decoded),
            )?;
        }
        for placed in schedule.segments.iter().filter(|placed| schedule.prompts.contains(&placed.rows.start)) {
            let rows = &placed.rows;
            recorder.prompt(requests[rows.start], &ids[rows.clone()], &routing.of_rows(rows))?;
        }
        Ok(())
    }
}

/// One for each decoded row. A draft counts as rejected until it has been judged.
fn verdicts(schedule: &Schedule, segments: &[Segment]) -> Vec<Verdict> {
    let decoded = schedule.segments.iter().filter(|placed| schedule.decoded.contains(&placed.rows.start));
    decoded.flat_map(|placed| segments[placed.segment].verdicts()).collect()
}
