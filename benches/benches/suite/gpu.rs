//! Each kernel of each GPU, through every back end that sees the card.
//!
//! A sample queues many operations and waits once, as a model's step does. So the time of a light operation is what it
//! costs to launch, on the host or on the device, whichever is slower.

use anyhow::{Context, Result, ensure};
use criterion::{Criterion, SamplingMode, Throughput};
use hotseat_backend_api::{DeviceInfo, Plugin};
use hotseat_backend_wgpu::WgpuPlugin;
use hotseat_benches::cases::Work;
use hotseat_benches::{Kernel, Rig, Rigs, kernels};

use crate::selection::Selection;

/// The variable that names the one device to time, which may then be a software adapter.
const DEVICE_VARIABLE: &str = "HOTSEAT_BENCH_DEVICE";

pub(crate) fn all(criterion: &mut Criterion, selection: &Selection) -> Result<()> {
    let plugins: &[&dyn Plugin] = &[
        #[cfg(feature = "cuda")]
        &hotseat_backend_cuda::CudaPlugin,
        &WgpuPlugin::default(),
    ];
    let named = std::env::var(DEVICE_VARIABLE).ok().filter(|id| !id.is_empty());
    let mut has_device = false;
    for &plugin in plugins {
        if let Some(trouble) = plugin.trouble() {
            eprintln!("gpu: {}: {trouble}", plugin.name());
        }
        for device in plugin.devices() {
            let is_wanted = match &named {
                Some(id) => device.id.eq_ignore_ascii_case(id),
                None => device.kind.is_real_gpu(),
            };
            if is_wanted {
                has_device = true;
                time_device(criterion, selection, plugin, &device)?;
            } else if named.is_none() {
                eprintln!("gpu: {0} is skipped, as it is no GPU in hardware; {DEVICE_VARIABLE}={0} runs it", device.id);
            }
        }
    }
    if let Some(id) = named {
        ensure!(has_device, "{DEVICE_VARIABLE} is `{id}`, which is no GPU of this build; `hotseat devices` lists them");
    } else if !has_device {
        eprintln!("gpu: there is no GPU, so no GPU kernel is timed");
    }
    Ok(())
}

/// A kernel that fails is reported, and the others are still timed.
fn time_device(
    criterion: &mut Criterion,
    selection: &Selection,
    plugin: &dyn Plugin,
    device: &DeviceInfo,
) -> Result<()> {
    // The label is part of every name, since a line may be quoted alone.
    let caveat = if device.kind.is_real_gpu() { "" } else { " (software)" };
    let group = format!("gpu/{}{caveat}", device.id);
    let mut selected = kernels();
    selected.retain(|kernel| selection.includes(&format!("{group}/{}", kernel.name)));
    if selection.only_lists {
        for kernel in selected {
            println!("{group}/{}: benchmark", kernel.name);
        }
        return Ok(());
    }
    if !selected.is_empty() {
        let sizes = if caveat.is_empty() { "" } else { "; its cases are tiny, and its times are no GPU's" };
        println!("{}: {}{sizes}", device.id, device.name);
    }

    let mut rigs = Rigs::new(plugin, device);
    let mut failures = 0;
    for kernel in selected {
        if let Err(error) = rigs.run(|rig| time_kernel(criterion, &group, &kernel, rig)) {
            eprintln!("{group}/{} failed: {error:#}", kernel.name);
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} of the kernels of {} failed", device.id);
    Ok(())
}

fn time_kernel(criterion: &mut Criterion, group: &str, kernel: &Kernel, rig: &mut Rig) -> Result<()> {
    let case = kernel.set_up(rig)?;
    if !rig.supports(&case.ops) {
        println!("{group}/{} is declined by the device\n", kernel.name);
        return Ok(());
    }
    // The first run compiles and allocates.
    rig.time(&case.ops).context("in its first run")?;

    let mut group = criterion.benchmark_group(group);
    group.sampling_mode(SamplingMode::Flat);
    match case.work {
        Some(Work::Bytes(bytes)) => _ = group.throughput(Throughput::BytesDecimal(bytes as u64)),
        Some(Work::Flops(flops)) => _ = group.throughput(Throughput::Elements(flops as u64)),
        None => {}
    }
    // A sample goes on from the copy at which the last one stopped, so that even a short one finds nothing in a cache.
    let mut in_turn = case.ops.iter().cycle();
    group.bench_function(&kernel.name, |bencher| {
        bencher.iter_custom(|runs| rig.time(in_turn.by_ref().take(runs as usize)).expect("the kernel has run before"));
    });
    Ok(())
}
