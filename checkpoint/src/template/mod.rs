//! The model's own chat template, in the dialect of Jinja that transformers runs.

mod chat;
#[cfg(test)]
mod family_tests;
mod markers;
mod repair;
mod size;
#[cfg(test)]
mod tests;
mod thinking;
mod tojson;

use std::collections::HashSet;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Output, State, Value};
use serde::Serialize;

pub use self::chat::{Chat, ChatPrompt};
use crate::folder::Folder;
use crate::gguf::Metadata;
use crate::tokenizer::token_text;
use crate::{Checkpoint, Error, Result, Source};

const NAME: &str = "chat";
/// Steps that one rendering may take, where 64 bytes of data count as one too: far beyond any conversation, and at
/// most a few seconds and 1.3 GB.
const FUEL: u64 = 20_000_000;
/// Millions of tokens.
const LONGEST_PROMPT: usize = 64 << 20;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

impl Message {
    /// A turn.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// Turns a conversation into the text that a model was trained on.
pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    /// The variables that it takes from outside.
    inputs: HashSet<String>,
}

fn failure(error: minijinja::Error) -> Error {
    Error::Template(match error.kind() {
        ErrorKind::OutOfFuel => format!("it has not ended after {FUEL} steps"),
        ErrorKind::WriteFailure => format!("it writes more than {} MiB", LONGEST_PROMPT >> 20),
        _ => error.to_string(),
    })
}

/// The text of the token `bos` or `eos`.
fn token_in_gguf(metadata: &Metadata, name: &str) -> Option<String> {
    let id = metadata.integer(&format!("tokenizer.ggml.{name}_token_id"))?;
    metadata.array("tokenizer.ggml.tokens")?.get(id as usize)?.string().map(str::to_owned)
}

/// The same from `tokenizer_config.json`.
fn token_in_settings(settings: &serde_json::Value, name: &str) -> Option<String> {
    token_text(&settings[format!("{name}_token")]).map(str::to_owned)
}

impl Checkpoint {
    /// A template to use in place of the model's own. It gets the model's `bos_token` and `eos_token`.
    pub fn chat_template_from(&self, source: &str) -> Result<ChatTemplate> {
        match &self.source {
            Source::Gguf(metadata) => ChatTemplate::new(source, |name| token_in_gguf(metadata, name)),
            Source::Folder(folder) => {
                let settings = folder.json("tokenizer_config.json")?.unwrap_or_default();
                ChatTemplate::new(source, |name| token_in_settings(&settings, name))
            }
        }
    }
}

/// transformers marks the assistant's text with a block of its own, which changes nothing in the result.
fn without_generation_tags(source: &str) -> String {
    let tag = regex::Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("the pattern is valid");
    tag.replace_all(source, "${1}${2}with${3}").into_owned()
}

/// Prints what is between `{{` and `}}`. Gemma 4's template prints the numbers of calls and schemas that way.
fn print_as_python(out: &mut Output, state: &mut State, value: &Value) -> Result<(), minijinja::Error> {
    if value.is_number() && !value.is_integer() {
        return Ok(out.write_str(&tojson::float(f64::try_from(value.clone())?))?);
    }
    minijinja::escape_formatter(out, state, value)
}

impl ChatTemplate {
    fn new(source: &str, token: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failure)?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_formatter(print_as_python);
        environment.add_filter("tojson", tojson::tojson);
        // In Python, None is not.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        for name in ["tools", "documents"] {
            environment.add_global(name, ());
        }
        let refuse = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
        environment.add_function("raise_exception", move |message: String| Err::<(), _>(refuse(message)));
        environment.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            let written = write!(text, "{}", chrono::Local::now().format(format));
            written.map(|()| text).map_err(|_| refuse(format!("`{format}` is no time format")))
        });
        for name in ["bos", "eos"] {
            environment.add_global(format!("{name}_token"), token(name).unwrap_or_default());
        }
        environment.add_template_owned(NAME, without_generation_tags(source)).map_err(failure)?;
        let inputs = environment.get_template(NAME).map_err(failure)?.undeclared_variables(false).into_iter().collect();
        Ok(Self { environment, source: source.into(), inputs })
    }

    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Option<Self>> {
        let token = |name: &str| token_in_gguf(metadata, name);
        metadata.string("tokenizer.chat_template").map(|source| Self::new(source, token)).transpose()
    }

    pub(crate) fn from_folder(folder: &Folder) -> Result<Option<Self>> {
        let settings = folder.json("tokenizer_config.json")?.unwrap_or_default();
        let (file, declared) = (folder.text("chat_template.jinja")?, &settings["chat_template"]);
        let named = || declared.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
        let token = |name: &str| token_in_settings(&settings, name);
        file.as_deref().or(declared.as_str()).or_else(named).map(|source| Self::new(source, token)).transpose()
    }

    /// The template as the model has it.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The prompt that asks for the assistant's next turn. To get tokens, use [`encode`](Self::encode): in this text a
    /// marker that a user wrote cannot be told from the template's own.
    pub fn prompt(&self, messages: &[Message]) -> Result<String> {
        self.render(&serde_json::json!({"messages": messages, "add_generation_prompt": true}))
    }

    /// The prompt for any variables that the template may read: `messages`, `tools`, `add_generation_prompt` and its own.
    pub fn render(&self, variables: &serde_json::Value) -> Result<String> {
        self.run(variables).map_err(failure)
    }

    fn run(&self, variables: &impl Serialize) -> Result<String, minijinja::Error> {
        let mut prompt = Bounded(Vec::new());
        self.environment.get_template(NAME)?.render_captured_to(Serde(variables), &mut prompt)?;
        Ok(String::from_utf8(prompt.0).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    fn reads(&self, variable: &str) -> bool {
        self.inputs.contains(variable)
    }
}

struct Bounded(Vec<u8>);

impl std::io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() + bytes.len() > LONGEST_PROMPT { Ok(0) } else { self.0.write(bytes) }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
