//! The worker pool.
//!
//! A job is a number of small tasks. Each thread starts on its own contiguous share, which keeps its reads
//! sequential, and then steals from others. The caller works too, and waits for tasks and never for threads, so a
//! worker that is asleep or descheduled holds nobody up. That wait, at the end of a job, is a *barrier*.
#![expect(unsafe_code)]

mod board;
mod grid;
#[cfg(test)]
mod model_check;
mod relay;
mod seats;
#[cfg(test)]
pub(crate) mod simulation;
mod sleepers;
mod split;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, atomic};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use board::{Board, Job};
use crossbeam::queue::ArrayQueue;
use crossbeam::sync::WaitGroup;
pub(crate) use grid::{Bands, Cell, Cells, Grid, GridMut};
use hotseat_backend_api::{Error, Result};
pub(crate) use relay::Relay;
pub(crate) use seats::{Seats, TILE_PAIR};
use sleepers::Sleepers;
pub(crate) use split::Cut;

/// Polls before a waiting thread starts to offer its core to others.
const SPINS: u32 = 400;
/// Long enough to stay awake while a GPU runs one layer's attention.
const AWAKE_FOR: Duration = Duration::from_millis(1);
/// The seat of the worker that runs a [`Relay`]'s errands.
const FIRST_WORKER: usize = 1;

/// Memory that a thread keeps from task to task.
#[derive(Default)]
pub(crate) struct Scratch {
    pub(crate) tiles: [Vec<u8>; 2],
    pub(crate) floats: [Vec<f32>; 4],
    pub(crate) words: Vec<u32>,
    pub(crate) ranked: Vec<Ranked>,
}

/// One of the things among which a task chooses the best.
#[derive(Clone, Copy)]
pub(crate) struct Ranked {
    pub(crate) rank: i32,
    pub(crate) index: u32,
}

type Work<'a> = dyn Fn(usize, &mut Scratch) + Sync + 'a;

/// What all of a pool's threads see.
struct Shared {
    seats: Seats,
    /// Each seat's [`Seats::round`].
    rounds: Vec<Vec<usize>>,
    jobs: Board,
    /// Jobs of one task, for the first worker alone.
    errands: Board,
    /// How an errand reaches that worker. It holds one: an errand that was never picked up is over, and is replaced.
    inbox: ArrayQueue<Job>,
    sleepers: Sleepers,
    /// While it is set, a worker that has no job sleeps at once.
    is_resting: atomic::AtomicBool,
    is_closed: atomic::AtomicBool,
}

/// What a worker does next.
enum Call {
    Job(Job),
    Errand,
    Rest,
    Stop,
}

fn serve(shared: &Shared, seat: usize) {
    let mut scratch = Scratch::default();
    let mut last_job = Job::default();
    loop {
        let next_call = || {
            if seat == FIRST_WORKER && !shared.inbox.is_empty() {
                return Some(Call::Errand);
            }
            let job = shared.jobs.job_after(last_job).map(Call::Job);
            job.or_else(|| shared.is_closed.load(Relaxed).then_some(Call::Stop))
        };
        let call_or_rest = || next_call().or_else(|| shared.is_resting.load(Relaxed).then_some(Call::Rest));
        match poll(call_or_rest, AWAKE_FOR) {
            Some(Call::Job(job)) => {
                shared.jobs.drain(job, &shared.rounds[seat], &mut scratch);
                last_job = job;
            }
            Some(Call::Errand) => {
                if let Some(errand) = shared.inbox.pop() {
                    shared.errands.drain(errand, &[0], &mut scratch);
                }
            }
            Some(Call::Stop) => return,
            Some(Call::Rest) | None => shared.sleepers.sleep(seat, || next_call().is_some()),
        }
    }
}

/// Spins, then yields, until `ready` gives something or the time is up.
fn poll<T>(ready: impl Fn() -> Option<T>, patience: Duration) -> Option<T> {
    for _ in 0..SPINS {
        if let Some(found) = ready() {
            return Some(found);
        }
        std::hint::spin_loop();
    }
    let start = Instant::now();
    while start.elapsed() < patience {
        thread::yield_now();
        if let Some(found) = ready() {
            return Some(found);
        }
    }
    None
}

/// What belongs to the thread that posts jobs. A pool has one, so whoever borrows it is the only one to post.
#[derive(Default)]
struct Leader {
    scratch: Scratch,
    #[cfg(test)]
    barriers: usize,
}

impl Leader {
    fn run(&mut self, shared: &Shared, tasks: usize, work: &Work) -> Result<()> {
        if shared.seats.threads().min(tasks) <= 1 {
            let alone = AssertUnwindSafe(|| (0..tasks).for_each(|task| work(task, &mut self.scratch)));
            return catch_unwind(alone).map_err(|_| task_panicked());
        }
        #[cfg(test)]
        {
            self.barriers += 1;
        }
        // SAFETY: this is the pool's one leader, and nothing below returns or unwinds before the job has an outcome.
        let job = unsafe { shared.jobs.post(&work, tasks) };
        shared.sleepers.wake_all();
        shared.jobs.drain(job, &shared.rounds[0], &mut self.scratch);
        poll(|| shared.jobs.outcome(job), Duration::MAX).and_then(|outcome| outcome.ok()).ok_or_else(task_panicked)
    }
}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    leader: Leader,
    /// Until it is taken.
    relay: Option<Relay>,
    /// Whether its threads leave no processor, not even a core's second thread, for any other work.
    fills_machine: bool,
}

impl Pool {
    /// A pool of `threads` busy threads, counting the caller's, that run wherever the system puts them.
    #[cfg(test)]
    pub(crate) fn new(threads: usize) -> Result<Self> {
        Self::seated(Seats::new([threads]), |_| ())
    }

    /// A pool with a worker in each seat but the caller's. It returns once each has called `on_start` with its seat.
    pub(crate) fn seated(seats: Seats, on_start: impl Fn(usize) + Clone + Send + 'static) -> Result<Self> {
        let threads = seats.threads();
        let shared = Arc::new(Shared {
            rounds: (0..threads).map(|seat| seats.round(seat)).collect(),
            seats,
            jobs: Board::new(threads),
            errands: Board::new(1),
            inbox: ArrayQueue::new(1),
            sleepers: Sleepers::new(threads),
            is_resting: atomic::AtomicBool::new(false),
            is_closed: atomic::AtomicBool::new(false),
        });
        let relay = (threads > FIRST_WORKER).then(|| Relay::new(Arc::clone(&shared)));
        let fills_machine = threads >= thread::available_parallelism().map_or(1, usize::from);
        let mut pool = Self { shared, workers: Vec::new(), leader: Leader::default(), relay, fills_machine };
        let starting = WaitGroup::new();
        for seat in FIRST_WORKER..threads {
            let shared = Arc::clone(&pool.shared);
            let on_start = on_start.clone();
            let starting = starting.clone();
            let worker = thread::Builder::new().name(format!("hotseat-cpu-{seat}")).spawn(move || {
                on_start(seat);
                drop(starting);
                serve(&shared, seat);
            });
            pool.workers.push(worker.map_err(|error| failure(format!("cannot start {threads} threads: {error}")))?);
        }
        starting.wait();
        Ok(pool)
    }

    pub(crate) fn seats(&self) -> &Seats {
        &self.shared.seats
    }

    pub(crate) fn threads(&self) -> usize {
        self.seats().threads()
    }

    /// The pool's one relay. A pool without workers has none.
    pub(crate) fn take_relay(&mut self) -> Option<Relay> {
        self.relay.take()
    }

    /// The jobs so far in which workers could take part.
    #[cfg(test)]
    pub(crate) fn barriers(&self) -> usize {
        self.leader.barriers
    }

    /// Waits for something that other threads provide, such as a read from disk. Where polling workers would take their
    /// processors, the workers sleep meanwhile.
    pub(crate) fn rest_during<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        self.shared.is_resting.store(self.fills_machine, Relaxed);
        let result = wait();
        self.shared.is_resting.store(false, Relaxed);
        result
    }

    /// Calls `work` once for each task, and returns when all have finished.
    pub(crate) fn run(&mut self, tasks: usize, work: &Work) -> Result<()> {
        self.leader.run(&self.shared, tasks, work)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Relaxed);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        for worker in self.workers.drain(..) {
            let _tasks_report_their_own_panics = worker.join();
        }
    }
}

fn failure(detail: String) -> Error {
    Error::Device { device: "cpu".into(), detail }
}

fn task_panicked() -> Error {
    failure("a kernel panicked, which is a bug in Hotseat".into())
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn every_task_runs_once() {
        let mut pool = Pool::new(6).unwrap();
        for tasks in (0..40).cycle().take(4000) {
            let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, &|task, _| _ = runs[task].fetch_add(1, Relaxed)).unwrap();
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }

    #[test]
    fn the_caller_and_a_parked_worker_both_work() {
        let mut pool = Pool::new(2).unwrap();
        thread::sleep(AWAKE_FOR * 20);
        let (both, threads) = (Barrier::new(2), ArrayQueue::new(2));
        let meet = |_, _: &mut Scratch| {
            both.wait();
            threads.force_push(thread::current().id());
        };
        pool.run(2, &meet).unwrap();
        assert_eq!(threads.into_iter().filter(|&id| id == thread::current().id()).count(), 1);
    }

    #[test]
    fn those_who_are_woken_wake_the_rest() {
        let mut pool = Pool::new(40).unwrap();
        for _ in 0..3 {
            thread::sleep(AWAKE_FOR * 50);
            let all = Barrier::new(40);
            let last_to_come = AtomicUsize::new(0);
            pool.run(40, &|_, _| _ = last_to_come.fetch_add(all.wait().is_leader().into(), Relaxed)).unwrap();
            assert_eq!(last_to_come.into_inner(), 1);
        }
    }

    #[test]
    fn a_job_ends_though_no_worker_ever_looks_at_it() {
        let mut pool = Pool::seated(Seats::new([12, 12]), |_| ()).unwrap();
        pool.shared.is_closed.store(true, Relaxed);
        for worker in pool.workers.drain(..) {
            worker.thread().unpark();
            worker.join().unwrap();
        }
        let sum = AtomicUsize::new(0);
        pool.run(100, &|task, _| _ = sum.fetch_add(task, Relaxed)).unwrap();
        assert_eq!(sum.into_inner(), 4950);
    }

    #[test]
    fn a_panic_is_an_error_and_the_pool_goes_on() {
        let mut pool = Pool::new(3).unwrap();
        assert!(pool.run(9, &|task, _| assert_ne!(task, 7)).is_err());
        assert!(pool.run(9, &|_, _| ()).is_ok());
    }
}
