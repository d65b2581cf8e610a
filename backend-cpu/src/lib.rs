//! Hotseat's CPU back end: it computes the experts that miss the cache, and is the whole engine without a GPU.
//!
//! Kernels are chosen at run time. `HOTSEAT_CPU_KERNELS` forces a [`KernelLevel`] by name.
//!
//! ```
//! use hotseat_backend_api::{DType, Matrix, Op, OpenOptions, Plugin, View, op};
//! use hotseat_backend_cpu::CpuPlugin;
//!
//! let mut cpu = CpuPlugin.open(&CpuPlugin.devices()[0], &OpenOptions::default())?;
//! let weights = cpu.load_matrix(&Matrix::from_f32(DType::F32, 32, &[[1.0; 32], [0.5; 32]].concat())?)?;
//! let (input, output) = (View::new(cpu.create_buffer(32)?, 1, 32), View::new(cpu.create_buffer(2)?, 1, 2));
//! cpu.write(input, &[2.0; 32])?;
//! cpu.enqueue(&Op::Matmul(op::Matmul::new(input, &[weights], output)))?;
//!
//! let mut sums = Vec::new();
//! cpu.read(&[output], &mut sums)?;
//! assert_eq!(sums, [64.0, 32.0]);
//! # Ok::<(), hotseat_backend_api::Error>(())
//! ```

mod activations;
mod backend;
mod buffers;
mod fitted;
mod kernels;
mod machine;
mod ops;
mod pool;
mod ram;

pub use backend::CpuBackend;
pub use fitted::FittedCpuPlugin;
pub use kernels::KernelLevel;

use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, Extensions, OpenOptions, Plugin, Result};

use crate::machine::Machine;

/// Offers the device `cpu`. Unless [`OpenOptions`] say otherwise it has [`default_threads`], and leaves it to the system
/// where they run.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuPlugin;

impl Plugin for CpuPlugin {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        let mut device = DeviceInfo::new("cpu", processor_name(), DeviceKind::Cpu);
        device.extensions = Extensions::ALL;
        if let Some(ram) = ram::Ram::now() {
            device.memory = Some(ram.total);
            device.free_memory = Some(ram.available);
        }
        vec![device]
    }

    fn open(&self, _: &DeviceInfo, options: &OpenOptions) -> Result<Box<dyn Backend>> {
        let level = KernelLevel::from_environment()?;
        if options.numa.is_none() {
            return Ok(Box::new(CpuBackend::new(options.threads.unwrap_or_else(default_threads), level)?));
        }
        let machine = Machine::now(options.numa);
        open_on(&machine, options.threads.unwrap_or_else(|| machine.cores()), level, options)
    }
}

fn open_on(machine: &Machine, threads: usize, level: KernelLevel, options: &OpenOptions) -> Result<Box<dyn Backend>> {
    const BALANCING: &str = "/proc/sys/kernel/numa_balancing";
    let seating = machine.seat(threads);
    let mut backend = CpuBackend::seated(&seating, level)?;
    if seating.nodes().len() > 1 && std::fs::read_to_string(BALANCING).is_ok_and(|mode| mode.trim() != "0") {
        backend.warnings.push(format!("the system may move weights off their NUMA nodes; write 0 to {BALANCING}"));
    }
    if options.numa.is_some() && !machine.knows_nodes() {
        backend.warnings.push("--numa has no effect, since this system does not list its nodes as Linux does".into());
    }
    Ok(Box::new(backend))
}

/// One thread for each physical core, within the process's affinity mask and cgroup quota.
pub fn default_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(num_cpus::get_physical())
}

fn processor_name() -> String {
    system_field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.to_owned())
}

fn system_field(path: &str, key: &str) -> Option<String> {
    let text = std::fs::read_to_string(path).ok()?;
    let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == key)?;
    Some(value.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_level_that_the_environment_names_is_present() {
        let level = KernelLevel::from_environment().unwrap();
        assert!(KernelLevel::available().any(|available| available == level));
    }

    #[test]
    fn conforms_at_every_kernel_level_and_thread_count() {
        for level in KernelLevel::available() {
            for threads in [1, 5] {
                let mut backend = CpuBackend::new(threads, level).unwrap();
                hotseat_backend_api::conformance::run_with_sequences(&mut backend)
                    .unwrap_or_else(|e| panic!("{level}, {threads} threads: {e}"));
            }
        }
    }

    #[test]
    fn conforms_in_what_only_some_families_need() {
        for level in KernelLevel::available() {
            for threads in [1, 5] {
                let mut backend = CpuBackend::new(threads, level).unwrap();
                hotseat_backend_api::conformance::run_extended(&mut backend, "")
                    .unwrap_or_else(|e| panic!("{level}, {threads} threads: {e}"));
            }
        }
    }
}
