//! Turning a panic in someone else's code, a policy or a back end, into an error.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, Result};

/// For work in which a panic spoils nothing.
pub(crate) fn contain<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::Panicked(message.unwrap_or("with no message").into()))
    })
}

/// A policy that panics may have been given slots that were never filled, so nothing more runs until it is cleared.
#[derive(Default)]
pub(crate) struct Poison {
    panic_message: Option<String>,
}

impl Poison {
    /// Does the work, unless earlier work panicked.
    pub(crate) fn guard<T>(&mut self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(message) = &self.panic_message {
            return Err(Error::Panicked(message.clone()));
        }
        let outcome = contain(work);
        if let Err(Error::Panicked(message)) = &outcome {
            self.panic_message = Some(message.clone());
        }
        outcome
    }
}
