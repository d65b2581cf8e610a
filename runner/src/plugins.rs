//! The back ends that a program has registered, and their devices by name.

use std::sync::Arc;

use hotseat_backend_api::{Backend, DeviceInfo, OpenOptions, Plugin};

use crate::best_gpu::best_gpu;
use crate::{Calibration, Error, Result, Speeds, calibration};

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
