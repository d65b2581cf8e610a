//! The back ends that a program has registered, and the choice of a device among them.

use std::sync::Arc;

use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, OpenOptions, Plugin};

use crate::{Calibration, Error, Result, Speeds, calibration};

const NVIDIA: u32 = 0x10de;

/// The back ends that an engine may use.
#[derive(Clone)]
pub struct Plugins {
    /// The host's comes first.
    plugins: Vec<Arc<dyn Plugin>>,
}

/// A device, and the plugin that opens it.
#[derive(Clone)]
pub(crate) struct Choice {
    pub(crate) info: DeviceInfo,
    plugin: Arc<dyn Plugin>,
}

impl Choice {
    pub(crate) fn open(&self, options: &OpenOptions) -> Result<Box<dyn Backend>> {
        Ok(self.plugin.open(&self.info, options)?)
    }
}

fn choices(plugin: &Arc<dyn Plugin>) -> impl Iterator<Item = Choice> {
    plugin.devices().into_iter().map(|info| Choice { info, plugin: Arc::clone(plugin) })
}

impl Plugins {
    /// Starts with the plugin whose first device is the host's processor.
    pub fn new(host: impl Plugin + 'static) -> Self {
        Self { plugins: vec![Arc::new(host)] }
    }

    /// Adds a family of GPUs. A card that two plugins see is used through the earlier.
    #[must_use]
    pub fn with(mut self, plugin: impl Plugin + 'static) -> Self {
        self.plugins.push(Arc::new(plugin));
        self
    }

    /// Every device present.
    pub fn devices(&self) -> Vec<DeviceInfo> {
        self.plugins.iter().flat_map(|plugin| plugin.devices()).collect()
    }

    /// What the back ends say about devices that they could not list.
    pub fn troubles(&self) -> impl Iterator<Item = String> {
        self.plugins.iter().filter_map(|plugin| plugin.trouble())
    }

    /// A device's speeds, with the CPU on so many threads. Measuring takes a second or two.
    pub fn speeds(&self, id: &str, threads: Option<usize>, how: Calibration) -> Result<Speeds> {
        let (choices, mut options) = (self.choose(Some(id))?, OpenOptions::default());
        options.threads = threads;
        calibration::speeds(&mut *choices[0].open(&options)?, choices.get(1), how, None)
    }

    fn absent(&self, name: &str) -> Error {
        let present: Vec<_> = self.devices().into_iter().map(|device| device.id).collect();
        let id = name.to_ascii_lowercase();
        let trouble = match self.plugins.iter().find(|plugin| id.starts_with(plugin.name())) {
            None if id.starts_with("cuda") => {
                Some("this build has no CUDA; use wgpu, or build with --features cuda".into())
            }
            plugin => plugin.and_then(|plugin| plugin.trouble()),
        };
        Error::NoSuchDevice { name: name.into(), present: present.join(", "), trouble }
    }

    /// The host, and then the GPUs: those of a comma list, or the best if there is one.
    pub(crate) fn choose(&self, names: Option<&str>) -> Result<Vec<Choice>> {
        let (host, gpus) = (choices(&self.plugins[0]).next().ok_or_else(|| self.absent("cpu"))?, &self.plugins[1..]);
        let named = |name: &str| {
            let id = name.trim().to_ascii_lowercase();
            if id == host.info.id {
                return Err(Error::Options(
                    "the CPU is always in use; list only GPUs, and leave it layers with -ngl".into(),
                ));
            }
            let mut candidates = gpus.iter().filter(|plugin| id.starts_with(plugin.name())).flat_map(choices);
            candidates.find(|choice| choice.info.id == id).ok_or_else(|| self.absent(name))
        };
        let chosen = match names.filter(|names| !names.eq_ignore_ascii_case("auto")) {
            None => {
                let mut all: Vec<Choice> = gpus.iter().flat_map(choices).collect();
                let infos: Vec<&DeviceInfo> = all.iter().map(|choice| &choice.info).collect();
                let best = best_gpu(&infos, &|name| std::env::var(name).ok())?;
                Vec::from_iter(best.map(|best| all.swap_remove(best)))
            }
            Some(name) if [&*host.info.id, "none"].iter().any(|id| id.eq_ignore_ascii_case(name)) => Vec::new(),
            Some(names) => names.split([',', '/']).map(named).collect::<Result<_>>()?,
        };
        Ok([host].into_iter().chain(chosen).collect())
    }
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Discrete before integrated, and then by free memory. A card counts once, where it is first listed.
fn best_gpu(devices: &[&DeviceInfo], environment: Environment) -> Result<Option<usize>> {
    let is_repeat =
        |at: usize| devices[at].bus.is_some() && devices[..at].iter().any(|earlier| earlier.bus == devices[at].bus);
    let hidden = hidden_from_cuda(devices, environment)?;
    let real =
        (0..devices.len()).filter(|&at| devices[at].kind < DeviceKind::Cpu && !is_repeat(at) && !hidden.contains(&at));
    Ok(real.min_by_key(|&at| (devices[at].kind, std::cmp::Reverse(devices[at].free_memory))))
}

/// The NVIDIA cards that another back end lists, and that `CUDA_VISIBLE_DEVICES` may mean to hide. Vulkan ignores it.
fn hidden_from_cuda(devices: &[&DeviceInfo], environment: Environment) -> Result<Vec<usize>> {
    let Some(list) = environment("CUDA_VISIBLE_DEVICES") else { return Ok(Vec::new()) };
    let is_cuda = |device: &DeviceInfo| device.id.starts_with("cuda");
    let mut cards: Vec<usize> =
        (0..devices.len()).filter(|&at| devices[at].vendor == Some(NVIDIA) && !is_cuda(devices[at])).collect();
    let by_uuid = list.trim_start().starts_with("GPU-");
    // CUDA stops at the first entry that names no card.
    let visible: Vec<usize> =
        list.split(',').map_while(|entry| entry.trim().parse().ok().filter(|&nth| nth < cards.len())).collect();
    if cards.is_empty() || devices.iter().any(|device| is_cuda(device)) || (visible.is_empty() && !by_uuid) {
        return Ok(cards);
    }
    let are_alike = cards.iter().all(|&at| devices[at].name == devices[cards[0]].name);
    let is_by_bus = (are_alike || environment("CUDA_DEVICE_ORDER").as_deref() == Some("PCI_BUS_ID"))
        && cards.iter().all(|&at| devices[at].bus.is_some());
    if cards.len() == 1 || (0..cards.len()).all(|nth| visible.contains(&nth)) {
        return Ok(Vec::new());
    } else if by_uuid || !is_by_bus {
        return Err(Error::Options(format!(
            "only CUDA can tell which card CUDA_VISIBLE_DEVICES={list} means; name one with -dev (see `hotseat devices`), or give numbers with CUDA_DEVICE_ORDER=PCI_BUS_ID"
        )));
    }
    cards.sort_by_key(|&at| &devices[at].bus);
    Ok((0..cards.len()).filter(|nth| !visible.contains(nth)).map(|nth| cards[nth]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_takes_the_best_card_that_is_not_hidden() {
        let card = |id: &str, name: &str, kind, bus: &str, free: u64| {
            let mut card = DeviceInfo::new(id, name, kind);
            (card.bus, card.free_memory, card.vendor) =
                (Some(bus.into()), Some(free), name.starts_with("RTX").then_some(NVIDIA));
            card
        };
        let small_in_cuda = card("cuda0", "RTX 4070", DeviceKind::Discrete, "01", 11);
        let small = card("wgpu1", "RTX 4070", DeviceKind::Discrete, "01", 12);
        let large = card("wgpu0", "RTX 5090", DeviceKind::Discrete, "02", 32);
        let shared = card("wgpu2", "Radeon", DeviceKind::Integrated, "03", 64);
        let best = |devices: &[&DeviceInfo], visible: Option<&str>, order: &str| {
            let environment =
                |name: &str| if name == "CUDA_DEVICE_ORDER" { Some(order.into()) } else { visible.map(Into::into) };
            best_gpu(devices, &environment).map_or("ambiguous".into(), |best| devices[best.unwrap()].id.clone())
        };
        assert_eq!(best(&[&small_in_cuda, &small, &shared], None, ""), "cuda0");
        assert_eq!(best(&[&small_in_cuda, &large, &small], Some("1"), ""), "cuda0");
        let through_wgpu = [&large, &small, &shared];
        let choices = [
            (None, ""),
            (Some("0"), "PCI_BUS_ID"),
            (Some("0"), ""),
            (Some("1,0"), ""),
            (Some(""), ""),
            (Some("-1"), ""),
        ];
        assert_eq!(
            choices.map(|(visible, order)| best(&through_wgpu, visible, order)),
            ["wgpu0", "wgpu1", "ambiguous", "wgpu0", "wgpu2", "wgpu2"]
        );
    }
}
