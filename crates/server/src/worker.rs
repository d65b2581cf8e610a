//! The thread that owns the engine.

use std::time::{Duration, Instant};

use axum::http::StatusCode;
use hotseat_runner::Engine;

use crate::generate::{self, Event};
use crate::queue::{Job, Shared};
use crate::refusal::{Refusal, Result};
use crate::status::Status;
use crate::{Model, ModelError, Models, Text};

/// How stale the status may be during a reply.
const REFRESH: Duration = Duration::from_millis(250);

struct Worker<'a> {
    shared: &'a Shared,
    models: &'a mut dyn Models,
    /// The model that is loaded, or was last.
    index: usize,
    model: Option<Model>,
}

pub(crate) fn work(shared: &Shared, models: &mut dyn Models, should_stop: &dyn Fn() -> bool) -> Result<(), ModelError> {
    let mut worker = Worker { shared, models, index: 0, model: None };
    worker.switch_to(0)?;
    while !should_stop() {
        // After a failure, the model that last worked comes back. If it cannot, the server ends.
        if worker.model.is_none() {
            worker.switch_to(worker.index)?;
        }
        if let Some(Model { engine, text }) = &mut worker.model {
            swap_policies(shared, worker.index, engine, text);
        }
        if let Some(job) = shared.take_job() {
            let last = worker.answer(&job).unwrap_or_else(|refusal| {
                if refusal.status == StatusCode::INTERNAL_SERVER_ERROR {
                    worker.models.report(&refusal.message);
                }
                Event::Failed(refusal)
            });
            // Before the client hears of the end, since it may ask again at once.
            shared.finish_job();
            _ = job.events.send(last);
        }
    }
    shared.close();
    worker.unload()
}

fn swap_policies(shared: &Shared, index: usize, engine: &mut Engine, text: &std::sync::Arc<Text>) {
    for (mut policy, done) in shared.take_swaps() {
        if let Some(profile) = engine.policy().profile() {
            policy = policy.with_profile(profile.into());
        }
        let swapped = engine.set_policy(&policy);
        shared.publish(Status::new(index, engine, text));
        _ = done.send(swapped.map_err(Refusal::from));
    }
}

impl Worker<'_> {
    fn unload(&mut self) -> Result<(), ModelError> {
        let Some(model) = self.model.take() else { return Ok(()) };
        self.shared.publish(Status { is_loaded: false, ..Status::new(self.index, &model.engine, &model.text) });
        self.models.unload(model.engine)
    }

    fn switch_to(&mut self, index: usize) -> Result<&mut Model, ModelError> {
        if index != self.index {
            self.unload()?;
        }
        let model = match self.model.take() {
            Some(model) => model,
            None => self.models.load(self.shared.names.get(index).ok_or("there are no models")?)?,
        };
        self.index = index;
        self.shared.publish(Status::new(index, &model.engine, &model.text));
        Ok(self.model.insert(model))
    }

    /// Returns the job's last event.
    fn answer(&mut self, job: &Job) -> Result<Event> {
        let (shared, index) = (self.shared, job.model.unwrap_or(self.index));
        let unloadable = |error| Refusal::failure(format!("cannot load `{}`: {error}", shared.names[index]));
        let Model { engine, text } = self.switch_to(index).map_err(unloadable)?;
        let Some(completion) = &job.completion else { return Ok(Event::Loaded(shared.status()?)) };

        engine.set_interrupt(job.cancelled.clone());
        let mut published = Instant::now();
        let between_tokens = |engine: &mut Engine| {
            swap_policies(shared, index, engine, text);
            if published.elapsed() > REFRESH {
                shared.publish(Status::new(index, engine, text));
                published = Instant::now();
            }
        };
        let started = || _ = job.events.send(Event::Started(index));
        let outcome = generate::run(
            engine,
            text,
            completion,
            started,
            |piece| _ = job.events.send(Event::Piece(piece)),
            between_tokens,
        );
        shared.publish(Status::new(index, engine, text));
        // The device may be lost, so the model is loaded afresh.
        if outcome.as_ref().is_err_and(|refusal| refusal.status == StatusCode::INTERNAL_SERVER_ERROR) {
            self.unload().map_err(Refusal::failure)?;
        }
        outcome.map(|ending| Event::Ended(Box::new(ending)))
    }
}
