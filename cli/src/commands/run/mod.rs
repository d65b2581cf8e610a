//! `hotseat run`.

mod chat;
mod input;

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use hotseat_checkpoint::Message;

use self::chat::Chat;
use crate::args::{DraftUse, EngineArgs, ReasoningFormat, unescaped};
use crate::speaker::{ReplyArgs, Speaker};
use crate::{App, files, prompts, session};

#[derive(clap::Args, Clone)]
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
    /// [-cnv] Go on to chat after the reply to the prompt
    #[arg(short, long, conflicts_with = "prompts")]
    interactive: bool,
    /// [-st] End a chat after its first reply
    #[arg(long)]
    single_turn: bool,
    /// Read \n, \t and the like in --prompt, --system-prompt and --reverse-prompt
    #[arg(short, long)]
    escape: bool,
    /// Take backslashes as they are, without a warning
    #[arg(long)]
    no_escape: bool,
    /// How thoughts are shown: between [Start thinking] and [End thinking], unless this is none. By default a thought
    /// that the model opens itself keeps its tags
    #[arg(long, value_name = "FORMAT")]
    reasoning_format: Option<ReasoningFormat>,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    pub(crate) engine: EngineArgs,
}

impl Args {
    fn with_escapes_read(&self) -> Self {
        let mut args = self.clone();
        if self.no_escape {
            return args;
        }
        if self.escape {
            let stops = &mut args.reply.sampling.reverse_prompt;
            for text in args.prompt.iter_mut().chain(&mut args.reply.system_prompt).chain(stops) {
                *text = unescaped(text);
            }
        } else if self.prompt.as_ref().is_some_and(|prompt| prompt.contains(r"\n")) {
            tracing::warn!(r"\n in the prompt stays as it is; -e makes it a line break, as llama-cli does");
        }
        args
    }
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    let args = &args.with_escapes_read();
    let inputs = [&[&args.file, &args.prompts][..], &args.reply.inputs()].concat();
    let mut options = session::prepare(app, &args.engine, &inputs, &[])?;
    let prompts = match (&args.file, &args.prompts) {
        (Some(file), _) => vec![files::read_text(file)?],
        (_, Some(list)) => prompts::read(list)?,
        _ => Vec::from_iter(args.prompt.clone()),
    };
    let has_prompt = args.prompt.is_some() || args.file.is_some() || args.prompts.is_some();
    let checkpoint = args.engine.checkpoint()?;
    let mut speaker = Speaker::new(&checkpoint, &args.reply)?;
    options.drafts = args.engine.drafts(DraftUse::ByDefault, &checkpoint)?;
    speaker.reasoning_format = args.reasoning_format;
    let goes_on = !has_prompt || (args.interactive && !args.single_turn);
    session::run(app, &args.engine, &checkpoint, &options, |engine| {
        if goes_on {
            let first_message = prompts.into_iter().next();
            return Chat::new(engine, &mut speaker, args.single_turn)?.run(first_message);
        }
        for prompt in prompts {
            speaker.reply(engine, &[Message::new("user", prompt)], &mut io::stdout())?;
        }
        Ok(())
    })
}
