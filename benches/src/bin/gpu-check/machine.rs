//! The build, and the machine apart from its GPUs.

use std::collections::BTreeMap;

use anyhow::Result;
use hotseat_backend_api::{OpenOptions, Plugin};
use hotseat_backend_cpu::CpuPlugin;
use serde::Serialize;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::report::{Report, memory, without_own_paths};

/// Variables that change which devices or kernels are used. The report has those that are set.
const VARIABLES: [&str; 5] =
    ["HOTSEAT_CPU_KERNELS", "HOTSEAT_WGPU_FEATURES", "WGPU_BACKEND", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"];

#[derive(Serialize)]
pub(crate) struct Host {
    hotseat: &'static str,
    has_cuda: bool,
    is_debug_build: bool,
    system: String,
    cpu: String,
    logical_cores: usize,
    /// What the CPU's back end calls itself, with its threads and its kernels.
    cpu_backend: String,
    ram_mib: Option<u64>,
    variables: BTreeMap<&'static str, String>,
}

impl Host {
    pub(crate) fn find() -> Result<Self> {
        let system = System::long_os_version().unwrap_or_else(|| std::env::consts::OS.into());
        let processors = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let host = &CpuPlugin.devices()[0];
        let if_set = |name| Some((name, without_own_paths(&std::env::var(name).ok()?)));
        Ok(Self {
            hotseat: env!("CARGO_PKG_VERSION"),
            has_cuda: cfg!(feature = "cuda"),
            is_debug_build: cfg!(debug_assertions),
            system: format!("{system}, {}, {}", System::kernel_long_version(), std::env::consts::ARCH),
            cpu: processors.cpus().first().map_or("unknown", |cpu| cpu.brand().trim()).into(),
            logical_cores: processors.cpus().len(),
            cpu_backend: CpuPlugin.open(host, &OpenOptions::default())?.device().name.clone(),
            ram_mib: host.memory.map(|bytes| bytes >> 20),
            variables: VARIABLES.into_iter().filter_map(if_set).collect(),
        })
    }
}

pub(crate) fn report(report: &mut Report) {
    report.section("# Hotseat's GPU check", |report| {
        let host = Host::find()?;
        let cuda = if host.has_cuda { "with" } else { "without" };
        report.item(&format!("Hotseat {}, built {cuda} `--features cuda`", host.hotseat));
        if host.is_debug_build {
            report.item("**A debug build: its times mean nothing.** Build with `--release`.");
        }
        report.item(&format!("System: {}", host.system));
        report.item(&format!("CPU: {}, {} logical cores", host.cpu, host.logical_cores));
        report.item(&format!("RAM: {}", memory(&CpuPlugin.devices()[0])));
        for (name, value) in &host.variables {
            report.item(&format!("`{name}={value}`"));
        }
        report.item(&format!("CPU back end: {}", host.cpu_backend));
        Ok(())
    });
}
