//! `--models-dir`: the models in a folder, named as llama-server's `common/preset.cpp` names them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Each GGUF file, under its name without `.gguf`, and each folder that holds a model, under the folder's name.
pub(super) fn models(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let mut models = BTreeMap::new();
    for path in sorted_entries(folder).with_context(|| format!("cannot read the folder {}", folder.display()))? {
        if let Some(name) = name_of_gguf(&path) {
            models.insert(name, path);
        } else if let Some(model) = model_in(&path) {
            models.insert(path.file_name().unwrap_or_default().to_string_lossy().into_owned(), model);
        }
    }
    Ok(models)
}

fn sorted_entries(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// A folder's first GGUF model, or the folder itself if it is one of safetensors.
fn model_in(folder: &Path) -> Option<PathBuf> {
    let gguf = sorted_entries(folder).ok()?.into_iter().find(|path| name_of_gguf(path).is_some());
    gguf.or_else(|| folder.join("config.json").is_file().then(|| folder.into()))
}

/// `None` unless the file is a model, or the first shard of one.
fn name_of_gguf(path: &Path) -> Option<String> {
    /// How files start that only go with a model: an importance matrix, draft heads, and what macOS writes beside a file on a foreign disk.
    const COMPANIONS: [&str; 6] = ["imatrix", "mtp-", "eagle3-", "dflash-", "dspark-", "._"];
    let name = path.file_name()?.to_str()?.strip_suffix(".gguf")?;
    let is_companion = name.contains("mmproj")
        || name.ends_with(".imatrix")
        || COMPANIONS.iter().any(|prefix| name.starts_with(prefix));
    if is_companion || !path.is_file() {
        return None;
    }
    // A shard is NAME-00002-of-00003.
    let is_number = |part: &str| part.len() == 5 && part.bytes().all(|digit| digit.is_ascii_digit());
    match name.rsplitn(4, '-').collect::<Vec<_>>()[..] {
        [count, "of", shard, model] if is_number(count) && is_number(shard) => (shard == "00001").then(|| model.into()),
        _ => Some(name.into()),
    }
}
