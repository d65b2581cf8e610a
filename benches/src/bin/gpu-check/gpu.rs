//! Finding the devices, opening one, and whether its answers are right.

use anyhow::{Result, ensure};
use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, OpenOptions, Plugin, conformance};
use hotseat_backend_cpu::CpuPlugin;
use hotseat_benches::Rigs;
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

    pub(crate) fn list(&self) -> Listing<'_> {
        let gpus = self.plugin.devices().into_iter().map(|info| Gpu { info, family: self }).collect();
        Listing { gpus, trouble: self.plugin.trouble(), hides_a_card: self.plugin.hides_a_card() }
    }

    /// Reports its devices and its trouble, and returns the devices.
    pub(crate) fn report(&self, report: &mut Report) -> Vec<Gpu<'_>> {
        let Listing { gpus, trouble, hides_a_card } = self.list();
        for Gpu { info, .. } in &gpus {
            report.item(&format!("`{}`: {} ({})", info.id, info.name, info.kind.name()));
        }
        if let Some(trouble) = trouble {
            let trouble = if hides_a_card { report.failure(&trouble) } else { trouble };
            report.item(&format!("{}: {trouble}", self.name()));
        }
        gpus
    }
}

/// What one back end sees.
pub(crate) struct Listing<'a> {
    pub(crate) gpus: Vec<Gpu<'a>>,
    /// Why a device that may be expected is not among them.
    pub(crate) trouble: Option<String>,
    /// Whether the driver has shown that device to be there, so that the trouble counts as a failure.
    pub(crate) hides_a_card: bool,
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

    pub(crate) fn rigs(&self, is_quick: bool) -> Rigs<'_> {
        const QUICK_PASSES: usize = 2;
        let mut rigs = Rigs::new(&*self.family.plugin, &self.info);
        if is_quick {
            rigs.passes = rigs.passes.min(QUICK_PASSES);
        }
        rigs
    }

    /// Why its times are not a GPU's, if they are not.
    pub(crate) fn caveat(&self) -> Option<&'static str> {
        match self.info.kind {
            DeviceKind::Software => Some("software adapter"),
            DeviceKind::Simulated => Some("simulated"),
            _ => None,
        }
    }

    /// The heading of a section with times. It has any caveat, since a section may be quoted alone.
    pub(crate) fn timed_heading(&self, title: &str) -> String {
        let caveat = self.caveat().map(|caveat| format!(" ({caveat})")).unwrap_or_default();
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

pub(crate) fn run_conformance(backend: &mut dyn Backend) -> Result<()> {
    conformance::run_with_sequences(backend)?;
    Ok(conformance::run_extended(backend, "")?)
}

pub(crate) fn check_conformance(report: &mut Report, backend: &mut dyn Backend) -> Result<()> {
    let outcome = run_conformance(backend);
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

/// The same for a report that has one reason for each failure.
pub(crate) fn fail_on_warnings(backend: &mut dyn Backend) -> Result<()> {
    let warnings = backend.take_warnings();
    ensure!(warnings.is_empty(), "{}", warnings.join("; "));
    Ok(())
}
