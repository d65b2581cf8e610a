//! Looking a setting up under either format's names.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde_json::Value as Json;

use super::Parsed;
use crate::gguf::{Metadata, Value};

/// A setting's key in GGUF (after the architecture's prefix), and its spellings in `config.json`.
pub(super) type Names = (&'static str, &'static [&'static str]);

/// The largest number that [`Value::count`] takes.
const LARGEST_COUNT: i64 = 1 << 24;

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

    /// The whole of `config.json`, for settings that have more structure than a path of keys reaches.
    pub(super) fn json(&self) -> Option<&'a Json> {
        if let Source::Json(json) = self.source { Some(json) } else { None }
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
            Value::Integer(number) if *number > LARGEST_COUNT => {
                format!("{name} cannot be {number}, which is over the limit of {LARGEST_COUNT} for any size")
            }
            other => format!("{name} cannot be {other}"),
        };
        value.map(|value| convert(&value).ok_or_else(|| wrong(&value))).transpose()
    }

    pub(super) fn required<T>(
        &self,
        names: Names,
        default: Option<T>,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Parsed<T> {
        self.optional(names, convert)?.or(default).ok_or_else(|| format!("it has no {}", self.find(names).0))
    }

    /// A number of things that is 0 where it is absent.
    pub(super) fn count(&self, names: Names) -> Parsed<usize> {
        self.required(names, Some(0), Value::count)
    }

    pub(super) fn size(&self, names: Names, default: Option<usize>) -> Parsed<usize> {
        self.required(names, default, Value::size)
    }

    /// A size of which only some are supported.
    pub(super) fn size_within(&self, names: Names, supported: RangeInclusive<usize>) -> Parsed<usize> {
        let size = self.size(names, None)?;
        if !supported.contains(&size) {
            let name = self.find(names).0;
            return Err(format!(
                "{name} is {size}, and only {} to {} is supported",
                supported.start(),
                supported.end()
            ));
        }
        Ok(size)
    }

    pub(super) fn is_list(&self, names: Names) -> bool {
        matches!(self.find(names), (_, Some(Value::Array(_))))
    }

    /// The entries of a list. A single value counts as a list of one.
    pub(super) fn list<T>(&self, names: Names, convert: impl Fn(&Value) -> Option<T>) -> Parsed<Option<Vec<T>>> {
        let (name, Some(Value::Array(entries))) = self.find(names) else {
            return Ok(self.optional(names, convert)?.map(|single| vec![single]));
        };
        let entry = |entry| convert(entry).ok_or_else(|| format!("{name} cannot have the entry {entry}"));
        entries.iter().map(entry).collect::<Parsed<_>>().map(Some)
    }

    /// A [`list`](Self::list) with at least one entry.
    pub(super) fn required_list<T>(&self, names: Names, convert: impl Fn(&Value) -> Option<T>) -> Parsed<Vec<T>> {
        let entries = self.list(names, convert)?.filter(|entries| !entries.is_empty());
        entries.ok_or_else(|| format!("it has no {}", self.find(names).0))
    }

    /// A size that GGUF may also give as a list, with an entry for each layer and 0 where a layer has no such part.
    pub(super) fn size_in_every_layer(&self, names: Names, default: Option<usize>) -> Parsed<usize> {
        let (name, Some(Value::Array(entries))) = self.find(names) else { return self.size(names, default) };
        let mut sizes = BTreeSet::new();
        for entry in &entries {
            sizes.insert(entry.count().ok_or_else(|| format!("{name} cannot be {entry} in a layer"))?);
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
