//! The tools of the Responses API. A model knows only functions, so each kind of tool is offered to it as one.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value, json};

use crate::apis::node::Node;
use crate::apis::{chat_tool, forced_tool};
use crate::refusal::Result;

/// The one parameter of the function that stands for a custom tool.
pub(crate) const CUSTOM_INPUT: &str = "input";
/// The function that stands for the client's search for more tools.
pub(super) const SEARCH_NAME: &str = "tool_search";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Function,
    /// It takes free text, as Codex's `apply_patch` does.
    Custom,
    Search,
}

/// A tool as the client knows it.
#[derive(Clone)]
pub(crate) struct Callee {
    pub(crate) kind: Kind,
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
}

/// The tools by the names that the model calls them by.
pub(crate) type Callees = HashMap<String, Callee>;

#[derive(Default)]
pub(super) struct Offer {
    /// In the chat route's form, by the names that the model calls them by.
    pub(super) tools: Map<String, Value>,
    pub(super) callees: Callees,
}

/// The name that the model has for a tool. Some forms of call allow no dot in it.
fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.to_owned(),
    }
}

/// The same for an object with a `name` and perhaps a `namespace`, such as a call.
pub(super) fn flat_name_of(node: &Node) -> Result<String> {
    Ok(flat_name(node.field("namespace").optional_text()?, node.field("name").text()?))
}

impl Offer {
    /// Returns the names that the model has for them.
    pub(super) fn add_all(&mut self, tools: &Node) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for tool in tools.items()? {
            match tool.kind()? {
                "namespace" => {
                    let namespace = tool.field("name").text()?;
                    for member in tool.field("tools").items()? {
                        names.push(self.add(&member, Some(namespace))?);
                    }
                }
                // Codex offers this by default. It searches only the pages that a server has cached, and there are none.
                "web_search" if tool.value["external_web_access"] == false => {}
                _ => names.push(self.add(&tool, None)?),
            }
        }
        Ok(names)
    }

    fn add(&mut self, tool: &Node, namespace: Option<&str>) -> Result<String> {
        let kind = match tool.kind()? {
            "function" => Kind::Function,
            "custom" => Kind::Custom,
            "tool_search" if tool.value["execution"] == "client" => Kind::Search,
            other => {
                let problem =
                    format!("`{other}` is not supported, since the server has no tools of its own; leave it out");
                return Err(tool.refusal(problem));
            }
        };
        let name = if kind == Kind::Search { SEARCH_NAME } else { tool.field("name").text()? };
        let flat = flat_name(namespace, name);
        let description = tool.field("description").optional_text()?;
        let function = if kind == Kind::Custom {
            chat_tool(&flat, description, Some(&custom_parameters(&tool.field("format"))?), false)
        } else {
            chat_tool(&flat, description, tool.field("parameters").optional_object()?, tool.field("strict").is_set()?)
        };
        self.tools.insert(flat.clone(), function);
        self.callees.insert(flat.clone(), Callee { kind, name: name.into(), namespace: namespace.map(String::from) });
        Ok(flat)
    }

    /// Gives the chat route's `tool_choice`, and withdraws the tools that the choice does not allow.
    pub(super) fn choose(&mut self, choice: &Node) -> Result<Value> {
        if !choice.value.is_object() {
            return mode_of(choice);
        }
        match choice.kind()? {
            "function" | "custom" => Ok(forced_tool(&flat_name_of(choice)?)),
            "allowed_tools" => {
                let allowed: HashSet<String> =
                    choice.field("tools").items()?.iter().map(flat_name_of).collect::<Result<_>>()?;
                self.tools.retain(|name, _| allowed.contains(name));
                mode_of(&choice.field("mode"))
            }
            _ => Err(choice.field("type").mismatch("`function`, `custom` or `allowed_tools`")),
        }
    }
}

fn mode_of(mode: &Node) -> Result<Value> {
    match mode.optional_text()?.unwrap_or("auto") {
        known @ ("auto" | "none" | "required") => Ok(known.into()),
        _ => Err(mode.mismatch("`auto`, `none` or `required`")),
    }
}

/// A custom tool's grammar is shown to the model, and not enforced.
fn custom_parameters(format: &Node) -> Result<Value> {
    let mut description = "The tool's whole input, as plain text.".to_owned();
    if format.value["type"] == "grammar" {
        let syntax = format.field("syntax").text()?;
        description += &format!(" It must match this {syntax} grammar:\n{}", format.field("definition").text()?);
    }
    Ok(json!({
        "type": "object",
        "properties": {CUSTOM_INPUT: {"type": "string", "description": description}},
        "required": [CUSTOM_INPUT],
    }))
}
