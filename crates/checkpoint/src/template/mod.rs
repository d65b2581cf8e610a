//! The model's own chat template, in the dialect of Jinja that transformers runs.

mod tojson;

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};
use serde::Serialize;

use crate::folder::Folder;
use crate::gguf::Metadata;
use crate::tokenizer::token_text;
use crate::{Error, Result};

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
}

fn failure(error: minijinja::Error) -> Error {
    Error::Template(error.to_string())
}

/// transformers marks the assistant's text with a block of its own, which changes nothing in the result.
fn without_generation_tags(source: &str) -> String {
    let tag = regex::Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("the pattern is valid");
    tag.replace_all(source, "${1}${2}with${3}").into_owned()
}

impl ChatTemplate {
    fn new(source: &str, token: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failure)?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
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
        Ok(Self { environment, source: source.into() })
    }

    pub(crate) fn from_gguf(metadata: &Metadata) -> Result<Option<Self>> {
        let token = |name: &str| {
            let id = metadata.integer(&format!("tokenizer.ggml.{name}_token_id"))?;
            metadata.array("tokenizer.ggml.tokens")?.get(id as usize)?.string().map(str::to_owned)
        };
        metadata.string("tokenizer.chat_template").map(|source| Self::new(source, token)).transpose()
    }

    pub(crate) fn from_folder(folder: &Folder) -> Result<Option<Self>> {
        let settings = folder.json("tokenizer_config.json")?.unwrap_or_default();
        let (file, declared) = (folder.text("chat_template.jinja")?, &settings["chat_template"]);
        let named = || declared.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
        let token = |name: &str| token_text(&settings[format!("{name}_token")]).map(str::to_owned);
        file.as_deref().or(declared.as_str()).or_else(named).map(|source| Self::new(source, token)).transpose()
    }

    /// The template as the model has it.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The prompt that asks for the assistant's next turn.
    pub fn prompt(&self, messages: &[Message]) -> Result<String> {
        self.render(&serde_json::json!({"messages": messages, "add_generation_prompt": true}))
    }

    /// The prompt for any variables that the template may read: `messages`, `tools`, `add_generation_prompt` and its own.
    pub fn render(&self, variables: &serde_json::Value) -> Result<String> {
        let mut prompt = Bounded(Vec::new());
        let rendered = self
            .environment
            .get_template(NAME)
            .and_then(|template| template.render_captured_to(Serde(variables), &mut prompt).map(drop));
        match rendered.map_err(|error| (error.kind(), error)) {
            Ok(()) => Ok(String::from_utf8_lossy(&prompt.0).into_owned()),
            Err((ErrorKind::OutOfFuel, _)) => Err(Error::Template(format!("it has not ended after {FUEL} steps"))),
            Err((ErrorKind::WriteFailure, _)) => {
                Err(Error::Template(format!("it writes more than {} MiB", LONGEST_PROMPT >> 20)))
            }
            Err((_, error)) => Err(failure(error)),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String> {
        ChatTemplate::new(source, |name| Some(format!("<{name}>")))?.prompt(&[Message::new("user", " <hi> ")])
    }

    #[test]
    fn renders_as_transformers_does() {
        let source = "{{ bos_token }}\n  {% for m in messages %}\n{{ m.role.upper() }}:{{ m['content'].strip() }}\n  {% endfor %}\n\
                      {% if add_generation_prompt %}{{ strftime_now('%%') }}{% endif %}";
        assert_eq!(render(source).unwrap(), "<bos>\nUSER:<hi>\n%");
    }

    #[test]
    fn none_is_not_iterable_and_generation_tags_are_plain_blocks() {
        assert_eq!(
            render("{% if tools is iterable %}a{% endif %} {%- generation -%} b {%- endgeneration %}").unwrap(),
            "b"
        );
    }

    /// The expected texts are Python's.
    #[test]
    fn tojson_is_json_dumps() {
        let value = serde_json::json!({"z": ["<é>", 1.0, 1e-5, null], "a": {}});
        for (options, want) in [
            ("", r#"{"z": ["<é>", 1.0, 1e-05, null], "a": {}}"#),
            (
                "(ensure_ascii=true, sort_keys=true, separators=(',', ':'))",
                r#"{"a":{},"z":["<\u00e9>",1.0,1e-05,null]}"#,
            ),
            ("(indent=1)", "{\n \"z\": [\n  \"<é>\",\n  1.0,\n  1e-05,\n  null\n ],\n \"a\": {}\n}"),
        ] {
            let template = ChatTemplate::new(&format!("{{{{ value | tojson{options} }}}}"), |_| None).unwrap();
            assert_eq!(template.render(&serde_json::json!({"value": value})).unwrap(), want);
        }
    }

    #[test]
    fn a_template_that_would_not_end_is_stopped() {
        let endless = |body: &str| {
            render(
                &["{% for a in range(99999) %}{% for b in range(99999) %}", body, "{% endfor %}{% endfor %}"].concat(),
            )
        };
        assert!(endless("").unwrap_err().to_string().contains("not ended"));
        let doubling = "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
        assert!(render(doubling).unwrap_err().to_string().contains("not ended"));
        assert!(endless("{{ 'a' * 9999 }}").unwrap_err().to_string().contains("64 MiB"));
        assert!(
            render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}").unwrap_err().to_string().contains("recursion")
        );
    }

    #[test]
    fn a_template_can_refuse() {
        assert!(
            render("{{ raise_exception('roles must alternate') }}").unwrap_err().to_string().contains("must alternate")
        );
    }
}
