//! The keywords that hold no other schema: which are valid, which can be enforced, and what they cost.

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;
use serde_json::{Value, json};

use super::Keywords;
use crate::constraint::{compile, text};

/// The most properties of one object, and the most branches of one union.
pub(super) const WIDEST: usize = 500;
/// The most digits of `multipleOf`. llguidance keeps ten times a remainder in 32 bits.
const LONGEST_FACTOR: usize = 8;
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

/// Whether one of the [`UNENFORCEABLE`] keywords lets every value pass.
fn is_idle(keyword: &str, value: &Value) -> bool {
    match keyword {
        "uniqueItems" | "not" => *value == false,
        "if" | "contains" => false,
        _ => *value == true || *value == json!({}) || keyword == "propertyNames" && *value == json!({"type": "string"}),
    }
}

fn check_pattern(pattern: &str) -> Result<(), String> {
    if pattern.len() > LONGEST_PATTERN {
        return Err(format!("is too large: it may have {LONGEST_PATTERN} bytes at most"));
    }
    let regex = RegexAst::SearchRegex(regex_to_lark(pattern, "dw"));
    RegexBuilder::new().mk(&regex).map(drop).map_err(|error| format!("cannot be enforced: {}", compile::cause(error)))
}

/// What is kept of a keyword that holds no schema, or else what is wrong with it.
pub(super) fn plain_keyword(keyword: &str, value: &Value, beside: &Keywords) -> Result<Option<Value>, String> {
    let demand = |holds: bool, what: &str| if holds { Ok(Some(value.clone())) } else { Err(format!("must be {what}")) };
    let is_list_of = |is_item: fn(&Value) -> bool| value.as_array().is_some_and(|items| items.iter().all(is_item));
    match keyword {
        "type" => {
            let is_type: fn(&Value) -> bool = |kind| TYPES.iter().any(|known| kind == known);
            demand(is_type(value) || is_list_of(is_type), &format!("one of {}, or a list of them", TYPES.join(", ")))
        }
        "required" => {
            let is_short = value[WIDEST].is_null();
            demand(is_list_of(Value::is_string) && is_short, &format!("a list of {WIDEST} names at most"))
        }
        "enum" => demand(value.is_array(), "a list"),
        "multipleOf" => {
            let factor = value.as_f64().unwrap_or(0.0);
            let digits = factor.to_string().replace('.', "").trim_start_matches('0').len();
            demand(factor > 0.0 && digits <= LONGEST_FACTOR, &format!("above 0, with {LONGEST_FACTOR} digits at most"))
        }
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

/// The work of compiling a schema without its subschemas, in parts. A plain subschema is one part.
pub(super) fn parts_of(schema: &Value) -> usize {
    /// A bound becomes a regular expression with a branch for each of its digits.
    const OF_BOUND: usize = 5;
    const OF_UNICODE_CLASS: usize = 50;
    let of_pattern = |pattern: &str| {
        let unicode_classes = pattern.matches(r"\p").count() + pattern.matches(r"\P").count();
        pattern.len() / 8 + OF_UNICODE_CLASS * unicode_classes
    };
    let mut parts = 1;
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        parts += match (keyword.as_str(), value) {
            ("enum" | "const", _) => parts_of_value(value) - 1,
            ("minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum", _) => OF_BOUND,
            ("pattern", Value::String(pattern)) => of_pattern(pattern),
            // Each pattern is checked against each other.
            ("patternProperties", Value::Object(by_pattern)) => {
                by_pattern.keys().map(|pattern| by_pattern.len() * (10 + of_pattern(pattern))).sum()
            }
            // The object is written out once for each property that may be the one.
            ("minProperties" | "maxProperties", _) => schema["properties"].as_object().map_or(0, Keywords::len).pow(2),
            _ => 0,
        };
    }
    parts
}

fn parts_of_value(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len() / 64,
        Value::Array(items) => items.iter().map(parts_of_value).sum(),
        Value::Object(properties) => properties.values().map(parts_of_value).sum(),
        _ => 0,
    }
}
