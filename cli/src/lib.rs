//! The `hotseat` command line as a library, so that a program with a policy or a back end of its own gets every command.
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     hotseat::App::default().run()
//! }
//! ```

mod args;
mod commands;
mod console;
mod files;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod prompts;
mod session;
mod speaker;
mod table;
mod tiers;
mod traces;
mod warnings;

use std::process::ExitCode;

use hotseat_backend_api::Plugin;
use hotseat_backend_cpu::FittedCpuPlugin;
use hotseat_backend_paced::PacedPlugin;
use hotseat_backend_wgpu::WgpuPlugin;
/// What a policy of your own is written against.
pub use hotseat_cache_policies as policies;
use hotseat_cache_policies::{PolicyKind, Registry};
use hotseat_runner::Plugins;

use crate::args::{Invocation, Notices};
use crate::console::note;

/// The command line, with the back ends and cache policies that it offers.
pub struct App {
    plugins: Plugins,
    policies: Registry,
    /// Whether the simulated GPUs are among the plugins.
    offers_paced: bool,
}

impl Default for App {
    fn default() -> Self {
        let mut cpu = FittedCpuPlugin::default();
        if let Ok(folder) = hotseat_checkpoint::files::cache_folder() {
            cpu = cpu.recording_in(folder.join("threads.txt"));
        }
        let plugins = Plugins::new(cpu);
        #[cfg(feature = "cuda")]
        let plugins = plugins.with(hotseat_backend_cuda::CudaPlugin);
        Self { plugins: plugins.with(WgpuPlugin::default()), policies: Registry::builtin(), offers_paced: false }
    }
}

impl App {
    /// Adds a cache policy.
    #[must_use]
    pub fn policy(mut self, kind: PolicyKind) -> Self {
        self.policies.register(kind);
        self
    }

    /// Adds a family of GPUs.
    #[must_use]
    pub fn plugin(self, plugin: impl Plugin + 'static) -> Self {
        Self { plugins: self.plugins.with(plugin), ..self }
    }

    /// Adds the simulated GPUs. They compute nothing, so only commands that want no answer from the model get them.
    fn with_paced(self) -> Self {
        Self { offers_paced: true, ..self.plugin(PacedPlugin::default()) }
    }

    /// Carries out the process's arguments. The status is 0 for success, 1 for failure, 2 for wrong usage and 130
    /// after Ctrl-C.
    ///
    /// Warnings are [`tracing`] events whose targets start with `hotseat`. They are printed to standard error, unless
    /// the program has set a subscriber of its own before this call, which then gets them.
    pub fn run(self) -> ExitCode {
        warnings::subscribe();
        let arguments: Vec<_> = std::env::args_os().skip(1).collect();
        let mut notices = Notices::default();
        let parsed = Invocation::parse(&arguments, std::env::vars_os(), &mut notices);
        let invocation = parsed.unwrap_or_else(|error| error.exit());
        notices.print("");
        let app = if invocation.wants_only_speeds() { self.with_paced() } else { self };
        // The hook has printed where a panic was. Unwinding has flushed the trace, and removed what was half written.
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| commands::run(&app, invocation)));
        match outcome.unwrap_or_else(|_| {
            Err(anyhow::anyhow!("the panic above is a bug, in Hotseat or in a policy or back end that was added to it"))
        }) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) if console::is_closed_pipe(&error) => ExitCode::SUCCESS,
            Err(error) if session::is_interrupt(&error) => ExitCode::from(session::INTERRUPTED),
            Err(error) => {
                note!("error: {error:#}");
                ExitCode::from(if error.is::<args::WrongUsage>() { 2 } else { 1 })
            }
        }
    }
}
