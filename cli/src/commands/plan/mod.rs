//! `hotseat plan`.

mod machine;
mod quants;
mod report;
mod speeds;

use std::io::Write;

use anyhow::Result;
use hotseat_runner::{Options, Plan};

use self::machine::{MachineArgs, Target};
use self::quants::Quants;
pub(crate) use self::speeds::{SpeedArgs, why_only_compare_takes};
use crate::App;
use crate::args::{DraftUse, EngineArgs, SharingArgs, within};
use crate::table::Format;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The form of the plan; CSV has only the placements
    #[arg(short, long, ignore_case = true, default_value = "md")]
    output: Format,
    /// Predict speeds after this many tokens of context [default: 256 for decoding, 0 for a prompt]
    #[arg(short = 'd', long, value_name = "DEPTH", value_parser = within(0, 1 << 24))]
    n_depth: Option<usize>,
    /// Plan for these files of the hub repository that -m names, as in Q4_K_M,Q8_0, with a row for each
    #[arg(long, value_name = "LIST", conflicts_with = "hf_file", value_parser = Quants::parse)]
    quants: Option<Quants>,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    sharing: SharingArgs,
    #[command(flatten)]
    machine: MachineArgs,
}

/// All that a plan depends on but the model.
struct Planner<'a> {
    target: Target<'a>,
    options: Options,
}

impl<'a> Planner<'a> {
    fn new(app: &'a App, args: &Args) -> Result<Self> {
        let (target, mut options) = args.machine.resolve(app, &args.engine)?;
        options.depth = args.n_depth;
        // The plan is that of `run`, unless an option shows that a server is meant.
        if args.sharing.are_given() {
            args.sharing.apply(&mut options);
        }
        Ok(Self { target, options })
    }

    /// Reads the headers of the model that `engine` names, and plans for it.
    fn plan(&self, engine: &EngineArgs) -> Result<Plan> {
        let outline = engine.outline()?;
        let mut options = self.options.clone();
        options.drafts = engine.drafts(DraftUse::Planning, &outline)?;
        Ok(match &self.target {
            Target::Present { plugins, .. } => Plan::new(&outline, plugins, &options)?,
            Target::Described(machine) => Plan::for_machine(&outline, machine, &options)?,
        })
    }
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    for path in args.engine.outputs() {
        tracing::warn!("plan runs nothing, so it does not write {}", path.display());
    }
    let planner = Planner::new(app, args)?;
    if let Some(quants) = &args.quants {
        return quants.print(&planner, args);
    }

    let plan = planner.plan(&args.engine)?;
    for warning in plan.warnings() {
        tracing::warn!("{warning}");
    }
    args.machine.warn_of_unused_disk([&plan]);
    print(&report::text(args.output, &plan, &planner))
}

fn print(text: &str) -> Result<()> {
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
