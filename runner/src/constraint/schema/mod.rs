//! A JSON schema, checked and put into the shape that llguidance enforces.
//!
//! Every change that is made to it here only narrows it, so a reply always fits the schema as it was given.

mod alternatives;
mod keywords;
mod read;
mod references;

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::invalid;
use super::lark::Lark;
use crate::Result;

/// The space that may stand between two parts of JSON: enough for any usual layout, too little to get lost in.
const WHITESPACE: &str = r" |\n[ \t]{0,40}";
/// What every reference starts with, once it has been read. The index of its target follows.
const TARGETS: &str = "#/$defs/";

/// A schema that is an object.
pub(super) type Keywords = Map<String, Value>;

/// It has only keywords that are enforced, with `enum` in place of `const`, and `prefixItems` for tuples.
#[derive(Debug)]
pub(super) struct Schema {
    /// The whole schema, and then each part of it that a reference leads to.
    targets: Vec<Value>,
}

impl Schema {
    pub(super) fn read(source: &Value) -> Result<Self> {
        let mut schema = Self { targets: read::targets(source)? };
        schema.refuse_endless()?;
        if schema.targets.iter().any(|target| intersects(target, &[])) {
            schema.refuse_large_expansion()?;
        }
        // An object that is described in two parts has the properties of both, so neither part may be closed.
        if !schema.targets.iter().any(|target| intersects(target, &["type"])) {
            schema.targets.iter_mut().for_each(close_objects);
        }
        schema.settle_one_of()?;
        Ok(schema)
    }

    /// Reads a tool's parameters, which make an object whatever their schema leaves unsaid.
    pub(super) fn read_parameters(source: &Value) -> Result<Self> {
        let mut keywords = match source {
            Value::Null => Keywords::new(),
            Value::Object(keywords) => keywords.clone(),
            _ => return Err(invalid("they must be a JSON schema of the type `object`")),
        };
        // No schema, or an empty list of properties, is how clients say that a tool takes nothing.
        let lists_none = keywords.is_empty() || keywords.get("properties") == Some(&json!({}));
        if lists_none && keywords.get("required").is_none_or(|required| required[0].is_null()) {
            keywords.entry("additionalProperties").or_insert(false.into());
        }
        match keywords.get("type") {
            Some(kind) if kind == "object" => {}
            Some(kind) if !kind.as_array().is_some_and(|kinds| kinds.contains(&"object".into())) => {
                return Err(invalid(format!("their type is {kind}, and must be \"object\"")));
            }
            _ => drop(keywords.insert("type".into(), "object".into())),
        }
        Self::read(&keywords.into())
    }

    pub(super) fn root(&self) -> &Value {
        &self.targets[0]
    }

    /// Adds a rule for JSON that fits `part`, whose references are this schema's, and returns its name.
    pub(super) fn write_json(&self, part: &Value, lark: &mut Lark) -> Result<String> {
        let options = json!({"whitespace_pattern": WHITESPACE, "json_allow_general_unicode_escapes": true});
        let mut reached = BTreeSet::new();
        let mut unvisited = vec![part];
        while let Some(schema) = unvisited.pop() {
            unvisited.extend(subschemas(schema));
            if let Some(index) = target_of(schema)
                && reached.insert(index)
            {
                unvisited.push(&self.targets[index]);
            }
        }
        let targets: Keywords = reached.iter().map(|&index| (index.to_string(), self.targets[index].clone())).collect();
        lark.rule(&format!("%json {}", json!({"x-guidance": options, "$defs": targets, "allOf": [part]})))
    }
}

/// The index of what a schema's `$ref` leads to.
fn target_of(schema: &Value) -> Option<usize> {
    schema["$ref"].as_str()?.strip_prefix(TARGETS)?.parse().ok()
}

/// How a keyword holds other schemas.
enum Holds {
    One,
    List,
    ByName,
}

fn holds(keyword: &str) -> Option<Holds> {
    match keyword {
        "items" | "additionalProperties" => Some(Holds::One),
        "allOf" | "anyOf" | "oneOf" | "prefixItems" => Some(Holds::List),
        "properties" | "patternProperties" => Some(Holds::ByName),
        _ => None,
    }
}

/// The schemas directly within one.
fn subschemas(schema: &Value) -> Vec<&Value> {
    let mut found = Vec::new();
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match (holds(keyword), value) {
            (Some(Holds::One), one) => found.push(one),
            (Some(Holds::List), Value::Array(list)) => found.extend(list),
            (Some(Holds::ByName), Value::Object(by_name)) => found.extend(by_name.values()),
            _ => {}
        }
    }
    found
}

fn subschemas_mut(schema: &mut Value) -> Vec<&mut Value> {
    let mut found = Vec::new();
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (holds(keyword), value) {
            (Some(Holds::One), one) => found.push(one),
            (Some(Holds::List), Value::Array(list)) => found.extend(list),
            (Some(Holds::ByName), Value::Object(by_name)) => found.extend(by_name.values_mut()),
            _ => {}
        }
    }
    found
}

/// Whether some value has to fit two parts of a schema at once. The `ignored` keywords make no part.
fn intersects(schema: &Value, ignored: &[&str]) -> bool {
    let Some(keywords) = schema.as_object() else { return false };
    let applies_other = ["$ref", "allOf", "anyOf", "oneOf"].iter().any(|keyword| keywords.contains_key(*keyword));
    let has_overlapping_names = keywords.contains_key("patternProperties") && keywords.contains_key("properties");
    let parts = keywords.keys().filter(|keyword| !ignored.contains(&keyword.as_str())).count();
    applies_other && parts > 1
        || !schema["allOf"][1].is_null()
        || has_overlapping_names
        || subschemas(schema).into_iter().any(|subschema| intersects(subschema, ignored))
}

/// Gives an object that lists its properties no others, unless it asks for them. llama.cpp does the same, since a model
/// that is free to invent properties tends to.
fn close_objects(schema: &mut Value) {
    subschemas_mut(schema).into_iter().for_each(close_objects);
    let Some(listed) = schema["properties"].as_object().filter(|listed| !listed.is_empty()) else { return };
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let needs_others = schema.get("minProperties").is_some() || required.any(|name| !listed.contains_key(name));
    if !needs_others && schema.get("additionalProperties").is_none() {
        schema["additionalProperties"] = false.into();
    }
}
