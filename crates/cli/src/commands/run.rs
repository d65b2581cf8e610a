//! `hotseat run`.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hotseat_checkpoint::{ChatTemplate, Checkpoint, Message, TextStream, Tokenizer};
use hotseat_runner::{Engine, Sampler};

use crate::args::{EngineArgs, SamplingArgs};
use crate::console::note;
use crate::{App, files, session};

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

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Reply")]
pub(crate) struct ReplyArgs {
    /// [-sys] A system prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system_prompt: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    pub(crate) sampling: SamplingArgs,
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    let options = session::prepare(app, &args.engine, &[&args.file, &args.prompts], &[])?;
    let prompts = match (&args.file, &args.prompts) {
        (Some(file), _) => Some(vec![files::read_text(file)?]),
        (_, Some(list)) => Some(read_prompts(list)?),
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

pub(crate) fn read_prompts(path: &Path) -> Result<Vec<String>> {
    parse_prompts(&files::read_text(path)?).with_context(|| path.display().to_string())
}

pub(crate) fn parse_prompts(text: &str) -> Result<Vec<String>> {
    let is_json = |line: &str| line.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with(['"', '}']));
    let has_json = text.lines().map(str::trim).any(is_json);
    let is_remark =
        |line: &str| line.is_empty() || has_json && ["```", "#", "//"].iter().any(|mark| line.starts_with(mark));
    let prompt = |(number, line): (usize, &str)| -> Result<String> {
        if !is_json(line) {
            return Ok(line.to_owned());
        }
        let fields: serde_json::Map<_, _> =
            serde_json::from_str(line).with_context(|| format!("line {number} is not valid JSON"))?;
        let prompt = fields
            .iter()
            .find(|(name, _)| name.trim().eq_ignore_ascii_case("prompt"))
            .and_then(|(_, text)| text.as_str());
        prompt.map(str::to_owned).with_context(|| format!("line {number} has no `prompt` field with a text"))
    };
    if serde_json::from_str::<Vec<serde::de::IgnoredAny>>(text).is_ok() || text.lines().any(|line| line.trim() == "{") {
        bail!("this is one JSON document; put each request on a line of its own");
    }
    let prompts = (1..)
        .zip(text.lines().map(str::trim))
        .filter(|(_, line)| !is_remark(line))
        .map(prompt)
        .collect::<Result<Vec<_>>>()?;
    ensure!(!prompts.is_empty(), "there are no prompts in it");
    Ok(prompts)
}

/// Turns conversations into replies.
pub(crate) struct Speaker {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    system: Option<Message>,
    sampler: Sampler,
    most_tokens: usize,
}

impl Speaker {
    pub(crate) fn new(checkpoint: &Checkpoint, args: &ReplyArgs) -> Result<Self> {
        let tokenizer = checkpoint.tokenizer()?;
        let template = if args.raw { None } else { checkpoint.chat_template()? };
        if template.is_none() && !args.raw {
            ensure!(args.system_prompt.is_none(), "the model has no chat template, so it cannot take a system prompt");
            note!("warning: the model has no chat template, so it continues the text as with --raw");
        }
        let mut sampling = args.sampling.sampling();
        if args.sampling.ignore_eos {
            sampling.banned = tokenizer.end_tokens().to_vec();
        }
        let seed = args.sampling.seed().unwrap_or_else(|| RandomState::new().hash_one(()));
        Ok(Self {
            system: args.system_prompt.as_ref().map(|text| Message::new("system", text)),
            sampler: Sampler::new(sampling, seed),
            most_tokens: args.sampling.most_tokens().unwrap_or(usize::MAX),
            tokenizer,
            template,
        })
    }

    /// Streams the next turn, ends the line, and returns the turn.
    pub(crate) fn reply(&mut self, engine: &mut Engine, turns: &[Message], out: &mut impl Write) -> Result<String> {
        let prompt = match &self.template {
            Some(template) => template.prompt(&self.system.iter().chain(turns).cloned().collect::<Vec<_>>())?,
            None => turns.iter().map(|turn| turn.content.as_str()).collect(),
        };
        let mut tokens = engine.generate(&self.tokenizer.encode_prompt(&prompt)?, &mut self.sampler)?;
        let (mut reply, mut stream) = (String::new(), TextStream::default());
        let mut speak = || -> Result<()> {
            for _ in 0..self.most_tokens {
                let Some(token) = tokens.next().transpose()? else {
                    note!("\nwarning: the reply stops here because the context is full; raise -c");
                    break;
                };
                if self.tokenizer.end_tokens().contains(&token) {
                    break;
                }
                let text = stream.push(&self.tokenizer.bytes(token));
                out.write_all(text.as_bytes())?;
                out.flush()?;
                reply += &text;
            }
            Ok(())
        };
        let spoken = speak();
        writeln!(out)?;
        spoken.map(|()| reply)
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_list_mixes_text_and_json() {
        let prompts =
            parse_prompts("one\n\n# a remark\n{\"topic\": 1, \"Prompt\": \"two\\nlines\"}\n{braces} three\n").unwrap();
        assert_eq!(prompts, ["one", "two\nlines", "{braces} three"]);
        for (text, cause) in [
            ("a\n{\"text\": \"b\"}", "line 2"),
            ("{\"prompt\": \"a", "line 1"),
            ("[\n\"a\"\n]", "one JSON"),
            ("\n", "no prompts"),
        ] {
            assert!(parse_prompts(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
