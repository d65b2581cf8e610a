//! The conformance suite, with every feature and with none.

mod largest_shapes;
pub(crate) mod params;
mod states;
mod submissions;
mod trust;

use hotseat_backend_api::conformance;

use super::*;

/// What a test makes the driver get wrong.
#[derive(Clone, Copy, Default)]
pub(crate) struct Faults {
    /// The next submission runs none of its commands, and yet is reported as done.
    pub(crate) loses_next_submission: bool,
    /// Turns a shader's source into what the driver makes of it.
    pub(crate) miscompile: Option<fn(String) -> String>,
}

impl Faults {
    pub(crate) fn inject_into(self, mut backend: WgpuBackend) -> WgpuBackend {
        backend.executor.recorder.faults = self;
        backend
    }
}

fn conforms(narrow: fn(Features) -> Result<Features>, adjust: impl Fn(&mut WgpuBackend)) {
    let plugin = WgpuPlugin::default();
    for device in conformance::devices_or_skip(&plugin) {
        let mut backend = plugin.open_backend(&device, narrow).unwrap();
        adjust(&mut backend);
        conformance::run_with_sequences(&mut backend).unwrap_or_else(|failure| panic!("{}: {failure}", device.name));
    }
}

#[test]
fn conforms_with_every_feature_of_every_adapter() {
    conforms(Ok, |backend| {
        if backend.device().name.contains("llvmpipe") {
            assert!(backend.device().name.contains("subgroups, f16, int8"), "{}", backend.device().name);
        }
    });
}

#[test]
fn conforms_with_no_feature_and_with_weights_that_exceed_one_binding() {
    conforms(|_| Ok(Features::default()), |backend| backend.piece_bytes = 20_000);
}

/// Runs the extended cases whose names contain one of the filters.
fn conforms_when_extended(narrow: fn(Features) -> Result<Features>, filters: &[&str]) {
    let plugin = WgpuPlugin::default();
    for device in conformance::devices_or_skip(&plugin) {
        let mut backend = plugin.open_backend(&device, narrow).unwrap();
        for filter in filters {
            let outcome = conformance::run_extended(&mut backend, filter);
            outcome.unwrap_or_else(|failure| panic!("{}: {failure}", device.name));
        }
    }
}

#[test]
fn the_extensions_conform_with_every_feature() {
    conforms_when_extended(Ok, &[""]);
}

/// The caches and the choice of pools are left out. They are the slowest to compile, and the only feature that they
/// know of is `f16`, without which halves are read as the other types always are.
#[test]
fn the_extensions_conform_with_no_feature() {
    let filters = ["weight types", "norm and add", "streams", "gate by match", "channel decay", "pool keys"];
    conforms_when_extended(|_| Ok(Features::default()), &filters);
}
