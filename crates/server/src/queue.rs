//! What the two threads share: the queue, and what the worker last said of itself.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use hotseat_cache_policies::PolicyChoice;
use hotseat_runner::Interrupt;
use tokio::sync::{mpsc, oneshot};

use crate::Settings;
use crate::generate::Event;
use crate::refusal::{Refusal, Result};
use crate::request::Completion;
use crate::status::Status;

pub(crate) struct Job {
    pub(crate) model: Option<usize>,
    /// With none, the model is only loaded.
    pub(crate) completion: Option<Completion>,
    pub(crate) events: mpsc::UnboundedSender<Event>,
    pub(crate) cancelled: Interrupt,
}

/// A client's end of a job. Dropping it, as a disconnect does, cancels the job.
pub(crate) struct Ticket {
    events: mpsc::UnboundedReceiver<Event>,
    cancelled: Interrupt,
}

pub(crate) type Swap = (PolicyChoice, oneshot::Sender<Result<()>>);

#[derive(Default)]
struct Pending {
    jobs: VecDeque<Job>,
    /// These do not wait for a reply to end.
    swaps: Vec<Swap>,
    is_busy: bool,
    is_closed: bool,
}

pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) names: Vec<String>,
    pub(crate) is_loopback: bool,
    pending: Mutex<Pending>,
    arrival: Condvar,
    status: Mutex<Option<Arc<Status>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn stopping() -> Refusal {
    Refusal::unavailable("the server is stopping")
}

impl Ticket {
    pub(crate) async fn next(&mut self) -> Event {
        self.events.recv().await.unwrap_or_else(|| Event::Failed(stopping()))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.cancelled.raise();
    }
}

impl Shared {
    pub(crate) fn new(settings: Settings, names: Vec<String>, is_loopback: bool) -> Self {
        Self {
            settings,
            names,
            is_loopback,
            pending: Mutex::default(),
            arrival: Condvar::new(),
            status: Mutex::default(),
        }
    }

    /// A request only ever chooses among the names on offer. With no name it takes what is loaded.
    pub(crate) fn model_named(&self, name: Option<&str>) -> Result<Option<usize>> {
        let absent = |name| {
            Refusal::new(StatusCode::NOT_FOUND, format!("there is no model `{name}`, only {}", self.names.join(", ")))
        };
        let find = |name: &str| self.names.iter().position(|own| own == name).ok_or_else(|| absent(name.to_owned()));
        name.filter(|name| self.names.len() > 1 && !name.is_empty()).map(find).transpose()
    }

    pub(crate) fn status(&self) -> Result<Arc<Status>> {
        lock(&self.status).clone().ok_or_else(|| Refusal::unavailable("Loading model"))
    }

    pub(crate) fn publish(&self, status: Status) {
        *lock(&self.status) = Some(Arc::new(status));
    }

    /// Requests being answered, and waiting.
    pub(crate) fn load(&self) -> [usize; 2] {
        let pending = lock(&self.pending);
        [pending.is_busy.into(), pending.jobs.len()]
    }

    fn add(&self, add: impl FnOnce(&mut Pending) -> bool) -> Result<()> {
        self.status()?;
        let mut pending = lock(&self.pending);
        if pending.is_closed {
            return Err(stopping());
        }
        add(&mut pending)
            .then(|| self.arrival.notify_one())
            .ok_or_else(|| Refusal::unavailable("the queue is full; try again, or serve with a longer --queue"))
    }

    pub(crate) fn submit(&self, model: Option<usize>, completion: Option<Completion>) -> Result<Ticket> {
        let ((sender, events), cancelled) = (mpsc::unbounded_channel(), Interrupt::default());
        self.add(|pending| {
            pending.jobs.retain(|job| !job.cancelled.is_raised());
            let has_room = pending.jobs.len() + usize::from(pending.is_busy) <= self.settings.queue;
            pending.jobs.extend(has_room.then(|| Job {
                model,
                completion,
                events: sender,
                cancelled: cancelled.clone(),
            }));
            has_room
        })?;
        Ok(Ticket { events, cancelled })
    }

    pub(crate) async fn swap(&self, policy: PolicyChoice) -> Result<()> {
        let (sender, done) = oneshot::channel();
        self.add(|pending| {
            let has_room = pending.swaps.len() <= self.settings.queue;
            pending.swaps.extend(has_room.then_some((policy, sender)));
            has_room
        })?;
        done.await.unwrap_or_else(|_| Err(stopping()))
    }

    pub(crate) fn take_swaps(&self) -> Vec<Swap> {
        std::mem::take(&mut lock(&self.pending).swaps)
    }

    /// Waits a little for the next job, or for a swap.
    pub(crate) fn take_job(&self) -> Option<Job> {
        const PATIENCE: Duration = Duration::from_millis(200);
        let is_idle = |pending: &mut Pending| pending.jobs.is_empty() && pending.swaps.is_empty();
        let (mut pending, _) = self
            .arrival
            .wait_timeout_while(lock(&self.pending), PATIENCE, is_idle)
            .unwrap_or_else(PoisonError::into_inner);
        let job = std::iter::from_fn(|| pending.jobs.pop_front()).find(|job| !job.cancelled.is_raised());
        pending.is_busy = job.is_some();
        job
    }

    pub(crate) fn finish_job(&self) {
        lock(&self.pending).is_busy = false;
    }

    /// Turns away all that waits, and all that comes.
    pub(crate) fn close(&self) {
        *lock(&self.pending) = Pending { is_closed: true, ..Pending::default() };
    }
}
