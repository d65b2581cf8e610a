//! candle's CPU device, with a copy stream that is as late as the protocol allows: a copy happens only when something
//! waits for it. A missing wait then shows as a wrong answer.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Result, Tensor, bail};
use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, OpenOptions, Plugin};

use super::{Driver, Stream};
use crate::backend::CandleBackend;
use crate::kernels::{Argument, Kernel};

/// Offers `candle0`: the CUDA back end's own code on candle's CPU device. It is slow, and serves to test that code.
#[derive(Clone, Copy, Debug, Default)]
pub struct CandleCpuPlugin;

impl Plugin for CandleCpuPlugin {
    fn name(&self) -> &'static str {
        "candle"
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        vec![DeviceInfo::new("candle0", "candle's CPU device", DeviceKind::Software)]
    }

    fn open(&self, device: &DeviceInfo, _: &OpenOptions) -> hotseat_backend_api::Result<Box<dyn Backend>> {
        Ok(Box::new(CandleBackend::new(Arc::new(Host::default()), device.clone())))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    stream: Stream,
    /// What had been queued on that stream: copies, or for the compute stream events.
    pub(crate) position: usize,
    time: Instant,
}

#[derive(Default)]
pub(crate) struct Streams {
    pending: VecDeque<(Tensor, usize, Vec<u8>)>,
    copied: usize,
    recorded: usize,
    /// The latest of the compute stream's events that the copy stream has been told to wait for.
    pub(crate) copies_follow: usize,
}

#[derive(Default)]
pub(crate) struct Host {
    streams: Mutex<Streams>,
    #[cfg(test)]
    pub(crate) emulator: Option<super::emulator::Emulator>,
    /// Whether the emulated GPU is one from before tensor cores.
    pub(crate) lacks_tensor_cores: bool,
}

impl Host {
    pub(crate) fn streams(&self) -> MutexGuard<'_, Streams> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn copy_now(to: &Tensor, byte_offset: usize, bytes: &[u8]) -> Result<()> {
    let size = to.dtype().size_in_bytes();
    let source = match to.dtype() {
        DType::U8 => Tensor::new(bytes, to.device())?,
        dtype => Tensor::from_raw_buffer(bytes, dtype, &[bytes.len() / size], to.device())?,
    };
    to.flatten_all()?.slice_set(&source, 0, byte_offset / size)
}

impl Driver for Host {
    type Event = Event;

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn copy(&self, stream: Stream, to: &Tensor, byte_offset: usize, bytes: &[u8]) -> Result<()> {
        if stream == Stream::Compute {
            return copy_now(to, byte_offset, bytes);
        }
        self.streams().pending.push_back((to.clone(), byte_offset, bytes.to_vec()));
        Ok(())
    }

    fn record(&self, stream: Stream, _timed: bool) -> Result<Event> {
        let mut streams = self.streams();
        streams.recorded += usize::from(stream == Stream::Compute);
        let position = if stream == Stream::Copy { streams.copied + streams.pending.len() } else { streams.recorded };
        Ok(Event { stream, position, time: Instant::now() })
    }

    fn order(&self, stream: Stream, after: &Event) -> Result<()> {
        if (stream, after.stream) == (Stream::Copy, Stream::Compute) {
            let mut streams = self.streams();
            streams.copies_follow = streams.copies_follow.max(after.position);
        }
        self.wait(after)
    }

    fn wait(&self, event: &Event) -> Result<()> {
        let mut streams = self.streams();
        while event.stream == Stream::Copy && streams.copied < event.position {
            streams.copied += 1;
            streams.pending.pop_front().map_or(Ok(()), |(to, offset, bytes)| copy_now(&to, offset, &bytes))?;
        }
        Ok(())
    }

    fn between(&self, earlier: &Event, later: &Event) -> Result<Duration> {
        Ok(later.time - earlier.time)
    }

    fn has_kernels(&self) -> bool {
        #[cfg(test)]
        return self.emulator.is_some();
        #[cfg(not(test))]
        false
    }

    fn has_tensor_cores(&self) -> bool {
        self.has_kernels() && !self.lacks_tensor_cores
    }

    /// Few, so that small tests meet launches of every shape.
    fn multiprocessors(&self) -> usize {
        8
    }

    fn launch(&self, kernel: Kernel, blocks: [usize; 3], arguments: &[Argument]) -> Result<()> {
        #[cfg(test)]
        if let Some(emulator) = &self.emulator {
            return emulator.launch(kernel, blocks, arguments);
        }
        bail!("the CPU device cannot launch {kernel:?} on {blocks:?} with {} arguments", arguments.len())
    }
}
