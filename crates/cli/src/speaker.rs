//! From a conversation to a streamed reply.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;

use anyhow::{Result, ensure};
use hotseat_checkpoint::{ChatTemplate, Checkpoint, Message, TextStream, Tokenizer};
use hotseat_runner::{Engine, Sampler};

use crate::args::SamplingArgs;
use crate::console::note;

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
