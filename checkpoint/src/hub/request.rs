//! What a caller asks for by a hub name, and whether it has been answered before.

use std::path::{Path, PathBuf};

use super::choose::{self, Choice, Model, Wanted};
use super::environment::{Caches, Environment};
use super::verify::Receipt;
use super::{HubOptions, Need};
use crate::folder::Folder;
use crate::{Progress, Result};

pub(super) struct Request<'a> {
    /// As it was typed, with any `:QUANT`.
    name: &'a str,
    /// `owner/repo`.
    pub(super) repo: &'a str,
    pub(super) wanted: Wanted<'a>,
    pub(super) need: Need,
    pub(super) token: Option<&'a str>,
    pub(super) caches: Caches,
    pub(super) progress: &'a Progress,
    /// Whether it is for a file beside a model, which may have been downloaded at an earlier commit.
    pub(super) is_for_sidecar: bool,
    /// Whether a failure that may pass is waited out.
    pub(super) retries: bool,
}

impl<'a> Request<'a> {
    pub(super) fn new(
        name: &'a str,
        need: Need,
        options: &'a HubOptions,
        environment: &Environment,
        progress: &'a Progress,
    ) -> Result<Self, String> {
        let repo = name.split_once(':').map_or(name, |(repo, _)| repo);
        if !is_repo(repo) {
            return Err("no such file or folder".into());
        }
        // `latest` is what Ollama and older versions of llama.cpp call the default.
        let quant = name[repo.len()..].strip_prefix(':').filter(|quant| !["", "latest"].contains(quant));
        let wanted = match options.file.as_deref() {
            None | Some("") => quant.map_or(Wanted::Any, Wanted::Quant),
            Some(file) => {
                if let Some(quant) = quant {
                    progress.notice(&format!("{file} is named, so :{quant} is not used"));
                }
                Wanted::File(file)
            }
        };
        Ok(Self {
            name,
            repo,
            wanted,
            need,
            token: options.token.as_deref(),
            caches: environment.caches()?,
            progress,
            is_for_sidecar: false,
            retries: true,
        })
    }

    /// Chooses among a repository's files, and says which if that was left open.
    pub(super) fn choose(&self, names: &[String]) -> Result<Choice, String> {
        let choice = choose::choose(names, self.wanted)?;
        self.announce(&choice, names);
        Ok(choice)
    }

    pub(super) fn announce(&self, choice: &Choice, names: &[String]) {
        if self.wanted != Wanted::Any {
            return;
        }
        let chosen = match choice {
            Choice::Gguf(shards) => &shards[0],
            Choice::Safetensors if names.iter().any(|name| choose::is_model(name)) => "the safetensors",
            Choice::Safetensors => return,
        };
        self.progress.notice(&format!("using {chosen} of {0}; name another GGUF file as {0}:QUANT", self.repo));
    }

    /// The model's path, if it has passed its checks before and is unchanged.
    pub(super) fn receipted(&self) -> Result<Option<PathBuf>> {
        for cache in self.caches.readable() {
            for need in [self.need, Need::Everything] {
                if let Some(path) = Receipt::still_valid(&Receipt::path_for(self.name, self.file(), need, cache)?)
                    && (self.need == Need::Text || !lacks_configured_weights(&path))
                {
                    return Ok(Some(path));
                }
            }
        }
        Ok(None)
    }

    /// Without a receipt the hub is only asked again, so a read-only cache folder is no reason to stop.
    pub(super) fn write_receipt(&self, model: &Model) {
        if let Ok(receipt) = Receipt::path_for(self.name, self.file(), self.need, self.caches.for_download(self.repo)) {
            _ = Receipt::write(&receipt, &model.path, &model.files);
        }
    }

    /// Where the receipt of the model's prediction head is. No file's name has a NUL, so it is no model's.
    pub(super) fn head_receipt(&self) -> Result<PathBuf> {
        let file = format!("{}\0head", self.file().unwrap_or_default());
        Receipt::path_for(self.name, Some(&file), Need::Everything, self.caches.for_download(self.repo))
    }

    fn file(&self) -> Option<&str> {
        match self.wanted {
            Wanted::File(file) => Some(file),
            Wanted::Any | Wanted::Quant(_) => None,
        }
    }
}

/// Whether a folder's configuration names weights that are not in it. Earlier versions did not read that key, so their
/// receipts may vouch for other weights.
fn lacks_configured_weights(model: &Path) -> bool {
    let configured = Folder(model.into()).configured_weights().unwrap_or_default();
    configured.is_some_and(|name| !model.join(name).exists())
}

/// Tells `owner/repo` from a mistyped path.
fn is_repo(name: &str) -> bool {
    let is_plain = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_file = name.ends_with(".gguf") || name.ends_with(".safetensors");
    !is_file && name.split_once('/').is_some_and(|(owner, repo)| is_plain(owner) && is_plain(repo))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_path_is_not_sent_to_the_hub() {
        assert!(is_repo("owner/model-3.1_b"));
        for path in ["model.gguf", "models/model.gguf", "./model", "/models", "a/b/c", "~/model", "C"] {
            assert!(!is_repo(path), "{path}");
        }
    }
}
