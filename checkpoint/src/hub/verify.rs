//! Checking a download, and remembering that it was checked.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::Need;
use crate::files::cache_folder;
use crate::{Error, Progress, Result};

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether this is a SHA-1 or a SHA-256 in hexadecimal, and so is also safe as a file's name.
pub(super) fn is_hash(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// What a file of a repository must be.
pub(super) struct Expected<'a> {
    /// Its path in the repository.
    pub(super) name: &'a str,
    pub(super) size: u64,
    pub(super) hash: &'a str,
}

impl Expected<'_> {
    /// Reads the whole file at `path` to compare it.
    pub(super) fn matches(&self, path: &Path, progress: &Progress) -> Result<bool> {
        let task = format!("verifying {}", self.name);
        matches_hash(path, self.size, self.hash, |done| progress.report(&task, done, self.size))
    }

    /// Whether `path` exists and matches. A file that has passed before, and is unchanged, is not read again.
    pub(super) fn is_at(&self, path: &Path, progress: &Progress) -> Result<bool> {
        let Ok(path) = path.canonicalize() else { return Ok(false) };
        if Receipt::still_valid(&self.receipt(&path)?).is_some() {
            return Ok(true);
        }
        let matches = self.matches(&path, progress)?;
        if matches {
            self.remember(&path);
        }
        Ok(matches)
    }

    /// Records that the file at `path` has passed. If that fails, the file is only read again next time.
    pub(super) fn remember(&self, path: &Path) {
        if let Ok(path) = path.canonicalize()
            && let Ok(receipt) = self.receipt(&path)
        {
            _ = Receipt::write(&receipt, &path, std::slice::from_ref(&path));
        }
    }

    fn receipt(&self, path: &Path) -> Result<PathBuf> {
        Receipt::path_named(&format!("{}\0{}", self.hash, path.display()))
    }
}

/// The hub names a large file by its SHA-256, and a small one by its Git object id.
fn matches_hash(path: &Path, size: u64, hash: &str, report: impl Fn(u64)) -> Result<bool> {
    fn digest(mut hasher: impl Digest, mut file: File, report: impl Fn(u64)) -> std::io::Result<String> {
        let mut buffer = vec![0; 1 << 20];
        let mut done = 0;
        loop {
            match file.read(&mut buffer)? {
                0 => return Ok(hex(&hasher.finalize())),
                read => {
                    hasher.update(&buffer[..read]);
                    done += read as u64;
                    report(done);
                }
            }
        }
    }
    let file = File::open(path).map_err(Error::io(path))?;
    if file.metadata().map_err(Error::io(path))?.len() != size {
        return Ok(false);
    }
    let found = match hash.len() {
        40 => digest(Sha1::new_with_prefix(format!("blob {size}\0")), file, report),
        _ => digest(Sha256::new(), file, report),
    };
    Ok(found.map_err(Error::io(path))?.eq_ignore_ascii_case(hash))
}

/// Enough of a file to notice that it has changed.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    path: PathBuf,
    size: u64,
    modified: SystemTime,
}

impl Stamp {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let stamp = |metadata: std::fs::Metadata| {
            Ok(Self { path: std::path::absolute(path)?, size: metadata.len(), modified: metadata.modified()? })
        };
        path.metadata().and_then(stamp).map_err(Error::io(path))
    }
}

/// The files of a model as they were when they passed their checks.
#[derive(Serialize, Deserialize)]
pub(super) struct Receipt {
    version: u32,
    model: PathBuf,
    files: Vec<Stamp>,
}

impl Receipt {
    const VERSION: u32 = 1;

    /// Where the receipt of a whole model is. Released versions look in the same place, so the recipe must stay.
    pub(super) fn path_for(name: &str, file: Option<&str>, need: Need, hub_cache: &Path) -> Result<PathBuf> {
        let mut identity = format!("{name}\0{need:?}\0{}", hub_cache.display());
        if let Some(file) = file {
            identity += &format!("\0{file}");
        }
        Self::path_named(&identity)
    }

    fn path_named(identity: &str) -> Result<PathBuf> {
        let digest = Sha256::digest(identity);
        Ok(cache_folder()?.join("verified").join(format!("{}.json", hex(&digest[..12]))))
    }

    /// The model's path, if nothing has changed. A receipt that cannot be read is as good as none.
    pub(super) fn still_valid(path: &Path) -> Option<PathBuf> {
        let receipt: Self = serde_json::from_slice(&std::fs::read(path).ok()?).ok()?;
        let unchanged = receipt.files.iter().all(|stamp| Stamp::of(&stamp.path).is_ok_and(|now| now == *stamp));
        (receipt.version == Self::VERSION && unchanged).then_some(receipt.model)
    }

    pub(super) fn write(path: &Path, model: &Path, files: &[PathBuf]) -> Result<()> {
        let files = files.iter().map(|file| Stamp::of(file)).collect::<Result<_>>()?;
        let write = || {
            let receipt = Self { version: Self::VERSION, model: std::path::absolute(model)?, files };
            crate::files::write_whole(path, &serde_json::to_vec(&receipt)?)
        };
        write().map_err(Error::io(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_must_match_in_size_and_hash() {
        // From `sha256sum` and `git hash-object`.
        let hashes = [
            "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03",
            "ce013625030ba8dba906f756967f9e9ca394464a",
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        for (contents, size, matches) in [("hello\n", 6, true), ("hello\n", 7, false), ("jello\n", 6, false)] {
            std::fs::write(&file, contents).unwrap();
            for hash in hashes {
                assert_eq!(matches_hash(file.path(), size, hash, |_| ()).unwrap(), matches);
            }
        }
    }

    #[test]
    fn a_receipt_lapses_when_a_file_changes() {
        let folder = tempfile::tempdir().unwrap();
        let receipt = folder.path().join("receipts/one.json");
        let file = folder.path().join("weights");
        std::fs::write(&file, "whole").unwrap();
        Receipt::write(&receipt, folder.path(), std::slice::from_ref(&file)).unwrap();
        assert_eq!(Receipt::still_valid(&receipt).as_deref(), Some(folder.path()));
        std::fs::write(&file, "cut").unwrap();
        assert_eq!(Receipt::still_valid(&receipt), None);
    }
}
