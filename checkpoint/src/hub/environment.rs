//! What the environment says about the hub: its address, the user's token, and where the cache is.
//!
//! The variables are those of huggingface_hub's `constants.py` and `utils/_auth.py`, and of llama.cpp's
//! `common/hf-cache.cpp`, so that all three programs share one cache. hf-hub looks for the home folder only in `HOME`,
//! which Windows does not set.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::Url;

use super::cache::repo_folder;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_PATIENCE: Duration = Duration::from_secs(60);

/// Windows programs ignore the `HOME` that a Unix-like shell sets there.
const HOME_VARIABLES: [&str; 2] = if cfg!(windows) { ["USERPROFILE", "HOME"] } else { ["HOME", "USERPROFILE"] };

/// The variables that are set and not empty.
pub(super) struct Environment(HashMap<OsString, OsString>);

/// The hub caches that the user has.
pub(super) struct Caches {
    /// `LLAMA_CACHE`.
    llama_cpp: Option<PathBuf>,
    standard: PathBuf,
    /// Where hf-hub puts it, and so where the first release did. It is not `standard` if `HOME` is unset.
    released: PathBuf,
}

impl Caches {
    /// Every folder that may hold a model, the preferred one first.
    pub(super) fn readable(&self) -> Vec<&Path> {
        let mut folders: Vec<&Path> = self.llama_cpp.as_deref().into_iter().collect();
        folders.extend([self.standard.as_path(), self.released.as_path()]);
        folders.dedup();
        folders
    }

    /// A repository stays in the cache that has it, so that nothing is downloaded twice.
    pub(super) fn for_download(&self, repo: &str) -> &Path {
        let has_repo = |cache: &Path| repo_folder(cache, repo).exists();
        match &self.llama_cpp {
            Some(cache) if has_repo(cache) || !has_repo(&self.standard) => cache,
            _ => &self.standard,
        }
    }
}

impl Environment {
    pub(super) fn of_process() -> Self {
        // Windows ignores the case of a variable's name.
        let normal = |name: OsString| if cfg!(windows) { name.to_ascii_uppercase() } else { name };
        let set = std::env::vars_os().filter(|(_, value)| !value.is_empty());
        Self(set.map(|(name, value)| (normal(name), value)).collect())
    }

    fn get(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.to_str().map(str::trim)
    }

    fn is_true(&self, name: &str) -> bool {
        self.text(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
    }

    fn home(&self) -> Option<PathBuf> {
        HOME_VARIABLES.iter().find_map(|name| self.get(name)).map(PathBuf::from).or_else(dirs::home_dir)
    }

    /// A leading `~` is the home folder: no shell expands it in a service's or a container's settings.
    fn path(&self, name: &str) -> Option<PathBuf> {
        let path = Path::new(self.get(name)?);
        match path.strip_prefix("~") {
            Ok(rest) => Some(self.home()?.join(rest)),
            Err(_) => Some(path.into()),
        }
    }

    fn hf_home(&self) -> Option<PathBuf> {
        let user_cache = || self.path("XDG_CACHE_HOME").or_else(|| Some(self.home()?.join(".cache")));
        self.path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
    }

    pub(super) fn caches(&self) -> Result<Caches, String> {
        let standard = self
            .path("HF_HUB_CACHE")
            .or_else(|| self.path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(self.hf_home()?.join("hub")))
            .ok_or("this user has no home folder; name a folder for models in HF_HOME")?;
        Ok(Caches { llama_cpp: self.path("LLAMA_CACHE"), standard, released: hf_hub::resolve_cache_dir() })
    }

    pub(super) fn is_offline(&self) -> bool {
        self.is_true("HF_HUB_OFFLINE")
    }

    /// How long the hub may be silent.
    pub(super) fn patience(&self) -> Result<Duration, String> {
        let Some(text) = self.text("HF_HUB_DOWNLOAD_TIMEOUT") else { return Ok(DEFAULT_PATIENCE) };
        let seconds = text.parse().ok().filter(|&seconds: &f64| seconds > 0.0);
        seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .ok_or_else(|| format!("HF_HUB_DOWNLOAD_TIMEOUT is {text}; set it to a number of seconds above 0"))
    }

    pub(super) fn endpoint(&self) -> Result<Url, String> {
        let variable = if self.get("MODEL_ENDPOINT").is_some() { "MODEL_ENDPOINT" } else { "HF_ENDPOINT" };
        let url = Url::parse(self.text(variable).unwrap_or(DEFAULT_ENDPOINT)).ok();
        url.filter(|url| ["http", "https"].contains(&url.scheme()))
            .ok_or_else(|| format!("{variable} is not a web address; it must look like {DEFAULT_ENDPOINT}"))
    }

    /// The token in a variable, or else the one that `hf auth login` saved.
    pub(super) fn token(&self) -> Option<String> {
        if self.is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            return None;
        }
        if let Some(token) = self.text("HF_TOKEN").or(self.text("HUGGING_FACE_HUB_TOKEN")) {
            return Some(token.into());
        }
        // That variable names another provider's hub, for which the saved token was never meant.
        if self.get("MODEL_ENDPOINT").is_some() {
            return None;
        }
        let files = [self.path("HF_TOKEN_PATH"), self.hf_home().map(|home| home.join("token"))];
        files.iter().flatten().find_map(|file| crate::files::read_text(file).ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, &str)]) -> Environment {
        Environment(variables.iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    #[test]
    fn each_cache_variable_beats_the_ones_before_it() {
        let mut variables = Vec::new();
        for (name, value, cache) in [
            ("USERPROFILE", "/me", "/me/.cache/huggingface/hub"),
            ("XDG_CACHE_HOME", "/xdg", "/xdg/huggingface/hub"),
            ("HF_HOME", "~/hf", "/me/hf/hub"),
            ("HUGGINGFACE_HUB_CACHE", "/old", "/old"),
            ("HF_HUB_CACHE", "/new", "/new"),
            ("LLAMA_CACHE", "/llama", "/llama"),
        ] {
            variables.push((name, value));
            assert_eq!(with(&variables).caches().unwrap().for_download("o/r"), Path::new(cache));
        }
    }

    #[test]
    fn a_saved_token_is_found_without_home_and_kept_from_other_providers() {
        let profile = tempfile::tempdir().unwrap();
        crate::files::write_whole(&profile.path().join(".cache/huggingface/token"), b"hf_saved").unwrap();
        let token = |name, value| with(&[("USERPROFILE", profile.path().to_str().unwrap()), (name, value)]).token();
        assert_eq!(token("HF_ENDPOINT", "https://mirror.example").as_deref(), Some("hf_saved"));
        assert_eq!(token("HF_TOKEN", "hf_set").as_deref(), Some("hf_set"));
        assert_eq!(token("MODEL_ENDPOINT", "https://other.example"), None);
        assert_eq!(token("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), None);
    }

    #[test]
    fn a_bad_value_is_refused_by_its_variable() {
        assert!(with(&[("HF_ENDPOINT", "mirror.example:80")]).endpoint().unwrap_err().contains("HF_ENDPOINT"));
        assert!(with(&[("HF_HUB_DOWNLOAD_TIMEOUT", "soon")]).patience().unwrap_err().contains("seconds"));
    }
}
