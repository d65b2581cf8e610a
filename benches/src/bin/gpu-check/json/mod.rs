//! `-o json`: one fixed workload, so that the reports of different cards make one table.
//!
//! Every report has the same keys, and with the same options the same results in the same order. What is unknown, or
//! could not be measured, is null.

mod model;
mod outcome;

use anyhow::Result;
use hotseat_backend_api::DeviceKind;
use hotseat_benches::cases::{Work, weights};
use hotseat_benches::{Kernel, Rig, Rigs, Sizes, kernels};
use serde::Serialize;

use self::model::ModelSizes;
use self::outcome::{Figure, Outcome, Outcomes, Status};
use crate::gpu::{self, Family, Gpu};
use crate::machine::Host;
use crate::report::{guarded, without_own_paths};
use crate::{Args, Part};

/// Raise this when a key changes its meaning, or a result its sizes. New keys and new results need no new version.
const VERSION: u32 = 1;

#[derive(Serialize)]
pub(crate) struct Report {
    version: u32,
    /// Whether nothing failed, here or on any device.
    pub(crate) passed: bool,
    host: Option<Host>,
    /// What the back ends say of devices that they could not list.
    troubles: Vec<String>,
    /// What failed outside any device.
    errors: Vec<String>,
    devices: Vec<Device>,
}

#[derive(Serialize)]
struct Device {
    id: String,
    name: String,
    kind: &'static str,
    /// Its maker's PCI id.
    vendor: Option<u32>,
    driver: String,
    memory_mib: Option<u64>,
    /// Why its times are not a GPU's, if they are not.
    caveat: Option<&'static str>,
    workload: Workload,
    results: Vec<Outcome>,
}

#[derive(Serialize)]
struct Workload {
    #[serde(flatten)]
    kernels: Sizes,
    model: ModelSizes,
}

impl Report {
    pub(crate) fn measure(families: &[Family], args: &Args) -> Self {
        let mut errors = Vec::new();
        let mut troubles = Vec::new();
        let mut gpus = Vec::new();
        let mut fail = |error: anyhow::Error| errors.push(without_own_paths(&format!("{error:#}")));
        let host = guarded(Host::find).map_err(&mut fail).ok();
        for family in families {
            match guarded(|| Ok(family.list())) {
                Ok(listing) => {
                    gpus.extend(listing.gpus);
                    match listing.trouble {
                        Some(trouble) if listing.hides_a_card => fail(anyhow::Error::msg(trouble)),
                        trouble => troubles.extend(trouble.as_deref().map(without_own_paths)),
                    }
                }
                Err(error) => fail(error.context(family.name())),
            }
        }
        args.choose(&mut gpus).unwrap_or_else(fail);

        let devices: Vec<Device> = gpus.iter().map(|gpu| Device::measure(gpu, args)).collect();
        let mut results = devices.iter().flat_map(|device| &device.results);
        let passed = errors.is_empty() && results.all(|result| result.status != Status::Failed);
        Self { version: VERSION, passed, host, troubles, errors, devices }
    }
}

impl Device {
    fn measure(gpu: &Gpu, args: &Args) -> Self {
        let info = &gpu.info;
        let mut name = info.name.clone();
        let mut outcomes = Outcomes::new(&info.id);
        // An open device's name has the features that it uses.
        outcomes.check("open", || {
            let mut backend = gpu.open()?;
            name.clone_from(&backend.device().name);
            gpu::fail_on_warnings(&mut *backend)
        });
        if outcomes.has_failure() {
            outcomes.skip_the_rest("the device does not open, or warns when it does");
        }
        if args.wants(Part::Conformance) {
            check_conformance(&mut outcomes, gpu);
        }
        let mut rigs = gpu.rigs(args.quick);
        if args.wants(Part::Kernels) {
            time_kernels(&mut outcomes, &mut rigs, args.quick);
        }
        let workload = Workload { kernels: rigs.sizes, model: ModelSizes::of(info) };
        // The model needs the memory that the kernels' cases still hold.
        drop(rigs);
        model::measure(&mut outcomes, gpu, &workload.model, args);

        Self {
            id: info.id.clone(),
            name,
            kind: info.kind.name(),
            vendor: info.vendor,
            driver: without_own_paths(info.driver.trim()),
            memory_mib: info.memory.map(|bytes| bytes >> 20),
            caveat: gpu.caveat().or(cfg!(debug_assertions).then_some("debug build")),
            workload,
            results: outcomes.into_vec(),
        }
    }
}

fn check_conformance(outcomes: &mut Outcomes, gpu: &Gpu) {
    const NAME: &str = "conformance";
    if gpu.info.kind == DeviceKind::Simulated {
        return outcomes.skip(NAME, "a simulated device computes nothing");
    }
    outcomes.check(NAME, || {
        let mut backend = gpu.open()?;
        gpu::run_conformance(&mut *backend)?;
        gpu::fail_on_warnings(&mut *backend)
    });
}

fn time_kernels(outcomes: &mut Outcomes, rigs: &mut Rigs, is_quick: bool) {
    outcomes.measure("upload", || {
        let upload = rigs.run(weights::upload)?;
        Ok(upload.map(|upload| Figure::timed(upload.seconds, Some(Work::Bytes(upload.bytes)))))
    });
    for kernel in kernels().iter().filter(|kernel| kernel.is_common || !is_quick) {
        outcomes.measure(&kernel.name, || rigs.run(|rig| time_kernel(rig, kernel)));
    }
}

fn time_kernel(rig: &mut Rig, kernel: &Kernel) -> Result<Option<Figure>> {
    let case = kernel.set_up(rig)?;
    Ok(rig.seconds_each(&case.ops)?.map(|seconds| Figure::timed(seconds, case.work)))
}
