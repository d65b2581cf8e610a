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
    /// Without a GPU there is nothing to decide, and the CPU is timed only if `predicts`.
    pub(crate) fn new(checkpoint: &Checkpoint, plugins: &Plugins, options: &Options, predicts: bool) -> Result<Self> {
        let choices = plugins.choose(options.device.as_deref())?;
        let mut model = Model::read(checkpoint)?;
        if let Some(trace) = &options.routing {
            model.config.top_k = trace.header().shape.top_k.min(model.config.experts);
        }
        let mut open = OpenOptions::default();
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
                declined: declined_layers(&model, &mut **backend),
            });
        }
        let plan = Plan::choose(Outline::new(checkpoint.name(), &model), &devices, options)?;
        backends.truncate(plan.devices.len());
        Ok(Self { model, plan, backends })
    }
}

fn declined_layers(model: &Model, backend: &mut dyn Backend) -> Vec<usize> {
    let mut declines = |layer: &usize| {
        let routed = model.layers[*layer].routed.as_ref();
        routed.is_some_and(|routed| !backend.supports(&Op::Experts(Experts::sample(routed.experts.shape))))
    };
    (0..model.layers.len()).filter(&mut declines).collect()
}

impl Plan {
    /// What [`Engine::load`](crate::Engine::load) would do. It reads no weights, so the checkpoint may be an outline.
    pub fn new(checkpoint: &Checkpoint, plugins: &Plugins, options: &Options) -> Result<Self> {
        Planned::new(checkpoint, plugins, options, true).map(|planned| planned.plan)
    }
}
