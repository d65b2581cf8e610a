//! The tags around each argument, in the families that write no JSON.

use crate::reply::input::{Ahead, Known};

pub(super) struct Tags {
    pub(super) key_start: &'static str,
    key_end: &'static str,
    /// Present if a value has an opening tag of its own.
    value_start: Option<&'static str>,
    pub(super) value_end: &'static str,
    /// Whether a value stands on lines of its own, so that the line break at each end is no part of it.
    pub(super) has_values_on_own_lines: bool,
}

/// After `<function=rain>`, Qwen3.5 writes `<parameter=days>`, `3` and `</parameter>`, on a line each.
pub(super) static QWEN: Tags = Tags {
    key_start: "<parameter=",
    key_end: ">",
    value_start: None,
    value_end: "</parameter>",
    has_values_on_own_lines: true,
};

/// After `rain`, GLM writes `<arg_key>days</arg_key><arg_value>3</arg_value>`.
pub(super) static GLM: Tags = Tags {
    key_start: "<arg_key>",
    key_end: "</arg_key>",
    value_start: Some("<arg_value>"),
    value_end: "</arg_value>",
    has_values_on_own_lines: false,
};

impl Tags {
    /// Passes a key with its tags, up to the start of its value.
    ///
    /// GLM sometimes leaves out an opening tag: the key's (vllm-project/vllm#47190), or the value's (#49248 there).
    pub(super) fn key(&self, ahead: &mut Ahead) -> Known<Option<String>> {
        let has_start = ahead.skip(self.key_start)?;
        if !has_start && self.value_start.is_none() {
            return Ok(None);
        }
        let is_in_key = |character: char| !"<>\n".contains(character) && (has_start || !character.is_whitespace());
        let key = ahead.take_while(is_in_key)?.trim().trim_matches('"');
        if key.is_empty() || !ahead.skip(self.key_end)? {
            return Ok(None);
        }
        if let Some(value_start) = self.value_start {
            ahead.skip_after_space(&[value_start])?;
        }
        Ok(Some(key.to_owned()))
    }
}
