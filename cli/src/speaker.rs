//! From a conversation to a streamed reply.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use hotseat_checkpoint::{Chat, ChatTemplate, Checkpoint, Message, TextStream, Tokenizer};
use hotseat_runner::{Engine, Sampler};
use serde_json::{Map, Value, json};

use crate::args::{ChatArgs, SamplingArgs};
use crate::console::note;
use crate::files;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Reply")]
pub(crate) struct ReplyArgs {
    /// [-sys] A system prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", overrides_with = "system_prompt_file")]
    pub(crate) system_prompt: Option<String>,
    /// [-sysf] A file that holds the system prompt
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    system_prompt_file: Option<PathBuf>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    pub(crate) sampling: SamplingArgs,
    #[command(flatten)]
    chat: ChatArgs,
}

impl ReplyArgs {
    /// The files that these options read.
    pub(crate) fn inputs(&self) -> [&Option<PathBuf>; 2] {
        [&self.system_prompt_file, &self.chat.chat_template_file]
    }

    fn template(&self, checkpoint: &Checkpoint) -> Result<Option<ChatTemplate>> {
        let source = self.chat.template()?;
        let template = match &source {
            _ if self.raw => None,
            Some(source) => Some(checkpoint.chat_template_from(source)?),
            None => checkpoint.chat_template()?,
        };
        if template.is_none() && !self.raw {
            note!("warning: the model has no chat template, so it continues the text as with --raw");
        }
        if template.is_none() && (source.is_some() || !self.chat.variables().is_empty()) {
            note!("warning: without a chat template, the options for it have no effect");
        }
        Ok(template)
    }
}

pub(crate) struct Speaker {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    template_variables: Map<String, Value>,
    system: Option<Message>,
    sampler: Sampler,
    most_tokens: usize,
    stops: Vec<String>,
}

impl Speaker {
    pub(crate) fn new(checkpoint: &Checkpoint, args: &ReplyArgs) -> Result<Self> {
        let tokenizer = checkpoint.tokenizer()?;
        let template = args.template(checkpoint)?;
        let system = match &args.system_prompt_file {
            // The line end that an editor adds is no part of the prompt.
            Some(path) => Some(files::read_text(path)?.trim_end_matches(['\r', '\n']).to_owned()),
            None => args.system_prompt.clone(),
        };
        ensure!(
            template.is_some() || system.is_none(),
            "the model has no chat template, so it cannot take a system prompt"
        );
        let mut sampling = args.sampling.sampling(checkpoint)?;
        if args.sampling.ignore_eos {
            sampling.banned = tokenizer.end_tokens().to_vec();
        }
        let seed = args.sampling.seed().unwrap_or_else(|| RandomState::new().hash_one(()));
        Ok(Self {
            template_variables: args.chat.variables(),
            system: system.map(|text| Message::new("system", text)),
            sampler: Sampler::new(sampling, seed),
            most_tokens: args.sampling.most_tokens().unwrap_or(usize::MAX),
            stops: args.sampling.reverse_prompt.clone(),
            tokenizer,
            template,
        })
    }

    fn prompt(&self, turns: &[Message], context: usize) -> Result<Vec<u32>> {
        let Some(template) = &self.template else {
            let text: String = turns.iter().map(|turn| turn.content.as_str()).collect();
            return Ok(self.tokenizer.encode_prompt_within(&text, context)?);
        };
        let messages: Vec<Value> = self.system.iter().chain(turns).map(|message| json!(message)).collect();
        let mut variables = self.template_variables.clone();
        variables.insert("add_generation_prompt".into(), true.into());
        Ok(template.encode_chat(&Chat::new(&messages, variables), &self.tokenizer, context)?.ids)
    }

    /// Streams the next turn, ends the line, and returns the turn.
    pub(crate) fn reply(&mut self, engine: &mut Engine, turns: &[Message], out: &mut impl Write) -> Result<String> {
        let prompt = self.prompt(turns, engine.plan().context())?;
        let mut tokens = engine.generate(&prompt, &mut self.sampler)?;
        let mut reply = String::new();
        let mut stream = TextStream::default();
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
                if self.stops.iter().any(|stop| reply.contains(stop)) {
                    break;
                }
            }
            Ok(())
        };
        let spoken = speak();
        writeln!(out)?;
        spoken.map(|()| reply)
    }
}
