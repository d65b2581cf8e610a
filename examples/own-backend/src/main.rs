//! A back end from outside: `cargo run --release -p own-backend -- run -dev counting0 -p Hello`.
//!
//! Its "device" is the CPU back end behind a counter. A real one would keep its own buffers and run its own kernels,
//! one operation at a time if it likes, since the conformance suite below tells which is wrong.

use std::process::ExitCode;

use hotseat_backend_api::op::State;
use hotseat_backend_api::{
    Backend, BufferId, DeviceInfo, DeviceKind, ExpertStore, Matrix, MatrixId, Op, OpenOptions, Plugin, PoolId, Result,
    StateId, Usage, View,
};
use hotseat_backend_cpu::CpuPlugin;

struct CountingPlugin;

struct Counting {
    device: DeviceInfo,
    inner: Box<dyn Backend>,
    usage: Usage,
}

impl Plugin for CountingPlugin {
    fn name(&self) -> &'static str {
        "counting"
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        // A software device is used only when it is named.
        let mut device = DeviceInfo::new("counting0", "The CPU, counted", DeviceKind::Software);
        device.free_memory = CpuPlugin.devices()[0].free_memory;
        vec![device]
    }

    fn open(&self, device: &DeviceInfo, options: &OpenOptions) -> Result<Box<dyn Backend>> {
        let inner = CpuPlugin.open(&CpuPlugin.devices()[0], options)?;
        Ok(Box::new(Counting { device: device.clone(), inner, usage: Usage::default() }))
    }
}

impl Counting {
    fn allocate(&mut self, bytes: usize) -> &mut dyn Backend {
        self.usage.allocations += 1;
        self.usage.peak_bytes += bytes as u64;
        &mut *self.inner
    }
}

/// With `create_slots` too, it could hold a cache.
impl Backend for Counting {
    fn device(&self) -> &DeviceInfo {
        &self.device
    }

    fn usage(&self) -> Usage {
        self.usage
    }

    fn supports(&mut self, op: &Op) -> bool {
        self.inner.supports(op)
    }

    fn create_buffer(&mut self, floats: usize) -> Result<BufferId> {
        self.allocate(floats * size_of::<f32>()).create_buffer(floats)
    }

    fn create_state(&mut self, state: &State) -> Result<StateId> {
        self.allocate(if let State::KvCache(cache) = state { cache.bytes() } else { 0 }).create_state(state)
    }

    fn load_matrix(&mut self, matrix: &Matrix) -> Result<MatrixId> {
        self.allocate(matrix.bytes().len()).load_matrix(matrix)
    }

    fn load_experts(&mut self, store: &ExpertStore) -> Result<PoolId> {
        self.allocate(store.experts() * store.shape().bytes()).load_experts(store)
    }

    fn write(&mut self, view: View, data: &[f32]) -> Result<()> {
        self.inner.write(view, data)
    }

    fn enqueue(&mut self, op: &Op) -> Result<()> {
        self.inner.enqueue(op)
    }

    fn submit(&mut self) -> Result<()> {
        self.inner.submit()
    }

    fn read(&mut self, views: &[View], out: &mut Vec<f32>) -> Result<()> {
        self.usage.syncs += 1;
        self.inner.read(views, out)
    }
}

fn main() -> ExitCode {
    hotseat::App::default().plugin(CountingPlugin).run()
}

#[test]
fn conforms() {
    let mut backend = CountingPlugin.open(&CountingPlugin.devices()[0], &OpenOptions::default()).unwrap();
    hotseat_backend_api::conformance::run(&mut *backend).unwrap();
}
