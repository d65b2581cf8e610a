//! Back ends that pass every call on, and let a test watch and interfere.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use hotseat_backend_api::op::State;
use hotseat_backend_api::*;

use crate::{CandleCpuPlugin, CpuPlugin, Plugins, WgpuPlugin};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Call {
    GpuExperts,
    GpuSubmit,
    GpuRead,
    CpuExperts,
    GpuWrite,
    BeginRecording,
    QueueRecording,
}

/// Whether a read in two halves says that it is ready.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Readiness {
    Always,
    Never,
}

type SharedWriter = Arc<Mutex<Box<dyn SlotWriter>>>;

#[derive(Default)]
pub(crate) struct Controls {
    pub(crate) calls: Mutex<Vec<Call>>,
    /// The size of each read from the GPU.
    pub(crate) floats_read: Mutex<Vec<usize>>,
    /// The fused operations that a GPU has been given.
    pub(crate) fused: AtomicUsize,
    /// Experts, as layer and expert, whose copy on the host is replaced with noise.
    pub(crate) spoilt: Mutex<Vec<(usize, usize)>>,
    pub(crate) writers: Mutex<Vec<SharedWriter>>,
    /// While a test holds this, no upload makes progress.
    pub(crate) link: Mutex<()>,
    /// If this is set, the back ends pass on [`Overlap`] and `enqueue_beside`. Otherwise they are like the first release's.
    pub(crate) overlap: Option<Readiness>,
    pub(crate) declines_experts: bool,
    /// The back ends pass on `read_state` and `write_state`.
    pub(crate) saves: bool,
    pub(crate) saved_states: AtomicUsize,
    /// A GPU claims to support everything, and then refuses the operations that the first release did not have.
    pub(crate) refuses_newer_operations: bool,
    /// The back ends are as old as the first release's in what they claim.
    pub(crate) claims_no_extensions: bool,
    /// A GPU declines a KV cache of more positions than this.
    pub(crate) longest_context: Option<usize>,
    /// A software adapter calls itself a discrete GPU.
    pub(crate) poses_as_discrete: bool,
    /// After this many calls, every call to the GPU fails.
    pub(crate) failure: Option<(usize, Error)>,
    pub(crate) fails_one_submit: AtomicBool,
    pub(crate) gpu_calls: AtomicUsize,
}

impl Controls {
    pub(crate) fn plugins(self: &Arc<Self>) -> Plugins {
        let plugins = Plugins::new(Spy(CpuPlugin, Arc::clone(self))).with(Spy(WgpuPlugin::default(), Arc::clone(self)));
        plugins.with(Spy(CandleCpuPlugin, Arc::clone(self)))
    }

    fn call_gpu(&self) -> Result<()> {
        let calls = self.gpu_calls.fetch_add(1, Ordering::Relaxed);
        self.failure.as_ref().filter(|(allowed, _)| calls >= *allowed).map_or(Ok(()), |(_, error)| Err(error.clone()))
    }
}

pub(crate) struct Spy<T>(pub(crate) T, pub(crate) Arc<Controls>);

impl<P: Plugin> Plugin for Spy<P> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        self.0.devices()
    }

    fn open(&self, device: &DeviceInfo, options: &OpenOptions) -> Result<Box<dyn Backend>> {
        if device.kind != DeviceKind::Cpu {
            self.1.call_gpu()?;
        }
        let inner = self.0.open(device, options)?;
        let mut info = inner.device().clone();
        if self.1.poses_as_discrete && info.kind == DeviceKind::Software {
            info.kind = DeviceKind::Discrete;
        }
        if self.1.claims_no_extensions {
            info.extensions = Extensions::default();
        }
        Ok(Box::new(Watched { inner, info, controls: Arc::clone(&self.1), layers: Vec::new() }))
    }
}

impl SlotWriter for Spy<SharedWriter> {
    fn write(&mut self, slot: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        drop(self.1.link.lock());
        self.1.call_gpu()?;
        self.0.lock().unwrap().write(slot, offset, bytes)
    }

    fn finish(&mut self) -> Result<()> {
        self.0.lock().unwrap().finish()
    }

    fn shares_compute_queue(&self) -> bool {
        self.0.lock().unwrap().shares_compute_queue()
    }
}

struct Watched {
    inner: Box<dyn Backend>,
    info: DeviceInfo,
    controls: Arc<Controls>,
    layers: Vec<(PoolId, ExpertStore)>,
}

impl Watched {
    fn is_cpu(&self) -> bool {
        self.device().kind == DeviceKind::Cpu
    }

    fn checked(&mut self) -> Result<&mut dyn Backend> {
        if !self.is_cpu() {
            self.controls.call_gpu()?;
        }
        Ok(&mut *self.inner)
    }

    fn record(&self, on_cpu: Option<Call>, on_gpu: Call) {
        self.controls.calls.lock().unwrap().extend(if self.is_cpu() { on_cpu } else { Some(on_gpu) });
    }

    fn spoilt_pool(&mut self, pool: PoolId) -> Result<PoolId> {
        let layer = self.layers.iter().position(|(id, _)| *id == pool).unwrap();
        let (store, spoilt) = (&self.layers[layer].1, self.controls.spoilt.lock().unwrap());
        let noise = |matrix: &Matrix| Matrix::random(matrix.dtype(), matrix.rows(), matrix.cols(), 1).unwrap();
        let expert = |expert| match store.matrices(expert) {
            matrices if spoilt.contains(&(layer, expert)) => matrices.each_ref().map(noise),
            matrices => matrices.clone(),
        };
        self.inner.load_experts(&ExpertStore::new((0..store.experts()).map(expert).collect())?)
    }
}

impl Backend for Watched {
    fn device(&self) -> &DeviceInfo {
        &self.info
    }

    fn usage(&self) -> Usage {
        self.inner.usage()
    }

    fn supports(&mut self, op: &Op) -> bool {
        if self.controls.refuses_newer_operations {
            return true;
        }
        self.inner.supports(op) && (self.is_cpu() || !matches!(op, Op::Experts(_)) || !self.controls.declines_experts)
    }

    fn create_buffer(&mut self, floats: usize) -> Result<BufferId> {
        self.checked()?.create_buffer(floats)
    }

    fn create_state(&mut self, state: &State) -> Result<StateId> {
        if let (State::KvCache(cache), Some(longest)) = (state, self.controls.longest_context)
            && cache.context > longest
            && self.info.kind != DeviceKind::Cpu
        {
            return Err(self.info.unsupported("so long a context"));
        }
        self.checked()?.create_state(state)
    }

    fn read_state(&mut self, state: StateId, tokens: usize) -> Result<Vec<u8>> {
        if !self.controls.saves {
            return Err(self.info.unsupported("saving a state"));
        }
        self.controls.saved_states.fetch_add(1, Ordering::Relaxed);
        self.checked()?.read_state(state, tokens)
    }

    fn write_state(&mut self, state: StateId, tokens: usize, bytes: &[u8]) -> Result<()> {
        if !self.controls.saves {
            return Err(self.info.unsupported("restoring a state"));
        }
        self.checked()?.write_state(state, tokens, bytes)
    }

    fn load_matrix(&mut self, matrix: &Matrix) -> Result<MatrixId> {
        self.checked()?.load_matrix(matrix)
    }

    fn load_experts(&mut self, store: &ExpertStore) -> Result<PoolId> {
        self.inner.load_experts(store).inspect(|&pool| self.layers.push((pool, store.clone())))
    }

    fn create_slots(&mut self, slots: usize, slot_bytes: usize) -> Result<(PoolId, Box<dyn SlotWriter>)> {
        let (pool, writer) = self.checked()?.create_slots(slots, slot_bytes)?;
        let writer = Arc::new(Mutex::new(writer));
        self.controls.writers.lock().unwrap().push(Arc::clone(&writer));
        Ok((pool, Box::new(Spy(writer, Arc::clone(&self.controls)))))
    }

    fn write(&mut self, view: View, data: &[f32]) -> Result<()> {
        if self.controls.overlap.is_some() {
            self.record(None, Call::GpuWrite);
        }
        self.checked()?.write(view, data)
    }

    fn enqueue(&mut self, op: &Op) -> Result<()> {
        let is_fused = matches!(op, Op::AddNorm(_) | Op::GatedNorm(_) | Op::ScaledGate(_));
        if self.controls.refuses_newer_operations && (is_fused || matches!(op, Op::Gather(_) | Op::ScatterAdd(_))) {
            return Err(self.info.unsupported(format!("{op:?}")));
        }
        self.controls.fused.fetch_add(is_fused.into(), Ordering::Relaxed);
        let Op::Experts(mut experts) = *op else { return self.checked()?.enqueue(op) };
        self.record(Some(Call::CpuExperts), Call::GpuExperts);
        if self.is_cpu() {
            experts.pool = self.spoilt_pool(experts.pool)?;
        }
        self.inner.enqueue(&Op::Experts(experts))
    }

    fn enqueue_beside(&mut self, op: &Op, meanwhile: &mut dyn FnMut()) -> Result<()> {
        if self.controls.overlap.is_none() {
            meanwhile();
            return self.enqueue(op);
        }
        self.record(Some(Call::CpuExperts), Call::GpuExperts);
        self.inner.enqueue_beside(op, meanwhile)
    }

    fn overlap(&mut self) -> Option<&mut dyn Overlap> {
        if self.controls.overlap.is_some() && self.inner.overlap().is_some() { Some(self) } else { None }
    }

    fn submit(&mut self) -> Result<()> {
        self.record(None, Call::GpuSubmit);
        if !self.is_cpu() && self.controls.fails_one_submit.swap(false, Ordering::Relaxed) {
            return Err(Error::Invalid("a passing failure".into()));
        }
        self.checked()?.submit()
    }

    fn read(&mut self, views: &[View], out: &mut Vec<f32>) -> Result<()> {
        self.record(None, Call::GpuRead);
        if !self.is_cpu() {
            self.controls.floats_read.lock().unwrap().push(views.iter().map(|view| view.floats()).sum());
        }
        self.checked()?.read(views, out)
    }
}

impl Watched {
    fn inner_overlap(&mut self) -> Result<&mut dyn Overlap> {
        Ok(self.checked()?.overlap().unwrap())
    }
}

impl Overlap for Watched {
    fn begin_read(&mut self, views: &[View]) -> Result<()> {
        self.controls.floats_read.lock().unwrap().push(views.iter().map(|view| view.floats()).sum());
        self.inner_overlap()?.begin_read(views)
    }

    fn is_read_ready(&mut self) -> Result<bool> {
        Ok(self.controls.overlap == Some(Readiness::Always))
    }

    fn finish_read(&mut self, out: &mut Vec<f32>) -> Result<()> {
        self.record(None, Call::GpuRead);
        self.inner_overlap()?.finish_read(out)
    }

    fn begin_recording(&mut self) -> Result<()> {
        self.record(None, Call::BeginRecording);
        self.inner_overlap()?.begin_recording()
    }

    fn end_recording(&mut self) -> Result<()> {
        self.inner_overlap()?.end_recording()
    }

    fn queue_recording(&mut self) -> Result<()> {
        self.record(None, Call::QueueRecording);
        self.inner_overlap()?.queue_recording()
    }

    fn abandon(&mut self) {
        self.inner.overlap().unwrap().abandon();
    }
}
