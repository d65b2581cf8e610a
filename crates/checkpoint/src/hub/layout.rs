//! Finding one's way in the Hugging Face cache.

use std::path::Path;

/// The name of the repository, for a folder in the hub's cache.
pub(crate) fn repo_of_snapshot(folder: &Path) -> Option<String> {
    let repo = folder.parent()?.parent()?.file_name()?.to_str()?.strip_prefix("models--")?;
    Some(repo.replacen("--", "/", 1))
}

/// The folder of one revision, for a file in the hub's cache.
pub(super) fn snapshot_of(file: &Path) -> Option<&Path> {
    file.ancestors().find(|folder| folder.parent().is_some_and(|parent| parent.ends_with("snapshots")))
}

/// The cache names each blob by the hash that the hub gave. A snapshot links to it, or on Windows is a copy.
pub(super) fn hash_of(file: &Path) -> Option<String> {
    let copied_from = || {
        let size = file.metadata().ok()?.len();
        let mut blobs = snapshot_of(file)?.parent()?.with_file_name("blobs").read_dir().ok()?.flatten();
        Some(blobs.find(|blob| blob.metadata().is_ok_and(|metadata| metadata.len() == size))?.path())
    };
    std::fs::read_link(file).ok().or_else(copied_from)?.file_name()?.to_str().map(str::to_owned)
}

pub(super) fn list_folder(folder: &Path, prefix: &str, files: &mut Vec<(String, u64)>) -> std::io::Result<()> {
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let name = format!("{prefix}{}", path.file_name().unwrap_or_default().to_string_lossy());
        match path.metadata() {
            Ok(metadata) if metadata.is_dir() => list_folder(&path, &format!("{name}/"), files)?,
            metadata => files.push((name, metadata?.len())),
        }
    }
    Ok(())
}
