//! From a process's arguments and environment to the command that they ask for.

use std::ffi::OsString;

use clap::Parser;
use clap::error::ErrorKind;

use super::grammar::Grammar;
use super::settings::{Given, Notices, Objection, Settings};
use super::words::{Words, usage_error};
use super::{Cli, Command, sweep, variables};
use crate::commands::bench;

/// One point of a sweep: the options that vary, by name, and all the arguments.
pub(crate) type SweepPoint = (sweep::Varied, bench::Args);

pub(crate) enum Invocation {
    Once(Box<Command>),
    Sweep(Vec<SweepPoint>),
}

/// What every preset is given by the process.
#[derive(Clone, Default)]
pub(crate) struct Inherited {
    pub(super) command_line: Settings,
    pub(super) variables: Settings,
}

/// Why a command line does not come to the command that it names.
enum Stop {
    Mistake(clap::Error),
    /// An option such as `--list-devices` asks for these arguments instead.
    OtherCommand(&'static [&'static str]),
}

impl From<clap::Error> for Stop {
    fn from(error: clap::Error) -> Self {
        Self::Mistake(error)
    }
}

impl From<Objection> for Stop {
    fn from(objection: Objection) -> Self {
        match objection {
            Objection::OtherCommand(words) => Self::OtherCommand(words),
            objection => Self::Mistake(usage_error(ErrorKind::InvalidValue, objection)),
        }
    }
}

impl Invocation {
    /// Whether it measures or predicts speeds, and makes no use of what the model computes.
    pub(crate) fn wants_only_speeds(&self) -> bool {
        match self {
            Self::Sweep(_) => true,
            Self::Once(command) => matches!(**command, Command::Bench(_) | Command::Plan(_)),
        }
    }

    /// `arguments` do not include the program's name. `notices` collects what the user should be told.
    pub(crate) fn parse(
        arguments: &[OsString],
        environment: impl IntoIterator<Item = (OsString, OsString)>,
        notices: &mut Notices,
    ) -> Result<Self, clap::Error> {
        let first = arguments.first().and_then(|word| word.to_str()).unwrap_or_default();
        if first.starts_with('-') && !["-h", "--help", "-V", "--version"].contains(&first) {
            let problem = format!(
                "name a command before '{first}': `serve` for llama-server, `run` for llama-cli, `bench` for llama-bench"
            );
            return Err(usage_error(ErrorKind::MissingSubcommand, problem));
        }
        let Some(grammar) = Grammar::of(first) else { return Self::by_clap_alone(arguments.iter().cloned()) };
        let words = Words::read(&grammar, &arguments[1..])?;
        let variables = variables::relevant(environment);
        let outcome = if grammar.command() == "bench" {
            // A benchmark's command line says all that was measured, as llama-bench's does.
            notices.warnings.extend(variables.iter().map(|(name, _)| format!("{name} is ignored: bench reads none")));
            Self::sweep(&grammar, &words, notices)
        } else {
            let variables = variables::settings(&grammar, variables, notices);
            Self::once(&grammar, &words, variables, notices)
        };
        outcome.or_else(|stop| match stop {
            Stop::Mistake(error) => Err(error),
            Stop::OtherCommand(words) => Self::by_clap_alone(words.iter().map(OsString::from)),
        })
    }

    fn by_clap_alone(arguments: impl Iterator<Item = OsString>) -> Result<Self, clap::Error> {
        let cli = Cli::try_parse_from(["hotseat".into()].into_iter().chain(arguments))?;
        Ok(Self::Once(Box::new(cli.command)))
    }

    fn once(grammar: &Grammar, words: &Words, variables: Settings, notices: &mut Notices) -> Result<Self, Stop> {
        let command_line = translate(grammar, &words.options, notices)?;
        let mut command = command_line.over(&variables).parse(grammar, &words.rest)?;
        if let Command::Serve(args) = &mut command {
            // One file's name cannot hold for every preset's repository.
            args.inherited = Inherited { command_line, variables: variables.without("hf-file") };
        }
        Ok(Self::Once(Box::new(command)))
    }

    fn sweep(grammar: &Grammar, words: &Words, notices: &mut Notices) -> Result<Self, Stop> {
        let mut points = Vec::new();
        let sweep = sweep::Sweep::of(grammar, &words.options)?;
        for point in sweep.points {
            let settings = translate(grammar, point.options.iter().chain(&sweep.lists), notices)?;
            if let Command::Bench(mut args) = settings.parse(grammar, &words.rest)? {
                // `-fa` has no effect, and so makes no setting. llama-bench's rows have it all the same.
                let flash_attn = point.options.iter().find(|given| given.option.name() == "flash-attn");
                args.asked = bench::Asked::new(settings.texts().chain(flash_attn.and_then(Given::name_and_text)));
                points.push((point.varied, args));
            }
        }
        Ok(Self::Sweep(points))
    }
}

fn translate<'a>(
    grammar: &Grammar,
    options: impl IntoIterator<Item = &'a Given>,
    notices: &mut Notices,
) -> Result<Settings, Objection> {
    let mut settings = Vec::new();
    for given in options {
        settings.extend(given.translate(grammar, notices)?);
    }
    Ok(Settings::of_source(grammar, &settings, notices))
}
