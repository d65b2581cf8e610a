//! From llama.cpp's ways of choosing GPUs (`-dev Vulkan0`, `-sm none -mg 1`, `-ts` alone) to devices' ids.

use hotseat_backend_api::{DeviceInfo, DeviceKind};

use super::WrongUsage;

/// What the options say about which GPUs to use.
pub(super) struct GpuChoice<'a> {
    /// `-dev`: `auto`, or names joined by `,` or `/`.
    pub(super) device: &'a str,
    /// `-ts`.
    pub(super) shares: &'a [f64],
    /// Under `-sm none`, the index of the one GPU to use.
    pub(super) only_gpu: Option<usize>,
}

/// The same in the runner's terms.
#[derive(Debug, PartialEq)]
pub(super) struct Gpus {
    /// A comma list of ids; `None` for the best GPU.
    pub(super) device: Option<String>,
    pub(super) shares: Vec<f64>,
}

/// Lists the devices. That starts every driver, so it is called only where the options need it.
pub(super) type Present<'a> = &'a dyn Fn() -> Vec<DeviceInfo>;

impl GpuChoice<'_> {
    pub(super) fn resolve(&self, present: Present) -> Result<Gpus, WrongUsage> {
        let is_auto = self.device.eq_ignore_ascii_case("auto");
        let needs_all = self.shares.len() > 1 || self.only_gpu.is_some_and(|index| index > 0);
        let mut ids: Vec<String> = match (is_auto, needs_all) {
            (true, true) => all_gpus(&present())?,
            (true, false) => Vec::new(),
            (false, _) => self.device.split([',', '/']).map(|name| own_id(name, present)).collect(),
        };
        let mut shares = self.shares.to_vec();
        // llama.cpp has a share for every GPU that there could be, and uses those of the GPUs that there are.
        shares.truncate(ids.len().max(1));
        if let Some(index) = self.only_gpu.filter(|_| !ids.is_empty()) {
            let absent = || WrongUsage(format!("-mg {index} names no GPU; from 0, they are {}", ids.join(", ")));
            ids = vec![ids.get(index).ok_or_else(absent)?.clone()];
        }
        // One GPU takes every layer, whatever its share; and llama-bench's default, 0, is no split.
        if (shares.len() == 1 && ids.len() <= 1) || self.only_gpu.is_some() {
            shares.clear();
        }
        Ok(Gpus { device: (!ids.is_empty()).then(|| ids.join(",")), shares })
    }
}

/// The GPUs that llama.cpp would use: each discrete card once, or without any the integrated ones.
fn all_gpus(devices: &[DeviceInfo]) -> Result<Vec<String>, WrongUsage> {
    let has = |kind| devices.iter().any(|device| device.kind == kind);
    let kind = if has(DeviceKind::Discrete) { DeviceKind::Discrete } else { DeviceKind::Integrated };
    let mut cards: Vec<&DeviceInfo> = devices.iter().filter(|device| device.kind == kind).collect();
    // CUDA lists what it may use. Other back ends would list the same cards again, and those that are hidden.
    if cards.iter().any(|card| card.id.starts_with("cuda")) {
        cards.retain(|card| card.id.starts_with("cuda"));
    } else if cards.len() > 1 && std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() {
        let problem = "only CUDA reads CUDA_VISIBLE_DEVICES; name the GPUs with -dev (see `hotseat devices`)";
        return Err(WrongUsage(problem.into()));
    }
    Ok(cards.iter().map(|card| card.id.clone()).collect())
}

/// The id of what llama.cpp calls `Vulkan0` or `MTL0`. Any other name stays as it is, for the runner to find or refuse.
pub(super) fn own_id(name: &str, present: Present) -> String {
    let lower_case = name.trim().to_ascii_lowercase();
    let family = lower_case.trim_end_matches(|sign: char| sign.is_ascii_digit());
    let interface = match family {
        "vulkan" => ", vulkan",
        "mtl" | "metal" => ", metal",
        _ => return name.into(),
    };
    let index = lower_case[family.len()..].parse().unwrap_or(0);
    // wgpu's devices are named after their card and then their interface.
    let mut adapters = present();
    adapters.retain(|device| device.id.starts_with("wgpu") && device.name.to_lowercase().ends_with(interface));
    // llama.cpp counts a software adapter only where there is no other.
    adapters.sort_by_key(|device| device.kind == DeviceKind::Software);
    adapters.get(index).map_or_else(|| name.into(), |device| device.id.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn desktop() -> Vec<DeviceInfo> {
        vec![
            DeviceInfo::new("cpu", "Ryzen", DeviceKind::Cpu),
            DeviceInfo::new("cuda0", "RTX 4070", DeviceKind::Discrete),
            DeviceInfo::new("cuda1", "RTX 3060", DeviceKind::Discrete),
            DeviceInfo::new("wgpu0", "llvmpipe, vulkan", DeviceKind::Software),
            DeviceInfo::new("wgpu1", "RTX 4070, vulkan", DeviceKind::Discrete),
            DeviceInfo::new("wgpu2", "RTX 3060, vulkan", DeviceKind::Discrete),
        ]
    }

    fn resolve(present: Present, device: &str, shares: &[f64], only_gpu: Option<usize>) -> String {
        match (GpuChoice { device, shares, only_gpu }).resolve(present) {
            Ok(gpus) => format!("{} {:?}", gpus.device.unwrap_or("auto".into()), gpus.shares),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn llama_cpps_names_and_indices_find_their_cards() {
        assert_eq!(resolve(&desktop, "Vulkan1,vulkan0", &[3.0, 1.0], None), "wgpu2,wgpu1 [3.0, 1.0]");
        assert_eq!(resolve(&desktop, "Vulkan7", &[], None), "Vulkan7 []");
        assert_eq!(resolve(&desktop, "auto", &[3.0, 1.0, 0.0], None), "cuda0,cuda1 [3.0, 1.0]");
        assert_eq!(resolve(&desktop, "auto", &[], Some(1)), "cuda1 []");
        assert_eq!(resolve(&desktop, "CUDA1,CUDA0", &[1.0, 1.0], Some(0)), "CUDA1 []");
        assert!(resolve(&desktop, "auto", &[], Some(2)).contains("-mg 2 names no GPU"));
    }

    #[test]
    fn a_line_for_two_gpus_starts_with_none() {
        assert_eq!(resolve(&Vec::new, "auto", &[3.0, 1.0], None), "auto []");
        assert_eq!(resolve(&Vec::new, "auto", &[], Some(1)), "auto []");
    }
}
