//! Answering several requests at once, and keeping their conversations for the requests that follow.
//!
//! ```text
//!            seat                 read the prompt            decode
//! waiting ---------> on the devices --------------> ... ------------> finished
//!    ^  ^               |      ^                                         |
//!    |  |          park v      | seat                                    v
//!    |  |             parked in RAM                    idle, on the devices
//!    |  +-------------- resume ---------------------------+    | put away
//!    +----------------- resume ------------------------ kept, in RAM
//! ```
//!
//! - `seating.rs` gives each request a sequence, in the memory that the plan has for all of them.
//! - `reuse.rs` finds the conversation that a request resumes from, and `kept.rs` holds those that are in RAM.
//! - `prompts.rs` and `decoding.rs` take the steps. `marks.rs` says where snapshots are taken on the way.
//! - `scores.rs` turns logits into log-probabilities, for the requests that ask.

mod decoding;
mod kept;
mod marks;
mod prompts;
mod request;
mod reuse;
mod scores;
mod seating;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hotseat_cache_policies::PolicyChoice;

use self::kept::Kept;
pub use self::marks::Boundaries;
use self::request::{Active, Home};
pub use self::request::{Progress, Request, RequestId};
use crate::{Engine, Error, Interrupt, Result, Sequence, Stats};

/// After a step on prompts, replies get this share of its time before the next.
const REPLIES_SHARE: f64 = 0.25;

/// Answers up to [`Options::parallel`](crate::Options::parallel) requests at once. Their tokens share each decode step,
/// so that an expert is read once for all of them. More may be added, and wait in their order.
///
/// A request resumes from the longest start that its prompt shares with any conversation: one that is running, one that
/// has ended and is still on the devices, or one that is kept in [RAM](crate::Options::cache_ram).
///
/// On the CPU, a request's logits depend on its tokens and on the start that it reuses, and not on the other requests.
/// Each may have a [draft](crate::Drafts) in the shared step. A draft model, and a program's own source, are asked only while
/// one request is decoding, since they may remember its text.
///
/// ```no_run
/// use hotseat_runner::{Engine, Error, Interrupt, Progress, Request, Sampler, Sampling, Scheduler};
///
/// # fn with(engine: Engine, prompts: Vec<Vec<u32>>) -> Result<(), Error> {
/// let mut scheduler = Scheduler::new(engine);
/// for prompt in prompts {
///     let mut request = Request::new(prompt, Sampler::new(Sampling::default(), 7));
///     request.most_tokens = Some(20);
///     scheduler.add(request)?;
/// }
/// while !scheduler.is_idle() {
///     for (id, progress) in scheduler.step(&Interrupt::default()) {
///         match progress {
///             Progress::Token { token, .. } => println!("{id:?}: {token}"),
///             Progress::Stopped(_) | Progress::Failed(_) => _ = scheduler.finish(id),
///             _ => {}
///         }
///     }
/// }
/// # Ok(())
/// # }
/// ```
pub struct Scheduler {
    /// Its own sequence is a placeholder.
    engine: Engine,
    /// In the order in which they came.
    requests: Vec<Active>,
    /// The sequences of finished requests that are still on the devices. The one that was used longest ago comes first.
    idle: VecDeque<Sequence>,
    kept: Kept,
    requests_so_far: u64,
    /// Whether a device has refused memory that the plan has. Nobody new is seated until a request has finished.
    is_out_of_memory: bool,
    /// How long replies may still decode before prompts have their next step.
    replies_time: Duration,
    /// What a token of a prompt took in the last step that had enough of them to tell.
    seconds_per_prompt_token: Option<f64>,
    /// What has happened in the current call of [`step`](Self::step).
    progress: Vec<(RequestId, Progress)>,
}

impl Scheduler {
    /// Takes an engine over. It no longer listens to [`Options::interrupt`](crate::Options::interrupt).
    pub fn new(mut engine: Engine) -> Self {
        engine.set_interrupt(Interrupt::default());
        let placeholder = engine.runner.placeholder_sequence();
        let sequence = std::mem::replace(&mut engine.sequence, placeholder);
        Self {
            engine,
            requests: Vec::new(),
            idle: VecDeque::from([sequence]),
            kept: Kept::default(),
            requests_so_far: 0,
            is_out_of_memory: false,
            replies_time: Duration::ZERO,
            seconds_per_prompt_token: None,
            progress: Vec::new(),
        }
    }

    /// Drops every request and conversation, and gives the engine back with an empty sequence. If a device has failed so
    /// that none can be made, the engine still has its totals and its cache, but room for no token.
    pub fn into_engine(self) -> Engine {
        let Self { mut engine, requests, idle, .. } = self;
        drop(requests);
        drop(idle);
        match engine.runner.new_sequence(engine.plan().context()) {
            Ok(sequence) => engine.sequence = sequence,
            Err(cause) => tracing::warn!("the engine is left without a sequence: {cause}"),
        }
        engine
    }

    /// The engine, for its plan, its cache and its totals over all requests. Its own sequence is empty.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Swaps the cache policy between two steps. See [`Runner::set_policy`](crate::Runner::set_policy).
    pub fn set_policy(&mut self, policy: &PolicyChoice) -> Result<()> {
        self.engine.set_policy(policy)
    }

    /// Adds a request, unless its prompt is empty, is longer than the context, or has an unknown token.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        self.engine.runner.check_tokens(&request.prompt)?;
        let context = self.engine.plan().context();
        if request.prompt.len() > context {
            return Err(Error::ContextFull { needed: request.prompt.len(), context });
        }
        let id = RequestId(self.requests_so_far);
        self.requests_so_far += 1;
        self.requests.push(Active::new(id, request));
        Ok(id)
    }

    /// Whether a step would do nothing, since every request has stopped or failed.
    pub fn is_idle(&self) -> bool {
        self.requests.iter().all(|request| request.is_over)
    }

    /// How many requests wait for memory, or for one of the others to finish.
    pub fn waiting(&self) -> usize {
        self.requests.iter().filter(|request| !request.is_over && request.sequence().is_none()).count()
    }

    /// The RAM that kept conversations and all snapshots take, in bytes.
    pub fn cache_ram_bytes(&self) -> u64 {
        self.kept.bytes() + self.live_snapshot_bytes()
    }

    /// Does the next piece of work, and tells what has come of it. A request gets at most one token from a call.
    ///
    /// A call takes one pass through the model at most, except where a lone prompt passes through several devices at once.
    /// That goes on to the prompt's end, unless `wake` is raised.
    pub fn step(&mut self, wake: &Interrupt) -> Vec<(RequestId, Progress)> {
        if !self.hand_out_drafted_token() {
            self.seat_requests();
            self.take_step(wake);
            self.trim_kept();
        }
        std::mem::take(&mut self.progress)
    }

    /// Ends a request, wherever it is, and keeps its conversation. Every request must be finished, also one that has
    /// stopped or failed.
    ///
    /// Returns its totals. A step that it shared counts in full, with all its time and all its experts; only the tokens
    /// are the request's own. There are none if the request has been finished before.
    pub fn finish(&mut self, id: RequestId) -> Option<Stats> {
        let index = self.requests.iter().position(|request| request.id == id)?;
        let request = self.requests.remove(index);
        match request.home {
            Home::Devices(sequence) => self.idle.push_back(sequence),
            Home::Parked { saved, .. } => self.kept.add(saved),
            Home::Nowhere => {}
        }
        self.is_out_of_memory = false;
        self.trim_kept();
        Some(request.stats)
    }

    /// Prompts and replies take turns, so that a long prompt slows the replies down and never stops them.
    fn take_step(&mut self, wake: &Interrupt) {
        let running = (0..self.requests.len()).filter(|&index| self.requests[index].can_step());
        let (decoding, reading): (Vec<usize>, Vec<usize>) =
            running.partition(|&index| self.requests[index].is_decoding());
        let start = Instant::now();
        if !decoding.is_empty() && (reading.is_empty() || !self.replies_time.is_zero()) {
            self.decode(self.without_suspects_company(decoding));
            self.replies_time = self.replies_time.saturating_sub(start.elapsed());
        } else if !reading.is_empty() {
            self.read_prompts(self.without_suspects_company(reading), !decoding.is_empty(), wake);
            let owed = start.elapsed().mul_f64(REPLIES_SHARE).max(Duration::from_nanos(1));
            self.replies_time = if decoding.is_empty() { Duration::ZERO } else { owed };
        }
    }

    /// The requests, or only the first that has been in a step that failed and has not yet got as far alone.
    fn without_suspects_company(&self, indices: Vec<usize>) -> Vec<usize> {
        match indices.iter().find(|&&index| self.requests[index].is_suspect()) {
            Some(&suspect) => vec![suspect],
            None => indices,
        }
    }

    /// Deals with a step that failed. `lens` has the length that each of its requests would have reached. If there were
    /// several, nothing tells whose fault it was, so each tries again alone.
    fn fail_step(&mut self, indices: &[usize], lens: &[usize], error: Error) {
        if let [index] = *indices {
            return self.fail(index, error);
        }
        for (&index, &len) in indices.iter().zip(lens) {
            self.requests[index].suspect(len);
        }
    }

    /// Its sequence is dropped, since it may hold anything.
    fn fail(&mut self, index: usize, error: Error) {
        let request = &mut self.requests[index];
        request.home = Home::Nowhere;
        request.is_over = true;
        self.progress.push((request.id, Progress::Failed(error)));
    }
}
