//! Looking a setting up under either format's names.

use std::collections::BTreeSet;

use serde_json::Value as Json;

use super::Parsed;
use crate::gguf::{Metadata, Value};

/// A setting's key in GGUF (after the architecture's prefix), and its spellings in `config.json`.
pub(super) type Names = (&'static str, &'static [&'static str]);

/// Above any real width, context or count of experts.
const LARGEST_SIZE: u64 = 1 << 24;

/// The file that settings are looked up in.
#[derive(Clone, Copy)]
enum Source<'a> {
    /// Each key starts with the architecture's name.
    Gguf {
        metadata: &'a Metadata,
        architecture: &'a str,
    },
    Json(&'a Json),
}

/// A model's settings.
pub(super) struct Settings<'a> {
    source: Source<'a>,
    /// Keys that are taken as absent.
    hidden: &'a [&'a str],
}

fn value_of(json: &Json) -> Value {
    match json {
        Json::Bool(value) => Value::Bool(*value),
        Json::String(value) => Value::String(value.clone()),
        Json::Array(values) => Value::Array(values.iter().map(value_of).collect()),
        Json::Number(number) => match number.as_f64().unwrap_or(f64::NAN) {
            whole if whole.fract() == 0.0 && whole.abs() < 1e15 => Value::Integer(whole as i64),
            real => Value::Float(real),
        },
        Json::Null | Json::Object(_) => Value::String(json.to_string()),
    }
}

impl<'a> Settings<'a> {
    pub(super) fn of_gguf(metadata: &'a Metadata, architecture: &'a str) -> Self {
        Self { source: Source::Gguf { metadata, architecture }, hidden: &[] }
    }

    pub(super) fn of_json(json: &'a Json) -> Self {
        Self { source: Source::Json(json), hidden: &[] }
    }

    /// The file's settings, with these taken as absent: keys of GGUF, or keys at the top of `config.json`.
    pub(super) fn without(&self, keys: &'a [&'a str]) -> Self {
        Self { source: self.source, hidden: keys }
    }

    pub(super) fn is_gguf(&self) -> bool {
        matches!(self.source, Source::Gguf { .. })
    }

    /// A setting, and the name under which it was found or is missing.
    fn find(&self, (key, spellings): Names) -> (String, Option<Value>) {
        match self.source {
            Source::Gguf { metadata, architecture } => {
                let name = format!("{architecture}.{key}");
                let value = if self.hidden.contains(&key) { None } else { metadata.0.get(&name).cloned() };
                (name, value)
            }
            Source::Json(json) => {
                for spelling in spellings {
                    if let Some(value) = self.follow(json, spelling) {
                        return (format!("{spelling} in config.json"), Some(value_of(value)));
                    }
                }
                (format!("{} in config.json", spellings.first().unwrap_or(&"")), None)
            }
        }
    }

    /// The value at a path of keys with dots between them, unless it is null.
    fn follow(&self, json: &'a Json, path: &str) -> Option<&'a Json> {
        let top_key = path.split('.').next()?;
        if self.hidden.contains(&top_key) {
            return None;
        }
        path.split('.').try_fold(json, |json, key| json.get(key)).filter(|value| !value.is_null())
    }

    pub(super) fn optional<T>(&self, names: Names, convert: impl Fn(&Value) -> Option<T>) -> Parsed<Option<T>> {
        let (name, value) = self.find(names);
        let wrong = |value: &Value| match value {
            Value::String(text) => format!("{name} cannot be the text {text:?}"),
            other => format!("{name} cannot be {other}"),
        };
        value.map(|value| convert(&value).ok_or_else(|| wrong(&value))).transpose()
    }

    fn required<T>(&self, names: Names, default: Option<T>, convert: impl Fn(&Value) -> Option<T>) -> Parsed<T> {
        self.optional(names, convert)?.or(default).ok_or_else(|| format!("it has no {}", self.find(names).0))
    }

    /// A number of things that is 0 where it is absent.
    pub(super) fn count(&self, names: Names) -> Parsed<usize> {
        self.required(names, Some(0), |value| value.integer().filter(|&n| n <= LARGEST_SIZE).map(|n| n as usize))
    }

    pub(super) fn size(&self, names: Names, default: Option<usize>) -> Parsed<usize> {
        self.required(names, default, |value| {
            value.integer().filter(|n| (1..=LARGEST_SIZE).contains(n)).map(|n| n as usize)
        })
    }

    /// A size that GGUF may also give as a list, with an entry for each layer and 0 where a layer has no such part.
    pub(super) fn size_in_every_layer(&self, names: Names, default: Option<usize>) -> Parsed<usize> {
        let (name, Some(Value::Array(entries))) = self.find(names) else { return self.size(names, default) };
        let mut sizes = BTreeSet::new();
        for entry in &entries {
            let size = entry.integer().filter(|&size| size <= LARGEST_SIZE);
            sizes.insert(size.ok_or_else(|| format!("{name} cannot be {entry} in a layer"))? as usize);
        }
        sizes.remove(&0);
        match Vec::from_iter(sizes)[..] {
            [size] => Ok(size),
            [] => Err(format!("{name} is 0 in every layer")),
            [one, other, ..] => {
                Err(format!("{name} is {one} in one layer and {other} in another, which is not supported"))
            }
        }
    }

    pub(super) fn factor(&self, names: Names, default: Option<f64>) -> Parsed<f64> {
        self.required(names, default, |value| value.float().filter(|factor| factor.is_finite() && *factor > 0.0))
    }

    /// A factor that is absent where it is zero.
    pub(super) fn optional_factor(&self, names: Names) -> Parsed<Option<f64>> {
        let factor =
            self.optional(names, |value| value.float().filter(|factor| factor.is_finite() && *factor >= 0.0))?;
        Ok(factor.filter(|&factor| factor > 0.0))
    }

    pub(super) fn flag(&self, names: Names) -> Parsed<Option<bool>> {
        self.optional(names, Value::boolean)
    }

    /// Fails if the file has this setting, whatever its value.
    pub(super) fn refuse(&self, names: Names) -> Parsed<()> {
        self.choice(names, &[]).map(drop)
    }

    /// A setting's value as it is written, which must be one of those `supported`.
    pub(super) fn choice(&self, names: Names, supported: &[&'static str]) -> Parsed<Option<&'static str>> {
        let (name, value) = self.find(names);
        value.map(|value| one_of(&name, &value, supported)).transpose()
    }

    /// [`choice`](Self::choice) for each value of a list.
    pub(super) fn choices(&self, names: Names, supported: &[&'static str]) -> Parsed<Option<Vec<&'static str>>> {
        match self.find(names) {
            (_, None) => Ok(None),
            (name, Some(Value::Array(values))) => {
                values.iter().map(|value| one_of(&name, value, supported)).collect::<Parsed<_>>().map(Some)
            }
            (name, Some(value)) => Err(format!("{name} cannot be {value}")),
        }
    }
}

fn one_of(name: &str, value: &Value, supported: &[&'static str]) -> Parsed<&'static str> {
    let text = value.to_string();
    supported.iter().copied().find(|&known| known.eq_ignore_ascii_case(text.trim())).ok_or_else(|| match supported {
        [] => format!("{name} is `{text}`, which is not supported"),
        _ => format!("{name} is `{text}`, which is not supported, only {}", supported.join(", ")),
    })
}
