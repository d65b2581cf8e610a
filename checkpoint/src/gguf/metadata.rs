//! A GGUF file's keys and values.

use std::collections::HashMap;
use std::fmt;

/// A value, with the widths of numbers forgotten: converters do not agree on them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Integer(i64),
    Float(f64),
    Bool(bool),
    String(String),
    Array(Vec<Value>),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Integer(value) => value.fmt(f),
            Self::Float(value) => value.fmt(f),
            Self::Bool(value) => value.fmt(f),
            Self::String(value) => value.fmt(f),
            Self::Array(values) => write!(f, "a list of {}", values.len()),
        }
    }
}

impl Value {
    pub(crate) fn integer(&self) -> Option<u64> {
        if let Self::Integer(value) = self { u64::try_from(*value).ok() } else { None }
    }

    /// A number of things in a model.
    pub(crate) fn count(&self) -> Option<usize> {
        /// Above any real width, context or count of experts.
        const LARGEST: u64 = 1 << 24;
        self.integer().filter(|&count| count <= LARGEST).map(|count| count as usize)
    }

    /// A [`count`](Self::count) that is not zero.
    pub(crate) fn size(&self) -> Option<usize> {
        self.count().filter(|&count| count > 0)
    }

    pub(crate) fn float(&self) -> Option<f64> {
        match *self {
            Self::Float(value) => Some(value),
            Self::Integer(value) => Some(value as f64),
            _ => None,
        }
    }

    pub(crate) fn string(&self) -> Option<&str> {
        if let Self::String(value) = self { Some(value) } else { None }
    }

    pub(crate) fn boolean(&self) -> Option<bool> {
        if let Self::Bool(value) = self { Some(*value) } else { None }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata(pub(crate) HashMap<String, Value>);

impl Metadata {
    pub(crate) fn integer(&self, key: &str) -> Option<u64> {
        self.0.get(key)?.integer()
    }

    pub(crate) fn string(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.string()
    }

    pub(crate) fn boolean(&self, key: &str) -> Option<bool> {
        self.0.get(key)?.boolean()
    }

    pub(crate) fn array(&self, key: &str) -> Option<&[Value]> {
        if let Value::Array(values) = self.0.get(key)? { Some(values) } else { None }
    }

    pub(crate) fn strings(&self, key: &str) -> Option<Vec<&str>> {
        self.array(key)?.iter().map(Value::string).collect()
    }
}
