//! One read of an expert, or of a run of neighbouring experts, from its first request to its filled memory.
//!
//! A reading costs nothing until a reader begins it. It then takes a buffer, which is cut into one part for each
//! *piece*: a stretch of a file that one system call reads. So several readers can work on one expert at once.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use hotseat_backend_api::{HostBuffer, HostBytes, HostPool, Matrix};
use hotseat_cache_policies::trace::Phase;

use crate::disk::{DiskLayer, Piece, Scratch};
use crate::poison::contain;
use crate::tier::ExpertId;
use crate::{Error, Result};

/// What is to be read, and into what.
pub(super) struct Request {
    pub(super) layer: usize,
    pub(super) files: Arc<DiskLayer>,
    pub(super) experts: Range<usize>,
    pub(super) buffers: HostPool,
    /// The phase that its bytes are counted in.
    pub(super) phase: Phase,
}

/// When the last owner drops it, its buffer is free again, and it is cancelled if it has not begun.
pub(super) struct Reading {
    request: Request,
    progress: Mutex<Progress>,
    /// Each expert's gate, up and down, once every piece has arrived.
    outcome: OnceLock<Result<Vec<[Matrix; 3]>>>,
}

#[derive(Default)]
struct Progress {
    is_needed: bool,
    has_begun: bool,
    unread: VecDeque<Task>,
    /// By piece.
    filled: Vec<Option<HostBytes>>,
}

/// One piece, and the memory that it goes to.
pub(super) struct Task {
    number: usize,
    piece: Piece,
    out: HostBuffer,
}

/// What has become of a [`Task`].
pub(super) struct TaskResult {
    number: usize,
    pub(super) file_bytes: usize,
    filled: Result<HostBytes>,
}

impl Reading {
    pub(super) fn new(request: Request) -> Self {
        Self { request, progress: Mutex::default(), outcome: OnceLock::new() }
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn first_expert(&self) -> ExpertId {
        ExpertId { layer: self.request.layer, expert: self.request.experts.start }
    }

    pub(super) fn experts(&self) -> Range<usize> {
        self.request.experts.clone()
    }

    pub(super) fn phase(&self) -> Phase {
        self.request.phase
    }

    /// Whether it has taken its buffer.
    pub(super) fn has_begun(&self) -> bool {
        self.progress().has_begun
    }

    pub(super) fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.outcome.get(), Some(Err(_)))
    }

    /// Whether a step waits for it, or will.
    pub(super) fn is_needed(&self) -> bool {
        self.progress().is_needed
    }

    pub(super) fn mark_needed(&self) {
        self.progress().is_needed = true;
    }

    /// Each expert's matrices. It must have ended.
    pub(super) fn matrices(&self) -> Result<&[[Matrix; 3]]> {
        match self.outcome.get().expect("a reading is looked at only once it has ended") {
            Ok(matrices) => Ok(matrices),
            Err(error) => Err(for_another_waiter(error)),
        }
    }

    /// The next piece that no reader has taken. If there is no memory for the first, the reading ends with that error.
    pub(super) fn take_task(&self) -> Option<Task> {
        let mut progress = self.progress();
        if !progress.has_begun {
            progress.has_begun = true;
            match contain(|| self.tasks()) {
                Ok(tasks) => progress.unread = tasks,
                Err(error) => _ = self.outcome.set(Err(error)),
            }
            progress.filled = vec![None; progress.unread.len()];
        }
        progress.unread.pop_front()
    }

    fn tasks(&self) -> Result<VecDeque<Task>> {
        let Request { files, experts, buffers, .. } = &self.request;
        // Waiting for a buffer could wait for ever, since its holder may be waiting for this very read. Whoever asks
        // for reads keeps to the number of spare buffers, so one of its own is seldom needed, and soon freed.
        let mut buffer = match buffers.lend() {
            Some(buffer) => buffer,
            None => HostPool::new(1, buffers.buffer_bytes())?.lend().expect("a new pool has a free buffer"),
        };
        let mut tasks = VecDeque::new();
        for (number, piece) in files.pieces(experts.clone()).into_iter().enumerate() {
            let out = buffer.split_first(piece.buffer_bytes());
            tasks.push_back(Task { number, piece, out });
        }
        Ok(tasks)
    }

    /// Blocks until the piece has been read.
    pub(super) fn read(&self, Task { number, piece, mut out }: Task, scratch: &mut Scratch) -> TaskResult {
        match contain(|| self.request.files.read(&piece, &mut out, scratch)) {
            Ok(()) => TaskResult { number, file_bytes: piece.file_bytes(), filled: Ok(out.freeze()) },
            Err(error) => TaskResult { number, file_bytes: 0, filled: Err(error) },
        }
    }

    /// Takes a piece in. The reading ends with its last piece, or with its first error.
    pub(super) fn finish_task(&self, TaskResult { number, filled, .. }: TaskResult) {
        let mut progress = self.progress();
        if self.has_ended() {
            return;
        }
        let outcome = match filled {
            Ok(bytes) => {
                progress.filled[number] = Some(bytes);
                let Some(pieces) = progress.filled.iter().cloned().collect::<Option<Vec<_>>>() else { return };
                contain(|| self.request.files.matrices(self.experts(), &pieces))
            }
            Err(error) => Err(error),
        };
        progress.unread = VecDeque::new();
        progress.filled = Vec::new();
        _ = self.outcome.set(outcome);
    }
}

/// The same error again, since a layer and an upload may both wait for one read.
fn for_another_waiter(error: &Error) -> Error {
    match error {
        Error::Disk(error) => Error::Disk(error.clone()),
        other => {
            hotseat_backend_api::Error::Device { device: "the disk's reader".into(), detail: other.to_string() }.into()
        }
    }
}
