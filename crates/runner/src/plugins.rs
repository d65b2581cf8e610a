//! The back ends that a program has registered, and the choice of a device among them.

use std::sync::Arc;

use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, OpenOptions, Plugin};

use crate::{Error, Result};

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

    /// Adds a family of GPUs. Of two GPUs of one kind, that of the earlier plugin is preferred.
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

    /// The host, and then the GPU if there is to be one.
    pub(crate) fn choose(&self, name: Option<&str>) -> Result<Vec<Choice>> {
        let absent = |name: &str| {
            let present: Vec<_> = self.devices().into_iter().map(|device| device.id).collect();
            let id = name.to_ascii_lowercase();
            let trouble = match self.plugins.iter().find(|plugin| id.starts_with(plugin.name())) {
                None if id.starts_with("cuda") => {
                    Some("this build has no CUDA; use wgpu, or build with --features cuda".into())
                }
                plugin => plugin.and_then(|plugin| plugin.trouble()),
            };
            Error::NoSuchDevice { name: name.into(), present: present.join(", "), trouble }
        };
        let (host, gpus) = (choices(&self.plugins[0]).next().ok_or_else(|| absent("cpu"))?, &self.plugins[1..]);
        let gpu = match name.map(str::to_ascii_lowercase).as_deref() {
            None | Some("auto") => {
                let real = gpus.iter().flat_map(choices).filter(|choice| choice.info.kind < DeviceKind::Cpu);
                real.min_by_key(|choice| choice.info.kind)
            }
            Some(id) if id == host.info.id || id == "none" => None,
            Some(id) => {
                let mut candidates = gpus.iter().filter(|plugin| id.starts_with(plugin.name())).flat_map(choices);
                Some(candidates.find(|choice| choice.info.id == id).ok_or_else(|| absent(name.unwrap_or(id)))?)
            }
        };
        Ok([host].into_iter().chain(gpu).collect())
    }
}
