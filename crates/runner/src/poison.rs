//! Turning a panic in someone else's code into an error.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, Result};

/// A policy that panics may have been given slots that were never filled, so nothing more runs until it is cleared.
#[derive(Default)]
pub(crate) struct Poison(Option<String>);

impl Poison {
    pub(crate) fn guard<T>(&mut self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(message) = &self.0 {
            return Err(Error::Panicked(message.clone()));
        }
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(Error::Panicked(self.0.insert(message.unwrap_or("with no message").into()).clone()))
        })
    }
}
