//! Refusing references that never end, or that multiply.

use serde_json::Value;

use super::keywords::parts_of;
use super::{Schema, subschemas, target_of};
use crate::Result;
use crate::constraint::invalid;

/// The most parts of a schema once references are replaced by their targets.
const LARGEST_EXPANSION: usize = 100_000;

impl Schema {
    /// Refuses a schema whose every value would have to contain another like it. llguidance would let a reply run on.
    pub(super) fn refuse_endless(&self) -> Result<()> {
        let mut can_end = vec![false; self.targets.len()];
        while !can_end[0] {
            let mut has_changed = false;
            // A target mostly refers to those that were found after it.
            for (index, target) in self.targets.iter().enumerate().rev() {
                if !can_end[index] && has_finite_value(target, &can_end) {
                    can_end[index] = true;
                    has_changed = true;
                }
            }
            if !has_changed {
                return Err(invalid("no value fits the schema, since a `$ref` that it requires leads back to itself"));
            }
        }
        Ok(())
    }

    /// Where a value has to fit two parts at once, llguidance copies the targets of their references, without a limit.
    pub(super) fn refuse_large_expansion(&self) -> Result<()> {
        if self.expanded_size(self.root(), &mut vec![None; self.targets.len()]) > LARGEST_EXPANSION {
            let limit = format!("with each `$ref` written out it may have {LARGEST_EXPANSION} parts at most");
            return Err(invalid(format!("the schema is too large: {limit}")));
        }
        Ok(())
    }

    /// `sizes` has those of the targets that have been reached. One that is reached within itself counts as nothing.
    fn expanded_size(&self, schema: &Value, sizes: &mut [Option<usize>]) -> usize {
        let mut size = parts_of(schema);
        if let Some(index) = target_of(schema) {
            if sizes[index].is_none() {
                sizes[index] = Some(0);
                sizes[index] = Some(self.expanded_size(&self.targets[index], sizes));
            }
            size = size.saturating_add(sizes[index].unwrap_or(0));
        }
        subschemas(schema).into_iter().fold(size, |size, part| size.saturating_add(self.expanded_size(part, sizes)))
    }
}

/// Whether a value can end, given the targets that are known to have one that can. Only references are in question.
fn has_finite_value(schema: &Value, can_end: &[bool]) -> bool {
    let is_finite = |part: &Value| has_finite_value(part, can_end);
    let any_branch =
        |keyword: &str| schema[keyword].as_array().is_none_or(|list| list.is_empty() || list.iter().any(is_finite));
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let has_finite_contents = match schema["type"].as_str() {
        Some("object") => required.all(|name| is_finite(&schema["properties"][name])),
        Some("array") => schema["minItems"].as_u64().unwrap_or(0) == 0 || is_finite(&schema["items"]),
        _ => true,
    };
    has_finite_contents
        && target_of(schema).is_none_or(|index| can_end[index])
        && schema["allOf"].as_array().is_none_or(|list| list.iter().all(is_finite))
        && any_branch("anyOf")
        && any_branch("oneOf")
}
