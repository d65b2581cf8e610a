//! A shift: answering with the model that is loaded, from one job's arrival until no job is in hand.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use hotseat_checkpoint::Tokenizer;
use hotseat_runner::{Error, Progress, RequestId};

use super::Loaded;
use super::answering::Answer;
use super::preparing::{Preparation, Ready};
use crate::Models;
use crate::event::Event;
use crate::queue::{Job, Shared};
use crate::refusal::{Refusal, Result};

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
    answering: Vec<(Job, Answer<'a>)>,
    published: Instant,
    has_engine_failed: bool,
    has_file_failed: bool,
}

/// Whether an error may have left a device or the cache unfit for other requests.
fn spoils_engine(error: &Error) -> bool {
    matches!(error, Error::Backend(_) | Error::Panicked(_) | Error::NotFinite | Error::Trace(_) | Error::StateLost)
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
            answering: Vec::new(),
            published: Instant::now(),
            has_engine_failed: false,
            has_file_failed: false,
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.preparing.is_none() && self.answering.is_empty()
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
        while let Some(place) = self.answering.iter().position(|(job, _)| job.cancelled.is_raised()) {
            self.end(place, Err(Error::Interrupted.into()));
        }
        self.take_jobs();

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
                let has_nothing_else = self.answering.is_empty();
                match preparation.wait(if has_nothing_else { REFRESH } else { patience }) {
                    Some(outcome) => self.begin(job, outcome),
                    None => {
                        self.preparing = Some((job, preparation));
                        return;
                    }
                }
            }
            // An engine that has failed is loaded afresh once the jobs in hand are done.
            if self.has_engine_failed || self.answering.len() >= self.loaded.text.parallel {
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

    fn begin(&mut self, job: Job, ready: Result<Ready>) {
        match ready.and_then(|ready| Answer::begin(ready, &mut self.loaded.scheduler, self.tokenizer)) {
            Ok(answer) => self.answering.push((job, answer)),
            Err(refusal) => self.refuse(job, refusal),
        }
    }

    fn follow(&mut self, id: RequestId, progress: Progress) {
        // A reply may have ended at the token that also reached its limit.
        let Some(place) = self.answering.iter().position(|(_, answer)| answer.id == id) else { return };
        let (job, answer) = &mut self.answering[place];
        let outcome = match progress {
            Progress::Started { reused, .. } => return answer.announce_start(job, self.loaded.index, reused),
            Progress::Token { token, logits, .. } => answer.push(job, token, &logits),
            Progress::Stopped(stop) => answer.stop(stop),
            Progress::Failed(error) => {
                // A file that has changed stays unreadable to this engine, whose dense weights are the old file's.
                self.has_file_failed |= matches!(error, Error::Disk(_));
                self.has_engine_failed |= self.has_file_failed || spoils_engine(&error);
                Err(error.into())
            }
            _ => return,
        };
        if outcome.is_err() || answer.has_stopped() {
            self.end(place, outcome);
        }
    }

    fn end(&mut self, place: usize, outcome: Result<()>) {
        let (job, answer) = self.answering.remove(place);
        let stats = self.loaded.scheduler.finish(answer.id).unwrap_or_default();
        self.shared.set_without_memory(self.loaded.scheduler.waiting());
        self.publish();
        match outcome.and_then(|()| answer.into_last_event(stats)) {
            Ok(last) => self.shared.finish_job(job, last),
            Err(refusal) => self.refuse(job, refusal),
        }
    }

    fn refuse(&mut self, job: Job, refusal: Refusal) {
        if refusal.status == StatusCode::INTERNAL_SERVER_ERROR {
            self.models.report(&refusal.message);
        }
        self.shared.finish_job(job, Event::Failed(refusal));
    }
}
