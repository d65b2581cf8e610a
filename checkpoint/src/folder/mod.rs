//! A folder in the layout of Hugging Face transformers, read by the rules of its version 5.27.

mod safetensors;
mod templates;
mod tokens;
mod weight_files;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde_json::Value;

pub(crate) use self::safetensors::header_end;
pub(crate) use self::tokens::DeclaredTokens;
pub(crate) use self::weight_files::{INDEX, SINGLE_FILE, is_index, is_weights};
use crate::{Error, Result, config, files};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
/// The two files of a byte-level tokenizer that was saved without a `tokenizer.json`.
pub(crate) const VOCABULARY: &str = "vocab.json";
pub(crate) const MERGES: &str = "merges.txt";

/// The version of transformers whose files are taken, where a folder has files for several.
const TRANSFORMERS_VERSION: [u32; 3] = [5, 27, 1];

pub(crate) struct Folder(pub(crate) PathBuf);

impl Folder {
    pub(crate) fn text(&self, name: &str) -> Result<Option<String>> {
        match files::read_text(&self.0.join(name)) {
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(None),
            text => text.map(Some),
        }
    }

    /// A JSON file as it is written.
    pub(crate) fn exact_json<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.text(name)?.map(|text| files::parse_json(&text, &self.0.join(name))).transpose()
    }

    /// An object of settings, with its keys in lower case.
    pub(crate) fn json(&self, name: &str) -> Result<Option<Value>> {
        Ok(self.exact_json(name)?.map(|json| config::fields(&json).into()))
    }

    /// The model's configuration, if the folder has one.
    pub(crate) fn config(&self) -> Result<Option<Value>> {
        let Some(config) = self.json(CONFIG)? else { return Ok(None) };
        match newest_listed(&config["configuration_files"], "config") {
            Some(name) => self.json(name)?.ok_or_else(|| self.lacks(name)).map(Some),
            None => Ok(Some(config)),
        }
    }

    pub(crate) fn required_config(&self) -> Result<Value> {
        self.config()?.ok_or_else(|| self.lacks(CONFIG))
    }

    pub(crate) fn lacks(&self, name: &str) -> Error {
        Error::invalid(&self.0, format!("the folder has no {name}; name a whole safetensors model, or a GGUF file"))
    }

    fn has(&self, name: &str) -> bool {
        self.0.join(name).is_file()
    }

    /// The names of its entries, sorted. A folder that may be entered but not listed has none.
    fn names(&self) -> Vec<String> {
        let entries = self.0.read_dir().into_iter().flatten().flatten();
        let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// The folder in which a file lies.
    pub(crate) fn of(file: &Path) -> Self {
        Self(file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")).into())
    }
}

/// Whether a repository's file is a small one that is read besides the configuration, the index and the weights. `has`
/// tells which others there are.
pub(crate) fn is_side_file(name: &str, has: impl Fn(&str) -> bool) -> bool {
    match name {
        GENERATION_CONFIG | TOKENIZER => true,
        VOCABULARY | MERGES => !has(TOKENIZER),
        _ => {
            let is_versioned = ["config", "tokenizer"].iter().any(|stem| version_in(name, stem).is_some());
            is_versioned || tokens::FILES.contains(&name) || templates::FILES.contains(&name)
        }
    }
}

/// The version in a name such as `tokenizer.4.0.0.json`.
fn version_in(name: &str, stem: &str) -> Option<Vec<u32>> {
    let version = name.strip_prefix(stem)?.strip_prefix('.')?.strip_suffix(".json")?;
    version.split('.').map(|number| number.parse().ok()).collect()
}

/// Of a list of files `STEM.VERSION.json`, the one that takes the place of `STEM.json`: the newest that is not for a
/// later transformers. See its `get_configuration_file` and `get_fast_tokenizer_file`.
fn newest_listed<'a>(list: &'a Value, stem: &str) -> Option<&'a str> {
    let names = list.as_array()?.iter().filter_map(Value::as_str);
    let is_due = |name: &&str| version_in(name, stem).is_some_and(|version| version[..] <= TRANSFORMERS_VERSION[..]);
    names.filter(is_due).max_by_key(|name| version_in(name, stem))
}
