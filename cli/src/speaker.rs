//! From a conversation to a streamed reply.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hotseat_checkpoint::{Chat, ChatTemplate, Checkpoint, Message, Tokenizer};
use hotseat_runner::constraint::{ChatReply, Constraint, Form, Vocabulary};
use hotseat_runner::reply::{Event, Reply, Rules, Stop, Turn};
use hotseat_runner::{Engine, Sampler};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::args::{ChatArgs, FormArgs, ReasoningFormat, SamplingArgs, unescaped};
use crate::files;
use crate::prompts::{self, Listed};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Reply")]
pub(crate) struct ReplyArgs {
    /// [-sys] A system prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", overrides_with = "system_prompt_file")]
    system_prompt: Option<String>,
    /// [-sysf] A file that holds the system prompt
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    system_prompt_file: Option<PathBuf>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Read \n, \t and the like in prompts, their files, and --reverse-prompt
    #[arg(short, long)]
    escape: bool,
    /// Take backslashes as they are, without a warning
    #[arg(long)]
    no_escape: bool,
    #[command(flatten)]
    pub(crate) sampling: SamplingArgs,
    #[command(flatten)]
    form: FormArgs,
    #[command(flatten)]
    chat: ChatArgs,
}

impl ReplyArgs {
    /// The files that these options read.
    pub(crate) fn inputs(&self) -> [&Option<PathBuf>; 4] {
        [&self.system_prompt_file, &self.chat.chat_template_file, &self.form.grammar_file, &self.form.json_schema_file]
    }

    /// A text from the command line or from a file, with its escapes read if that was asked for.
    pub(crate) fn with_escapes_read(&self, text: &str) -> String {
        if self.escape && !self.no_escape { unescaped(text) } else { text.to_owned() }
    }

    /// Warns of a typed prompt that seems to count on llama-cli's default of reading escapes.
    pub(crate) fn warn_of_escapes_in(&self, prompt: &str) {
        if !self.escape && !self.no_escape && prompt.contains(r"\n") {
            tracing::warn!(r"\n in the prompt stays as it is; -e makes it a line break, as llama-cli does");
        }
    }

    pub(crate) fn read_list(&self, path: &Path) -> Result<Vec<Listed>> {
        let mut list = prompts::read(path)?;
        for prompt in list.iter_mut().filter(|prompt| !prompt.is_json) {
            prompt.text = self.with_escapes_read(&prompt.text);
        }
        Ok(list)
    }

    fn template(&self, checkpoint: &Checkpoint) -> Result<Option<ChatTemplate>> {
        let source = self.chat.template()?;
        let template = match &source {
            _ if self.raw => None,
            Some(source) => Some(checkpoint.chat_template_from(source)?),
            None => checkpoint.chat_template()?,
        };
        if template.is_none() && !self.raw {
            tracing::warn!("the model has no chat template, so it continues the text as with --raw");
        }
        if template.is_none() && (source.is_some() || !self.chat.variables().is_empty()) {
            tracing::warn!("without a chat template, the options for it have no effect");
        }
        Ok(template)
    }
}

/// Answers conversations, one after another, with one sampler.
pub(crate) struct Speaker {
    pub(crate) reasoning_format: Option<ReasoningFormat>,
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    template_variables: Map<String, Value>,
    system: Option<Message>,
    sampler: Sampler,
    /// What holds for every reply.
    rules: Rules,
    /// The grammar or schema that every reply keeps to, with the tokens as it needs them.
    form: Option<(Form, Vocabulary)>,
}

/// A conversation as the model reads it.
struct Prompt {
    ids: Vec<u32>,
    /// Present if a chat template has made it.
    turn: Option<Turn>,
    constraint: Option<Constraint>,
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
            sampling.banned.extend(tokenizer.end_tokens());
        }
        let seed = args.sampling.seed().unwrap_or_else(|| RandomState::new().hash_one(()));
        let mut rules = Rules::default();
        rules.most_tokens = args.sampling.most_tokens();
        rules.stops = args.sampling.reverse_prompt.iter().map(|stop| args.with_escapes_read(stop)).collect();
        rules.stops_skip_thoughts = true;
        rules.keeps_stop = true;
        rules.shows_special = args.sampling.special;
        let form = match args.form.form()? {
            Some(form) => Some((form, Vocabulary::new(&tokenizer)?)),
            None => None,
        };
        Ok(Self {
            form,
            reasoning_format: None,
            template_variables: args.chat.variables(),
            system: system.map(|text| Message::new("system", args.with_escapes_read(&text))),
            sampler: Sampler::new(sampling, seed),
            rules,
            tokenizer,
            template,
        })
    }

    fn prompt(&self, conversation: &[impl Serialize], context: usize) -> Result<Prompt> {
        let mut messages: Vec<Value> = self.system.iter().map(|message| json!(message)).collect();
        messages.extend(conversation.iter().map(|message| json!(message)));
        let Some(template) = &self.template else {
            let text: String = messages.iter().filter_map(|message| message["content"].as_str()).collect();
            let ids = self.tokenizer.encode_prompt_within(&text, context)?;
            let constraint = self.form.as_ref().map(|(form, vocabulary)| Constraint::new(vocabulary, form));
            return Ok(Prompt { ids, turn: None, constraint: constraint.transpose()? });
        };
        let mut variables = self.template_variables.clone();
        variables.insert("add_generation_prompt".into(), true.into());
        let prompt = template.encode_chat(&Chat::new(&messages, variables), &self.tokenizer, context)?;
        let mut turn = Turn::new(&prompt.text, "");
        turn.keeps_thought_in_content = match self.reasoning_format {
            Some(format) => format == ReasoningFormat::None,
            // A thought with both of its tags reads well as it is, and scripts look for those tags.
            None => turn.is_plain(),
        };
        let mut constraint = None;
        if let Some((form, vocabulary)) = &self.form {
            let mut reply = ChatReply::new(&turn, template.source(), &prompt.text);
            reply.form = Some(form);
            reply.may_think = self.template_variables.get("enable_thinking") != Some(&false.into());
            constraint = Constraint::for_chat(vocabulary, &reply)?;
        }
        Ok(Prompt { ids: prompt.ids, turn: Some(turn), constraint })
    }

    /// Whether the prompt for a conversation can be made in at most so many tokens.
    pub(crate) fn fits(&self, conversation: &[impl Serialize], most_tokens: usize) -> bool {
        self.prompt(conversation, most_tokens).is_ok()
    }

    /// Streams the reply to a conversation, ends the line, and returns the reply as the assistant's message. Messages
    /// are in the form of OpenAI's API, with any thought in `reasoning_content`.
    pub(crate) fn reply(
        &mut self,
        engine: &mut Engine,
        conversation: &[impl Serialize],
        out: &mut impl Write,
    ) -> Result<Value> {
        let mut shown = Shown::default();
        self.reply_into(engine, conversation, out, &mut shown)?;
        Ok(shown.into_message())
    }

    /// The same, but the reply is gathered in `shown`, so the caller has it even if it is interrupted.
    pub(crate) fn reply_into(
        &mut self,
        engine: &mut Engine,
        conversation: &[impl Serialize],
        out: &mut impl Write,
        shown: &mut Shown,
    ) -> Result<()> {
        let prompt = self.prompt(conversation, engine.plan().context())?;
        let mut rules = self.rules.clone();
        rules.turn = prompt.turn;
        if let Some(constraint) = prompt.constraint {
            self.sampler.constrain(constraint);
        }
        let generation = engine.generate(&prompt.ids, &mut self.sampler)?;

        let mut printer = Printer::new(out);
        Reply::new(&self.tokenizer, rules).run::<anyhow::Error>(generation, |events, _| {
            for event in events {
                printer.print(&event)?;
                match event {
                    Event::Content(text) => shown.content.push_str(&text),
                    Event::Thought(text) => shown.thought.push_str(&text),
                    Event::Stop(Stop::ContextFull) => {
                        tracing::warn!("the reply stops here because the context is full; raise -c");
                    }
                    // The template ends the turn itself, so the history must not have the token too.
                    Event::Stop(Stop::EndToken(token)) if self.rules.shows_special => {
                        shown.drop_ending(&String::from_utf8_lossy(&self.tokenizer.spelling(token)));
                    }
                    _ => {}
                }
            }
            Ok(())
        })
    }
}

/// Whether a prompt has more tokens than the context holds.
pub(crate) fn is_overflow(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(hotseat_checkpoint::Error::TooLong { .. }))
        || matches!(error.downcast_ref(), Some(hotseat_runner::Error::ContextFull { .. }))
}

/// Whether the template, the tokenizer or the context cannot take a prompt, while the engine is as good as before.
pub(crate) fn is_refusal(error: &anyhow::Error) -> bool {
    use hotseat_runner::Error::{EmptyPrompt, UnknownToken};
    is_overflow(error)
        || error.is::<hotseat_checkpoint::Error>()
        || matches!(error.downcast_ref(), Some(EmptyPrompt | UnknownToken { .. }))
}

/// As much of a reply as has been printed.
#[derive(Default)]
pub(crate) struct Shown {
    content: String,
    thought: String,
}

impl Shown {
    pub(crate) fn is_empty(&self) -> bool {
        self.content.is_empty() && self.thought.is_empty()
    }

    fn drop_ending(&mut self, ending: &str) {
        for text in [&mut self.content, &mut self.thought] {
            if text.ends_with(ending) {
                text.truncate(text.len() - ending.len());
            }
        }
    }

    pub(crate) fn into_message(self) -> Value {
        let mut message = json!({"role": "assistant", "content": self.content});
        if !self.thought.is_empty() {
            message["reasoning_content"] = self.thought.into();
        }
        message
    }
}

/// Writes a reply as it comes, with each thought between the two lines that llama-cli puts around one.
struct Printer<W> {
    out: W,
    is_in_thought: bool,
    is_at_line_start: bool,
}

impl<W: Write> Printer<W> {
    fn new(out: W) -> Self {
        Self { out, is_in_thought: false, is_at_line_start: true }
    }

    fn print(&mut self, event: &Event) -> io::Result<()> {
        match event {
            Event::Thought(text) => {
                if !self.is_in_thought {
                    self.write_line("[Start thinking]")?;
                    self.is_in_thought = true;
                }
                self.write(text)?;
            }
            Event::Content(text) => {
                self.leave_thought()?;
                self.write(text)?;
            }
            Event::Header(header) => {
                self.leave_thought()?;
                self.write_line(header)?;
            }
            Event::Stop(_) if self.is_in_thought => self.end_thought()?,
            Event::Stop(_) => self.write("\n")?,
            _ => {}
        }
        self.out.flush()
    }

    /// Ends a thought, if one is open, with an empty line before what follows.
    fn leave_thought(&mut self) -> io::Result<()> {
        if self.is_in_thought {
            self.end_thought()?;
            self.write("\n")?;
        }
        Ok(())
    }

    fn end_thought(&mut self) -> io::Result<()> {
        self.is_in_thought = false;
        self.write_line("[End thinking]")
    }

    /// Writes `text` on a line of its own.
    fn write_line(&mut self, text: &str) -> io::Result<()> {
        if !self.is_at_line_start {
            self.write("\n")?;
        }
        self.write(text)?;
        self.write("\n")
    }

    fn write(&mut self, text: &str) -> io::Result<()> {
        self.is_at_line_start = text.ends_with('\n');
        self.out.write_all(text.as_bytes())
    }
}
