//! `hotseat run`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hotseat_checkpoint::Message;
use hotseat_runner::Engine;

use crate::args::EngineArgs;
use crate::speaker::{ReplyArgs, Speaker};
use crate::{App, files, prompts, session};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The prompt. With none, chat
    #[arg(short, long, group = "input")]
    pub(crate) prompt: Option<String>,
    /// A file that holds the prompt
    #[arg(short, long, group = "input")]
    file: Option<PathBuf>,
    /// A file with one request a line: plain text, or JSON with a `prompt` field
    #[arg(long, group = "input", value_name = "FILE")]
    prompts: Option<PathBuf>,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    pub(crate) engine: EngineArgs,
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    let options = session::prepare(app, &args.engine, &[&args.file, &args.prompts], &[])?;
    let prompts = match (&args.file, &args.prompts) {
        (Some(file), _) => Some(vec![files::read_text(file)?]),
        (_, Some(list)) => Some(prompts::read(list)?),
        _ => args.prompt.clone().map(|prompt| vec![prompt]),
    };
    let checkpoint = args.engine.checkpoint()?;
    let mut speaker = Speaker::new(&checkpoint, &args.reply)?;
    session::run(app, &args.engine, &checkpoint, &options, |engine| {
        let Some(prompts) = prompts else { return chat(engine, &mut speaker) };
        prompts
            .iter()
            .try_for_each(|prompt| speaker.reply(engine, &[Message::new("user", prompt)], &mut io::stdout()).map(drop))
    })
}

fn chat(engine: &mut Engine, speaker: &mut Speaker) -> Result<()> {
    // A thread reads, so that Ctrl-C is noticed while nothing is typed.
    let (sender, lines) = mpsc::sync_channel(0);
    std::thread::spawn(move || io::stdin().lines().try_for_each(|line| sender.send(line)));
    let mut turns = Vec::new();
    loop {
        if io::stdin().is_terminal() {
            _ = write!(io::stderr(), "\n> ");
        }
        let line = loop {
            match lines.recv_timeout(Duration::from_millis(200)) {
                Ok(line) => break line.context("standard input")?,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                Err(RecvTimeoutError::Timeout) if session::CTRL_C.is_raised() => {
                    bail!(hotseat_runner::Error::Interrupted)
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
        };
        if !line.trim().is_empty() {
            turns.push(Message::new("user", line));
            turns.push(Message::new("assistant", speaker.reply(engine, &turns, &mut io::stdout())?));
        }
    }
}
