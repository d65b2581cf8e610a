//! Bringing one file into the hub's cache. hf-hub's own download cannot resume, checks nothing, and for a moment
//! unlinks a file that another process may be opening.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::StreamExt;
use hf_hub::{HFClient, HFError};

use super::explain;
use super::verify::matches_hash;
use crate::{Error, Progress};

/// In a row, that bring nothing.
const MOST_FAILURES: usize = 3;

/// How long the hub may be silent.
pub(super) fn patience() -> Duration {
    Duration::from_secs(
        std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|seconds| seconds.parse().ok()).unwrap_or(60),
    )
}

pub(super) struct Download<'a> {
    pub(super) repo: (&'a str, &'a str),
    pub(super) commit: &'a str,
    pub(super) name: &'a str,
    pub(super) size: u64,
    pub(super) hash: &'a str,
    pub(super) progress: &'a Progress,
}

enum Failure {
    Network(String),
    Disk(std::io::Error),
}

impl Download<'_> {
    /// Returns its path in the snapshot of its commit, which links to a blob that is named by its hash.
    pub(super) fn into_cache(self) -> Result<PathBuf, String> {
        let root = hf_hub::resolve_cache_dir().join(format!("models--{}--{}", self.repo.0, self.repo.1));
        let (blob, path) =
            (root.join("blobs").join(self.hash), root.join("snapshots").join(self.commit).join(self.name));
        self.ensure(&blob)?;
        let branch = root.join("refs").join("main");
        let record = || match std::fs::read_to_string(&branch) {
            Ok(commit) if commit == self.commit => Ok(()),
            _ => crate::files::write_whole(&branch, self.commit.as_bytes()),
        };
        self.link(&blob, &path).and_then(|()| record()).map_err(|error| Error::io(&path)(error).to_string())?;
        Ok(path)
    }

    fn link(&self, blob: &Path, path: &Path) -> std::io::Result<()> {
        if path.canonicalize().ok() == Some(blob.canonicalize()?) {
            return Ok(());
        }
        let folder = path.parent().unwrap_or(path);
        std::fs::create_dir_all(folder)?;
        #[cfg(unix)]
        let make = |link: &Path| {
            let target = format!("{}blobs/{}", "../".repeat(1 + Path::new(self.name).components().count()), self.hash);
            std::os::unix::fs::symlink(target, link)
        };
        #[cfg(not(unix))]
        let make = |link: &Path| std::fs::hard_link(blob, link);
        Ok(tempfile::Builder::new().make_in(folder, make)?.persist(path)?)
    }

    /// A blob takes its name only once it has passed its check. Until then it grows in a file that is kept for next time.
    fn ensure(&self, blob: &Path) -> Result<(), String> {
        let is_right = |path: &Path| {
            Ok::<_, String>(
                path.exists()
                    && matches_hash(path, self.size, self.hash, self.task("verifying"))
                        .map_err(|error| error.to_string())?,
            )
        };
        let partial = blob.with_extension("partial");
        let disk =
            |error| format!("{}; what has arrived is kept, so make room and try again", Error::io(&partial)(error));
        // A cache that cannot be written may still hold it.
        let lock = crate::files::lock(blob);
        if is_right(blob)? {
            return Ok(());
        }
        let _lock = lock.map_err(disk)?;
        for _ in 0..2 {
            let mut file = File::options().create(true).append(true).open(&partial).map_err(disk)?;
            self.complete(&mut file).map_err(|failure| match failure {
                Failure::Network(problem) => format!("{problem}; run again to resume {}", self.name),
                Failure::Disk(error) => disk(error),
            })?;
            if is_right(&partial)? {
                return file.sync_all().and_then(|()| std::fs::rename(&partial, blob)).map_err(disk);
            }
            std::fs::remove_file(&partial).map_err(disk)?;
        }
        Err(format!("{} does not match the hub's size and hash, twice; check the connection, and any proxy", self.name))
    }

    fn task(&self, doing: &str) -> impl Fn(u64) {
        let task = format!("{doing} {}", self.name);
        move |done| self.progress.report(&task, done, self.size)
    }

    fn complete(&self, file: &mut File) -> Result<(), Failure> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Failure::Disk)?;
        let (mut len, mut failures) = (file.metadata().map_err(Failure::Disk)?.len(), 0);
        while len < self.size {
            let before = len;
            let outcome = runtime.block_on(self.append(file, &mut len));
            failures = if len > before { 0 } else { failures + 1 };
            match outcome {
                Err(Failure::Disk(_)) => return outcome,
                _ if failures == MOST_FAILURES => {
                    return outcome.and(Err(Failure::Network("the hub sends nothing".into())));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Asks for the rest. A server that sends too much, having ignored the range, then fails the check.
    async fn append(&self, file: &mut File, len: &mut u64) -> Result<(), Failure> {
        let patience = patience();
        let (failed, stalled) = (
            |error: HFError| Failure::Network(explain(&error)),
            |_| Failure::Network("the hub has stopped answering".into()),
        );
        let (repo, report) =
            (HFClient::new().map_err(failed)?.model(self.repo.0, self.repo.1), self.task("downloading"));
        let request = repo
            .download_file_stream()
            .filename(self.name)
            .revision(self.commit)
            .maybe_range((*len > 0).then_some(*len..self.size));
        let (_, mut stream) = tokio::time::timeout(patience, request.send()).await.map_err(stalled)?.map_err(failed)?;
        while let Some(bytes) = tokio::time::timeout(patience, stream.next()).await.map_err(stalled)? {
            let bytes = bytes.map_err(failed)?;
            file.write_all(&bytes).map_err(Failure::Disk)?;
            *len += bytes.len() as u64;
            report(self.size.min(*len));
            if *len > self.size {
                break;
            }
        }
        Ok(())
    }
}
