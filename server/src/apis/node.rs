//! Reading JSON that is nested in a request, so that an error can name the place.

use std::fmt::Display;

use serde_json::Value;

use crate::fields::Fields;
use crate::refusal::{Refusal, Result};

/// A value within a request. One that is absent reads as `null`.
pub(super) struct Node<'a> {
    pub(super) value: &'a Value,
    /// Where it is, such as `messages[2].content[0]`.
    path: String,
}

impl<'a> Node<'a> {
    /// One of the request's own fields.
    pub(super) fn of(fields: &'a Fields, name: &str) -> Self {
        Self { value: fields.raw(name).unwrap_or(&Value::Null), path: name.to_owned() }
    }

    pub(super) fn field(&self, name: &str) -> Self {
        Self { value: &self.value[name], path: format!("{}.{name}", self.path) }
    }

    pub(super) fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    pub(super) fn refusal(&self, problem: impl Display) -> Refusal {
        Refusal::field(&self.path, problem)
    }

    /// The refusal of a value that is absent, or is not what it must be.
    pub(super) fn mismatch(&self, expected: &str) -> Refusal {
        if self.is_absent() { self.refusal("it is required") } else { self.refusal(format!("it must be {expected}")) }
    }

    pub(super) fn text(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.mismatch("a string"))
    }

    pub(super) fn optional_text(&self) -> Result<Option<&'a str>> {
        if self.is_absent() { Ok(None) } else { self.text().map(Some) }
    }

    pub(super) fn object(&self) -> Result<&'a Value> {
        if self.value.is_object() { Ok(self.value) } else { Err(self.mismatch("an object")) }
    }

    pub(super) fn optional_object(&self) -> Result<Option<&'a Value>> {
        if self.is_absent() { Ok(None) } else { self.object().map(Some) }
    }

    /// A flag that is false by default.
    pub(super) fn is_set(&self) -> Result<bool> {
        if self.is_absent() { Ok(false) } else { self.value.as_bool().ok_or_else(|| self.mismatch("true or false")) }
    }

    /// The `type` of an object.
    pub(super) fn kind(&self) -> Result<&'a str> {
        self.object()?;
        self.field("type").text()
    }

    /// The items of a list, which is empty by default.
    pub(super) fn items(&self) -> Result<Vec<Self>> {
        let item = |(index, value)| Self { value, path: format!("{}[{index}]", self.path) };
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => Ok(items.iter().enumerate().map(item).collect()),
            _ => Err(self.mismatch("a list")),
        }
    }

    /// The text of a string, or of a list of parts. Parts are joined as the chat route joins them.
    pub(super) fn joined_text(&self, text_of_part: impl Fn(&Self) -> Result<String>) -> Result<String> {
        match self.value {
            Value::String(text) => Ok(text.clone()),
            Value::Null | Value::Array(_) => {
                let texts: Vec<String> = self.items()?.iter().map(text_of_part).collect::<Result<_>>()?;
                Ok(texts.join("\n"))
            }
            _ => Err(self.mismatch("a string or a list")),
        }
    }
}
