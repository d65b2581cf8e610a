//! The CUDA driver. Kernels are compiled by NVRTC, for the device at hand, when they are first used.

#![expect(unsafe_code)]

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaStream, DevicePtr, DriverError, LaunchConfig, PushKernelArg, result, sys,
};
use candle_core::cuda::cudarc::nvrtc::{self, CompileOptions, Ptx};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{Device, Result, Storage, Tensor, bail};
use hotseat_backend_api::HostBytes;

use super::{Driver, Stream};
use crate::kernels::{Argument, Kernel};

pub(super) struct Cuda {
    device: Device,
    compute: Arc<CudaStream>,
    copy: Arc<CudaStream>,
    architecture: String,
    free_at_first: usize,
    functions: Mutex<HashMap<Kernel, CudaFunction>>,
    pinned: Mutex<Vec<HostBytes>>,
}

/// PTX for an architecture such as `compute_90`. For one such as `sm_90` it is also assembled, which checks its limits.
pub(super) fn compile(kernel: Kernel, architecture: &str) -> Result<Ptx> {
    let options = vec![format!("--gpu-architecture={architecture}"), "--std=c++17".into()];
    nvrtc::compile_ptx_with_opts(kernel.source(), CompileOptions { options, ..CompileOptions::default() }).w()
}

impl Cuda {
    pub(super) fn open(ordinal: usize) -> Result<Self> {
        // Not `new_cuda`, whose stream is a different one in every thread.
        let device = Device::new_cuda_with_stream(ordinal)?;
        let compute = device.as_cuda_device()?.cuda_stream();
        let context = compute.context();
        // SAFETY: nothing has been allocated yet. All tensors live on the compute stream, and `slots.rs` orders the
        // copy stream's use of them. Tracking would make every upload wait for every reader of the arena.
        unsafe { context.disable_event_tracking() };
        if context.has_async_alloc() {
            keep_freed_memory(context).w()?;
        }
        let (major, minor) = context.compute_capability().w()?;
        Ok(Self {
            copy: context.new_stream().w()?,
            architecture: format!("compute_{major}{minor}"),
            free_at_first: context.mem_get_info().w()?.0,
            functions: Mutex::default(),
            pinned: Mutex::default(),
            device,
            compute,
        })
    }

    fn stream(&self, stream: Stream) -> &CudaStream {
        if stream == Stream::Copy { &self.copy } else { &self.compute }
    }

    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let Storage::Cuda(storage) = &*tensor.storage_and_layout().0 else { bail!("a tensor is not on the GPU") };
        Ok(match &storage.slice {
            CudaStorageSlice::U8(values) => values.device_ptr(&self.compute).0,
            CudaStorageSlice::U32(values) => values.device_ptr(&self.compute).0,
            CudaStorageSlice::F16(values) => values.device_ptr(&self.compute).0,
            CudaStorageSlice::F32(values) => values.device_ptr(&self.compute).0,
            _ => bail!("no kernel takes {:?}", tensor.dtype()),
        })
    }
}

/// By default the stream-ordered pool hands its memory back at every wait, and must then ask for it again.
fn keep_freed_memory(context: &CudaContext) -> std::result::Result<(), DriverError> {
    let (mut pool, mut threshold) = (std::ptr::null_mut(), u64::MAX);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: both pointers are to locals of the types that the calls document.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&raw mut pool, context.cu_device()).result()?;
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()).result()
    }
}

impl Driver for Cuda {
    type Event = Arc<CudaEvent>;

    fn device(&self) -> &Device {
        &self.device
    }

    fn copy(&self, stream: Stream, to: &Tensor, byte_offset: usize, bytes: &[u8]) -> Result<()> {
        if byte_offset.saturating_add(bytes.len()) > to.elem_count() * to.dtype().size_in_bytes() {
            bail!("{} bytes at {byte_offset} are beyond {to:?}", bytes.len());
        }
        let address = Argument::Tensor(to, 0).encode(|tensor| self.address(tensor))? + byte_offset as u64;
        self.compute.context().bind_to_thread().w()?;
        // SAFETY: the target was just checked. Pageable bytes are staged before the call returns, and pinned ones are
        // read-only and kept alive by `self.pinned`.
        unsafe { result::memcpy_htod_async(address, bytes, self.stream(stream).cu_stream()) }.w()
    }

    fn record(&self, stream: Stream, timed: bool) -> Result<Self::Event> {
        self.stream(stream).record_event(timed.then_some(sys::CUevent_flags::CU_EVENT_DEFAULT)).map(Arc::new).w()
    }

    fn order(&self, stream: Stream, after: &Self::Event) -> Result<()> {
        self.stream(stream).wait(after).w()
    }

    fn wait(&self, event: &Self::Event) -> Result<()> {
        event.synchronize().w()
    }

    fn between(&self, earlier: &Self::Event, later: &Self::Event) -> Result<Duration> {
        Ok(Duration::from_secs_f64(f64::from(earlier.elapsed_ms(later).w()?.max(0.0)) / 1e3))
    }

    fn has_kernels(&self) -> bool {
        true
    }

    fn launch(&self, kernel: Kernel, blocks: [usize; 3], arguments: &[Argument]) -> Result<()> {
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        if let std::collections::hash_map::Entry::Vacant(entry) = functions.entry(kernel) {
            let module = self.compute.context().load_module(compile(kernel, &self.architecture)?).w()?;
            entry.insert(module.load_function("kernel").w()?);
        }
        let values = arguments
            .iter()
            .map(|argument| argument.encode(|tensor| self.address(tensor)))
            .collect::<Result<Vec<u64>>>()?;
        let mut launch = self.compute.launch_builder(&functions[&kernel]);
        values.iter().for_each(|value| _ = launch.arg(value));
        let grid_dim = blocks.map(|blocks| blocks as u32).into();
        // SAFETY: the arguments are in the kernel's order, each in the low bytes of a word, and `Op::check` has kept
        // every view within its tensor.
        unsafe { launch.launch(LaunchConfig { grid_dim, block_dim: (kernel.threads(), 1, 1), shared_mem_bytes: 0 }) }
            .map(drop)
            .w()
    }

    fn pin(&self, bytes: &HostBytes) -> Result<()> {
        self.compute.context().bind_to_thread().w()?;
        // SAFETY: the memory is only read, and stays mapped until `drop` has unregistered it.
        unsafe { sys::cuMemHostRegister_v2(start_of(bytes), bytes.len(), sys::CU_MEMHOSTREGISTER_READ_ONLY) }
            .result()
            .w()?;
        self.pinned.lock().unwrap_or_else(PoisonError::into_inner).push(bytes.clone());
        Ok(())
    }

    fn memory_in_use(&self) -> Option<u64> {
        Some(self.free_at_first.saturating_sub(self.compute.context().mem_get_info().ok()?.0) as u64)
    }
}

fn start_of(bytes: &HostBytes) -> *mut c_void {
    bytes.as_ptr().cast_mut().cast()
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let _a_lost_device_reads_nothing_more = self.copy.synchronize();
        for bytes in self.pinned.get_mut().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: `pin` registered this address, and no copy is left to read it.
            let _nothing_to_do_about_it = unsafe { sys::cuMemHostUnregister(start_of(bytes)) };
        }
    }
}
