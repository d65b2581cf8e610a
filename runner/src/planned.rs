//! From a checkpoint and options to a plan, with the model and the open devices that it is for.

mod described;
#[cfg(test)]
mod tests;

pub use described::DescribedMachine;
use hotseat_backend_api::Error::{Invalid, Unsupported};
use hotseat_backend_api::op::{Experts, KvCache, State};
use hotseat_backend_api::{Backend, DeviceInfo, Op, OpenOptions};
use hotseat_checkpoint::Checkpoint;

use crate::calibration::{Disk, TypeSpeeds, has_expert_files};
use crate::device::can_copy;
use crate::drafts::find_sources;
use crate::model::Model;
use crate::network::extensions::check_experts;
use crate::plan::{Described, DraftOutline, HOST, Outline};
use crate::plugins::{Choice, Gpus, best_choice, open_options};
use crate::{Calibration, DraftSources, Error, Options, Plan, Plugins, Result, calibration};

/// What a plan is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Without a GPU there is then nothing to decide but what to widen, so the CPU is timed only for that.
    Loading,
    /// Its predicted speeds are to be shown, so even a CPU on its own is timed.
    Predicting,
}

/// The machine that a plan is for.
#[derive(Clone, Copy)]
enum Target<'a> {
    /// This one, whose devices are opened and timed.
    Present(&'a Plugins),
    /// One that is only described, so that there are no devices to open.
    Described(&'a DescribedMachine),
}

pub(crate) struct Planned {
    pub(crate) model: Model,
    pub(crate) plan: Plan,
    pub(crate) backends: Vec<Box<dyn Backend>>,
}

impl Planned {
    pub(crate) fn new(checkpoint: &Checkpoint, plugins: &Plugins, options: &Options, purpose: Purpose) -> Result<Self> {
        Self::for_target(checkpoint, Target::Present(plugins), options, purpose)
    }

    fn for_target(checkpoint: &Checkpoint, target: Target, options: &Options, purpose: Purpose) -> Result<Self> {
        let kv_types = [options.key_type, options.value_type];
        let mut model = Model::read_with(checkpoint, kv_types, |config| options.rope.apply(config))?;
        options.drafts.check()?;
        let computed = options.needed_signals()?;
        model.add_signals(computed, options.most_tokens_with_signals());
        let found = find_sources(checkpoint, &mut model, options)?;
        if let Some(trace) = &options.routing {
            model.config.top_k = trace.header().shape.top_k.min(model.config.experts);
        }
        let mut outline = Outline::new(checkpoint.name(), &model);
        outline.drafts = DraftOutline::new(&model, &found, &options.drafts);
        let model_in_files = has_expert_files(&model).then_some(&model);
        // An outline is planned for as the files that it stands for, on a disk that has to be assumed.
        outline.has_expert_files = model_in_files.is_some() || purpose == Purpose::Predicting;
        let has_unnamed_head = outline.drafts.head.is_some() && options.drafts.sources == DraftSources::Auto;
        let (mut plan, backends) = match target {
            Target::Present(plugins) => plan_with_files(outline, model_in_files, plugins, options, purpose)?,
            Target::Described(machine) => (machine.plan(outline, options)?, Vec::new()),
        };
        if let Some(tier) = plan.disk_tier() {
            // Only a plan tells whether there is an automatic cache, and its policy's signals are part of the model.
            let signals = options.with_ram_signals(computed)?;
            // A head's RAM would come out of an automatic cache. Whether it is worth that depends on the CPU's speed.
            let lacks_speeds = purpose == Purpose::Loading && tier.is_automatic && has_unnamed_head;
            if signals != computed || lacks_speeds {
                drop(backends);
                let mut again = Options { signals, ..options.clone() };
                if again.calibration == Calibration::Fresh && !lacks_speeds {
                    again.calibration = Calibration::Kept;
                }
                let purpose = if lacks_speeds { Purpose::Predicting } else { purpose };
                return Self::for_target(checkpoint, target, &again, purpose);
            }
        }
        plan.warnings.extend(found.warnings);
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
    plan_with_files(outline, None, plugins, options, purpose)
}

/// Given a model whose experts are in files, it measures their disk if the plan turns out to depend on that.
fn plan_with_files(
    outline: Outline,
    model_in_files: Option<&Model>,
    plugins: &Plugins,
    options: &Options,
    purpose: Purpose,
) -> Result<(Plan, Vec<Box<dyn Backend>>)> {
    options.check()?;
    let opener = Opener { host: plugins.host()?, outline: &outline, options };
    let mut passed_over = PassedOver::default();
    let gpus = match plugins.gpus(&opener.host, options.device.as_deref())? {
        Gpus::Named(gpus) => gpus.iter().map(|gpu| opener.open_gpu(gpu)).collect::<Result<_>>()?,
        Gpus::BestOf(gpus) => {
            passed_over.hidden = plugins.hidden_cards();
            Vec::from_iter(opener.open_best_gpu(&gpus, &mut passed_over.failed)?)
        }
    };
    let needs_speeds = !gpus.is_empty() || purpose == Purpose::Predicting;
    let mut host = opener.open(None, if needs_speeds { opener.calibration() } else { Calibration::Nominal })?;
    if options.ram_bytes.is_some() {
        host.described.info.memory = options.ram_bytes;
        host.described.info.free_memory = options.ram_bytes;
    }
    let wanted = if needs_speeds {
        outline.rates_to_predict(options, host.described.info.free_memory)
    } else {
        outline.rates_to_widen(options)
    };
    let open_host = || opener.open_host();
    host.described.by_type = calibration::type_speeds(&host.described.info, open_host, &wanted, opener.calibration())?;

    let mut devices = vec![host.described];
    let mut backends = vec![host.backend];
    for gpu in gpus {
        devices.push(gpu.described);
        backends.push(gpu.backend);
    }
    let mut chosen = Plan::choose(outline.clone(), &devices, options);
    if let Some(model) = model_in_files
        && chosen.as_ref().is_ok_and(|plan| depends_on_disk(plan, purpose))
    {
        devices[HOST].disk = Disk::of(model, options.disk_reads, options.threads, opener.calibration())?;
        chosen = Plan::choose(outline, &devices, options);
    }
    let mut plan = match chosen {
        Ok(plan) => plan,
        // A refusal has no warnings beside it, yet a GPU that was passed over may be its cause.
        Err(Error::Options(mut refusal)) => {
            for warning in passed_over.warnings(&devices[devices.len() - 1].info) {
                refusal += &format!(" ({warning})");
            }
            return Err(Error::Options(refusal));
        }
        Err(error) => return Err(error),
    };
    let warnings = passed_over.warnings(&plan.devices()[0]);
    plan.warnings.splice(0..0, warnings);
    plan.warnings.extend(unused_vram_limit(&devices, options));
    // The plan may have done without the GPUs.
    backends.truncate(plan.devices.len());
    Ok((plan, backends))
}

/// A warning if the options limit the GPUs' memory, and the only device is the host.
fn unused_vram_limit(devices: &[Described], options: &Options) -> Option<String> {
    let is_unused = options.device_bytes.is_some() && devices.len() == 1;
    is_unused.then(|| "--vram-mib has no effect, since no GPU is in use".into())
}

/// Whether a plan reads experts from disk, or is to show the speed of a placement that would.
fn depends_on_disk(plan: &Plan, purpose: Purpose) -> bool {
    let would_any_read = plan.alternatives().iter().any(|placement| placement.ram_cache_mib.is_some());
    plan.ram_cache().is_some() || (purpose == Purpose::Predicting && would_any_read)
}

/// The GPUs that `auto` could not take.
#[derive(Default)]
struct PassedOver {
    /// What the back ends say of cards that they do not list.
    hidden: Vec<String>,
    failed: Vec<FailedGpu>,
}

struct FailedGpu {
    id: String,
    cause: Error,
}

impl PassedOver {
    fn warnings(self, taken: &DeviceInfo) -> Vec<String> {
        let mut warnings = self.hidden;
        for FailedGpu { id, cause } in self.failed {
            warnings.push(format!("using {} in place of {id}: {cause}", taken.id));
        }
        warnings
    }
}

/// An open device, and what the planner needs to know of it.
struct Opened {
    described: Described,
    backend: Box<dyn Backend>,
}

struct Opener<'a> {
    host: Choice,
    outline: &'a Outline,
    options: &'a Options,
}

impl Opener<'_> {
    /// Opens the best GPU that works, and adds the better ones that did not to `failures`.
    fn open_best_gpu(&self, gpus: &[Choice], failures: &mut Vec<FailedGpu>) -> Result<Option<Opened>> {
        let mut tried = Vec::new();
        while let Some(best) = best_choice(gpus, &tried)? {
            match self.open_gpu(&gpus[best]) {
                Ok(opened) => return Ok(Some(opened)),
                // This is a mistake in the request, such as a misspelt variable, and no fault of the device.
                Err(mistake @ Error::Backend(Invalid(_))) => return Err(mistake),
                Err(cause) => failures.push(FailedGpu { id: gpus[best].info.id.clone(), cause }),
            }
            tried.push(best);
        }
        Ok(None)
    }

    fn open_gpu(&self, gpu: &Choice) -> Result<Opened> {
        self.open(Some(gpu), self.calibration())
    }

    fn calibration(&self) -> Calibration {
        if self.options.deterministic { Calibration::Nominal } else { self.options.calibration }
    }

    fn open_options(&self) -> OpenOptions {
        let mut open = open_options(self.options.threads, self.calibration());
        open.numa = self.options.numa;
        open
    }

    fn open_host(&self) -> Result<Box<dyn Backend>> {
        self.host.open(&self.open_options())
    }

    /// Opens a GPU, or with none the host.
    fn open(&self, gpu: Option<&Choice>, calibration: Calibration) -> Result<Opened> {
        // Measuring leaves its experts with the host's back end, so it gets one of its own.
        let speeds = calibration::speeds(&mut *self.open_host()?, gpu, calibration, self.options.device_bytes)?;
        let mut backend = gpu.unwrap_or(&self.host).open(&self.open_options())?;
        let has_windows = self.outline.kv_caches().any(|cache| cache.window.is_some());
        let wants_rings = has_windows && !self.options.swa_full && backend.device().extensions.compact_kv;
        let described = Described {
            info: backend.device().clone(),
            speeds,
            by_type: TypeSpeeds::default(),
            declined: declined_layers(self.outline, &mut *backend),
            cannot_save: wants_rings && declines_saving(&mut *backend)?,
            cannot_copy: self.outline.copies_states() && !can_copy(&mut *backend)?,
            lock_limit: if gpu.is_none() { lock_limit() } else { None },
            disk: Disk::nominal(self.options.disk_reads),
            ram_for_requests: 0,
        };
        Ok(Opened { described, backend })
    }
}

/// The bytes that this process may lock in RAM, if the system sets a limit.
fn lock_limit() -> Option<u64> {
    #[cfg(unix)]
    return rlimit::Resource::MEMLOCK.get_soft().ok().filter(|&limit| limit != rlimit::INFINITY);
    #[cfg(not(unix))]
    None
}

/// The layers whose experts a back end cannot compute. A prediction head counts as the one after the last.
fn declined_layers(outline: &Outline, backend: &mut dyn Backend) -> Vec<usize> {
    let mut declined = Vec::new();
    for (index, layer) in outline.layers_and_head().enumerate() {
        if let Some(shape) = layer.shape
            && (check_experts(&shape, backend.device()).is_err()
                || !backend.supports(&Op::Experts(Experts::sample(shape))))
        {
            declined.push(index);
        }
    }
    declined
}

/// Tries with the smallest of caches. A back end that wraps another may pass on its claims, and not its optional methods.
fn declines_saving(backend: &mut dyn Backend) -> Result<bool> {
    let is_declined = |outcome| match outcome {
        Ok(()) => Ok(false),
        Err(Unsupported { .. }) => Ok(true),
        Err(error) => Err(Error::Backend(error)),
    };
    let cache = backend.create_state(&State::KvCache(KvCache::new(1, 1, 32, 1)))?;
    let cannot_save = is_declined(backend.read_state(cache, 1).map(drop))?;
    let _is_kept = is_declined(backend.free_state(cache))?;
    Ok(cannot_save)
}

impl Plan {
    /// What [`Engine::load`](crate::Engine::load) would do. It reads no weights, so the checkpoint may be an outline.
    pub fn new(checkpoint: &Checkpoint, plugins: &Plugins, options: &Options) -> Result<Self> {
        Planned::new(checkpoint, plugins, options, Purpose::Predicting).map(|planned| planned.plan)
    }

    /// What an engine would do on another machine. No device is listed, opened or timed, so the plan is the same
    /// wherever it is made.
    ///
    /// ```no_run
    /// use hotseat_cache_policies::timing::Machine;
    /// use hotseat_checkpoint::Checkpoint;
    /// use hotseat_runner::{DescribedMachine, Options, Plan};
    ///
    /// let speeds = Machine::new(22e9, 50e9, 400e9, 0.0);
    /// let machine = DescribedMachine::new("mine", speeds, 28 << 30, 11 << 30);
    /// let checkpoint = Checkpoint::open("model.gguf")?;
    /// let plan = Plan::for_machine(&checkpoint, &machine, &Options::default())?;
    /// println!("{plan}");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn for_machine(checkpoint: &Checkpoint, machine: &DescribedMachine, options: &Options) -> Result<Self> {
        Planned::for_target(checkpoint, Target::Described(machine), options, Purpose::Predicting)
            .map(|planned| planned.plan)
    }
}
