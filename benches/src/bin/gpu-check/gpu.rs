//! Finding the devices, opening one, and whether its answers are right.

use anyhow::Result;
use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, OpenOptions, Plugin, conformance};
use hotseat_backend_cpu::CpuPlugin;
use hotseat_runner::Plugins;

use crate::report::{Report, memory};

/// One back end: by itself for the kernels, and registered beside the CPU's for a whole model.
pub(crate) struct Family {
    plugin: Box<dyn Plugin>,
    plugins: Plugins,
}

impl Family {
    pub(crate) fn new<P: Plugin + 'static>(plugin: impl Fn() -> P) -> Self {
        Self { plugin: Box::new(plugin()), plugins: Plugins::new(CpuPlugin).with(plugin()) }
    }

    pub(crate) fn name(&self) -> &'static str {
        self.plugin.name()
    }

    /// Reports its devices and its trouble, and returns the devices.
    pub(crate) fn list(&self, report: &mut Report) -> Vec<Gpu<'_>> {
        let devices = self.plugin.devices();
        for device in &devices {
            report.item(&format!("`{}`: {} ({})", device.id, device.name, device.kind.name()));
        }
        if let Some(trouble) = self.plugin.trouble() {
            let trouble = if self.plugin.hides_a_card() { report.failure(&trouble) } else { trouble };
            report.item(&format!("{}: {trouble}", self.name()));
        }
        devices.into_iter().map(|info| Gpu { info, family: self }).collect()
    }
}

pub(crate) struct Gpu<'a> {
    pub(crate) info: DeviceInfo,
    family: &'a Family,
}

impl Gpu<'_> {
    pub(crate) fn open(&self) -> Result<Box<dyn Backend>> {
        Ok(self.family.plugin.open(&self.info, &OpenOptions::default())?)
    }

    pub(crate) fn plugins(&self) -> &Plugins {
        &self.family.plugins
    }

    /// The heading of a section with times. It says if they are not a GPU's, since a section may be quoted alone.
    pub(crate) fn timed_heading(&self, title: &str) -> String {
        let caveat = match self.info.kind {
            DeviceKind::Software => " (software adapter)",
            DeviceKind::Simulated => " (simulated)",
            _ => "",
        };
        format!("### {}: {title}{caveat}", self.info.id)
    }

    /// Describes the device and opens it, which is when a back end checks whether it can be trusted.
    pub(crate) fn introduce(&self, report: &mut Report) -> Result<Box<dyn Backend>> {
        match self.info.kind {
            DeviceKind::Software => report.paragraph("This is a software adapter. None of its times is a GPU's."),
            DeviceKind::Simulated => {
                report.paragraph(
                    "This device is simulated. It computes nothing, and its times follow from stated rates.",
                );
            }
            _ => {}
        }
        let driver = self.info.driver.trim();
        report.item(&format!("Driver: {}", if driver.is_empty() { "unknown" } else { driver }));
        report.item(&format!("Memory: {}", memory(&self.info)));
        let mut backend = self.open()?;
        report.item(&format!("Name and features: {}", backend.device().name));
        report_warnings(report, &mut *backend);
        Ok(backend)
    }
}

pub(crate) fn check_conformance(report: &mut Report, backend: &mut dyn Backend) -> Result<()> {
    let outcome = conformance::run_with_sequences(backend).and_then(|()| conformance::run_extended(backend, ""));
    report_warnings(report, backend);
    outcome?;
    report.paragraph("It passes the conformance suite.");
    Ok(())
}

/// A back end warns when it distrusts a kernel and takes a slower one. Answers stay right, but it is a fault to report.
fn report_warnings(report: &mut Report, backend: &mut dyn Backend) {
    for warning in backend.take_warnings() {
        let failure = report.failure(&warning);
        report.item(&failure);
    }
}
