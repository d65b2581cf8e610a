//! From a checkpoint and options to a plan, with the model and the open devices that it is for.

use hotseat_backend_api::op::Experts;
use hotseat_backend_api::{Backend, Op, OpenOptions};
use hotseat_checkpoint::Checkpoint;

use crate::model::Model;
use crate::plan::{Described, HOST, Outline};
use crate::{Calibration, Options, Plan, Plugins, Result, calibration};

/// What a plan is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Without a GPU there is then nothing to decide, so the CPU is not timed.
    Loading,
    /// Its predicted speeds are to be shown, so even a CPU on its own is timed.
    Predicting,
}

pub(crate) struct Planned {
    pub(crate) model: Model,
    pub(crate) plan: Plan,
    pub(crate) backends: Vec<Box<dyn Backend>>,
}

impl Planned {
    pub(crate) fn new(checkpoint: &Checkpoint, plugins: &Plugins, options: &Options, purpose: Purpose) -> Result<Self> {
        let mut model = Model::read(checkpoint)?;
        if let Some(trace) = &options.routing {
            model.config.top_k = trace.header().shape.top_k.min(model.config.experts);
        }
        let (plan, backends) = plan(Outline::new(checkpoint.name(), &model), plugins, options, purpose)?;
        Ok(Self { model, plan, backends })
    }
}

/// Makes a plan, and opens its devices.
pub(crate) fn plan(
    outline: Outline,
    plugins: &Plugins,
    options: &Options,
    purpose: Purpose,
) -> Result<(Plan, Vec<Box<dyn Backend>>)> {
    options.check()?;
    let choices = plugins.choose(options.device.as_deref())?;
    let mut open = OpenOptions::default();
    open.threads = options.threads;
    let needs_speeds = choices.len() > 1 || purpose == Purpose::Predicting;
    let calibration = if needs_speeds && !options.deterministic { options.calibration } else { Calibration::Nominal };

    let mut devices = Vec::new();
    let mut backends = Vec::new();
    for (index, choice) in choices.iter().enumerate() {
        let gpu = (index != HOST).then_some(choice);
        // Measuring leaves its experts with the host's back end, so it gets one of its own.
        let speeds = calibration::speeds(&mut *choices[HOST].open(&open)?, gpu, calibration, options.device_bytes)?;
        let mut backend = choice.open(&open)?;
        devices.push(Described {
            info: backend.device().clone(),
            speeds,
            declined: declined_layers(&outline, &mut *backend),
            lock_limit: if index == HOST { lock_limit() } else { None },
        });
        backends.push(backend);
    }
    let plan = Plan::choose(outline, &devices, options)?;
    // The plan may have done without the GPUs.
    backends.truncate(plan.devices.len());
    Ok((plan, backends))
}

/// The bytes that this process may lock in RAM, if the system sets a limit.
fn lock_limit() -> Option<u64> {
    #[cfg(unix)]
    return rlimit::Resource::MEMLOCK.get_soft().ok().filter(|&limit| limit != rlimit::INFINITY);
    #[cfg(not(unix))]
    None
}

/// The layers whose experts a back end cannot compute.
fn declined_layers(outline: &Outline, backend: &mut dyn Backend) -> Vec<usize> {
    let mut declined = Vec::new();
    for (index, layer) in outline.layers.iter().enumerate() {
        if let Some(shape) = layer.shape
            && !backend.supports(&Op::Experts(Experts::sample(shape)))
        {
            declined.push(index);
        }
    }
    declined
}

impl Plan {
    /// What [`Engine::load`](crate::Engine::load) would do. It reads no weights, so the checkpoint may be an outline.
    pub fn new(checkpoint: &Checkpoint, plugins: &Plugins, options: &Options) -> Result<Self> {
        Planned::new(checkpoint, plugins, options, Purpose::Predicting).map(|planned| planned.plan)
    }
}
