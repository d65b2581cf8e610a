//! What a device offers beyond candle: a second stream, events, and kernels of our own.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
pub(crate) mod cuda_plugin;
#[cfg(test)]
pub(crate) mod emulator;
pub(crate) mod host;

use std::time::Duration;

use candle_core::{Device, Result, Tensor};
use hotseat_backend_api::HostBytes;

use crate::kernels::{Argument, Kernel};
use crate::strict;

/// Work on one stream runs in order. Between streams only [`Driver::order`] orders it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    /// The one that candle's operations use.
    Compute,
    Copy,
}

pub(crate) trait Driver: Send + Sync + 'static {
    /// A point in a stream.
    type Event: Clone + Send + Sync;

    fn device(&self) -> &Device;

    /// Queues a copy into a contiguous tensor. `bytes` may be reused at once, unless they are pinned.
    fn copy(&self, stream: Stream, to: &Tensor, byte_offset: usize, bytes: &[u8]) -> Result<()>;

    /// Waits for the compute stream, and fetches contiguous tensors of floats, one after another.
    fn download(&self, parts: &[Tensor], out: &mut Vec<f32>) -> Result<()> {
        *out = strict::download(parts)?;
        Ok(())
    }

    fn record(&self, stream: Stream, timed: bool) -> Result<Self::Event>;

    /// Holds back what is queued on a stream from now on, until an event has passed.
    fn order(&self, stream: Stream, after: &Self::Event) -> Result<()>;

    /// Blocks until an event has passed.
    fn wait(&self, event: &Self::Event) -> Result<()>;

    /// The time between two timed events that have passed.
    fn between(&self, earlier: &Self::Event, later: &Self::Event) -> Result<Duration>;

    fn has_kernels(&self) -> bool;

    fn has_tensor_cores(&self) -> bool;

    /// How many the device has. Launches are shaped to fill them.
    fn multiprocessors(&self) -> usize;

    /// Queues a kernel on the compute stream, compiling it the first time.
    fn launch(&self, kernel: Kernel, blocks: [usize; 3], arguments: &[Argument]) -> Result<()>;

    /// Lets the copy stream read these bytes directly, for as long as the driver lives.
    fn pin(&self, _bytes: &HostBytes) -> Result<()> {
        Ok(())
    }

    /// The device memory that has been taken since it was opened.
    fn memory_in_use(&self) -> Option<u64> {
        None
    }
}
