//! A request's JSON object, read field by field so that an error can name the field.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use hotseat_checkpoint::{Error, media};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::refusal::{Refusal, Result};

/// The fields whose lists hold token ids.
const LISTS_OF_IDS: [&str; 4] = ["prompt", "tokens", "input_prefix", "input_suffix"];

pub(crate) struct Fields(Map<String, Value>);

/// Turns `40.0` and `1e3` into integers, here and in lists. Many clients have only one type of number.
fn make_whole(value: &mut Value) {
    if let Value::Array(items) = value {
        for item in items {
            make_whole(item);
        }
    } else if value.is_f64()
        && let Some(number) = value.as_f64()
        && number.fract() == 0.0
        && let Some(whole) = serde_json::Number::from_i128(number as i128)
    {
        *value = whole.into();
    }
}

impl Fields {
    pub(crate) fn parse(body: &[u8]) -> Result<Self> {
        let malformed =
            |error| Refusal::new(StatusCode::BAD_REQUEST, format!("the body is not a valid JSON object: {error}"));
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut fields: Map<String, Value> = serde_json::from_slice(body).map_err(malformed)?;
        // Numbers within messages and tools stay as they are, since a template prints them.
        for (name, value) in &mut fields {
            if value.is_number() || LISTS_OF_IDS.contains(&name.as_str()) {
                make_whole(value);
            }
        }
        Ok(Self(fields))
    }

    /// Refuses an image, or anything else that is not text, wherever it is.
    pub(crate) fn refuse_media(&self) -> Result<()> {
        media::refuse_in_request(&self.0).map_err(|error| match error {
            Error::NotText { field, problem, .. } => Refusal::field(&field, problem),
            other => Refusal::failure(other),
        })
    }

    /// A field that is `null` counts as absent.
    pub(crate) fn raw(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub(crate) fn raw_mut(&mut self, name: &str) -> Option<&mut Value> {
        self.0.get_mut(name)
    }

    pub(crate) fn insert(&mut self, name: &str, value: Value) {
        self.0.insert(name.to_owned(), value);
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.raw(name).map(|value| T::deserialize(value).map_err(|error| Refusal::field(name, error))).transpose()
    }

    pub(crate) fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| Refusal::field(name, "it is required"))
    }

    /// The value under the first of a field's names that is present, which must lie in the range.
    pub(crate) fn within<T: DeserializeOwned + PartialOrd + Display>(
        &self,
        names: &[&str],
        range: RangeInclusive<T>,
    ) -> Result<Option<T>> {
        let Some(name) = names.iter().find(|name| self.raw(name).is_some()) else { return Ok(None) };
        let value = self.require(name)?;
        if !range.contains(&value) {
            return Err(Refusal::field(name, format!("it must be from {} to {}", range.start(), range.end())));
        }
        Ok(Some(value))
    }
}
