//! `hotseat run`.

mod chat;
mod input;

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use hotseat_checkpoint::Message;

use self::chat::Chat;
use crate::args::{DraftUse, EngineArgs, ReasoningFormat};
use crate::speaker::{ReplyArgs, Speaker};
use crate::{App, files, prompts, session};

#[derive(clap::Args, Clone)]
pub(crate) struct Args {
    /// The prompt. With none, chat
    #[arg(short, long, group = "input")]
    pub(crate) prompt: Option<String>,
    /// A file that holds the prompt; - is standard input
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
    /// The one prompt, from `--prompt` or `--file`.
    fn prompt(&self) -> Result<Option<String>> {
        if let Some(typed) = &self.prompt {
            self.reply.warn_of_escapes_in(typed);
        }
        let from_file = self.file.as_deref().map(files::read_text).transpose()?;
        let text = from_file.or_else(|| self.prompt.clone());
        Ok(text.map(|text| self.reply.with_escapes_read(&text)))
    }
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    let inputs = [&[&args.file, &args.prompts][..], &args.reply.inputs()].concat();
    let mut options = session::prepare(app, &args.engine, &inputs, &[])?;
    let prompt = args.prompt()?;
    let list = args.prompts.as_deref().map(|path| args.reply.read_list(path)).transpose()?;
    let checkpoint = args.engine.checkpoint()?;
    let mut speaker = Speaker::new(&checkpoint, &args.reply)?;
    options.drafts = args.engine.drafts(DraftUse::ByDefault, &checkpoint)?;
    speaker.reasoning_format = args.reasoning_format;
    let goes_on = args.interactive && !args.single_turn;
    session::run(app, &args.engine, &checkpoint, &options, |engine| {
        let mut answer = |text: &str| speaker.reply(engine, &[Message::new("user", text)], &mut io::stdout()).map(drop);
        match (list, prompt) {
            (Some(list), _) => prompts::answer_each(&list, answer)?.check(),
            (None, Some(prompt)) if !goes_on => answer(&prompt),
            (None, first_message) => Chat::new(engine, &mut speaker, args.single_turn)?.run(first_message),
        }
    })
}
