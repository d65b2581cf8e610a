//! From a model's name to its files, through the standard Hugging Face cache.
//!
//! A name is answered from the first of these that can: the disk, if it is a path; a receipt, which records that the
//! model's files passed their checks and lets later runs skip both the network and another pass over the weights; the
//! hub; and the cache, if the hub is forbidden or fails.

mod cache;
mod choose;
mod client;
mod download;
mod environment;
mod head;
mod outline;
mod refusal;
mod remote;
mod request;
mod retry;
mod verify;

use std::fmt;
use std::path::{Path, PathBuf};

pub(crate) use cache::repo_of_snapshot;
use environment::Environment;
pub use head::{HeadOptions, published_head};
pub(crate) use outline::outline;
use remote::Remote;
use request::Request;
pub(crate) use verify::{Stamp, hex};

use crate::{Error, Progress, Result};

/// How much of a model is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Need {
    /// Its configuration, tokenizer and chat template.
    Text,
    /// Its weights too.
    Everything,
}

/// How a hub name is looked up. The default leaves everything to the name and the environment.
///
/// ```no_run
/// use hotseat_checkpoint::{HubOptions, Need, Progress, locate_with};
///
/// let mut options = HubOptions::default();
/// options.file = Some("model-IQ4_XS.gguf".into());
/// let path = locate_with("owner/repo", Need::Everything, &options, &Progress::default())?;
/// # Ok::<(), hotseat_checkpoint::Error>(())
/// ```
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct HubOptions {
    /// The path of a GGUF file in the repository, or of any of its shards. It takes the place of `:QUANT`.
    pub file: Option<String>,
    /// An access token, in place of `HF_TOKEN` and the saved one.
    pub token: Option<String>,
    /// Use only the cache, as `HF_HUB_OFFLINE` does.
    pub offline: bool,
}

impl fmt::Debug for HubOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("HubOptions")
            .field("file", &self.file)
            .field("token", &self.token.as_ref().map(|_| "(hidden)"))
            .field("offline", &self.offline)
            .finish()
    }
}

/// The path that [`Checkpoint::open`](crate::Checkpoint::open) takes, for a path or a hub name `owner/repo[:QUANT]`.
pub fn locate(name: &str, need: Need, progress: &Progress) -> Result<PathBuf> {
    locate_with(name, need, &HubOptions::default(), progress)
}

/// [`locate`], with a choice of file, a token, or no network.
pub fn locate_with(name: &str, need: Need, options: &HubOptions, progress: &Progress) -> Result<PathBuf> {
    let download = |request: &Request, mut remote: Remote| {
        let choice = request.choose(&remote.names())?;
        let model = choice.gather(need, &remote.names(), |file| remote.fetch(file))?;
        request.write_receipt(&model);
        Ok(model.path)
    };
    find(name, need, options, progress, Ok, download)
}

/// Gives the model's path to `here` if it is on this machine, and otherwise its repository to `on_hub`.
fn find<T: Send>(
    name: &str,
    need: Need,
    options: &HubOptions,
    progress: &Progress,
    here: impl FnOnce(PathBuf) -> Result<T> + Send,
    on_hub: impl FnOnce(&Request, Remote) -> Result<T, String> + Send,
) -> Result<T> {
    let unavailable = |problem| Error::Unavailable { name: name.into(), problem };
    if Path::new(name).exists() {
        if let Some(file) = &options.file {
            progress.notice(&format!("{name} is on this machine, so the hub file {file} is not used"));
        }
        return here(name.into());
    }
    let environment = Environment::of_process();
    let request = Request::new(name, need, options, &environment, progress).map_err(unavailable)?;
    if let Some(path) = request.receipted()? {
        return here(path);
    }
    if options.offline || environment.is_offline() {
        let switch = if options.offline { "--offline" } else { "HF_HUB_OFFLINE" };
        let forbidden = |problem| unavailable(format!("{problem}; run again without {switch} to download it"));
        return here(cache::find(&request).map_err(forbidden)?);
    }
    on_own_thread(|| match Remote::list(&request, &environment) {
        Ok(remote) => on_hub(&request, remote).map_err(unavailable),
        Err(problem) => {
            let Ok(path) = cache::find(&request) else { return Err(unavailable(problem)) };
            progress.notice(&format!("using the cached copy of {name}, since {problem}"));
            here(path)
        }
    })
}

/// Requests block on a tokio runtime, which panics on a thread that the caller's own runtime is driving.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Whether a file's name stays within its folder.
pub(crate) fn is_within(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, std::path::Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_do_not_print_their_token() {
        let options = HubOptions { token: Some("hf_secret".into()), ..HubOptions::default() };
        assert_eq!(format!("{options:?}"), r#"HubOptions { file: None, token: Some("(hidden)"), offline: false }"#);
    }
}
