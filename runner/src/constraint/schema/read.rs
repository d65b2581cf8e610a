//! From a schema as a client sends it to one that has only what is enforced.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::keywords::{WIDEST, parts_of, plain_keyword};
use super::{Holds, Keywords, TARGETS, holds, target_of};
use crate::constraint::invalid;
use crate::{Error, Result};

const MOST_BYTES: usize = 1 << 20;
const DEEPEST: usize = 48;
/// As [`parts_of`] counts them.
const MOST_PARTS: usize = 10_000;
const MOST_TARGETS: usize = 1000;

/// The whole schema, and then each part of it that a reference leads to.
pub(super) fn targets(source: &Value) -> Result<Vec<Value>> {
    if source.to_string().len() > MOST_BYTES {
        return Err(too_large(&format!("{MOST_BYTES} bytes")));
    }
    let mut reader = Reader { source, pointers: vec![String::new()], tags: HashMap::new(), parts: 0 };
    let mut targets = Vec::new();
    while let Some(pointer) = reader.pointers.get(targets.len()).cloned() {
        let target = source.pointer(&pointer).expect("a reference is checked when it is found");
        targets.push(reader.schema(target, &format!("#{pointer}"), 0)?);
    }
    for (index, tag) in reader.tags {
        require(&mut targets[index], tag);
    }
    Ok(targets)
}

fn too_large(limit: &str) -> Error {
    invalid(format!("the schema is too large: it may have {limit} at most"))
}

fn require(schema: &mut Value, name: Value) {
    if let Some(keywords) = schema.as_object_mut()
        && let Value::Array(required) = keywords.entry("required").or_insert(json!([]))
        && !required.contains(&name)
    {
        required.push(name);
    }
}

/// Undoes the `%20` and the like of a URI.
fn percent_decoded(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.as_bytes());
    }
    String::from_utf8(bytes).ok()
}

struct Reader<'a> {
    source: &'a Value,
    /// The JSON pointer to each target that has been found.
    pointers: Vec<String>,
    /// For a target that is a branch of a union with a `discriminator`, the property that tells the branches apart.
    tags: HashMap<usize, Value>,
    parts: usize,
}

impl Reader<'_> {
    /// `place` is where it stands in the source, for messages.
    fn schema(&mut self, schema: &Value, place: &str, depth: usize) -> Result<Value> {
        self.parts += parts_of(schema);
        if self.parts > MOST_PARTS {
            return Err(too_large(&format!("{MOST_PARTS} parts (subschemas, values, bounds and patterns)")));
        }
        if depth > DEEPEST {
            return Err(too_large(&format!("{DEEPEST} levels of nesting")));
        }
        if let Some(listed) = self.with_names_listed(schema) {
            return self.schema(&listed, place, depth);
        }
        let keywords = match schema {
            Value::Bool(_) => return Ok(schema.clone()),
            // This is how Zod writes that a value must be absent.
            _ if schema["not"] == json!({}) || schema["not"] == true => return Ok(false.into()),
            Value::Object(keywords) => keywords,
            _ => return Err(invalid(format!("the schema at {place} must be an object"))),
        };

        let is_old_tuple = schema["items"].is_array();
        let mut kept = Keywords::new();
        for (given, value) in keywords {
            let fault = |problem: String| invalid(format!("`{given}` at {place} {problem}"));
            let keyword = match given.as_str() {
                "items" if is_old_tuple => "prefixItems",
                "additionalItems" if is_old_tuple => "items",
                other => other,
            };
            let value = match (keyword, holds(keyword)) {
                // Some clients write out the keywords that they have not set.
                _ if value.is_null() => None,
                ("$ref", _) => Some(self.reference(value).map_err(fault)?),
                (_, Some(holds)) => Some(self.subschemas(holds, value, &format!("{place}/{given}"), depth + 1)?),
                (_, None) => plain_keyword(keyword, value, keywords).map_err(fault)?,
            };
            kept.extend(value.map(|value| (keyword.to_owned(), value)));
        }
        if let Some(constant) = keywords.get("const") {
            let is_allowed = schema["enum"].as_array().is_none_or(|values| values.contains(constant));
            kept.insert("enum".into(), if is_allowed { json!([constant]) } else { json!([]) });
        }
        if let Some(tag) = schema["discriminator"].get("propertyName").filter(|tag| tag.is_string()) {
            self.require_tag(&mut kept, tag);
        }
        Ok(kept.into())
    }

    /// The same schema without `propertyNames`, if that only says which keys a map may have, by a list or a pattern.
    fn with_names_listed(&self, schema: &Value) -> Option<Value> {
        let mut names = schema.get("propertyNames")?;
        if let Some(reference) = names["$ref"].as_str() {
            names = self.source.pointer(reference.strip_prefix('#')?)?;
        }
        let mut given = names.as_object()?.keys().map(String::as_str);
        let is_simple = given.all(|keyword| ["type", "title", "description", "enum", "pattern"].contains(&keyword));
        if !is_simple || schema.get("properties").is_some() || schema.get("patternProperties").is_some() {
            return None;
        }
        let values = schema.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let mut listed = schema.clone();
        match (&names["enum"], &names["pattern"]) {
            (Value::Array(names), Value::Null) if names.len() * values.to_string().len() <= MOST_BYTES => {
                listed["properties"] = names.iter().filter_map(|name| Some((name.as_str()?, values.clone()))).collect();
            }
            (Value::Null, Value::String(pattern)) => listed["patternProperties"] = json!({pattern: values}),
            _ => return None,
        }
        listed["additionalProperties"] = false.into();
        listed.as_object_mut()?.shift_remove("propertyNames");
        Some(listed)
    }

    fn subschemas(&mut self, holds: Holds, value: &Value, place: &str, depth: usize) -> Result<Value> {
        let width = value.as_array().map(Vec::len).or(value.as_object().map(Keywords::len)).unwrap_or(0);
        match (holds, value) {
            (Holds::One, one) => self.schema(one, place, depth),
            _ if width > WIDEST => Err(too_large(&format!("{WIDEST} entries in {place}"))),
            (Holds::List, Value::Array(list)) => list
                .iter()
                .enumerate()
                .map(|(index, one)| self.schema(one, &format!("{place}/{index}"), depth))
                .collect(),
            (Holds::ByName, Value::Object(by_name)) => {
                let mut kept = Keywords::new();
                for (name, one) in by_name {
                    kept.insert(name.clone(), self.schema(one, &format!("{place}/{name}"), depth)?);
                }
                Ok(kept.into())
            }
            (Holds::List, _) => Err(invalid(format!("{place} must be a list of schemas"))),
            (Holds::ByName, _) => Err(invalid(format!("{place} must be an object of schemas"))),
        }
    }

    /// Notes the target of a reference, and returns the reference that takes its place.
    fn reference(&mut self, reference: &Value) -> Result<Value, String> {
        let text = reference.as_str().ok_or("must be a string")?;
        let own_id = self.source["$id"].as_str().unwrap_or_default();
        let pointer = text.strip_prefix(own_id).unwrap_or(text).strip_prefix('#').and_then(percent_decoded);
        let Some(pointer) = pointer.filter(|pointer| self.source.pointer(pointer).is_some()) else {
            return Err(format!("is {reference}, which is no path within this schema, such as \"#/$defs/name\""));
        };
        let known = self.pointers.iter().position(|known| *known == pointer);
        let index = known.unwrap_or(self.pointers.len());
        if index > MOST_TARGETS {
            return Err(format!("makes the schema too large: references may lead to {MOST_TARGETS} places at most"));
        }
        if known.is_none() {
            self.pointers.push(pointer);
        }
        Ok(format!("{TARGETS}{index}").into())
    }

    /// Pydantic does not list a union's tag as required if it has a default, but cannot read a value without it.
    fn require_tag(&mut self, union: &mut Keywords, tag: &Value) {
        for branch in union.get_mut("oneOf").and_then(Value::as_array_mut).into_iter().flatten() {
            match target_of(branch) {
                Some(index) => drop(self.tags.insert(index, tag.clone())),
                None => require(branch, tag.clone()),
            }
        }
    }
}
