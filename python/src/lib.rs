//! The native half of the Python package `hotseat`, whose other half is in `hotseat/`.
//!
//! The Python half is the public API: it has the signatures and docstrings, and checks its arguments. Only what a
//! policy is given for each event is public as it is defined here, since a wrapper would slow every event.
//! `hotseat/_native.pyi` has the types of this module, and mypy's `stubtest` holds the two together.

#![cfg(feature = "extension")]

mod arrays;
mod errors;
mod inputs;
mod machine;
mod options;
mod policy;
mod stop;
mod studies;
mod sweep;
mod trace;

/// The native half of `hotseat`. Import from `hotseat` itself.
#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        machine::{describe, planned_machine, predict, presets},
        policy::{DecodeToken, Event, Geometry, Pool, PrefillToken, Setup, Slots, builtin_policies, check_policy},
        studies::{Studies, Study},
        sweep::Sweep,
        trace::Trace,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
