//! The options that a row was asked to run with. What was left open may be settled differently in each run, as the size of
//! an automatic cache is, so these are what tells whether two rows have the same settings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Options that a row has under other keys, or that do not bear on its speed. One is a secret.
const LEFT_OUT: [&str; 21] = [
    "baseline",
    "delay",
    "fail_over",
    "file",
    "hf_file",
    "hf_token",
    "model",
    "n_depth",
    "n_gen",
    "n_prompt",
    "n_prompt_gen",
    "offline",
    "output",
    "output_err",
    "recalibrate",
    "repetitions",
    "stats",
    "strict",
    "synthetic",
    "timeline",
    "trace",
];

/// Values as they were typed, by the option's long name with `_` for `-`. A flag is `on`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Asked(BTreeMap<String, String>);

impl Asked {
    /// The values of an option that comes several times are joined by commas.
    pub(crate) fn new<'a>(options: impl Iterator<Item = (&'a str, String)>) -> Self {
        let mut asked = BTreeMap::<String, String>::new();
        for (name, value) in options {
            let name = name.replace('-', "_");
            if !LEFT_OUT.contains(&name.as_str()) {
                asked.entry(name).and_modify(|earlier| *earlier += &format!(",{value}")).or_insert(value);
            }
        }
        Self(asked)
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// An option's value, if it is a number and not a word such as `auto`.
    pub(super) fn count(&self, name: &str) -> Option<usize> {
        self.get(name)?.parse().ok()
    }

    pub(super) fn set(&mut self, name: &str, value: impl Into<String>) {
        self.0.insert(name.into(), value.into());
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}
