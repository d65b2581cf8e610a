//! Plans for a machine that is known only by a few figures. Nothing here looks at the machine that it runs on.

use hotseat_backend_api::{DeviceInfo, DeviceKind, Extensions};
use hotseat_cache_policies::timing::Machine;

use super::unused_vram_limit;
use crate::calibration::{Disk, TypeSpeeds};
use crate::plan::{Described, Outline, is_gpu_name};
use crate::{Error, Options, Plan, Result, Speeds};

/// As many as llama.cpp takes.
const MOST_GPUS: usize = 16;
const HOST_ID: &str = "cpu";
/// What a described GPU is called, before its number.
const GPU_FAMILY: &str = "gpu";

/// A machine that need not exist, for [`Plan::for_machine`].
///
/// [`Options::device`] may be `cpu`, or a comma list of names such as `gpu0,gpu1`, for that many GPUs of this kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DescribedMachine {
    /// What the plan calls it.
    pub name: String,
    /// Its speeds. A plan reads `cpu`, `has_gpu`, `gpu`, `link`, `ram`, `disk` and `disk_latency`, and works the rest of
    /// a token out from the model. An infinite `disk` stands for an ordinary SSD.
    pub speeds: Machine,
    /// The RAM that a model may use, unless [`Options::ram_bytes`] says otherwise.
    pub ram_bytes: u64,
    /// The memory that a model may use on each GPU, unless [`Options::device_bytes`] says otherwise.
    pub vram_bytes: u64,
}

impl DescribedMachine {
    /// Describes one.
    pub fn new(name: impl Into<String>, speeds: Machine, ram_bytes: u64, vram_bytes: u64) -> Self {
        Self { name: name.into(), speeds, ram_bytes, vram_bytes }
    }

    pub(super) fn plan(&self, outline: Outline, options: &Options) -> Result<Plan> {
        options.check()?;
        self.check()?;
        let ram_bytes = options.ram_bytes.unwrap_or(self.ram_bytes);
        let vram_bytes = options.device_bytes.unwrap_or(self.vram_bytes);
        let disk = self.disk(options);
        let host = device_info(HOST_ID, "a described CPU", DeviceKind::Cpu, ram_bytes);
        let mut devices = vec![fully_capable(host, self.host_speeds(), &disk)];
        for id in self.gpu_ids(options.device.as_deref())? {
            let gpu = device_info(&id, "a described GPU", DeviceKind::Discrete, vram_bytes);
            devices.push(fully_capable(gpu, self.gpu_speeds(), &disk));
        }

        // A size that is stated is all usable, where a driver's figure would lose a margin.
        let sized = Options { device_bytes: Some(vram_bytes), ..options.clone() };
        let mut plan = Plan::choose(outline, &devices, &sized)?;
        plan.warnings.extend(unused_vram_limit(&devices, options));
        plan.described_machine = Some(self.name.clone());
        Ok(plan)
    }

    /// Refuses figures from which no time can be worked out.
    fn check(&self) -> Result<()> {
        let refuse = |problem: String| Err(Error::Options(format!("the machine `{}`: {problem}", self.name)));
        let Machine { cpu, gpu, link, ram, disk, disk_latency, has_gpu, .. } = self.speeds;
        let mut bounded = vec![("cpu", cpu)];
        if has_gpu {
            bounded.extend([("gpu", gpu), ("link", link)]);
        }
        for (name, rate) in bounded {
            if !(1.0..f64::INFINITY).contains(&rate) {
                return refuse(format!("its `{name}` is {rate}; give a finite rate of at least 1 byte a second"));
            }
        }
        for (name, rate) in [("ram", ram), ("disk", disk)] {
            if !(1.0..).contains(&rate) {
                return refuse(format!("its `{name}` is {rate}; give a rate of at least 1 byte a second"));
            }
        }
        if !(0.0..f64::INFINITY).contains(&disk_latency) {
            return refuse(format!("its `disk_latency` is {disk_latency}; give a finite time of 0 or more"));
        }
        Ok(())
    }

    /// The GPUs that a value of `-dev` stands for. A line that was written for a real machine keeps its names.
    fn gpu_ids(&self, names: Option<&str>) -> Result<Vec<String>> {
        let names = names.unwrap_or("auto").to_ascii_lowercase();
        match names.as_str() {
            HOST_ID | "none" => return Ok(Vec::new()),
            "auto" if self.speeds.has_gpu => return Ok(vec![format!("{GPU_FAMILY}0")]),
            "auto" => return Ok(Vec::new()),
            _ => {}
        }
        let refuse = |problem: String| Err(Error::Options(problem));
        if !self.speeds.has_gpu {
            return refuse(format!("the machine `{}` has no GPU, so leave out -dev {names}", self.name));
        }
        let ids: Vec<String> = names.split([',', '/']).map(|name| name.trim().to_owned()).collect();
        if ids.len() > MOST_GPUS {
            return refuse(format!("-dev names {} GPUs, and a described machine has at most {MOST_GPUS}", ids.len()));
        }
        for id in &ids {
            let is_own_name = id.trim_end_matches(|sign: char| sign.is_ascii_digit()) == GPU_FAMILY;
            if !is_own_name && !is_gpu_name(id) {
                return refuse(format!(
                    "a described machine has no device `{id}`; give -dev cpu, or a name for each GPU, as in gpu0,gpu1"
                ));
            }
        }
        Ok(ids)
    }

    fn host_speeds(&self) -> Speeds {
        scaled(Speeds::HOST, self.speeds.cpu)
    }

    fn gpu_speeds(&self) -> Speeds {
        let Machine { cpu, gpu, link, ram, .. } = self.speeds;
        // As in the clock, the CPU and the link are slowed by one factor while together they want more than RAM gives.
        let kept_share = (ram / (cpu + link)).min(1.0);
        Speeds { link, contended_link: kept_share * link, host_share: kept_share, ..scaled(Speeds::GPU, gpu) }
    }

    fn disk(&self, options: &Options) -> Disk {
        let mut disk = Disk::nominal(options.disk_reads);
        if self.speeds.disk.is_finite() {
            disk.speed.bytes_per_second = self.speeds.disk;
            disk.speed.bytes_per_second_beside_cpu = self.speeds.disk;
            disk.speed.latency_seconds = self.speeds.disk_latency;
            disk.is_described = true;
        }
        disk
    }
}

/// Round figures for a device that reads so many bytes a second. A description says nothing of arithmetic, which is
/// taken to go with that rate, or of latencies, which stay as they are.
fn scaled(nominal: Speeds, read: f64) -> Speeds {
    Speeds { read, batch: nominal.batch / nominal.read * read, ..nominal }
}

fn device_info(id: &str, name: &str, kind: DeviceKind, usable_bytes: u64) -> DeviceInfo {
    let mut info = DeviceInfo::new(id, name, kind);
    info.memory = Some(usable_bytes);
    info.free_memory = Some(usable_bytes);
    info.extensions = Extensions::ALL;
    info
}

/// A device that declines nothing, and has no limit on locking memory.
fn fully_capable(info: DeviceInfo, speeds: Speeds, disk: &Disk) -> Described {
    Described {
        info,
        speeds,
        by_type: TypeSpeeds::default(),
        declined: Vec::new(),
        cannot_save: false,
        cannot_copy: false,
        lock_limit: None,
        disk: disk.clone(),
        ram_for_requests: 0,
    }
}
