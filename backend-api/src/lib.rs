//! What a Hotseat back end is.
//!
//! A [`Backend`] holds weights and activations and runs a small set of coarse [`Op`]s on them. It never names a model
//! family. This crate also defines the weight formats, the tiled layout that every device reads, and the
//! [`conformance`] suite that every back end runs.
//!
//! ```
//! use hotseat_backend_api::{DType, Matrix};
//!
//! let rows = Matrix::random(DType::Q4_K, 16, 256, 7)?;
//! assert_eq!(rows.bytes().len(), 16 * 144);
//! assert_eq!(rows.to_tiled()?.to_f32(), rows.to_f32());
//! # Ok::<(), hotseat_backend_api::Error>(())
//! ```

mod backend;
mod blocks;
pub mod codebook;
pub mod conformance;
mod dtype;
mod error;
mod experts;
mod extensions;
mod feed;
mod host;
mod host_pool;
mod matrix;
pub mod op;
mod overlap;
pub mod passes;
mod random;
mod table;
pub mod tiling;
mod view;
pub mod wide;

pub use backend::{Backend, DeviceInfo, DeviceKind, Numa, OpenOptions, Plugin, SlotWriter, ThreadTrial, Usage};
pub use dtype::DType;
pub use error::{Error, Result};
pub use experts::{ExpertShape, ExpertStore};
pub use extensions::Extensions;
#[doc(hidden)]
pub use feed::{Delivery, ExpertFeed};
pub use host::{HostBytes, HostMemory};
#[doc(hidden)]
pub use host_pool::{HostBuffer, HostPool};
pub use matrix::{Layout, Matrix};
pub use op::Op;
pub use overlap::Overlap;
pub use table::IdTable;
pub use view::{BufferId, MatrixId, PoolId, StateId, View};
