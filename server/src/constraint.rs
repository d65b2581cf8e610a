//! The fields that keep a reply to a form.
//!
//! They are OpenAI's `response_format` and `tool_choice`, and llama-server's `json_schema` and `grammar`, as its
//! `tools/server/server-common.cpp` reads them.

use std::collections::HashSet;

use hotseat_runner::constraint::{ChatReply, Constraint, Form, Vocabulary, check_tool};
use serde_json::{Value, json};

use crate::Text;
use crate::fields::Fields;
use crate::refusal::{Refusal, Result};
use crate::unsupported::is_blank;

/// The most tools that a forced call may choose from. Each one's schema is compiled.
const MOST_FORCED_TOOLS: usize = 512;

/// Whether reading a request may mean compiling a schema or a grammar.
pub(crate) fn is_asked_for(fields: &Fields) -> bool {
    let is_given = |name| fields.raw(name).is_some_and(|value| !is_blank(value) && value != "auto" && value != "none");
    ["response_format", "json_schema", "grammar", "tool_choice"].into_iter().any(is_given)
}

/// The form of an answer, and the field that a fault in it is blamed on.
pub(crate) struct AskedForm {
    field: &'static str,
    form: Form,
}

impl AskedForm {
    /// The form that a request names. It needs no model.
    pub(crate) fn of(fields: &Fields) -> Result<Option<Self>> {
        let given = |name| fields.raw(name).filter(|value| !is_blank(value));
        let of_format = match given("response_format") {
            Some(format) => schema_of_format(format).map_err(|problem| Refusal::field("response_format", problem))?,
            None => None,
        };
        // Some clients always send both `json_schema` and `grammar`, with the one that is not in use empty.
        let any_object = json!({});
        let schema = given("json_schema").filter(|schema| **schema != any_object || fields.raw("grammar").is_none());
        let (field, form) = match (of_format, schema, given("grammar")) {
            (None, None, None) => return Ok(None),
            (None, None, Some(_)) if given("grammar_lazy").is_some() => {
                return Err(Refusal::field("grammar_lazy", "it is not supported; leave it out"));
            }
            (None, None, Some(_)) => ("grammar", Form::gbnf(&fields.require::<String>("grammar")?)),
            (_, _, Some(_)) => return Err(Refusal::field("grammar", "a schema is given too; leave one of them out")),
            (Some(first), Some(second), None) if first != any_object && first != *second => {
                return Err(Refusal::field(
                    "json_schema",
                    "`response_format` has another schema; leave one of them out",
                ));
            }
            (_, Some(schema), None) => ("json_schema", Form::json_schema(schema)),
            (Some(schema), None, None) => ("response_format", Form::json_schema(&schema)),
        };
        Ok(Some(Self { field, form: form.map_err(|error| Refusal::field(field, error))? }))
    }

    /// The form that a request names, or else the server's.
    fn or_default(fields: &Fields, text: &Text) -> Result<Option<Self>> {
        let default = || Some(Self { field: "grammar", form: text.defaults.form.clone()? });
        Ok(Self::of(fields)?.or_else(default))
    }

    fn constraint(&self, text: &Text) -> Result<Constraint> {
        Constraint::new(vocabulary(text, self.field)?, &self.form).map_err(|error| Refusal::field(self.field, error))
    }
}

/// There is none if the format is plain text.
fn schema_of_format(format: &Value) -> Result<Option<Value>, &'static str> {
    let schema = [&format["json_schema"]["schema"], &format["schema"]].into_iter().find(|schema| !schema.is_null());
    match format["type"].as_str() {
        _ if !format.is_object() => Err("it must be an object with a `type`"),
        Some("json_object") => Ok(Some(schema.cloned().unwrap_or(json!({})))),
        Some("json_schema") => schema.cloned().map(Some).ok_or("`json_schema.schema` is required"),
        Some("text") => Ok(None),
        _ if is_blank(&format["type"]) && schema.is_none() => Ok(None),
        _ => Err(r#"its `type` must be "text", "json_object" or "json_schema""#),
    }
}

/// What `tool_choice` and `parallel_tool_calls` leave to the model.
pub(crate) struct ToolChoice {
    /// Those that the reply may call.
    pub(crate) tools: Vec<Value>,
    pub(crate) must_call: bool,
    pub(crate) calls_in_parallel: bool,
}

fn name_of(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str()
}

fn is_strict(tool: &Value) -> bool {
    tool["function"]["strict"] == true
}

impl ToolChoice {
    /// Chooses among the tools on offer, each of which has a name. It needs no model.
    pub(crate) fn of(fields: &Fields, tools: Vec<Value>) -> Result<Self> {
        let calls_in_parallel = fields.get("parallel_tool_calls")?.unwrap_or(true);
        let mut choice = Self { tools, must_call: false, calls_in_parallel };
        if let Some(asked) = fields.raw("tool_choice").filter(|asked| !is_blank(asked)) {
            choice.narrow(asked).map_err(|problem| Refusal::field("tool_choice", problem))?;
        }
        if choice.must_call {
            choice.check_forced_tools()?;
        }
        Ok(choice)
    }

    fn narrow(&mut self, asked: &Value) -> Result<(), String> {
        if asked == "none" {
            self.tools.clear();
        } else if asked == "required" {
            self.must_call = true;
        } else if asked["type"] == "function" {
            self.keep_named(std::slice::from_ref(asked))?;
            self.must_call = true;
            self.calls_in_parallel = false;
        } else if let Some(allowed) = asked["allowed_tools"]["tools"].as_array() {
            self.keep_named(allowed)?;
            self.must_call = asked["allowed_tools"]["mode"] == "required";
        } else if asked != "auto" {
            return Err(r#"it must be "auto", "none", "required" or {"type":"function","function":{"name":…}}"#.into());
        }
        Ok(())
    }

    fn keep_named(&mut self, functions: &[Value]) -> Result<(), String> {
        let names: Option<HashSet<&str>> = functions.iter().map(name_of).collect();
        let names = names.ok_or("`function.name` is required")?;
        self.tools.retain(|tool| name_of(tool).is_some_and(|name| names.contains(name)));
        let offered: HashSet<&str> = self.tools.iter().filter_map(name_of).collect();
        if let Some(unknown) = names.difference(&offered).min() {
            return Err(format!("`tools` has no function `{unknown}`"));
        }
        Ok(())
    }

    fn check_forced_tools(&self) -> Result<()> {
        if self.tools.is_empty() {
            return Err(Refusal::field("tool_choice", "it asks for a call, but there are no `tools`"));
        }
        if self.tools.len() > MOST_FORCED_TOOLS {
            return Err(Refusal::field("tools", format!("a forced call may choose from {MOST_FORCED_TOOLS} at most")));
        }
        for tool in &self.tools {
            check_tool(tool).map_err(|error| Refusal::field("tools", error))?;
        }
        Ok(())
    }
}

/// The model's, which is built for the first request that needs it.
fn vocabulary<'a>(text: &'a Text, field: &str) -> Result<&'a Vocabulary> {
    let built = text.vocabulary.get_or_init(|| Vocabulary::new(&text.tokenizer));
    built.as_ref().map_err(|error| Refusal::field(field, error))
}

/// The constraint on the reply to a prompt that is no conversation.
pub(crate) fn of_completion(fields: &Fields, text: &Text) -> Result<Option<Constraint>> {
    // Such a prompt has no tools, so this refuses a forced call.
    ToolChoice::of(fields, Vec::new())?;
    AskedForm::or_default(fields, text)?.map(|asked| asked.constraint(text)).transpose()
}

/// The constraint on a reply in a conversation. `reply` has all but its form.
pub(crate) fn of_chat(fields: &Fields, text: &Text, reply: ChatReply) -> Result<Option<Constraint>> {
    let asked = AskedForm::or_default(fields, text)?;
    let field = match &asked {
        _ if reply.must_call => "tools",
        Some(asked) => asked.field,
        None if reply.turn.tools.iter().any(is_strict) => "tools",
        None => return Ok(None),
    };
    // Bound anew, so that it may borrow the form, which does not outlive this function.
    let mut reply = reply;
    reply.form = asked.as_ref().map(|asked| &asked.form);
    Constraint::for_chat(vocabulary(text, field)?, &reply).map_err(|error| Refusal::field(field, error))
}
