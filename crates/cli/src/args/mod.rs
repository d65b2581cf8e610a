//! The command line's grammar.

mod engine;
mod presets;
mod sampling;
mod spelling;
mod values;

use std::ffi::OsString;
use std::fmt;

use clap::{CommandFactory, Parser, Subcommand};
pub(crate) use engine::{EngineArgs, ModelArgs};
pub(crate) use presets::presets;
pub(crate) use sampling::SamplingArgs;
pub(crate) use values::{gigabytes_per_second, mebibytes, number, within};

use crate::commands::{bench, compare, devices, plan, run, score, serve, template, tokenize};

const EXAMPLES: &str = "\
Examples:
  hotseat run -p \"What is the capital of France?\"
  hotseat run -m model.gguf -ngl 99 -cmoe --moe-cache-mib 4096 --cache-policy slru
  hotseat serve -m model.gguf -c 32768
  hotseat plan -m owner/repo:Q4_K_M
  hotseat compare --report report.html
  hotseat bench --synthetic qwen3-30b-a3b:layers=8 -dev wgpu0";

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
    Run(run::Args),
    /// Serve the APIs of OpenAI and llama-server, and a page that shows the cache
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
        after_help = "Examples:\n  hotseat bench -m model.gguf -t 4,8\n  hotseat bench -m model.gguf -cmoe --moe-cache-mib 0,4096"
    )]
    Bench(bench::Args),
    /// Show what would go where, and the predicted speed, without loading weights
    #[command(after_help = "Examples:\n  hotseat plan -m owner/repo:Q4_K_M -c 32768")]
    Plan(plan::Args),
    /// Print a text's perplexity
    #[command(after_help = "Examples:\n  hotseat score -m model.gguf -f text.txt")]
    Score(score::Args),
    /// List the devices, with their measured speeds
    #[command(after_help = "Examples:\n  hotseat devices\n  hotseat devices --recalibrate -o json")]
    Devices(devices::Args),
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

/// One point of a sweep: the options that vary, by name, and all the arguments.
pub(crate) type SweepPoint = (spelling::Varied, bench::Args);

pub(crate) enum Invocation {
    Once(Box<Command>),
    Sweep(Vec<SweepPoint>),
}

impl Invocation {
    pub(crate) fn parse(arguments: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        let mut grammar = Cli::command();
        grammar.build();
        let words = spelling::Words::new(&grammar, arguments);
        if words.command() != Some("bench") {
            let words: Vec<OsString> = words.flatten().collect();
            let mut command = Cli::try_parse_from(&words)?.command;
            if let Command::Serve(args) = &mut command {
                args.words = words;
            }
            return Ok(Self::Once(Box::new(command)));
        }
        let point = |(varied, words): (_, spelling::Words)| {
            Cli::try_parse_from(words.flatten())
                .map(|cli| if let Command::Bench(args) = cli.command { Some((varied, args)) } else { None })
        };
        let points: Result<Vec<_>, _> = words.sweep()?.into_iter().map(point).collect();
        Ok(Self::Sweep(points?.into_iter().flatten().collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Invocation {
        Invocation::parse(line.split(' ').map(OsString::from)).unwrap()
    }

    #[test]
    fn a_llama_cpp_command_line_works_and_the_last_repeat_wins() {
        let line = "hotseat run -hf a/b -ngl 3 -ngl all -ncmoe 2 -cmoe -fa on -ub 64 -b 32 -n -1 -p -ngl --no-mmap";
        let Invocation::Once(command) = parse(line) else { panic!("no sweep was asked for") };
        let Command::Run(args) = *command else { panic!("the command is run") };
        let options = args.engine.options(&crate::App::default()).unwrap();
        assert_eq!((options.gpu_layers, options.cpu_expert_layers), (Some(usize::MAX), Some(usize::MAX)));
        assert_eq!((options.micro_batch, args.prompt.as_deref()), (Some(32), Some("-ngl")));
    }

    #[test]
    fn comma_lists_multiply() {
        let Invocation::Sweep(points) = parse("hotseat bench -t 7,8 -p 1,2 -t 1,2 --ubatch-size=8,16 -ngl 9") else {
            panic!("a sweep")
        };
        let spelt = |(varied, _): &SweepPoint| {
            varied.iter().map(|(name, value)| format!("{name}={value} ")).collect::<String>()
        };
        let want = [
            "threads=1 ubatch_size=8 ",
            "threads=1 ubatch_size=16 ",
            "threads=2 ubatch_size=8 ",
            "threads=2 ubatch_size=16 ",
        ];
        assert_eq!(points.iter().map(spelt).collect::<Vec<_>>(), want);
    }

    #[test]
    fn a_sweep_without_end_is_refused() {
        let list = ["1"; 200].join(",");
        let line = format!("hotseat bench -t {list} -c {list} -b {list} -ub {list}");
        let error = Invocation::parse(line.split(' ').map(OsString::from)).err().unwrap();
        assert!(error.to_string().contains("more than 10000 combinations") && error.exit_code() == 2);
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        let grammar = Cli::command();
        for command in grammar.get_subcommands().chain([&grammar]) {
            for example in command.get_after_help().unwrap().to_string().lines().skip(1) {
                parse(example.trim().split(['"', '>']).next().unwrap().trim().trim_end_matches(" -p"));
            }
        }
    }
}
