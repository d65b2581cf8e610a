//! Hotseat's back end for NVIDIA GPUs, written against a candle `Device`.
//!
//! Every operation has a twin in candle's operations, which runs on any device. A kernel of our own takes the twin's
//! place, once the two have agreed on that very device. Only `driver/cuda*.rs` need CUDA, and the feature `cuda`; all
//! else also runs on candle's CPU device, as [`CandleCpuPlugin`], which holds dense weights as floats.
//!
//! ```
//! use hotseat_backend_api::Plugin;
//!
//! assert_eq!(hotseat_backend_cuda::CandleCpuPlugin.devices()[0].id, "candle0");
//! ```

mod backend;
#[cfg(feature = "cuda")]
mod basics;
mod delta;
mod driver;
mod graphs;
mod kernels;
mod kv_memory;
mod ops;
mod overlap;
mod queue;
mod reads;
mod recording;
mod saving;
mod slots;
mod spans;
mod strict;
mod trust;
mod twins;
mod weights;

#[cfg(test)]
mod tests;

pub use driver::counting::CountingPlugin;
#[cfg(feature = "cuda")]
pub use driver::cuda_plugin::CudaPlugin;
pub use driver::host::CandleCpuPlugin;
