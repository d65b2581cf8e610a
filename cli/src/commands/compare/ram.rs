//! The options for a replay of two tiers, in which RAM caches experts from disk.

use hotseat_cache_policies::{Input, MIB};
use hotseat_lab::Design;
use hotseat_runner::RamCacheSize;

use super::Args;
use super::replay::joined;
use crate::App;
use crate::args::WrongUsage;

#[derive(clap::Args)]
#[command(next_help_heading = "RAM over disk")]
pub(super) struct RamArgs {
    /// Replay a RAM cache of these sizes too, and read from disk what no cache holds: a list as for --sizes, or
    /// `recorded`. It may be repeated [default: with a RAM policy, the run's own size]
    #[arg(long, value_name = "LIST", conflicts_with_all = ["export", "hit_rate"])]
    ram_sizes: Vec<String>,
    /// RAM's policies: a list as for --policies, which --ram-cache-policy takes too. It may be repeated [default: all,
    /// but with a device cache or --policies the run's own, or else RAM's default]
    #[arg(long, value_name = "LIST", conflicts_with_all = ["export", "hit_rate"])]
    ram_policies: Vec<String>,
}

impl Args {
    /// Whether any option asks for a RAM cache in the replay.
    pub(super) fn replays_ram(&self) -> bool {
        self.ram_policies().is_some() || self.ram_sizes().is_some()
    }

    fn ram_policies(&self) -> Option<String> {
        joined(&[self.engine.ram_cache_policy.as_slice(), &self.ram.ram_policies].concat())
    }

    /// A live run's `--ram-cache-mib` stands for a size, so that its options can be pasted.
    fn ram_sizes(&self) -> Option<String> {
        match self.engine.ram_cache_mib {
            RamCacheSize::Bytes(bytes) if self.ram.ram_sizes.is_empty() => Some(format!("{}MiB", bytes as f64 / MIB)),
            _ => joined(&self.ram.ram_sizes),
        }
    }

    /// The policy for a recording's own RAM cache: that of `--ram-cache-policy`, if the recording is given a size and
    /// that option names one policy that can run live.
    pub(super) fn recordings_ram_policy(&self, app: &App) -> Option<String> {
        let name = self.engine.ram_cache_policy.clone()?;
        let can_run = app.policies.resolve_for_ram(&name).is_ok_and(|policy| !policy.kind().needs(Input::Future));
        (can_run && matches!(self.engine.ram_cache_mib, RamCacheSize::Bytes(_))).then_some(name)
    }
}

/// Gives a design the RAM cache that the options ask for, if they do.
pub(super) fn add_to(design: &mut Design, args: &Args) -> Result<(), WrongUsage> {
    if !args.replays_ram() {
        if args.machine.describes_disk() {
            return Err(WrongUsage("the disk is read only below a RAM cache; add --ram-sizes".into()));
        }
        return Ok(());
    }
    let has_own_size = matches!(args.engine.ram_cache_mib, RamCacheSize::Bytes(_));
    if has_own_size && !args.ram.ram_sizes.is_empty() && !args.traces.is_empty() {
        return Err(WrongUsage("--ram-cache-mib and --ram-sizes both give RAM's size; leave the first out".into()));
    }
    let swept = design.sweep_ram(args.ram_policies().as_deref(), args.ram_sizes().as_deref());
    swept.map_err(|error| WrongUsage(error.to_string()))
}
