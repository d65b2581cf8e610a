//! One command for a GPU's owner: is each device right, and how fast is it? It needs no network and no model.

mod kernels;
mod placements;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use hotseat_backend_api::{DeviceInfo, DeviceKind, OpenOptions, Plugin, conformance};
use hotseat_backend_cpu::CpuPlugin;
use hotseat_backend_wgpu::WgpuPlugin;
use hotseat_runner::Plugins;

/// Checks every GPU for correctness, then times its kernels and a model shaped like Qwen3-30B-A3B. Prints Markdown
#[derive(Parser)]
struct Args {
    /// Only this device. A software adapter is checked only when named
    #[arg(long)]
    device: Option<String>,
    /// The model's layers, of 340 MiB each [default: 48, or as many as fit in half of the free RAM]
    #[arg(long)]
    layers: Option<usize>,
    /// Tokens in the timed prompt
    #[arg(long, default_value = "512", value_parser = clap::value_parser!(u16).range(1..))]
    prompt: u16,
    /// Timed decode steps, after as many that fill the cache
    #[arg(long, default_value = "128", value_parser = clap::value_parser!(u16).range(1..))]
    steps: u16,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut checked = 0;
    #[cfg(feature = "cuda")]
    check_all(|| hotseat_backend_cuda::CudaPlugin, &args, &mut checked)?;
    check_all(WgpuPlugin::default, &args, &mut checked)?;
    ensure!(checked > 0, "there is no such GPU; see `hotseat devices`");
    Ok(())
}

fn check_all<P: Plugin + 'static>(plugin: fn() -> P, args: &Args, checked: &mut usize) -> Result<()> {
    let is_wanted = |device: &DeviceInfo| {
        args.device.as_ref().map_or(device.kind.is_real_gpu(), |id| id.eq_ignore_ascii_case(&device.id))
    };
    plugin().trouble().iter().for_each(|trouble| eprintln!("warning: {trouble}"));
    for device in plugin().devices().into_iter().filter(is_wanted) {
        let open = || plugin().open(&device, &OpenOptions::default());
        let mut backend = open()?;
        println!("## {}: {}\n", device.id, backend.device().name);
        if device.kind == DeviceKind::Software {
            println!("This is a software adapter. None of the times below is a GPU's.\n");
        }
        conformance::run_with_sequences(&mut *backend)
            .with_context(|| format!("{} fails the conformance suite", device.id))?;
        let warnings = backend.take_warnings();
        ensure!(warnings.is_empty(), "{}", warnings.join("; "));
        drop(backend);
        println!("It passes the conformance suite.\n");
        kernels::report(&open)?;
        placements::report(&Plugins::new(CpuPlugin).with(plugin()), &device.id, args)?;
        *checked += 1;
    }
    Ok(())
}
