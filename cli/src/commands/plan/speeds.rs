//! The options that overrule a described machine's speeds. `plan` and `compare` read them alike.

use hotseat_cache_policies::timing::Machine;
use hotseat_lab::Preset;

use crate::args::{WrongUsage, gigabytes_per_second, number};

// The parsers turn GB/s into bytes a second.
#[derive(clap::Args)]
pub(crate) struct SpeedArgs {
    /// The link's bandwidth
    #[arg(long, value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    link_gbs: Option<f64>,
    /// The rate at which the CPU computes experts
    #[arg(long, value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    cpu_gbs: Option<f64>,
    /// The rate at which the GPU computes experts
    #[arg(long, value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    gpu_gbs: Option<f64>,
    /// What the CPU and the link can read from RAM together [default: 1.2 times the CPU's rate]
    #[arg(long, value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    ram_gbs: Option<f64>,
    /// The rate at which experts are read from disk into a RAM cache [default: 5, assumed for NVMe]
    #[arg(long, value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    pub(crate) disk_gbs: Option<f64>,
    /// What the disk needs for the first byte of a read [default: 100, assumed]
    #[arg(long, value_name = "MICROSECONDS", value_parser = |text: &str| number(text, 1e6))]
    disk_latency_us: Option<f64>,
}

/// Why `plan` does not take an option with which `compare` describes a machine, and what to do instead.
pub(crate) fn why_only_compare_takes(option: &str) -> Option<&'static str> {
    match option {
        "--rest-ms" | "--logits-ms" | "--overlapped-ms" | "--further-token-ms" => Some(
            "a plan works the rest of a token out from the model and its placement; change it with --gpu-gbs or --cpu-gbs",
        ),
        "--cpu-overhead-us"
        | "--gpu-overhead-us"
        | "--upload-overhead-us"
        | "--read-overhead-us"
        | "--shared-queue" => {
            Some("only a replay times each operation; give it to `compare --machine-of`, with this plan's JSON")
        }
        "--machine-of" => Some(
            "that file's figures hold for one model and placement; give the machine's rates, as with --link-gbs and --cpu-gbs",
        ),
        _ => None,
    }
}

impl SpeedArgs {
    pub(crate) fn are_given(&self) -> bool {
        self.cpu_gbs.is_some() || self.describe_gpu() || self.describe_disk()
    }

    pub(crate) fn describe_gpu(&self) -> bool {
        self.link_gbs.is_some() || self.gpu_gbs.is_some() || self.ram_gbs.is_some()
    }

    pub(crate) fn describe_disk(&self) -> bool {
        self.disk_gbs.is_some() || self.disk_latency_us.is_some()
    }

    /// A machine with the speeds that were given in place of its own. Speeds that contradict each other are refused.
    pub(crate) fn overrule(&self, mut machine: Machine) -> Result<Machine, WrongUsage> {
        if !machine.has_gpu && self.describe_gpu() {
            return Err(WrongUsage("the machine has no GPU, so leave out --link-gbs, --gpu-gbs and --ram-gbs".into()));
        }
        machine.link = self.link_gbs.unwrap_or(machine.link);
        machine.cpu = self.cpu_gbs.unwrap_or(machine.cpu);
        machine.gpu = self.gpu_gbs.unwrap_or(machine.gpu);
        if self.link_gbs.is_some() || self.cpu_gbs.is_some() {
            machine = Preset::with_changed_rates(machine);
        }
        machine.ram = self.ram_gbs.unwrap_or(machine.ram);
        machine.disk = self.disk_gbs.unwrap_or(machine.disk);
        machine.disk_latency = self.disk_latency_us.map_or(machine.disk_latency, |microseconds| microseconds / 1e6);

        let least_ram = machine.cpu.max(machine.link);
        if machine.ram < least_ram {
            return Err(WrongUsage(format!(
                "--ram-gbs is below the {} GB/s that the CPU or the link reads alone; raise it, or lower --cpu-gbs and --link-gbs",
                (least_ram / 1e9) as f32
            )));
        }
        Ok(machine)
    }
}
