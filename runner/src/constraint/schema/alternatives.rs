//! A schema as a list of plain alternatives, and what that tells about `oneOf`.

use std::cell::Cell;

use serde_json::{Value, json};

use super::{Keywords, Schema, subschemas_mut, target_of};
use crate::Result;
use crate::constraint::lark::Lark;
use crate::constraint::{compile, invalid};

/// The most references and unions that are followed for one value.
const DEEPEST: usize = 32;
/// The most work for one question, in subschemas that are visited or combined.
const MOST_STEPS: usize = 20_000;
/// The same for all the `oneOf` of a schema, where comparing two alternatives is a step too.
const MOST_COMPARISONS: usize = 300_000;
/// A subschema is copied, so a long one counts as several steps.
const BYTES_A_STEP: usize = 256;

const APPLICATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

/// What is left of the work that may be done.
struct Budget(Cell<usize>);

impl Budget {
    fn spend(&self, amount: usize) -> Result<()> {
        let left = self.0.get().checked_sub(amount);
        self.0.set(left.unwrap_or(0));
        left.map(drop).ok_or_else(|| invalid("the schema is too large: its unions have too many combinations"))
    }
}

impl Schema {
    /// The schemas of which a value of `part` has to fit one. Each has a single `type`, and at its top no reference or union.
    pub(in crate::constraint) fn alternatives(&self, part: &Value) -> Result<Vec<Keywords>> {
        self.expand(part, 0, &Budget(MOST_STEPS.into()))
    }

    fn expand(&self, part: &Value, depth: usize, budget: &Budget) -> Result<Vec<Keywords>> {
        budget.spend(1 + part.to_string().len() / BYTES_A_STEP)?;
        if depth > DEEPEST {
            return Err(invalid(format!("over {DEEPEST} references and unions lead to one value")));
        }
        if *part == false {
            return Ok(Vec::new());
        }
        let expand_all = |list: &Value| -> Result<Vec<Vec<Keywords>>> {
            list.as_array().into_iter().flatten().map(|one| self.expand(one, depth + 1, budget)).collect()
        };
        // A value has to fit one alternative from each of these.
        let mut demands = expand_all(&part["allOf"])?;
        if let Some(index) = target_of(part) {
            demands.push(self.expand(&self.targets[index], depth + 1, budget)?);
        }
        for union in [&part["anyOf"], &part["oneOf"]].into_iter().filter(|union| union.is_array()) {
            demands.push(expand_all(union)?.concat());
        }

        let mut own = part.as_object().cloned().unwrap_or_default();
        own.retain(|keyword, _| !APPLICATORS.contains(&keyword.as_str()));
        let mut alternatives = by_type(&own);
        for demand in demands {
            budget.spend(alternatives.len() * demand.len())?;
            let mut combined = Vec::new();
            for first in &alternatives {
                for second in &demand {
                    combined.extend(both(first, second)?);
                }
            }
            alternatives = combined;
        }
        Ok(alternatives)
    }

    /// Turns each `oneOf` into `anyOf` where no value can fit two branches. llguidance refuses any other, and cannot tell
    /// through a reference.
    pub(super) fn settle_one_of(&mut self) -> Result<()> {
        let budget = Budget(MOST_COMPARISONS.into());
        let mut targets = self.targets.clone();
        let mut unvisited: Vec<&mut Value> = targets.iter_mut().collect();
        while let Some(schema) = unvisited.pop() {
            if let Some(keywords) = schema.as_object_mut()
                && !keywords.contains_key("anyOf")
                && let Some(Value::Array(branches)) = keywords.get("oneOf")
                && self.are_exclusive(branches, &budget).unwrap_or(false)
                && let Some(branches) = keywords.shift_remove("oneOf")
            {
                keywords.insert("anyOf".into(), branches);
            }
            unvisited.extend(subschemas_mut(schema));
        }
        self.targets = targets;
        if budget.0.get() == 0 { self.refuse_uncompared_one_of() } else { Ok(()) }
    }

    /// llguidance may still tell the branches apart that were too many to compare here. If not, it would blame an overlap.
    fn refuse_uncompared_one_of(&self) -> Result<()> {
        let mut lark = Lark::new(None);
        let start = self.write_json(self.root(), &mut lark)?;
        match compile::check(lark.finish(&start)) {
            Err(error) if error.to_string().contains(compile::OVERLAPPING_ONE_OF) => {
                Err(invalid("`oneOf` cannot be enforced, since it has too many branches to compare; use `anyOf`"))
            }
            _ => Ok(()),
        }
    }

    fn are_exclusive(&self, branches: &[Value], budget: &Budget) -> Result<bool> {
        let branches = branches.iter().map(|branch| self.expand(branch, 0, budget)).collect::<Result<Vec<_>>>()?;
        for (index, written) in branches.iter().enumerate() {
            for other in branches[..index].iter().chain(&branches[index + 1..]).flatten() {
                for written in written {
                    if !self.excludes(written, other, budget)? {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }

    /// Whether it is certain that no value which is written for one alternative fits another.
    fn excludes(&self, written: &Keywords, other: &Keywords, budget: &Budget) -> Result<bool> {
        budget.spend(1 + values(written).map_or(0, Vec::len) * values(other).map_or(0, Vec::len) / BYTES_A_STEP)?;
        if differ_in_type_or_value(written, other) {
            return Ok(true);
        }
        if written["type"] != "object" {
            return Ok(false);
        }
        let is_closed =
            written.get("additionalProperties") == Some(&json!(false)) && !written.contains_key("patternProperties");
        if is_closed && required(other).any(|name| property(written, name).is_none()) {
            return Ok(true);
        }
        // A property that is surely there may be a tag.
        for name in required(written).chain(required(other)) {
            let (Some(own), Some(others)) = (property(written, name), property(other, name)) else { continue };
            let own = self.expand(own, 0, budget)?;
            let others = self.expand(others, 0, budget)?;
            if own.iter().all(|own| others.iter().all(|other| differ_in_type_or_value(own, other))) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn required(object: &Keywords) -> impl Iterator<Item = &str> {
    object.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

fn property<'a>(object: &'a Keywords, name: &str) -> Option<&'a Value> {
    object.get("properties")?.get(name)
}

fn values(keywords: &Keywords) -> Option<&Vec<Value>> {
    keywords.get("enum")?.as_array()
}

fn differ_in_type_or_value(first: &Keywords, second: &Keywords) -> bool {
    if common_type(first, second).is_none() {
        return true;
    }
    let (Some(first), Some(second)) = (values(first), values(second)) else { return false };
    let is_same = |a: &Value, b: &Value| a == b || a.is_number() && a.as_f64() == b.as_f64();
    !first.iter().any(|a| second.iter().any(|b| is_same(a, b)))
}

fn common_type<'a>(first: &'a Keywords, second: &'a Keywords) -> Option<&'a str> {
    match (first["type"].as_str()?, second["type"].as_str()?) {
        ("integer", "number") | ("number", "integer") => Some("integer"),
        (first, second) => (first == second).then_some(first),
    }
}

fn has_type(value: &Value, kind: &str) -> bool {
    match value {
        Value::Null => kind == "null",
        Value::Bool(_) => kind == "boolean",
        Value::Number(number) => {
            kind == "number" || kind == "integer" && number.as_f64().is_some_and(|n| n.fract() == 0.0)
        }
        Value::String(_) => kind == "string",
        Value::Array(_) => kind == "array",
        Value::Object(_) => kind == "object",
    }
}

/// A schema for each type that the keywords allow.
fn by_type(keywords: &Keywords) -> Vec<Keywords> {
    let kinds = match keywords.get("type") {
        Some(Value::String(kind)) => vec![kind.as_str()],
        Some(Value::Array(kinds)) => kinds.iter().filter_map(Value::as_str).collect(),
        _ => vec!["string", "number", "boolean", "null", "array", "object"],
    };
    let mut alternatives = Vec::new();
    for kind in kinds {
        let mut alternative = keywords.clone();
        alternative.insert("type".into(), kind.into());
        if let Some(Value::Array(values)) = alternative.get_mut("enum") {
            values.retain(|value| has_type(value, kind));
        }
        if values(&alternative).is_none_or(|values| !values.is_empty()) {
            alternatives.push(alternative);
        }
    }
    alternatives
}

/// The alternative whose values fit both of two, unless there are none.
fn both(first: &Keywords, second: &Keywords) -> Result<Option<Keywords>> {
    if differ_in_type_or_value(first, second) {
        return Ok(None);
    }
    let clash =
        |keyword: &str| invalid(format!("`{keyword}` is given twice for one value, which cannot be enforced here"));
    // `additionalProperties` is about the properties that its own schema does not list.
    for (closed, other) in [(first, second), (second, first)] {
        let mut names = other.get("properties").and_then(Value::as_object).into_iter().flat_map(Keywords::keys);
        if closed.contains_key("additionalProperties") && names.any(|name| property(closed, name).is_none()) {
            return Err(clash("properties"));
        }
    }
    let mut merged = first.clone();
    for (keyword, value) in second {
        match (keyword.as_str(), merged.entry(keyword).or_insert_with(|| value.clone()), value) {
            (_, own, other) if own == other => {}
            ("type", own, _) => *own = common_type(first, second).into(),
            ("enum", Value::Array(own), Value::Array(other)) => own.retain(|value| other.contains(value)),
            ("required", Value::Array(own), Value::Array(other)) => own.extend(other.iter().cloned()),
            ("properties", Value::Object(own), Value::Object(other)) => {
                for (name, schema) in other {
                    if own.entry(name).or_insert_with(|| schema.clone()) != schema {
                        return Err(clash(name));
                    }
                }
            }
            _ => return Err(clash(keyword)),
        }
    }
    Ok(Some(merged))
}
