//! Finding a model in the Hugging Face cache, without the hub. A repository's folder looks like this:
//!
//! ```text
//! models--OWNER--REPO/
//!     blobs/HASH               a file's contents
//!     refs/main                the commit that the branch was last seen at
//!     snapshots/COMMIT/NAME    a link to the blob; where links cannot be made, a copy of it or the blob itself
//! ```

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use super::choose::{Choice, choose};
use super::head::choose_head;
use super::request::Request;
use super::verify::{Expected, is_hash};
use crate::{Error, Progress};

pub(super) fn repo_folder(cache: &Path, repo: &str) -> PathBuf {
    cache.join(format!("models--{}", repo.replace('/', "--")))
}

/// The name of the repository, for a folder in the hub's cache.
pub(crate) fn repo_of_snapshot(folder: &Path) -> Option<String> {
    let repo = folder.parent()?.parent()?.file_name()?.to_str()?.strip_prefix("models--")?;
    Some(repo.replacen("--", "/", 1))
}

/// The path of a model that is whole in the cache, chosen by the same rules as on the hub.
///
/// Every snapshot counts: a quant that was downloaded before the repository's last commit is only in an older one.
pub(super) fn find(request: &Request) -> Result<PathBuf, String> {
    let snapshots = snapshots_of(request);
    let names = names_in(&snapshots);
    if names.is_empty() {
        return Err("it is not in the cache".into());
    }
    let choice = choose(&names, request.wanted).map_err(in_cache)?;
    let path = gather(&choice, &snapshots, request)?;
    request.announce(&choice, &names);
    Ok(path)
}

/// The same for the prediction head beside that model, if the cache has one.
pub(super) fn find_head(request: &Request) -> Result<Option<PathBuf>, String> {
    let snapshots = snapshots_of(request);
    let choice = choose_head(&names_in(&snapshots), request.wanted);
    choice.map(|choice| gather(&choice, &snapshots, request)).transpose()
}

fn snapshots_of(request: &Request) -> Vec<Snapshot> {
    let mut snapshots = Vec::new();
    for cache in request.caches.readable() {
        snapshots.extend(Snapshot::all_in(&repo_folder(cache, request.repo)));
    }
    snapshots
}

fn names_in(snapshots: &[Snapshot]) -> Vec<String> {
    let mut names: Vec<String> = snapshots.iter().flat_map(|snapshot| snapshot.names.clone()).collect();
    names.sort();
    names.dedup();
    names
}

/// From the first snapshot that has it whole.
fn gather(choice: &Choice, snapshots: &[Snapshot], request: &Request) -> Result<PathBuf, String> {
    let mut problems = Vec::new();
    for snapshot in snapshots {
        match choice.gather(request.need, &snapshot.names, |name| snapshot.checked(name, request.progress)) {
            Ok(model) => return Ok(model.path),
            Err(problem) => problems.push(problem),
        }
    }
    problems.dedup();
    Err(in_cache(problems.join(", and in another revision ")))
}

fn in_cache(problem: String) -> String {
    format!("in the cache, {problem}")
}

/// The cached files of one commit.
struct Snapshot {
    folder: PathBuf,
    blobs: PathBuf,
    names: Vec<String>,
}

impl Snapshot {
    /// That of the main branch first, and then the newest.
    fn all_in(repo: &Path) -> Vec<Self> {
        let main = std::fs::read_to_string(repo.join("refs").join("main")).unwrap_or_default();
        let mut folders = entries(&repo.join("snapshots"));
        folders.sort_by_cached_key(|folder| {
            let is_main = folder.file_name().is_some_and(|commit| commit == main.trim());
            Reverse((is_main, folder.metadata().and_then(|metadata| metadata.modified()).ok()))
        });
        let open = |folder: PathBuf| Self { names: files_under(&folder), blobs: repo.join("blobs"), folder };
        folders.into_iter().map(open).collect()
    }

    /// A file's path, once it has matched the name of its blob.
    fn checked(&self, name: &str, progress: &Progress) -> Result<PathBuf, String> {
        let path = self.folder.join(name);
        let size = path.metadata().map_err(|error| Error::io(&path)(error).to_string())?.len();
        let hashes = self.possible_hashes(&path, size);
        if hashes.is_empty() {
            progress.notice(&format!("the cache has no hash for {name}, so it is used unchecked"));
            return Ok(path);
        }
        for hash in &hashes {
            let expected = Expected { name, size, hash };
            if expected.is_at(&path, progress).map_err(|error| error.to_string())? {
                return Ok(path);
            }
        }
        Err(format!("{name} does not match its hash"))
    }

    /// A link names its blob. A copy may be of any blob of its size.
    fn possible_hashes(&self, file: &Path, size: u64) -> Vec<String> {
        let has_size = |blob: &PathBuf| blob.metadata().is_ok_and(|metadata| metadata.len() == size);
        let blobs = match std::fs::read_link(file) {
            Ok(blob) => vec![blob],
            Err(_) => entries(&self.blobs).into_iter().filter(has_size).collect(),
        };
        let names = blobs.iter().filter_map(|blob| blob.file_name()?.to_str());
        names.filter(|name| is_hash(name)).map(str::to_owned).collect()
    }
}

/// What is in a folder; nothing, if there is no such folder.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = folder.read_dir() else { return Vec::new() };
    entries.flatten().map(|entry| entry.path()).collect()
}

/// The files at any depth, named as the hub names them. A link whose blob was deleted is no file.
fn files_under(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for path in entries(folder) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if path.is_file() {
            files.push(name.into_owned());
        } else if !path.is_symlink() {
            files.extend(files_under(&path).iter().map(|inner| format!("{name}/{inner}")));
        }
    }
    files
}
