//! From a model's name to its files, through the standard Hugging Face cache.
//!
//! Every file is checked against the hub's size and hash before its first use. A receipt then records what was checked,
//! so later runs need neither the network nor another pass over the weights.

mod download;
mod layout;
mod outline;
mod verify;

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use download::{Download, patience};
use hf_hub::repository::RepoTreeEntry;
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
pub(crate) use layout::repo_of_snapshot;
use layout::{hash_of, list_folder, snapshot_of};
pub(crate) use outline::outline;
use verify::{Receipt, matches_hash};
pub(crate) use verify::{Stamp, hex};

use crate::folder::{Folder, INDEX};
use crate::{Error, Progress, Result};

const TEXT_FILES: [&str; 5] =
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];

/// How much of a model is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Need {
    /// Its configuration, tokenizer and chat template.
    Text,
    /// Its weights too.
    Everything,
}

/// The path that [`Checkpoint::open`](crate::Checkpoint::open) takes, for a path or a hub name `owner/repo[:QUANT]`.
pub fn locate(name: &str, need: Need, progress: &Progress) -> Result<PathBuf> {
    let (mut fetch, receipt) = match find(name, need, progress)? {
        Found::Here(path) => return Ok(path),
        Found::OnHub(fetch, receipt) => (fetch, receipt),
    };
    let path = fetch.model(need).map_err(|problem| Error::Unavailable { name: name.into(), problem })?;
    // Without a receipt the files are only checked again, so a read-only cache folder is no reason to stop.
    _ = Receipt::write(&receipt, &path, &fetch.fetched);
    Ok(path)
}

enum Found<'a> {
    Here(PathBuf),
    /// With the path of the receipt that it lacks.
    OnHub(Box<Fetch<'a>>, PathBuf),
}

fn find<'a>(name: &'a str, need: Need, progress: &'a Progress) -> Result<Found<'a>> {
    let unavailable = |problem| Error::Unavailable { name: name.into(), problem };
    if Path::new(name).exists() {
        return Ok(Found::Here(name.into()));
    }
    let (repo, quant) = name.split_once(':').map_or((name, None), |(repo, quant)| (repo, Some(quant)));
    let Some((owner, model)) = split_repo(repo) else { return Err(unavailable("no such file or folder".into())) };
    let receipt = Receipt::path_for(name, need, &hf_hub::resolve_cache_dir())?;
    let of_all = Receipt::path_for(name, Need::Everything, &hf_hub::resolve_cache_dir())?;
    if let Some(path) = Receipt::still_valid(&receipt).or_else(|| Receipt::still_valid(&of_all)) {
        return Ok(Found::Here(path));
    }
    let offline =
        std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()));
    let repo = HFClientSync::new().map_err(|error| unavailable(explain(&error)))?.model(owner, model);
    let mut fetch = Fetch { repo: Arc::new(repo), quant, offline, progress, listing: Vec::new(), fetched: Vec::new() };
    fetch.listing = fetch.list().map_err(|error| unavailable(explain(&error)))?;
    Ok(Found::OnHub(Box::new(fetch), receipt))
}

/// Tells `owner/repo` from a mistyped path.
fn split_repo(name: &str) -> Option<(&str, &str)> {
    let plain = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_file = name.ends_with(".gguf") || name.ends_with(".safetensors");
    name.split_once('/').filter(|(owner, repo)| plain(owner) && plain(repo) && !is_file)
}

fn explain(error: &HFError) -> String {
    const ABSENT: &str = "it is no file here, and the hub has no such model or will not share it; check the spelling, or for \
                          a gated model accept its terms and set HF_TOKEN";
    match error {
        HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. } => ABSENT.into(),
        HFError::Http { context } if [401, 403, 404].contains(&context.status.as_u16()) => ABSENT.into(),
        HFError::LocalEntryNotFound { .. } => "it is not in the cache, and HF_HUB_OFFLINE forbids a download".into(),
        error => format!("cannot fetch it: {error}; if it is in the cache already, set HF_HUB_OFFLINE=1"),
    }
}

type Repo = HFRepositorySync<RepoTypeModel>;

struct Fetch<'a> {
    repo: Arc<Repo>,
    quant: Option<&'a str>,
    offline: bool,
    progress: &'a Progress,
    /// Each file's name and size.
    listing: Vec<(String, u64)>,
    fetched: Vec<PathBuf>,
}

impl Fetch<'_> {
    /// Makes a short request. hf-hub has no timeout, so it is left behind on its thread if the hub is silent.
    fn ask<T: Send + 'static>(
        &self,
        request: impl FnOnce(&Repo) -> Result<T, HFError> + Send + 'static,
    ) -> Result<T, HFError> {
        let ((sender, answer), repo) = (mpsc::channel(), Arc::clone(&self.repo));
        std::thread::Builder::new().spawn(move || _ = sender.send(request(&repo)))?;
        answer.recv_timeout(patience()).map_err(|_| std::io::Error::other("the hub does not answer"))?
    }

    fn size(&self, name: &str) -> Result<u64, String> {
        self.listing.iter().find(|(listed, _)| listed == name).map(|&(_, size)| size).ok_or(format!("it has no {name}"))
    }

    /// The files of the GGUF model that is meant, or none if the safetensors are.
    fn gguf_files(&self) -> Result<Vec<String>, String> {
        let names: Vec<String> = self.listing.iter().map(|(name, _)| name.clone()).collect();
        if self.quant.is_none()
            && self.size("config.json").is_ok()
            && names.iter().any(|name| name.ends_with(".safetensors"))
        {
            return Ok(Vec::new());
        }
        let mut files: Vec<String> =
            choose_gguf(&names, self.quant.unwrap_or("Q4_K_M"))?.into_iter().map(Into::into).collect();
        files.sort();
        Ok(files)
    }

    fn model(&mut self, need: Need) -> Result<PathBuf, String> {
        self.gguf_files()?.iter().try_for_each(|name| self.file(name))?;
        if let Some(first) = self.fetched.first() {
            return Ok(first.clone());
        }
        let present: Vec<&str> = TEXT_FILES.into_iter().chain([INDEX]).filter(|name| self.size(name).is_ok()).collect();
        present.into_iter().try_for_each(|name| self.file(name))?;
        let folder = Folder(self.fetched[0].with_file_name(""));
        if need == Need::Everything {
            folder.weight_files().map_err(|error| error.to_string())?.iter().try_for_each(|name| self.file(name))?;
        }
        Ok(folder.0)
    }

    fn list(&self) -> Result<Vec<(String, u64)>, HFError> {
        if self.offline {
            let mut files = Vec::new();
            list_folder(&self.repo.snapshot_download().local_files_only(true).send()?, "", &mut files)?;
            return Ok(files);
        }
        let files =
            self.ask(|repo| repo.list_tree().recursive(true).send())?.into_iter().filter_map(|entry| match entry {
                RepoTreeEntry::File { path, size, .. } if is_within(&path) => Some((path, size)),
                _ => None,
            });
        Ok(files.collect())
    }

    /// Checks a file, after downloading it if need be.
    fn file(&mut self, name: &str) -> Result<(), String> {
        let size = self.size(name)?;
        // The first file goes by the branch's name, and fixes the revision of the others.
        let commit = self.fetched.first().and_then(|path| snapshot_of(path)?.file_name()?.to_str().map(str::to_owned));
        let path = if self.offline { self.cached(name, size, commit) } else { self.download(name, size, commit) };
        path.map(|path| self.fetched.push(path))
    }

    fn download(&self, name: &str, size: u64, commit: Option<String>) -> Result<PathBuf, String> {
        let file = name.to_owned();
        let found =
            self.ask(move |repo| repo.get_file_metadata().filepath(file).maybe_revision(commit.as_deref()).send());
        let found = found.map_err(|error| explain(&error))?;
        let is_hash = |id: &str| [40, 64].contains(&id.len()) && id.bytes().all(|digit| digit.is_ascii_hexdigit());
        if !is_hash(&found.commit_hash) || !is_hash(&found.etag) {
            return Err(format!("the hub gives no hash for {name}; check HF_ENDPOINT"));
        }
        let repo = (self.repo.owner(), self.repo.name());
        Download { repo, commit: &found.commit_hash, name, size, hash: &found.etag, progress: self.progress }
            .into_cache()
    }

    fn cached(&self, name: &str, size: u64, commit: Option<String>) -> Result<PathBuf, String> {
        let path = self.repo.download_file().filename(name).maybe_revision(commit).local_files_only(true).send();
        let path = path.map_err(|error| explain(&error))?;
        let hash =
            hash_of(&path).ok_or(format!("the cache holds {name} without its hash; delete {}", path.display()))?;
        let report = |done| self.progress.report(&format!("verifying {name}"), done, size);
        match matches_hash(&path, size, &hash, report).map_err(|error| error.to_string())? {
            true => Ok(path),
            false => Err(format!("the cached {name} does not match its hash; run again without HF_HUB_OFFLINE")),
        }
    }
}

/// Whether a file's name stays within its folder.
pub(crate) fn is_within(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, std::path::Component::Normal(_)))
}

/// The one GGUF file whose name ends in `quant`, or its shards.
fn choose_gguf<'a>(names: &'a [String], quant: &str) -> Result<Vec<&'a str>, String> {
    fn model_of(name: &str) -> Option<&str> {
        let stem = name.strip_suffix(".gguf").filter(|_| !name.contains("mmproj"))?;
        Some(stem.rsplit_once("-of-").and_then(|(before, _)| before.rsplit_once('-')).map_or(stem, |(model, _)| model))
    }
    let mut models: Vec<&str> = names.iter().filter_map(|name| model_of(name)).collect();
    models.sort_unstable();
    models.dedup();
    let tagged = |model: &str| {
        model
            .to_lowercase()
            .strip_suffix(&quant.to_lowercase())
            .is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_', '/']))
    };
    match models.iter().filter(|model| tagged(model)).min_by_key(|model| model.len()) {
        Some(&model) => Ok(names.iter().map(String::as_str).filter(|name| model_of(name) == Some(model)).collect()),
        None if models.is_empty() => Err("it has neither GGUF files nor safetensors with a config.json".into()),
        None => Err(format!("it has no {quant} file; add `:` and the end of one of these: {}", models.join(", "))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_path_is_not_sent_to_the_hub() {
        assert_eq!(split_repo("owner/model-3.1_b"), Some(("owner", "model-3.1_b")));
        for path in ["model.gguf", "models/model.gguf", "./model", "/models", "a/b/c", "~/model"] {
            assert_eq!(split_repo(path), None, "{path}");
        }
    }

    #[test]
    fn a_quant_selects_one_file_or_its_shards() {
        let names = [
            "m-BF16.gguf",
            "m-F16.gguf",
            "mmproj-F16.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
        ];
        let owned = names.map(str::to_owned);
        assert_eq!(choose_gguf(&owned, "f16").unwrap(), [names[1]]);
        assert_eq!(choose_gguf(&owned, "Q8_0").unwrap(), names[3..]);
        assert!(choose_gguf(&owned, "Q4_0").unwrap_err().contains("m-BF16, m-F16"));
    }
}
