//! A shift: answering with the model that is loaded, from one job's arrival until no job is in hand.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use hotseat_checkpoint::Tokenizer;
use hotseat_runner::{Error, Progress, RequestId};

use super::Loaded;
use super::order::Order;
use super::preparing::Preparation;
use crate::Models;
use crate::event::Event;
use crate::queue::{Job, Shared};
use crate::refusal::Refusal;

/// How stale the status may be during a reply.
const REFRESH: Duration = Duration::from_millis(250);
/// How long a step waits for a new job's preparation. Most take less, so that jobs which come together start together.
const SHORT_WAIT: Duration = Duration::from_millis(5);

pub(super) struct Shift<'a> {
    shared: &'a Shared,
    models: &'a mut dyn Models,
    loaded: &'a mut Loaded,
    tokenizer: &'a Tokenizer,
    /// One job is prepared at a time, since that takes many times the size of its body.
    preparing: Option<(Job, Preparation)>,
    orders: Vec<Order<'a>>,
    published: Instant,
    has_engine_failed: bool,
    has_file_failed: bool,
}

/// Whether an error may have left a device or the cache unfit for other requests.
fn spoils_engine(error: &Error) -> bool {
    matches!(
        error,
        Error::Backend(_)
            | Error::Panicked(_)
            | Error::NotFinite
            | Error::KvOverflow
            | Error::Trace(_)
            | Error::StateLost
    )
}

impl<'a> Shift<'a> {
    pub(super) fn new(
        shared: &'a Shared,
        models: &'a mut dyn Models,
        loaded: &'a mut Loaded,
        tokenizer: &'a Tokenizer,
    ) -> Self {
        Self {
            shared,
            models,
            loaded,
            tokenizer,
            preparing: None,
            orders: Vec::new(),
            published: Instant::now(),
            has_engine_failed: false,
            has_file_failed: false,
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.preparing.is_none() && self.orders.is_empty()
    }

    pub(super) fn has_engine_failed(&self) -> bool {
        self.has_engine_failed
    }

    /// Whether experts could not be read from the model's files. The engine then counts as failed too.
    pub(super) fn has_file_failed(&self) -> bool {
        self.has_file_failed
    }

    /// Sees to all that has happened since the last step, and takes another.
    pub(super) fn advance(&mut self) {
        self.shared.wake.clear();
        self.loaded.swap_policies(self.shared);
        while let Some(place) = self.orders.iter().position(|order| order.job.cancelled.is_raised()) {
            self.abandon(place, Error::Interrupted.into());
        }
        self.take_jobs();
        self.begin_replies();

        for (id, progress) in self.loaded.scheduler.step(&self.shared.wake) {
            self.follow(id, progress);
        }
        self.shared.set_without_memory(self.loaded.scheduler.waiting());
        if self.published.elapsed() > REFRESH {
            self.publish();
        }
    }

    fn publish(&mut self) {
        self.shared.catalogue.publish(self.loaded.status());
        self.published = Instant::now();
    }

    /// Takes jobs from the queue for as long as there is a place for them, and they are soon prepared.
    fn take_jobs(&mut self) {
        let mut patience = Duration::ZERO;
        loop {
            if let Some((job, preparation)) = self.preparing.take() {
                let has_nothing_else = self.orders.is_empty();
                match preparation.wait(if has_nothing_else { REFRESH } else { patience }) {
                    Some(Ok(prepared)) => self.orders.push(Order::new(job, prepared, self.tokenizer)),
                    Some(Err(refusal)) => self.refuse(job, refusal),
                    None => {
                        self.preparing = Some((job, preparation));
                        return;
                    }
                }
            }
            // An engine that has failed is loaded afresh once the jobs in hand are done.
            if self.has_engine_failed || !self.has_free_place() {
                return;
            }
            let is_for_this_model = |job: &Job| job.model.is_none_or(|model| model == self.loaded.index);
            let Some(job) = self.shared.take_job_if(is_for_this_model) else { return };
            self.take(job);
            patience = SHORT_WAIT;
        }
    }

    /// Starts to prepare a job. No other may be in preparation.
    pub(super) fn take(&mut self, mut job: Job) {
        let status = match self.shared.catalogue.require_status() {
            Ok(status) => status,
            Err(refusal) => return self.refuse(job, refusal),
        };
        let Some(unparsed) = job.completion.take() else { return self.shared.finish_job(job, Event::Loaded(status)) };
        match Preparation::start(unparsed, status, self.shared.wake.clone()) {
            Ok(preparation) => self.preparing = Some((job, preparation)),
            Err(refusal) => self.refuse(job, refusal),
        }
    }

    fn has_free_place(&self) -> bool {
        let taken: usize = self.orders.iter().map(Order::places).sum();
        taken + usize::from(self.preparing.is_some()) < self.loaded.text.parallel
    }

    /// Begins a reply for each order that has none running. A batch gets more only in places that no job in the queue has
    /// taken, so it holds up another client for one reply at most.
    fn begin_replies(&mut self) {
        loop {
            let ready = self.orders.iter().enumerate().filter(|(_, order)| order.can_begin_another());
            let Some((place, order)) = ready.min_by_key(|(_, order)| order.running.len()) else { return };
            if !order.running.is_empty() && !self.has_free_place() {
                return;
            }
            if let Err(refusal) = self.orders[place].begin_another(&mut self.loaded.scheduler) {
                self.abandon(place, refusal);
            }
        }
    }

    fn follow(&mut self, id: RequestId, progress: Progress) {
        let index_in = |order: &Order| order.running.iter().position(|answer| answer.id == id);
        let found = self.orders.iter().enumerate().find_map(|(place, order)| Some((place, index_in(order)?)));
        // A reply may have ended at the token that also reached its limit.
        let Some((place, index)) = found else { return };
        if let Progress::Failed(error) = &progress {
            // A file that has changed stays unreadable to this engine, whose dense weights are the old file's.
            self.has_file_failed |= matches!(error, Error::Disk(_));
            self.has_engine_failed |= self.has_file_failed || spoils_engine(error);
        }
        let order = &mut self.orders[place];
        match order.follow(index, progress, self.loaded.index) {
            Ok(()) if order.running[index].has_stopped() => self.end_reply(place, index),
            Ok(()) => {}
            Err(refusal) => self.abandon(place, refusal),
        }
    }

    /// Ends the running reply at `index` of the order at `place`, and with the last one the order.
    fn end_reply(&mut self, place: usize, index: usize) {
        let answer = self.orders[place].running.remove(index);
        let stats = self.loaded.scheduler.finish(answer.id).unwrap_or_default();
        self.publish_after_ending();
        let order = &self.orders[place];
        match answer.into_ending(&order.prepared, stats).map(Box::new) {
            Ok(ending) if order.is_done() => {
                self.shared.finish_job(self.orders.remove(place).job, Event::Ended(ending))
            }
            Ok(ending) => _ = order.job.events.send(Event::ChoiceEnded(ending)),
            Err(refusal) => self.abandon(place, refusal),
        }
    }

    /// Ends an order and all of its replies.
    fn abandon(&mut self, place: usize, refusal: Refusal) {
        let order = self.orders.remove(place);
        for answer in order.running {
            self.loaded.scheduler.finish(answer.id);
        }
        self.publish_after_ending();
        self.refuse(order.job, refusal);
    }

    /// So that a client which hears of an ending finds it counted.
    fn publish_after_ending(&mut self) {
        self.shared.set_without_memory(self.loaded.scheduler.waiting());
        self.publish();
    }

    fn refuse(&mut self, job: Job, refusal: Refusal) {
        if refusal.status == StatusCode::INTERNAL_SERVER_ERROR {
            self.models.report(&refusal.message);
        }
        self.shared.finish_job(job, Event::Failed(refusal));
    }
}
