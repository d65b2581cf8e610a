//! From a schema as a client sends it to one that has only what is enforced.

use std::collections::HashMap;

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::{Holds, Keywords, TARGETS, holds, target_of};
use crate::constraint::{compile, invalid, text};
use crate::{Error, Result};

const MOST_BYTES: usize = 1 << 20;
const DEEPEST: usize = 48;
/// Subschemas and values of `enum`, together.
const MOST_PARTS: usize = 10_000;
/// The most properties of one object, and the most branches of one union.
const WIDEST: usize = 500;
const MOST_TARGETS: usize = 1000;
const LONGEST_PATTERN: usize = 4096;
/// The highest count of characters, items or properties that may be demanded. A higher maximum is lowered to it.
const HIGHEST_COUNT: u64 = 1_000_000;
/// The largest integer that every reader of JSON takes exactly. A wider range of numbers is narrowed to it.
const LARGEST_BOUND: f64 = 9_007_199_254_740_991.0;

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

/// The keywords that JSON Schema validates by, and that no grammar here can enforce. All that are neither these nor
/// enforced are annotations.
const UNENFORCEABLE: [&str; 12] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];

/// How Zod's pattern for an email address starts. It looks ahead, but only to say what the format `email` says too.
const ZOD_EMAIL_START: &str = r"^(?!\.)(?!.*\.\.)";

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

/// Whether one of the [`UNENFORCEABLE`] keywords lets every value pass.
fn is_idle(keyword: &str, value: &Value) -> bool {
    match keyword {
        "uniqueItems" | "not" => *value == false,
        "if" | "contains" => false,
        _ => *value == true || *value == json!({}) || keyword == "propertyNames" && *value == json!({"type": "string"}),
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

fn check_pattern(pattern: &str) -> Result<(), String> {
    if pattern.len() > LONGEST_PATTERN {
        return Err(format!("is too large: it may have {LONGEST_PATTERN} bytes at most"));
    }
    let regex = RegexAst::SearchRegex(regex_to_lark(pattern, "dw"));
    RegexBuilder::new().mk(&regex).map(drop).map_err(|error| format!("cannot be enforced: {}", compile::cause(error)))
}

/// What is kept of a keyword that holds no schema, or else what is wrong with it.
fn plain_keyword(keyword: &str, value: &Value, beside: &Keywords) -> Result<Option<Value>, String> {
    let demand = |holds: bool, what: &str| if holds { Ok(Some(value.clone())) } else { Err(format!("must be {what}")) };
    let is_list_of = |is_item: fn(&Value) -> bool| value.as_array().is_some_and(|items| items.iter().all(is_item));
    match keyword {
        "type" => {
            let is_type: fn(&Value) -> bool = |kind| TYPES.iter().any(|known| kind == known);
            demand(is_type(value) || is_list_of(is_type), &format!("one of {}, or a list of them", TYPES.join(", ")))
        }
        "required" => demand(is_list_of(Value::is_string), "a list of names"),
        "enum" => demand(value.is_array(), "a list"),
        "multipleOf" => demand(value.as_f64() > Some(0.0), "a number above 0"),
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => match value.as_f64() {
            Some(bound) if bound > LARGEST_BOUND && keyword.ends_with("aximum") => Ok(Some(LARGEST_BOUND.into())),
            Some(bound) if bound < -LARGEST_BOUND && keyword.ends_with("inimum") => Ok(Some((-LARGEST_BOUND).into())),
            // In draft 4 an exclusive bound is a switch.
            _ => demand(value.is_number() || value.is_boolean() && keyword.starts_with("exclusive"), "a number"),
        },
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
            let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
            let count = count.ok_or("must be a whole number, and not negative")? as u64;
            if count > HIGHEST_COUNT && keyword.starts_with("min") {
                return Err(format!("is too large: it may be {HIGHEST_COUNT} at most"));
            }
            Ok(Some(count.min(HIGHEST_COUNT).into()))
        }
        "pattern" => {
            let mut pattern = value.as_str().ok_or("must be a string")?.to_owned();
            if pattern.starts_with(ZOD_EMAIL_START) && beside.get("format").is_some_and(|format| format == "email") {
                pattern.replace_range(..ZOD_EMAIL_START.len(), "^");
            }
            check_pattern(&pattern).map(|()| Some(pattern.into()))
        }
        // To JSON Schema a format is an annotation, unless the reader chooses to enforce it.
        "format" => Ok(value.as_str().and_then(text::pattern_of_format).map(|_| value.clone())),
        _ if UNENFORCEABLE.contains(&keyword) && !is_idle(keyword, value) => {
            Err("cannot be enforced; leave it out".into())
        }
        _ => Ok(None),
    }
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
        self.parts += 1 + schema["enum"].as_array().map_or(0, Vec::len);
        if self.parts > MOST_PARTS {
            return Err(too_large(&format!("{MOST_PARTS} subschemas and values of `enum`")));
        }
        if depth > DEEPEST {
            return Err(too_large(&format!("{DEEPEST} levels of nesting")));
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
