//! The commands, one to a file.

pub(crate) mod bench;
pub(crate) mod compare;
pub(crate) mod devices;
pub(crate) mod plan;
pub(crate) mod run;
pub(crate) mod score;
pub(crate) mod serve;
pub(crate) mod template;
pub(crate) mod tokenize;

use std::io::Write;

use anyhow::Result;

use crate::App;
use crate::args::{Command, Invocation};

pub(crate) fn run(app: &App, invocation: Invocation) -> Result<()> {
    match invocation {
        Invocation::Sweep(points) => bench::run(app, &points),
        Invocation::Once(command) => match *command {
            Command::Run(args) => run::run(app, &args),
            Command::Bench(args) => bench::run(app, &[(Vec::new(), args)]),
            Command::Compare(args) => compare::run(app, &args),
            Command::Plan(args) => plan::run(app, &args),
            Command::Serve(args) => serve::run(app, &args),
            Command::Score(args) => score::run(app, &args),
            Command::Devices(args) => devices::run(app, &args),
            Command::Completions { shell } => Ok(std::io::stdout().write_all(&crate::args::completions(shell))?),
            Command::Template(args) => template::run(&args),
            Command::Tokenize(args) => tokenize::run(&args),
        },
    }
}
