//! What `cargo bench` and `gpu-check` both time on a GPU: each kernel, at sizes that do not depend on the card.
//!
//! A [`Case`](cases::Case) is one kernel that has been set up on a device, and [`kernels`] lists them all by name.

pub mod cases;
mod catalogue;
mod rig;

pub use catalogue::{COMMON_TYPES, Kernel, kernels};
pub use rig::{Rig, Rigs, Sizes};
