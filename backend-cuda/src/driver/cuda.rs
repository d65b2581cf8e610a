//! The CUDA driver. Kernels are compiled by NVRTC, for the device at hand, when they are first used.

#![expect(unsafe_code)]

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaStream, DevicePtr, DriverError, PinnedHostSlice, result, sys,
};
use candle_core::cuda::cudarc::nvrtc::{self, CompileOptions, Ptx};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{Device, Result, Storage, Tensor, bail};
use hotseat_backend_api::HostBytes;

use super::{Driver, Stream};
use crate::kernels::{Argument, Kernel};

/// The compute capabilities that brought the tensor cores' instructions that we use, and overlapping launches.
const FIRST_WITH_TENSOR_CORES: (i32, i32) = (7, 5);
const FIRST_WITH_OVERLAP: (i32, i32) = (9, 0);
/// Downloads up to this size land in pinned memory, which takes one wait for all their parts.
const LANDING_FLOATS: usize = 1 << 20;

pub(super) struct Cuda {
    device: Device,
    compute: Arc<CudaStream>,
    copy: Arc<CudaStream>,
    capability: (i32, i32),
    multiprocessors: usize,
    free_at_first: usize,
    functions: Mutex<HashMap<Kernel, CudaFunction>>,
    pinned: Mutex<Vec<HostBytes>>,
    landing: Mutex<PinnedHostSlice<f32>>,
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
        let multiprocessors = context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        // SAFETY: `download` reads only what it has just copied there.
        let landing = unsafe { context.alloc_pinned_with_flags(LANDING_FLOATS, 0) }.w()?;
        Ok(Self {
            copy: context.new_stream().w()?,
            capability: context.compute_capability().w()?,
            multiprocessors: multiprocessors.w()? as usize,
            landing: Mutex::new(landing),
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

    /// A kernel's handle, which lasts as long as the driver.
    fn function(&self, kernel: Kernel) -> Result<sys::CUfunction> {
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = functions.get(&kernel) {
            return Ok(function.cu_function());
        }
        let (major, minor) = self.capability;
        let module = self.compute.context().load_module(compile(kernel, &format!("compute_{major}{minor}"))?).w()?;
        let function = module.load_function(&kernel.name()).w()?;
        Ok(functions.entry(kernel).or_insert(function).cu_function())
    }

    /// Copies tensors into a slice of their size, and waits for that.
    fn download_into(&self, parts: &[Tensor], mut target: &mut [f32]) -> Result<()> {
        let sources = parts.iter().map(|part| Argument::Tensor(part, 0).encode(|tensor| self.address(tensor)));
        let sources = sources.collect::<Result<Vec<u64>>>()?;
        self.compute.context().bind_to_thread().w()?;
        let queued = parts.iter().zip(sources).try_for_each(|(part, source)| {
            let (own, rest) = std::mem::take(&mut target).split_at_mut(part.elem_count());
            target = rest;
            // SAFETY: the source is a contiguous tensor of this length, and the target outlives the wait below.
            unsafe { result::memcpy_dtoh_async(own, source, self.compute.cu_stream()) }
        });
        queued.and(self.compute.synchronize()).w()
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

    fn download(&self, parts: &[Tensor], out: &mut Vec<f32>) -> Result<()> {
        let floats = parts.iter().map(Tensor::elem_count).sum();
        out.resize(floats, 0.0);
        if floats > LANDING_FLOATS {
            return self.download_into(parts, out);
        }
        let mut landing = self.landing.lock().unwrap_or_else(PoisonError::into_inner);
        let landing = &mut landing.as_mut_slice().w()?[..floats];
        self.download_into(parts, landing)?;
        out.copy_from_slice(landing);
        Ok(())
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

    fn has_tensor_cores(&self) -> bool {
        self.capability >= FIRST_WITH_TENSOR_CORES
    }

    fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    fn launch(&self, kernel: Kernel, blocks: [usize; 3], arguments: &[Argument]) -> Result<()> {
        let function = self.function(kernel)?;
        let values = arguments.iter().map(|argument| argument.encode(|tensor| self.address(tensor)));
        let mut values = values.collect::<Result<Vec<u64>>>()?;
        let mut pointers: Vec<*mut c_void> = values.iter_mut().map(|value| std::ptr::from_mut(value).cast()).collect();

        // Every kernel calls `await_earlier_kernels`, so it may start before the one before it has ended.
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let [x, y, z] = blocks.map(|blocks| blocks as u32);
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: kernel.threads(),
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: self.compute.cu_stream(),
            attrs: &raw mut overlap,
            numAttrs: (self.capability >= FIRST_WITH_OVERLAP).into(),
        };
        self.compute.context().bind_to_thread().w()?;
        // SAFETY: the arguments are in the kernel's order, each in the low bytes of a word, and `Op::check` has kept
        // every view within its tensor.
        unsafe { sys::cuLaunchKernelEx(&raw const config, function, pointers.as_mut_ptr(), std::ptr::null_mut()) }
            .result()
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
