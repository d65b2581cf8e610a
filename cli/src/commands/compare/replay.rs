//! From the arguments to a study, with its warnings and its progress bar.

use std::sync::OnceLock;

use anyhow::{Context, Result};
use hotseat_cache_policies::{Allowance, Pacing};
use hotseat_lab::{Design, Progress, Source, Study};
use hotseat_runner::Uploads;

use super::Args;
use super::machine::Modes;
use crate::App;
use crate::args::WrongUsage;
use crate::console::{self, note};
use crate::table::Format;
use crate::traces::TraceFile;

pub(super) fn design(app: &App, args: &Args) -> Result<Design> {
    let policies = joined(&args.policies);
    let sizes = joined(&args.sizes);
    let design = Design::new(&app.policies, policies.as_deref(), sizes.as_deref());
    let mut design = design.map_err(|error| WrongUsage(error.to_string()))?;
    super::ram::add_to(&mut design, args)?;

    design.settings.warmup = args.warmup;
    design.settings.reset_per_request = args.reset_per_request;
    design.settings.on_miss = args.engine.on_miss;
    design.settings.allowance = match args.engine.upload_mib {
        Some(Uploads::Bytes(bytes)) => Some(Allowance::BytesPerToken(bytes)),
        Some(Uploads::Unlimited) => Some(Allowance::Unlimited),
        // With no machine, `auto` too leaves the allowance that the trace recorded.
        _ => None,
    };
    // Only an allowance that the trace itself recorded without pacing is replayed so.
    design.settings.pacing = design.settings.allowance.map(|_| Pacing::OverLayers);
    design.profile = args.engine.read_profile()?;
    design.machine = args.machine.given(args.replays_ram())?;
    design.has_automatic_allowance = args.engine.upload_mib == Some(Uploads::Auto) && design.machine.is_some();
    if args.engine.upload_mib == Some(Uploads::Auto) && design.machine.is_none() && !args.traces.is_empty() {
        tracing::warn!("--upload-mib auto needs a machine, such as --machine desktop; the trace's allowance is used");
    }
    design.predicts_all_modes = match args.machine.timed_modes {
        Some(modes) => modes == Modes::All,
        None if args.figures.are_wanted() => true,
        // Programs read each mode's speed from a row. A reader who has named no machine is spared the further replays.
        None => args.by.is_none() && (args.output != Format::Md || design.machine.is_some()),
    };
    design.token_bytes = args.machine.token_mib;
    // As in llama.cpp, a negative count asks for the default.
    design.threads = args.engine.threads.unwrap_or(0).max(0) as usize;
    Ok(design)
}

/// The comma lists of a repeated option as one, if the option was given at all.
pub(super) fn joined(lists: &[String]) -> Option<String> {
    if lists.is_empty() { None } else { Some(lists.join(",")) }
}

pub(super) fn study(design: &Design, file: TraceFile) -> Result<Study> {
    let bar = OnceLock::new();
    let show = |progress: Progress| match progress {
        Progress::LeftOut(reason) => note!("left out: {reason}"),
        Progress::UncachedLayers { size, layers, .. } => {
            tracing::warn!("at {size}, {layers} layers always miss, since their pool would have fewer than top-k slots")
        }
        Progress::UnusedMachine => {
            tracing::warn!(
                "the machine is not used for {}, which lacks the experts' sizes; give --token-mib",
                file.name
            )
        }
        Progress::UnusedRam { size, .. } => note!(
            "the run kept {size} of experts in RAM, and this replay takes all to be there; to count its reads, add --ram-sizes recorded, and --sizes with its GPU's cache or 0"
        ),
        Progress::WithoutSignal { policy, signal, .. } => tracing::warn!(
            "{policy} does without the {signal} here, which it has in a live run; record with `--signals {signal}` to replay it in full"
        ),
        Progress::Started { steps, .. } => {
            bar.get_or_init(|| console::bar("replaying", steps, "{percent}%"));
        }
        Progress::Replayed { steps, .. } => {
            if let Some(bar) = bar.get() {
                bar.inc(steps);
            }
        }
        _ => {}
    };
    let mut design = design.clone();
    if design.has_automatic_allowance && !design.can_time(file.trace.header()) {
        tracing::warn!(
            "--upload-mib auto is left out for {}, which lacks the experts' sizes; give --token-mib",
            file.name
        );
        design.has_automatic_allowance = false;
    }
    let mut source = Source::named(&file.name);
    source.sha256 = file.sha256;
    design.run(&file.trace, source, show).with_context(|| file.name.clone())
}
