//! Bringing one file into the hub's cache. hf-hub's own download cannot resume, checks nothing, and for a moment
//! unlinks a file that another process may be opening.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::Url;

use super::client::Client;
use super::verify::Expected;
use crate::{Error, Progress, files};

/// How many responses in a row may break off without bringing anything new.
const MOST_FRUITLESS: usize = 3;
const WAIT_AFTER_FRUITLESS: Duration = Duration::from_secs(1);

pub(super) struct Download<'a> {
    pub(super) client: &'a Client,
    /// The file's address on the hub, which redirects to a newly signed one each time.
    pub(super) url: Url,
    /// The repository's folder in the cache.
    pub(super) folder: &'a Path,
    pub(super) commit: &'a str,
    pub(super) is_sidecar: bool,
    pub(super) file: Expected<'a>,
    pub(super) progress: &'a Progress,
}

enum Failure {
    /// The request failed, after whatever retries could help.
    Request(String),
    /// The body broke off.
    Cut(String),
    Disk(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}

impl Download<'_> {
    /// Returns its path in the snapshot of its commit, which links to a blob that is named by its hash.
    pub(super) fn into_cache(self) -> Result<PathBuf, String> {
        let blob = self.folder.join("blobs").join(self.file.hash);
        let path = self.folder.join("snapshots").join(self.commit).join(self.file.name);
        let unwritable =
            |path: &Path, error| format!("{}; name a writable cache in HF_HUB_CACHE", Error::io(path)(error));
        let is_at = |path| self.file.is_at(path, self.progress).map_err(|error| error.to_string());

        // A cache that cannot be written may still hold the file, so the lock is required only for a download.
        let lock = files::lock(&blob);
        // Where there are no links, as is usual on Windows, the snapshot may hold the only copy.
        if path.is_symlink() || !is_at(&path)? {
            if !is_at(&blob)? {
                if let Err(error) = lock {
                    return Err(unwritable(&blob, error));
                }
                self.download(&blob)?;
            }
            self.link(&blob, &path).map_err(|error| unwritable(&path, error))?;
        }
        let branch = self.folder.join("refs").join("main");
        // llama.cpp looks only in the branch's snapshot, so a sidecar must not take the branch away from its model.
        if !std::fs::read_to_string(&branch).is_ok_and(|commit| commit == self.commit || self.is_sidecar) {
            files::write_whole(&branch, self.commit.as_bytes()).map_err(|error| unwritable(&branch, error))?;
        }
        Ok(path)
    }

    fn link(&self, blob: &Path, path: &Path) -> io::Result<()> {
        if path.canonicalize().ok() == Some(blob.canonicalize()?) {
            return Ok(());
        }
        let folder = path.parent().unwrap_or(path);
        std::fs::create_dir_all(folder)?;
        #[cfg(unix)]
        let make = |link: &Path| {
            let depth = 1 + Path::new(self.file.name).components().count();
            std::os::unix::fs::symlink(format!("{}blobs/{}", "../".repeat(depth), self.file.hash), link)
        };
        #[cfg(not(unix))]
        let make = |link: &Path| std::fs::hard_link(blob, link);
        match tempfile::Builder::new().make_in(folder, make) {
            Ok(link) => link.persist(path)?,
            // exFAT, which most external disks have, knows no links.
            Err(_) => std::fs::rename(blob, path)?,
        }
        self.file.remember(path);
        Ok(())
    }

    /// A blob takes its name only once it has passed its check. Until then it grows in a file that is kept for next time.
    fn download(&self, blob: &Path) -> Result<(), String> {
        let name = self.file.name;
        let partial = blob.with_extension("partial");
        let disk =
            |error| format!("{}; what has arrived is kept, so make room and try again", Error::io(&partial)(error));
        // What an earlier run left may be damaged, so a mismatch earns one fresh start.
        for _ in 0..2 {
            self.complete(&partial).map_err(|failure| match failure {
                Failure::Request(problem) | Failure::Cut(problem) => format!("{problem}; run again to resume {name}"),
                Failure::Disk(error) => disk(error),
            })?;
            if self.file.matches(&partial, self.progress).map_err(|error| error.to_string())? {
                return std::fs::rename(&partial, blob).map_err(disk);
            }
            std::fs::remove_file(&partial).map_err(disk)?;
        }
        Err(format!("{name} does not match the hub's size and hash, twice; check the connection, and any proxy"))
    }

    /// Asks for the rest of the file until it has its full length.
    fn complete(&self, partial: &Path) -> Result<(), Failure> {
        let mut file = File::options().create(true).write(true).truncate(false).open(partial)?;
        let mut len = file.metadata()?.len();
        let mut fruitless = 0;
        while len < self.file.size {
            let problem = match self.receive(&mut file, len) {
                Ok(()) => "the hub sends less than it lists".into(),
                Err(Failure::Cut(problem)) => problem,
                Err(failure) => return Err(failure),
            };
            let new_len = file.metadata()?.len();
            if new_len > len {
                len = new_len;
                fruitless = 0;
                continue;
            }
            fruitless += 1;
            if fruitless == MOST_FRUITLESS {
                return Err(Failure::Cut(problem));
            }
            self.client.wait(&problem, WAIT_AFTER_FRUITLESS);
        }
        Ok(file.sync_all()?)
    }

    /// Asks for what follows the first `len` bytes. A server that ignores the range sends those again.
    fn receive(&self, file: &mut File, len: u64) -> Result<(), Failure> {
        let size = self.file.size;
        let mut body = self.client.get(&self.url, (len > 0).then_some(len..size)).map_err(Failure::Request)?;
        let mut position = body.start(len).map_err(Failure::Request)?;
        file.seek(SeekFrom::Start(position))?;
        let task = format!("downloading {}", self.file.name);
        // A body that is too long is not read to its end. It then fails the check.
        while position <= size
            && let Some(chunk) = body.chunk().map_err(Failure::Cut)?
        {
            file.write_all(chunk.as_ref())?;
            position += chunk.as_ref().len() as u64;
            self.progress.report(&task, position.min(size), size);
        }
        Ok(())
    }
}
