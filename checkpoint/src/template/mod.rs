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

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Output, State, Value};
use serde::Serialize;

pub use self::chat::{Chat, ChatPrompt};
use crate::folder::{DeclaredTokens, Folder};
use crate::gguf::Metadata;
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
    /// The model's second template, for conversations with tools. If that is malformed, only they are refused.
    tool_use: Option<Box<Result<Self, String>>>,
}

/// The texts of special tokens, by the variables in which a template finds them: `bos_token` and the like.
type TokenVariables = BTreeMap<String, String>;

fn failure(error: minijinja::Error) -> Error {
    const REMEDY: &str = "shorten the conversation, or use another template";
    Error::Template(match error.kind() {
        ErrorKind::OutOfFuel => {
            format!("it has not ended within the limit of {} million steps; {REMEDY}", FUEL / 1_000_000)
        }
        ErrorKind::WriteFailure => format!("it writes more than the limit of {} MiB; {REMEDY}", LONGEST_PROMPT >> 20),
        _ => error.to_string(),
    })
}

/// The special tokens that a GGUF file declares, under the names that they had in the folder it was converted from.
fn tokens_in_gguf(metadata: &Metadata) -> TokenVariables {
    // The format does spell `seperator` so.
    const VARIABLE_BY_KEY: [(&str, &str); 6] = [
        ("bos", "bos_token"),
        ("eos", "eos_token"),
        ("unknown", "unk_token"),
        ("seperator", "sep_token"),
        ("padding", "pad_token"),
        ("mask", "mask_token"),
    ];
    let text_of = |key: &str| {
        let id = metadata.integer(&format!("tokenizer.ggml.{key}_token_id"))?;
        metadata.array("tokenizer.ggml.tokens")?.get(id as usize)?.string()
    };
    VARIABLE_BY_KEY.into_iter().filter_map(|(key, variable)| Some((variable.into(), text_of(key)?.into()))).collect()
}

impl Checkpoint {
    /// A template to use in place of the model's own. It gets the model's named tokens, such as `bos_token`.
    pub fn chat_template_from(&self, source: &str) -> Result<ChatTemplate> {
        let tokens = match &self.source {
            Source::Gguf(metadata) => tokens_in_gguf(metadata),
            Source::Folder(folder) => DeclaredTokens::read(folder)?.template_variables(),
        };
        ChatTemplate::new(source, &tokens)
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
    fn new(source: &str, tokens: &TokenVariables) -> Result<Self> {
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
        // Templates join these two to other text without asking whether the model has them.
        for name in ["bos_token", "eos_token"] {
            environment.add_global(name, "");
        }
        for (name, text) in tokens {
            environment.add_global(name.clone(), text.clone());
        }
        environment.add_template_owned(NAME, without_generation_tags(source)).map_err(failure)?;
        let inputs = environment.get_template(NAME).map_err(failure)?.undeclared_variables(false).into_iter().collect();
        Ok(Self { environment, source: source.into(), inputs, tool_use: None })
    }

    /// A model's own template. As in llama.cpp, one for tools serves every conversation if there is no other.
    fn of_model(default: Option<&str>, tool_use: Option<&str>, tokens: &TokenVariables) -> Result<Option<Self>> {
        let Some(source) = default.or(tool_use) else { return Ok(None) };
        let compile = |source| {
            Box::new(Self::new(source, tokens).map_err(|error| match error {
                Error::Template(problem) => format!("the model's template `tool_use` is malformed: {problem}"),
                other => other.to_string(),
            }))
        };
        Ok(Some(Self { tool_use: tool_use.map(compile), ..Self::new(source, tokens)? }))
    }

    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Option<Self>> {
        let default = metadata.string("tokenizer.chat_template");
        Self::of_model(default, metadata.string("tokenizer.chat_template.tool_use"), &tokens_in_gguf(metadata))
    }

    pub(crate) fn from_folder(folder: &Folder) -> Result<Option<Self>> {
        let templates = folder.templates()?;
        let tokens = DeclaredTokens::read(folder)?.template_variables();
        Self::of_model(templates.default.as_deref(), templates.tool_use.as_deref(), &tokens)
    }

    /// The template that renders a conversation with `tools`: the model's `tool_use` if it has one, and otherwise this
    /// one. The methods that render choose it by themselves.
    pub fn for_tools(&self) -> Result<&Self> {
        match self.tool_use.as_deref() {
            Some(template) => template.as_ref().map_err(|problem| Error::Template(problem.clone())),
            None => Ok(self),
        }
    }

    /// The template for a conversation whose variable `tools` has this value. As in transformers, an empty list counts.
    fn chosen_by(&self, tools: Option<&serde_json::Value>) -> Result<&Self> {
        if tools.is_some_and(|tools| !tools.is_null()) { self.for_tools() } else { Ok(self) }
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
        self.chosen_by(variables.get("tools"))?.run(variables).map_err(failure)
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
