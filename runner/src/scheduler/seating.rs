//! Giving each request a sequence, in the memory that the plan has for all of them.
//!
//! A sequence gets the whole context if that fits, and otherwise a little more than its text needs. To make room, idle
//! sequences are put away first, and then running ones are shrunk. If the texts themselves outgrow the memory, the
//! latest requests are *parked* in RAM until an earlier one has finished. The earliest always fits.

use std::time::Instant;

use hotseat_backend_api::Error::{OutOfMemory, Unsupported};

use super::request::Home;
use super::{Progress, Scheduler};
use crate::{Error, Result, SavedSequence, Sequence, Stats};

impl Scheduler {
    /// Seats the requests that have no sequence, or have filled theirs, in their order.
    pub(super) fn seat_requests(&mut self) {
        let mut is_anyone_waiting = false;
        for index in 0..self.requests.len() {
            let request = &self.requests[index];
            if request.is_over || request.is_seated() {
                continue;
            }
            let is_running = request.sequence().is_some();
            let is_held_up = is_anyone_waiting || (self.is_out_of_memory && self.is_another_running(index));
            if is_held_up && !is_running {
                is_anyone_waiting = true;
                continue;
            }

            self.try_to_seat(index);
            let request = &self.requests[index];
            is_anyone_waiting |= !request.is_seated() && !request.is_over;
        }
    }

    /// Seats a request, leaves it waiting for memory that a running one will free, or fails it.
    fn try_to_seat(&mut self, index: usize) {
        let start = Instant::now();
        let mut outcome = self.seat(index);
        // A driver may have less memory than the plan took it to have, so idle sequences give theirs up.
        if matches!(outcome, Err(Error::Backend(OutOfMemory { .. }))) && !self.idle.is_empty() {
            while let Some(mut idle) = self.idle.pop_front() {
                self.keep(&mut idle);
            }
            outcome = self.seat(index);
        }
        match outcome {
            Ok(()) => {}
            Err(Error::Backend(OutOfMemory { .. } | Unsupported { .. })) if self.is_another_running(index) => {
                self.is_out_of_memory = true;
            }
            Err(error) => self.fail(index, error),
        }

        let request = &mut self.requests[index];
        if request.is_seated() {
            // Copying a kept conversation stands in for computing its tokens, so it counts as prefill.
            let copying = Stats { prefill_time: start.elapsed(), ..Stats::default() };
            request.stats.add(&copying);
            self.engine.runner.stats_mut().add(&copying);
        }
    }

    fn is_another_running(&self, index: usize) -> bool {
        self.requests.iter().enumerate().any(|(other, request)| other != index && request.sequence().is_some())
    }

    /// Leaves the request parked, or without a sequence, if it does not fit beside the earlier ones.
    fn seat(&mut self, index: usize) -> Result<()> {
        self.park(index)?;
        let wanted = self.requests[index].wanted_context(self.engine.plan().context());
        if !self.fits_beside_first(index, wanted) {
            return Ok(());
        }
        for later in (index + 1..self.requests.len()).rev() {
            if !self.fits_beside_first(self.requests.len(), wanted) {
                self.park(later)?;
            }
        }
        if matches!(self.requests[index].home, Home::Parked { .. }) {
            return self.unpark(index, |scheduler, saved| scheduler.restore(saved, wanted));
        }

        let reuse = self.find_reuse(index);
        let context = wanted.max(reuse.least_context);
        let sequence = self.resume(reuse, context)?;
        let reused = sequence.tokens().len();
        let request = &mut self.requests[index];
        request.home = Home::Devices(sequence);
        request.set_marks(reuse.shared, self.engine.plan());
        if !std::mem::replace(&mut request.has_started, true) {
            request.stats.reused = reused as u64;
            self.engine.runner.stats_mut().reused += reused as u64;
            self.progress.push((request.id, Progress::Started { reused }));
        }
        Ok(())
    }

    /// Whether a sequence would fit beside those of the first `count` requests, if they had no more room than they want.
    pub(super) fn fits_beside_first(&self, count: usize, context: usize) -> bool {
        let plan = self.engine.plan();
        let mut contexts = vec![context];
        for request in &self.requests[..count] {
            if let Some(sequence) = request.sequence() {
                contexts.push(sequence.context().min(request.wanted_context(plan.context())));
            }
        }
        plan.holds_sequences(&contexts)
    }

    fn running_contexts(&self) -> impl Iterator<Item = usize> {
        self.requests.iter().filter_map(|request| request.sequence()).map(Sequence::context)
    }

    /// Whether an idle sequence and a new one with these contexts would fit beside the running ones as they are.
    pub(super) fn has_room_beside(&self, idle: usize, new: usize) -> bool {
        self.engine.plan().holds_sequences(&Vec::from_iter(self.running_contexts().chain([idle, new])))
    }

    fn has_room(&self, context: usize) -> bool {
        let held = self.running_contexts().chain(self.idle.iter().map(Sequence::context));
        self.engine.plan().holds_sequences(&Vec::from_iter(held.chain([context])))
    }

    /// The context with which an idle sequence would stay on the devices. If it cannot be kept in RAM, it is shrunk.
    pub(super) fn staying_context(&self, idle: &Sequence) -> usize {
        if self.can_keep(idle) { idle.context() } else { idle.tokens().len().max(1) }
    }

    /// Shrinks an idle sequence that would otherwise be lost, if it then fits beside a new one with this context.
    fn shrink_idle(&mut self, index: usize, new_context: usize) {
        let context = self.staying_context(&self.idle[index]);
        if context == self.idle[index].context() || !self.has_room_beside(context, new_context) {
            return;
        }
        let runner = &mut self.engine.runner;
        // If it cannot be copied, it is put away like any other.
        let Ok(saved) = runner.save_start(&mut self.idle[index], context) else { return };
        self.idle[index] = runner.placeholder_sequence();
        if let Ok(shrunk) = runner.restore(&saved, context) {
            self.idle[index] = shrunk;
        }
    }

    /// Makes room for a sequence with at least this context, and returns the context that it should have.
    fn make_room(&mut self, context: usize) -> Result<usize> {
        let has_tokens = |sequence: &Sequence| !sequence.tokens().is_empty();
        self.idle.retain(has_tokens);
        for index in 0..self.idle.len() {
            if !self.has_room(context) {
                self.shrink_idle(index, context);
            }
        }
        self.idle.retain(has_tokens);
        while !self.has_room(context)
            && let Some(mut oldest) = self.idle.pop_front()
        {
            self.keep(&mut oldest);
            self.engine.runner.free(oldest)?;
        }
        let longest = self.engine.plan().context();
        for index in 0..self.requests.len() {
            let request = &self.requests[index];
            let wanted = request.wanted_context(longest);
            if !self.has_room(context) && request.sequence().is_some_and(|sequence| sequence.context() > wanted) {
                self.save_and_free(index)?;
                self.unpark(index, |scheduler, saved| scheduler.engine.runner.restore(saved, wanted))?;
            }
        }
        Ok(if self.has_room(longest) { longest } else { context })
    }

    /// A sequence without tokens, and with room for at least `context`.
    pub(super) fn empty_sequence(&mut self, context: usize) -> Result<Sequence> {
        // Memory that would be freed only to be made again serves as it is.
        let must_go = |oldest: &Sequence| self.can_keep(oldest) || self.engine.plan().parallel() == 1;
        let is_spare = |oldest: &Sequence| oldest.tokens().is_empty() || (!self.has_room(context) && must_go(oldest));
        if self.idle.front().is_some_and(|oldest| oldest.context() >= context && is_spare(oldest))
            && let Some(mut sequence) = self.idle.pop_front()
        {
            self.keep(&mut sequence);
            sequence.truncate(0);
            return Ok(sequence);
        }
        let context = self.make_room(context)?;
        self.engine.runner.new_sequence(context)
    }

    /// A saved sequence on the devices, with room for at least `context`.
    pub(super) fn restore(&mut self, saved: &SavedSequence, context: usize) -> Result<Sequence> {
        let context = self.make_room(context)?;
        self.engine.runner.restore(saved, context)
    }

    /// Takes a request off the devices, if it is on them. Where it cannot be saved, its text is computed again.
    fn park(&mut self, index: usize) -> Result<()> {
        if self.requests[index].sequence().is_none() {
            return Ok(());
        }
        match self.save_and_free(index) {
            Err(Error::Backend(Unsupported { .. })) => {
                self.requests[index].home = Home::Nowhere;
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn save_and_free(&mut self, index: usize) -> Result<()> {
        let home = &mut self.requests[index].home;
        let sequence = home.sequence_mut();
        let saved = self.engine.runner.save_start(sequence, sequence.tokens().len())?;
        *home = Home::Parked { saved, number_in_trace: sequence.request };
        Ok(())
    }

    /// If `restore` fails, the request stays parked.
    fn unpark(
        &mut self,
        index: usize,
        restore: impl FnOnce(&mut Self, &SavedSequence) -> Result<Sequence>,
    ) -> Result<()> {
        let Home::Parked { saved, number_in_trace } = std::mem::replace(&mut self.requests[index].home, Home::Nowhere)
        else {
            unreachable!("only a parked request is unparked");
        };
        match restore(self, &saved) {
            Ok(mut sequence) => {
                sequence.request = number_in_trace;
                self.requests[index].home = Home::Devices(sequence);
                Ok(())
            }
            Err(error) => {
                self.requests[index].home = Home::Parked { saved, number_in_trace };
                Err(error)
            }
        }
    }
}
