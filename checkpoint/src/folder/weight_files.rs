//! Which of a folder's files hold the weights.
//!
//! For a folder, the order is that of `_get_resolved_checkpoint_files` in transformers' `modeling_utils.py`: the file
//! that `transformers_weights` names in the configuration, then `model.safetensors`, then the index of shards.

use std::collections::BTreeSet;

use super::{CONFIG, Folder};
use crate::hub::is_within;
use crate::tensor::map_weights;
use crate::{Error, Result, Weights};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";
const ADAPTER: &str = "adapter_model.safetensors";

pub(crate) fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors")
}

/// The index of a variant, such as `fp16`, is `model.safetensors.index.fp16.json`.
pub(crate) fn is_index(name: &str) -> bool {
    name.contains(".safetensors.index.") && name.ends_with(".json")
}

/// What the shards of one model have in common. Their names are `STEM-00001-of-00003.safetensors` and so on.
#[derive(PartialEq)]
struct Series<'a> {
    stem: &'a str,
    count: usize,
}

impl<'a> Series<'a> {
    fn of(shard: &'a str) -> Option<Self> {
        let (numbered, count) = shard.strip_suffix(".safetensors")?.rsplit_once("-of-")?;
        let (stem, number) = numbered.rsplit_once('-')?;
        number.parse::<usize>().ok()?;
        Some(Self { stem, count: count.parse().ok()? })
    }
}

impl Folder {
    /// The names of the files that hold the folder's own weights. Of two that have a tensor, the later counts.
    pub(crate) fn weight_files(&self) -> Result<Vec<String>> {
        self.weight_files_among(|name| self.has(name))
    }

    /// The same for a folder whose weights may not be here yet. `has` tells which files it will have.
    pub(crate) fn weight_files_among(&self, has: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        match self.configured_weights()? {
            Some(index) if is_index(&index) => self.shards_in(&index),
            Some(file) => Ok(vec![file]),
            None if has(SINGLE_FILE) => Ok(self.single_file_and_additions(has)),
            None if has(INDEX) => self.shards_in(INDEX),
            None => Ok(vec![SINGLE_FILE.into()]),
        }
    }

    /// The file or the index that the configuration names.
    pub(crate) fn configured_weights(&self) -> Result<Option<String>> {
        let config = self.config()?.unwrap_or_default();
        let value = &config["transformers_weights"];
        if value.is_null() {
            return Ok(None);
        }
        let name = value.as_str().unwrap_or_default().trim_start_matches("./");
        if !is_within(name) || !(is_weights(name) || is_index(name)) {
            let problem = format!(
                "transformers_weights is {value}, which is no safetensors file or index inside the folder; correct or \
                 remove it"
            );
            return Err(Error::invalid(&self.0.join(CONFIG), problem));
        }
        Ok(Some(name.into()))
    }

    /// An index beside `model.safetensors` is usually stale. One that lists that very file, and only files that are
    /// there, adds to it: a prediction head is often saved so.
    fn single_file_and_additions(&self, has: impl Fn(&str) -> bool) -> Vec<String> {
        let mut files = self.shards_in(INDEX).unwrap_or_default();
        let is_current = files.iter().any(|name| name == SINGLE_FILE) && files.iter().all(|name| has(name));
        files.retain(|name| is_current && name != SINGLE_FILE);
        files.push(SINGLE_FILE.into());
        files
    }

    /// The files of the model that is meant by naming one file of the folder: weights, a shard or an index.
    pub(crate) fn weight_files_with(&self, named: &str) -> Result<Vec<String>> {
        if is_index(named) {
            return self.shards_in(named);
        }
        if named == ADAPTER {
            let problem = "this is an adapter, not a model; merge it into its base model, and name the result";
            return Err(Error::invalid(&self.0.join(named), problem));
        }
        let lists_it = |files: &Vec<String>| files.iter().any(|name| name == named);
        if let Some(own) = self.weight_files().ok().filter(lists_it) {
            return Ok(own);
        }
        // An index that cannot be read is not known to be this file's, and so is not in its way.
        let names = self.names();
        let mut indexed = names.iter().filter(|name| is_index(name)).filter_map(|index| self.shards_in(index).ok());
        if let Some(shards) = indexed.find(lists_it) {
            return Ok(shards);
        }
        let Some(series) = Series::of(named) else { return Ok(vec![named.into()]) };
        let shards: Vec<String> =
            names.iter().filter(|name| Series::of(name).as_ref() == Some(&series)).cloned().collect();
        if shards.len() < series.count {
            let problem = format!(
                "it is one of {} shards, and the folder has {}; download the others beside it",
                series.count,
                shards.len()
            );
            return Err(Error::invalid(&self.0.join(named), problem));
        }
        Ok(shards)
    }

    /// The files that an index lists, sorted.
    fn shards_in(&self, index: &str) -> Result<Vec<String>> {
        let invalid = |problem: String| Error::invalid(&self.0.join(index), problem);
        let json = self.json(index)?.ok_or_else(|| self.lacks(index))?;
        let listed = json["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        let shards: BTreeSet<&str> = listed.filter_map(|name| name.as_str()).collect();
        if let Some(name) = shards.iter().find(|name| !is_within(name)) {
            return Err(invalid(format!("it names {name}, which is outside the folder")));
        }
        if shards.is_empty() {
            return Err(invalid("it has no weight_map that lists files; download it again".into()));
        }
        Ok(shards.into_iter().map(str::to_owned).collect())
    }

    /// The tensors of some of its files.
    pub(crate) fn weights(&self, files: &[String]) -> Result<Weights> {
        if let Some(missing) = files.iter().find(|name| !self.0.join(name).exists()) {
            return Err(self.lacks_weights(missing, files));
        }
        let paths = files.iter().map(|name| self.0.join(name));
        self.weights_in(paths.map(|path| Ok((map_weights(&path)?, path))))
    }

    /// Says what the folder has in place of `missing`, which is one of the `wanted` files.
    fn lacks_weights(&self, missing: &str, wanted: &[String]) -> Error {
        let names = self.names();
        let is_model = |name: &&String| (is_weights(name) || name.ends_with(".gguf")) && *name != ADAPTER;
        let remedy = if wanted.iter().any(|name| names.contains(name)) {
            "download this shard beside the others".into()
        } else if let Some(other) = names.iter().find(is_model) {
            format!("to use other weights, such as its {other}, name their file")
        } else if names.iter().any(|name| name.starts_with("pytorch_model")) {
            "PyTorch's own files are not read, so save the model as safetensors".into()
        } else {
            return self.lacks(missing);
        };
        Error::invalid(&self.0, format!("the folder has no {missing}; {remedy}"))
    }
}
