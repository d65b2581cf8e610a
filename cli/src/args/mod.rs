//! The command line's grammar.
//!
//! An option takes the same way whether it is typed ([`words`]), a preset's key ([`presets`](mod@presets)) or a variable
//! ([`variables`]): [`grammar`] finds it, the table in [`llama_cpp`] says what becomes of it, and [`settings`] hands
//! what is honoured to clap.

mod chat;
mod devices;
mod drafts;
mod engine;
mod form;
mod grammar;
mod invocation;
mod llama_cpp;
mod model;
mod presets;
mod rope;
mod sampling;
mod settings;
mod sharing;
mod sweep;
#[cfg(test)]
mod tests;
mod values;
mod variables;
mod words;

use std::fmt;

pub(crate) use chat::{ChatArgs, ReasoningFormat};
use clap::{CommandFactory, Parser, Subcommand};
pub(crate) use drafts::DraftUse;
pub(crate) use engine::EngineArgs;
pub(crate) use form::FormArgs;
pub(crate) use invocation::{Inherited, Invocation, SweepPoint};
pub(crate) use model::ModelArgs;
pub(crate) use presets::{Preset, presets};
pub(crate) use sampling::SamplingArgs;
pub(crate) use settings::Notices;
pub(crate) use sharing::SharingArgs;
pub(crate) use values::{gigabytes_per_second, mebibytes, number, unescaped, within};

use crate::commands::{self, bench, compare, plan, run, score, serve, template, tokenize};

const EXAMPLES: &str = "\
Examples:
  hotseat run -p \"What is the capital of France?\"
  hotseat run -m model.gguf -ngl 99 -cmoe --moe-cache-mib 4096 --cache-policy slru
  hotseat serve -m model.gguf -c 32768
  hotseat plan -m owner/repo:Q4_K_M
  hotseat compare --report report.html
  hotseat bench --synthetic qwen3-30b-a3b:layers=8 -dev wgpu0
  hotseat bench --synthetic qwen3.5-35b-a3b:layers=8 -dev paced0 -cmoe";

/// Runs Mixture-of-Experts language models that do not fit in VRAM
#[derive(Parser)]
#[command(name = "hotseat", version, args_override_self = true, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Stream a reply to a prompt, or chat
    #[command(
        after_help = "Examples:\n  hotseat run -p \"Why is the sky blue?\"\n  hotseat run -m model.gguf --prompts mine.txt --trace t.jsonl.gz"
    )]
    Run(Box<run::Args>),
    /// Serve the APIs of OpenAI, Anthropic and llama-server, and a page that shows the cache
    #[command(
        after_help = "Examples:\n  hotseat serve -m model.gguf -c 32768 --shadow lru,slru\n  hotseat serve --models-preset models.ini"
    )]
    Serve(Box<serve::Args>),
    /// Replay traces under many cache policies and sizes; with no trace, first record one
    #[command(
        after_help = "Examples:\n  hotseat compare --report report.html\n  hotseat compare t.jsonl.gz --policies lru,belady --sizes 25%"
    )]
    Compare(Box<compare::Args>),
    /// Time prefill and decode; a comma list in any option makes a sweep
    #[command(
        after_help = "Examples:\n  hotseat bench -m model.gguf -t 4,8\n  hotseat bench -m model.gguf -cmoe --moe-cache-mib 0,4096\n  hotseat bench -m model.gguf --baseline base.jsonl --fail-over 5 --strict"
    )]
    Bench(bench::Args),
    /// Show what would go where, and the predicted speed, without loading weights
    #[command(
        after_help = "Examples:\n  hotseat plan -m owner/repo:Q4_K_M -c 32768\n  hotseat plan -m owner/repo --quants Q4_K_M,Q8_0 --machine laptop"
    )]
    Plan(plan::Args),
    /// Print a text's perplexity, or the KL divergence from another run
    #[command(
        after_help = "Examples:\n  hotseat score -m model.gguf -f text.txt\n  hotseat score -m bf16.gguf -f text.txt --chunks 20 --kl-divergence-base base.kld\n  hotseat score -m q4.gguf --kl-divergence-base base.kld --kl-divergence"
    )]
    Score(score::Args),
    /// List the devices, with their measured speeds
    #[command(after_help = "Examples:\n  hotseat devices\n  hotseat devices --recalibrate -o json")]
    Devices(commands::devices::Args),
    /// Print a file's token ids
    #[command(after_help = "Example:\n  hotseat tokenize -m model.gguf -f text.txt")]
    Tokenize(tokenize::Args),
    /// Print the prompt that the chat template makes of a conversation
    #[command(after_help = "Example:\n  hotseat template -m model.gguf -f messages.json")]
    Template(template::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  hotseat completions bash > ~/.local/share/bash-completion/completions/hotseat")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

pub(crate) fn completions(shell: clap_complete::Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "hotseat", &mut script);
    script
}

/// A mistake in the arguments that shows only after parsing.
#[derive(Debug)]
pub(crate) struct WrongUsage(pub(crate) String);

impl fmt::Display for WrongUsage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WrongUsage {}

impl From<hotseat_cache_policies::Error> for WrongUsage {
    fn from(error: hotseat_cache_policies::Error) -> Self {
        Self(error.to_string())
    }
}
