//! From a checkpoint and options to a plan, with the model and the open devices that it is for.

use hotseat_backend_api::op::Experts;
use hotseat_backend_api::{Backend, Op, OpenOptions};
use hotseat_checkpoint::Checkpoint;

use crate::model::Model;
use crate::plan::{Described, HOST, Outline};
use crate::{Calibration, Options, Plan, Plugins, Result, calibration};

pub(crate) struct Planned {
    pub(crate) model: Model,
    pub(crate) plan: Plan,
    pub(crate) backends: Vec<Box<dyn Backend>>,
}

impl Planned {
    pub(crate) fn new(checkpoint: &Checkpoint, plugins: &Plugins, options: &Options, predicts: bool) -> Result<Self> {
        let mut model = Model::read(checkpoint)?;
        if let Some(trace) = &options.routing {
            model.config.top_k = trace.header().shape.top_k.min(model.config.experts);
        }
        let (plan, backends) = plan(Outline::new(checkpoint.name(), &model), plugins, options, predicts)?;
        Ok(Self { model, plan, backends })
    }
}

/// Also opens the plan's devices. Without a GPU there is nothing to decide, and the CPU is timed only if `predicts`.
pub(crate) fn plan(
    outline: Outline,
    plugins: &Plugins,
    options: &Options,
    predicts: bool,
) -> Result<(Plan, Vec<Box<dyn Backend>>)> {
    options.check()?;
    let (choices, mut open) = (plugins.choose(options.device.as_deref())?, OpenOptions::default());
    open.threads = options.threads;
    let how = if options.deterministic || (choices.len() == 1 && !predicts) {
        Calibration::Nominal
    } else {
        options.calibration
    };
    let (mut devices, mut backends) = (Vec::new(), Vec::new());
    for (index, choice) in choices.iter().enumerate() {
        // Measuring leaves its experts with the host, so it has one of its own.
        let speeds = calibration::speeds(
            &mut *choices[HOST].open(&open)?,
            Some(choice).filter(|_| index != HOST),
            how,
            options.device_bytes,
        )?;
        let backend = backends.push_mut(choice.open(&open)?);
        devices.push(Described {
            info: backend.device().clone(),
            speeds,
            declined: declined_layers(&outline, &mut **backend),
            lock_limit: if index == HOST { lock_limit() } else { None },
        });
    }
    let plan = Plan::choose(outline, &devices, options)?;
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

fn declined_layers(outline: &Outline, backend: &mut dyn Backend) -> Vec<usize> {
    let mut declines = |layer: &usize| {
        outline.layers[*layer].shape.is_some_and(|shape| !backend.supports(&Op::Experts(Experts::sample(shape))))
    };
    (0..outline.layers.len()).filter(&mut declines).collect()
}

impl Plan {
    /// What [`Engine::load`](crate::Engine::load) would do. It reads no weights, so the checkpoint may be an outline.
    pub fn new(checkpoint: &Checkpoint, plugins: &Plugins, options: &Options) -> Result<Self> {
        Planned::new(checkpoint, plugins, options, true).map(|planned| planned.plan)
    }
}
