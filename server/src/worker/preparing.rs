//! Making a request's tokens and its sampler on a thread of their own. A long conversation takes a second to tokenise, and
//! the others' replies go on meanwhile.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use hotseat_runner::Interrupt;

use crate::prepare::{Prepared, prepare};
use crate::queue::Unparsed;
use crate::refusal::{Refusal, Result};
use crate::request::Completion;
use crate::status::Status;

/// As much as a main thread has, since templates and grammars are read recursively.
const STACK_BYTES: usize = 8 << 20;

pub(super) struct Preparation(Receiver<Result<Prepared>>);

fn read_and_prepare(unparsed: Unparsed, model: &Status) -> Result<Prepared> {
    prepare(model, Completion::new(unparsed.body.fields()?, unparsed.dialect)?)
}

impl Preparation {
    /// `wake` is raised when it is done.
    pub(super) fn start(unparsed: Unparsed, model: Arc<Status>, wake: Interrupt) -> Result<Self> {
        let (sender, outcome) = mpsc::channel();
        let work = move || {
            _ = sender.send(read_and_prepare(unparsed, &model));
            wake.raise();
        };
        let thread = std::thread::Builder::new().name("hotseat-prepare".into()).stack_size(STACK_BYTES);
        thread.spawn(work).map_err(Refusal::failure)?;
        Ok(Self(outcome))
    }

    /// Its outcome, if that comes within the time.
    pub(super) fn wait(&self, patience: Duration) -> Option<Result<Prepared>> {
        match self.0.recv_timeout(patience) {
            Ok(outcome) => Some(outcome),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(Refusal::failure("reading the request panicked"))),
        }
    }
}
