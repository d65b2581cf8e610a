//! What the two threads share: the queue, and whether the server is stopping.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hotseat_cache_policies::PolicyChoice;
use hotseat_runner::Interrupt;
use tokio::sync::{mpsc, oneshot};

use crate::Settings;
use crate::body::{Body, Room};
use crate::catalogue::Catalogue;
use crate::event::Event;
use crate::refusal::{Refusal, Result};
use crate::request::Dialect;

const FULL: &str = "the queue is full; try again, or serve with a longer --queue";

/// A request for a completion. It waits as the bytes that it came in, since parsed it may be forty times as large.
pub(crate) struct Unparsed {
    pub(crate) body: Body,
    pub(crate) dialect: Dialect,
}

pub(crate) struct Job {
    /// An index into the catalogue. With none, the model that is loaded answers.
    pub(crate) model: Option<usize>,
    /// With none, the model is only loaded.
    pub(crate) completion: Option<Unparsed>,
    pub(crate) events: mpsc::UnboundedSender<Event>,
    pub(crate) cancelled: Interrupt,
}

/// A client's end of a job. Dropping it, as a disconnect does, cancels the job.
pub(crate) struct Ticket {
    events: mpsc::UnboundedReceiver<Event>,
    cancelled: Interrupt,
    wake: Interrupt,
}

pub(crate) type Swap = (PolicyChoice, oneshot::Sender<Result<()>>);

#[derive(Default)]
struct Pending {
    jobs: VecDeque<Job>,
    /// These do not wait for a reply to end.
    swaps: Vec<Swap>,
    /// The jobs that the worker has taken and not finished.
    taken: usize,
    /// Those of them that wait for memory.
    without_memory: usize,
    is_closed: bool,
}

/// How many requests are being answered, and how many wait.
pub(crate) struct Traffic {
    pub(crate) answering: usize,
    pub(crate) waiting: usize,
}

pub(crate) struct Shared {
    pub(crate) settings: Settings,
    pub(crate) catalogue: Catalogue,
    pub(crate) room: Room,
    /// Held while a large prompt is measured. That takes several copies of it, so they go one at a time.
    pub(crate) preflight_turn: Arc<tokio::sync::Mutex<()>>,
    pub(crate) is_loopback: bool,
    /// Raised when there is news for the worker, so that it breaks off a long prompt to look.
    pub(crate) wake: Interrupt,
    pending: Mutex<Pending>,
    arrival: Condvar,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Ticket {
    pub(crate) async fn next(&mut self) -> Event {
        self.events.recv().await.unwrap_or_else(|| Event::Failed(Refusal::stopping()))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.cancelled.raise();
        self.wake.raise();
    }
}

impl Shared {
    pub(crate) fn new(settings: Settings, catalogue: Catalogue, is_loopback: bool) -> Self {
        let room = Room::new(settings.body_limit);
        Self {
            settings,
            catalogue,
            room,
            preflight_turn: Arc::default(),
            is_loopback,
            wake: Interrupt::default(),
            pending: Mutex::default(),
            arrival: Condvar::new(),
        }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.settings.stopping.load(Ordering::Relaxed) || lock(&self.pending).is_closed
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let pending = lock(&self.pending);
        let waiting = pending.jobs.iter().filter(|job| !job.cancelled.is_raised()).count();
        Traffic {
            answering: pending.taken.saturating_sub(pending.without_memory),
            waiting: waiting + pending.without_memory,
        }
    }

    /// The queue, if the server has started and is not stopping.
    fn open_queue(&self) -> Result<MutexGuard<'_, Pending>> {
        self.catalogue.require_started()?;
        let pending = lock(&self.pending);
        if pending.is_closed || self.settings.stopping.load(Ordering::Relaxed) {
            return Err(Refusal::stopping());
        }
        Ok(pending)
    }

    pub(crate) fn submit(&self, model: Option<usize>, completion: Option<Unparsed>) -> Result<Ticket> {
        let parallel = self.catalogue.status().map_or(1, |status| status.text.parallel);
        let mut pending = self.open_queue()?;
        pending.jobs.retain(|job| !job.cancelled.is_raised());
        if pending.jobs.len() + pending.taken >= self.settings.queue.saturating_add(parallel) {
            return Err(Refusal::unavailable(FULL));
        }
        let (sender, events) = mpsc::unbounded_channel();
        let cancelled = Interrupt::default();
        pending.jobs.push_back(Job { model, completion, events: sender, cancelled: cancelled.clone() });
        self.announce();
        Ok(Ticket { events, cancelled, wake: self.wake.clone() })
    }

    fn announce(&self) {
        self.wake.raise();
        self.arrival.notify_one();
    }

    /// Frees the bodies of requests whose clients have left, so that others can have their room.
    pub(crate) fn drop_cancelled(&self) {
        lock(&self.pending).jobs.retain(|job| !job.cancelled.is_raised());
    }

    pub(crate) async fn swap(&self, policy: PolicyChoice) -> Result<()> {
        let (sender, done) = oneshot::channel();
        {
            let mut pending = self.open_queue()?;
            if pending.swaps.len() > self.settings.queue {
                return Err(Refusal::unavailable(FULL));
            }
            pending.swaps.push((policy, sender));
        }
        self.announce();
        done.await.unwrap_or_else(|_| Err(Refusal::stopping()))
    }

    pub(crate) fn take_swaps(&self) -> Vec<Swap> {
        std::mem::take(&mut lock(&self.pending).swaps)
    }

    /// Waits a little for a job, or for a swap.
    pub(crate) fn wait_for_work(&self) {
        const PATIENCE: Duration = Duration::from_millis(200);
        let is_idle = |pending: &mut Pending| pending.jobs.is_empty() && pending.swaps.is_empty();
        drop(self.arrival.wait_timeout_while(lock(&self.pending), PATIENCE, is_idle));
    }

    /// The job that has waited longest, if it `suits`. None overtakes it, so a job for another model gets its turn.
    pub(crate) fn take_job_if(&self, suits: impl FnOnce(&Job) -> bool) -> Option<Job> {
        let mut pending = lock(&self.pending);
        pending.jobs.retain(|job| !job.cancelled.is_raised());
        let job = pending.jobs.pop_front_if(|job| suits(job))?;
        pending.taken += 1;
        Some(job)
    }

    /// Sends a job its last event.
    pub(crate) fn finish_job(&self, job: Job, last: Event) {
        // Before the client hears of the end, since it may ask again at once.
        lock(&self.pending).taken -= 1;
        _ = job.events.send(last);
    }

    pub(crate) fn set_without_memory(&self, jobs: usize) {
        lock(&self.pending).without_memory = jobs;
    }

    /// Turns away all that waits, and all that comes.
    pub(crate) fn close(&self) {
        let mut pending = lock(&self.pending);
        pending.is_closed = true;
        pending.jobs.clear();
        pending.swaps.clear();
    }
}
