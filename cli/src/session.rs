//! An engine at work for a command: it says what is where, stops at Ctrl-C, and ends with what it did.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use hotseat_backend_api::DeviceKind;
use hotseat_cache_policies::{Allowance, MIB};
use hotseat_checkpoint::Checkpoint;
use hotseat_runner::{DevicePeak, Engine, Interrupt, Options, Plan, Timeline};
use serde_json::json;

use crate::args::EngineArgs;
use crate::console::note;
use crate::files::{self, Output};
use crate::traces::{OnTraceFailure, recording};
use crate::{App, tiers};

pub(crate) const INTERRUPTED: u8 = 130;

/// Whether a session has something to save before the process ends.
static IN_SESSION: AtomicBool = AtomicBool::new(false);

/// Whether a signal has asked the process to stop, so that the next one ends it.
pub(crate) static STOPPING: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// In a session, the first Ctrl-C stops the engine at its next step. Any other ends the process.
pub(crate) static CTRL_C: LazyLock<Interrupt> = LazyLock::new(|| {
    let interrupt = Interrupt::default();
    let shared = interrupt.clone();
    let _an_embedding_program_may_have_its_own = ctrlc::set_handler(move || {
        shared.raise();
        if STOPPING.swap(true, Ordering::SeqCst) || !IN_SESSION.load(Ordering::Relaxed) {
            std::process::exit(INTERRUPTED.into());
        }
    });
    interrupt
});

/// Goes on after a Ctrl-C that was meant for one reply: the engine runs again, and the next Ctrl-C is a first one.
pub(crate) fn forget_ctrl_c() {
    CTRL_C.clear();
    STOPPING.store(false, Ordering::SeqCst);
}

pub(crate) fn is_interrupt(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(hotseat_runner::Error::Interrupted))
}

/// Checks what can be checked before a download: the options, and that no output is also an input.
pub(crate) fn prepare<'a>(
    app: &App,
    args: &'a EngineArgs,
    inputs: &[&'a Option<PathBuf>],
    outputs: &[&'a Option<PathBuf>],
) -> Result<Options> {
    let inputs = inputs
        .iter()
        .copied()
        .chain([&args.profile])
        .filter_map(|path| path.as_deref())
        .chain([args.model.path()])
        .chain(args.drafts.input());
    files::keep_apart(outputs.iter().copied().flatten().chain(args.outputs()), inputs)?;
    let mut options = args.options(app)?;
    options.interrupt = CTRL_C.clone();
    Ok(options)
}

/// Loads the model and runs `work`. The summary and the statistics are written however that ends, unless it is refused
/// before its first token: empty figures must not replace those of an earlier run.
pub(crate) fn run<T>(
    app: &App,
    args: &EngineArgs,
    checkpoint: &Checkpoint,
    options: &Options,
    work: impl FnOnce(&mut Engine) -> Result<T>,
) -> Result<T> {
    let _guard = Guard::new();
    let (session, mut engine) = Session::open(app, args, checkpoint, options, OnTraceFailure::Fail)?;
    let outcome = work(&mut engine);
    let stats = engine.stats();
    let has_run = stats.prefill.tokens + stats.decode.tokens > 0;
    if !has_run && outcome.as_ref().is_err_and(|error| !is_interrupt(error)) {
        return outcome;
    }
    let saved = session.close(&engine);
    outcome.and_then(|value| saved.map(|()| value))
}

/// While it lives, the first Ctrl-C only raises [`CTRL_C`].
pub(crate) struct Guard(());

impl Guard {
    pub(crate) fn new() -> Self {
        IN_SESSION.store(true, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        IN_SESSION.store(false, Ordering::Relaxed);
    }
}

/// The files that are written when an engine has done its work.
pub(crate) struct Session {
    stats: Option<Output>,
    timeline: Option<(Output, Timeline)>,
}

impl Session {
    pub(crate) fn open(
        app: &App,
        args: &EngineArgs,
        checkpoint: &Checkpoint,
        options: &Options,
        on_trace_failure: OnTraceFailure,
    ) -> Result<(Self, Engine)> {
        let stats = args.stats.as_deref().map(Output::create).transpose()?;
        let timeline =
            args.timeline.as_deref().map(Output::create).transpose()?.map(|file| (file, options.timeline.clone()));
        let trace = args.trace.as_deref().map(|path| recording::open(path, on_trace_failure)).transpose()?;
        let mut engine = Engine::load(checkpoint, &app.plugins, options)?;
        if let Some(trace) = trace {
            engine.record(trace)?;
        }
        introduce(&engine);
        Ok((Self { stats, timeline }, engine))
    }

    pub(crate) fn close(self, engine: &Engine) -> Result<()> {
        summarise(engine);
        let saved = self.stats.map_or(Ok(()), |file| save_stats(engine, file));
        let save_timeline = |(mut file, timeline): (Output, Timeline)| {
            timeline.write_chrome_trace(file.writer()).context("cannot write the time line")?;
            file.finish()
        };
        saved.and(self.timeline.map_or(Ok(()), save_timeline))
    }
}

fn introduce(engine: &Engine) {
    note!("{}", engine.plan());
    if engine.plan().cache().slots() > 0 {
        let uploads = match engine.allowance() {
            Allowance::BytesPerToken(bytes) => format!("{:.2} MiB a token", bytes as f64 / MIB),
            _ => "unlimited".into(),
        };
        note!(
            "        policy {}, on a miss {}, background uploads {uploads}",
            engine.policy(),
            engine.plan().on_miss()
        );
    }
    if let Some(tokens) = engine.streams_from() {
        note!("stream  the busiest experts go to the GPU in micro-batches of {tokens} tokens or more");
    }
    for warning in engine.plan().warnings() {
        tracing::warn!("{warning}");
    }
}

fn summarise(engine: &Engine) {
    let (stats, timings) = (engine.stats(), engine.stats().timings());
    let of_device = if has_simulated_gpu(engine.plan()) { " (simulated)" } else { "" };
    for (phase, tokens, speed) in [
        ("prefill", stats.prefill.tokens, timings.prompt_per_second),
        ("decode", stats.decode.tokens, timings.predicted_per_second),
    ] {
        if tokens > 0 {
            note!("{phase:7} {tokens} tokens at {speed:.1} tok/s{of_device}");
        }
    }
    if stats.drafted > 0 {
        let share = 100.0 * stats.accepted as f64 / stats.drafted as f64;
        let forced = if has_forced_acceptance(engine.plan()) { " (forced)" } else { "" };
        note!(
            "drafts  {} of {} tokens accepted ({share:.0}%), in {} steps{forced}",
            stats.accepted,
            stats.drafted,
            stats.verifying_steps
        );
    }
    for peak in engine.device_peaks() {
        let driver = peak.driver_bytes.map(|bytes| format!("; its driver counts {:.0} MiB", bytes as f64 / MIB));
        note!("peak    {:.0} MiB on {}{}{of_device}", peak.bytes as f64 / MIB, peak.id, driver.unwrap_or_default());
    }
    let (decode, caveat) = (stats.decode, if engine.plan().is_simulated() { " (simulated)" } else { of_device });
    if let Some(rate) = decode.hit_rate().filter(|_| engine.plan().cache().slots() > 0 || decode.uploads > 0) {
        let uploaded = format!("{} uploads of {:.1} MiB in all", decode.uploads, decode.upload_bytes as f64 / MIB);
        note!("cache   {:.1}% hits, {} late, {} misses; {uploaded}{caveat}", 100.0 * rate, decode.late, decode.misses);
    }
    for line in tiers::summary(engine.plan(), &stats) {
        note!("{line}");
    }
    summarise_shadows(engine);
}

/// A shadow is never late, so the live policy is put beside it with its late uploads counted as hits.
fn summarise_shadows(engine: &Engine) {
    let decode = engine.stats().decode;
    let counted: Vec<_> = engine.shadows().filter(|(_, counts)| counts.accesses() > 0).collect();
    if let Some(rate) = decode.policy_hit_rate()
        && !counted.is_empty()
    {
        note!("live    {:.1}% hits, counting late ones, and {} uploads", 100.0 * rate, decode.uploads);
    }
    for (policy, counts) in counted {
        note!("shadow  {:.1}% hits and {} uploads under {policy}", 100.0 * (1.0 - counts.miss_rate()), counts.uploads);
    }
}

pub(crate) fn has_simulated_gpu(plan: &Plan) -> bool {
    plan.devices().iter().any(|device| device.kind == DeviceKind::Simulated)
}

pub(crate) fn has_forced_acceptance(plan: &Plan) -> bool {
    plan.drafts().is_some_and(|drafts| drafts.is_acceptance_forced)
}

pub(crate) fn device_ids(plan: &Plan) -> String {
    plan.devices().iter().map(|device| &*device.id).collect::<Vec<_>>().join(",")
}

pub(crate) fn device_names(plan: &Plan) -> String {
    plan.devices().iter().map(|device| &*device.name).collect::<Vec<_>>().join(" + ")
}

fn save_stats(engine: &Engine, mut file: Output) -> Result<()> {
    let (stats, peaks, mib) = (engine.stats(), engine.device_peaks(), |bytes: u64| bytes as f64 / MIB);
    let each = |peak: &DevicePeak| json!({"id": peak.id, "peak_mib": mib(peak.bytes), "driver_peak_mib": peak.driver_bytes.map(mib)});
    let report = json!({
        "device": device_ids(engine.plan()),
        "device_name": device_names(engine.plan()),
        "device_peak_mib": mib(engine.device_peak_bytes()),
        "driver_peak_mib": peaks.iter().map(|peak| peak.driver_bytes).reduce(|a, b| Some(a? + b?)).flatten().map(mib),
        "devices": peaks.iter().map(each).collect::<Vec<_>>(),
        "policy": engine.policy().to_string(),
        "simulated": engine.plan().is_simulated() || has_simulated_gpu(engine.plan()) || has_forced_acceptance(engine.plan()),
        "widening": engine.plan().widening(),
        "disk_tier": engine.plan().disk_tier(),
        "decode": stats.decode,
        "prefill": stats.prefill,
        "timings": stats.timings(),
    });
    file.write(format!("{report:#}\n").as_bytes())?;
    file.finish()
}
