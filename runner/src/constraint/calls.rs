//! The grammar of calls of tools, as each family of models writes them.
//!
//! The layouts are those of the families' chat templates, as kept in llama.cpp's `models/templates`.

use serde_json::{Value, json};

use super::arguments::{Arguments, Notation};
use super::lark::{Lark, any_of, literal};
use super::schema::Schema;
use super::trigger::CallStart;
use super::turn::{BODY_START, CHANNEL, SPACE};
use super::{compile, invalid};
use crate::Result;
use crate::reply::{Opening, Turn};

const CALL_START: &str = "<tool_call>";
const CALL_END: &str = "</tool_call>";
const GRANITE_START: &str = "<|tool_call|>";
const GEMMA_START: &str = "<|tool_call>";
const GEMMA_END: &str = "<tool_call|>";
const MISTRAL_START: &str = "[TOOL_CALLS]";
const DEEPSEEK_START: &str = "<｜tool▁calls▁begin｜>";

/// How a model writes a call of the tool `rain`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CallStyle {
    /// `<tool_call>{"name": "rain", "arguments": {"days": 3}}</tool_call>`, as Qwen3 does.
    JsonInTags,
    /// `<tool_call><function=rain><parameter=days>3</parameter></function></tool_call>`, as Qwen3.5 does.
    Xml,
    /// `<tool_call>rain<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>`
    Glm,
    /// `<|tool_call>call:rain{days:3}<tool_call|>`
    Gemma,
    /// `<｜tool▁call▁begin｜>rain<｜tool▁sep｜>{"days": 3}<｜tool▁call▁end｜>`, between two more markers.
    DeepSeek,
    /// The same before V3.1, with the arguments in a block of code.
    DeepSeekFenced,
    /// `<|channel|>commentary to=functions.rain <|constrain|>json<|message|>{"days": 3}`, as gpt-oss does.
    Channels,
    /// `{"name": "rain", "parameters": {"days": 3}}`
    Llama,
    /// `[TOOL_CALLS]rain[ARGS]{"days": 3}`
    Mistral,
    /// `[TOOL_CALLS][{"name": "rain", "arguments": {"days": 3}}]`
    MistralList,
    /// `<tool_call>[{"name": "rain", "arguments": {"days": 3}}]`
    GraniteList,
}

impl CallStyle {
    /// The style that a chat template shows. One that shows none gets the most widely trained.
    pub(super) fn of(turn: &Turn, template: &str) -> Self {
        let shows = |marker: &str| template.contains(marker);
        match turn.opening {
            Opening::Header | Opening::Body(_) => Self::Channels,
            _ if turn.is_gemma_s || shows(GEMMA_START) => Self::Gemma,
            _ if shows("<function=") && shows("<parameter=") => Self::Xml,
            _ if shows("<arg_key>") => Self::Glm,
            _ if shows(DEEPSEEK_START) && shows("```") => Self::DeepSeekFenced,
            _ if shows(DEEPSEEK_START) => Self::DeepSeek,
            _ if shows(MISTRAL_START) && shows("[ARGS]") => Self::Mistral,
            _ if shows(MISTRAL_START) => Self::MistralList,
            _ if shows(CALL_START) => Self::JsonInTags,
            _ if shows(GRANITE_START) || shows("<|start_of_role|>") => Self::GraniteList,
            _ if shows("<|python_tag|>") || shows("<|start_header_id|>") || shows(r#""parameters": "#) => Self::Llama,
            _ => Self::JsonInTags,
        }
    }

    /// The markers that give a call its shape, and so cannot stand in a text that has no quotes or escapes.
    pub(super) fn tags(self) -> &'static [&'static str] {
        match self {
            Self::JsonInTags => &[CALL_START],
            Self::Xml => &[CALL_START, CALL_END, "<function=", "</function>", "<parameter=", "</parameter>"],
            Self::Glm => &[CALL_START, CALL_END, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
            Self::Gemma => &[GEMMA_START, GEMMA_END, r#"<|"|>"#],
            Self::DeepSeek | Self::DeepSeekFenced => &[DEEPSEEK_START],
            Self::Mistral | Self::MistralList => &[MISTRAL_START],
            Self::GraniteList => &[CALL_START, GRANITE_START],
            Self::Channels | Self::Llama => &[],
        }
    }
}

/// Whether a tool's calls must fit its schema even where they are not forced.
pub(super) fn is_strict(tool: &Value) -> bool {
    tool["function"]["strict"] == true
}

/// Refuses a tool, in the form of OpenAI's API, whose calls cannot be kept to the schema of its parameters. It needs no
/// model, so it can come before a request waits for one.
pub fn check_tool(tool: &Value) -> Result<()> {
    compile::in_own_thread(|| checked_parameters(tool).map(drop).map_err(|error| in_tool(tool, error)))
}

fn name_of(tool: &Value) -> &str {
    tool["function"]["name"].as_str().unwrap_or_default()
}

fn in_tool(tool: &Value, error: crate::Error) -> crate::Error {
    invalid(format!("the parameters of `{}`: {error}", name_of(tool)))
}

fn checked_parameters(tool: &Value) -> Result<Schema> {
    let schema = Schema::read_parameters(&tool["function"]["parameters"])?;
    let mut lark = Lark::new(None);
    let start = schema.write_json(schema.root(), &mut lark)?;
    compile::check(lark.finish(&start))?;
    Ok(schema)
}

/// The calls that a turn may make.
pub(super) struct Calls<'a> {
    pub(super) style: CallStyle,
    pub(super) turn: &'a Turn,
    /// If they are not, a schema that cannot be enforced is an error only for a strict tool.
    pub(super) is_forced: bool,
}

impl Calls<'_> {
    /// The expression for all the calls of a reply, unless there are no tools.
    pub(super) fn write(&self, lark: &mut Lark) -> Result<Option<String>> {
        let mut by_tool = Vec::new();
        for tool in &self.turn.tools {
            let name = name_of(tool);
            let call = match checked_parameters(tool).and_then(|schema| self.call(name, &schema, lark)) {
                Ok(call) => call,
                Err(error) if self.is_forced || is_strict(tool) => return Err(in_tool(tool, error)),
                Err(_) => self.call(name, &Schema::read(&json!({"type": "object"}))?, lark)?,
            };
            by_tool.push(call);
        }
        if by_tool.is_empty() {
            return Ok(None);
        }
        let call = lark.rule(&any_of(&by_tool))?;
        let calls = self.with_markers(&call, lark);
        lark.rule(&calls).map(Some)
    }

    /// The ways in which what [`write`](Self::write) gives can begin, as far as tells a call from other text.
    pub(super) fn starts(&self) -> Vec<CallStart> {
        let marked = |marker| CallStart { marker, text: String::new() };
        match self.style {
            CallStyle::JsonInTags | CallStyle::Xml | CallStyle::Glm => vec![marked(CALL_START)],
            CallStyle::Gemma => vec![marked(GEMMA_START)],
            CallStyle::DeepSeek | CallStyle::DeepSeekFenced => vec![marked(DEEPSEEK_START)],
            CallStyle::Mistral | CallStyle::MistralList => vec![marked(MISTRAL_START)],
            CallStyle::GraniteList => vec![marked(CALL_START), marked(GRANITE_START)],
            CallStyle::Channels => vec![CallStart { marker: CHANNEL, text: "commentary to=functions.".into() }],
            CallStyle::Llama => {
                let named =
                    |tool| CallStart { marker: "", text: format!(r#"{{"name": {}"#, Value::from(name_of(tool))) };
                self.turn.tools.iter().map(named).collect()
            }
        }
    }

    /// `call` is what [`call`](Self::call) gives, for any of the tools.
    fn with_markers(&self, call: &str, lark: &Lark) -> String {
        let marker = |spelling: &str| lark.marker(spelling);
        let several = |one: String, separator: &str| {
            if self.turn.calls_in_parallel { format!("{one} ({separator} {one})*") } else { one }
        };
        let list = || format!(r#"{SPACE} "[" {} "]""#, several(call.into(), r#"", ""#));
        let line_break = r#""\n"?"#;
        match self.style {
            CallStyle::JsonInTags | CallStyle::Xml => {
                several(format!(r#"{} "\n" {call} "\n" {}"#, marker(CALL_START), marker(CALL_END)), line_break)
            }
            CallStyle::Glm => several(format!("{} {call} {}", marker(CALL_START), marker(CALL_END)), line_break),
            CallStyle::Gemma => several(format!("{} {call} {}", marker(GEMMA_START), marker(GEMMA_END)), ""),
            CallStyle::DeepSeek | CallStyle::DeepSeekFenced => {
                let one = format!("{} {call} {}", marker("<｜tool▁call▁begin｜>"), marker("<｜tool▁call▁end｜>"));
                format!("{} {} {}", marker(DEEPSEEK_START), several(one, line_break), marker("<｜tool▁calls▁end｜>"))
            }
            CallStyle::Mistral => several(format!("{} {call}", marker(MISTRAL_START)), ""),
            CallStyle::MistralList => format!("{} {}", marker(MISTRAL_START), list()),
            // Granite's template names the second marker, but the model mostly spells out the first.
            CallStyle::GraniteList => format!("({} | {}) {}", marker(CALL_START), marker(GRANITE_START), list()),
            // These end their turn with their first call.
            CallStyle::Channels => call.into(),
            CallStyle::Llama => format!("{}? {call}", marker("<|python_tag|>")),
        }
    }

    /// One tool's name and arguments.
    fn call(&self, name: &str, schema: &Schema, lark: &mut Lark) -> Result<String> {
        let json = |lark: &mut Lark| schema.write_json(schema.root(), lark);
        let arguments = |notation, lark: &mut Lark| Arguments::new(schema, notation, self.style.tags(), lark).write();
        Ok(match self.style {
            CallStyle::JsonInTags | CallStyle::MistralList | CallStyle::GraniteList => {
                let head = format!(r#"{{"name": {}, "arguments": "#, Value::from(name));
                format!(r#"{} {} "}}""#, literal(&head), json(lark)?)
            }
            CallStyle::Xml => {
                let head = literal(&format!("<function={name}>\n"));
                format!(r#"{head} {} "</function>""#, arguments(Notation::Xml, lark)?)
            }
            CallStyle::Glm => format!(r#"{} "\n"? {}"#, literal(name), arguments(Notation::Glm, lark)?),
            CallStyle::Gemma => format!(r#""call:" {} {}"#, literal(name), arguments(Notation::Gemma, lark)?),
            CallStyle::DeepSeek => format!("{} {} {}", literal(name), lark.marker("<｜tool▁sep｜>"), json(lark)?),
            CallStyle::DeepSeekFenced => {
                let head = literal(&format!("{name}\n```json\n"));
                format!(r#""function" {} {head} {} "\n```""#, lark.marker("<｜tool▁sep｜>"), json(lark)?)
            }
            CallStyle::Channels => {
                let recipient = literal(&format!("commentary to=functions.{name} "));
                let header = format!(r#"{} {recipient} {} "json""#, lark.marker(CHANNEL), lark.marker("<|constrain|>"));
                format!("{header} {} {}", lark.marker(BODY_START), json(lark)?)
            }
            CallStyle::Mistral => {
                // Mistral Small 3.2 was trained with an id here.
                let id = format!("({} /[A-Za-z0-9]{{9}}/)?", lark.marker("[CALL_ID]"));
                format!("{} {id} {} {}", literal(name), lark.marker("[ARGS]"), json(lark)?)
            }
            CallStyle::Llama if self.is_forced => {
                let head = format!(r#"{{"name": {}, "parameters": "#, Value::from(name));
                format!(r#"{} {} "}}""#, literal(&head), json(lark)?)
            }
            // An answer in JSON starts just as this call does, so the lexer has to cut both into the same terminals.
            CallStyle::Llama => {
                let call = json!({
                    "type": "object",
                    "properties": {"name": {"const": name}, "parameters": schema.root()},
                    "required": ["name", "parameters"],
                    "additionalProperties": false,
                });
                schema.write_json(&call, lark)?
            }
        })
    }
}
