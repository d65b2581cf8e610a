//! Turning a panic in someone else's code into an error.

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
pub(crate) struct Poison(Option<String>);

impl Poison {
    pub(crate) fn guard<T>(&mut self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = self.0.clone().map_or_else(|| contain(work), |message| Err(Error::Panicked(message)));
        if let Err(Error::Panicked(message)) = &outcome {
            self.0 = Some(message.clone());
        }
        outcome
    }
}
