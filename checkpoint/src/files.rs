//! Small files and the cache folder, for all of Hotseat's crates. They are no part of the API.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// Many times the largest tokenizer, and tens of millions of tokens.
const LARGEST: u64 = 256 << 20;

/// Reads a file that is to be held in memory.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path).map_err(Error::io(path))?;
    if file.metadata().is_ok_and(|metadata| metadata.len() > LARGEST) {
        return Err(too_large(path));
    }
    read_bytes_from(file, path)
}

/// The same from a pipe or any other reader, which messages call `name`.
pub fn read_bytes_from(reader: impl Read, name: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(LARGEST + 1).read_to_end(&mut bytes).map_err(Error::io(name))?;
    if bytes.len() as u64 > LARGEST {
        return Err(too_large(name));
    }
    Ok(bytes)
}

fn too_large(path: &Path) -> Error {
    Error::invalid(path, format!("it is over the limit of {} MiB; is it the right file?", LARGEST >> 20))
}

/// UTF-8, or UTF-16 with a byte-order mark. Lines end in `\n` whatever they ended in.
pub fn read_text(path: &Path) -> Result<String> {
    decode(&read_bytes(path)?, path)
}

/// The same from a pipe or any other reader, which messages call `name`.
pub fn read_text_from(reader: impl Read, name: &Path) -> Result<String> {
    decode(&read_bytes_from(reader, name)?, name)
}

fn decode(bytes: &[u8], path: &Path) -> Result<String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        _ => Err(Error::invalid(path, "not UTF-8 text; save it as UTF-8")),
    }
}

/// Parses the text of a JSON file, which messages call `name`.
pub fn parse_json<T: serde::de::DeserializeOwned>(text: &str, name: &Path) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| Error::invalid(name, format!("not valid JSON: {}", with_json_limit(&error))))
}

/// The message of an error of serde_json's, which by itself does not say how deep JSON may be.
pub fn with_json_limit(error: &dyn std::fmt::Display) -> String {
    error.to_string().replace("recursion limit exceeded", "it reaches the limit of 128 levels")
}

/// Waits until no other process is making `path`, and keeps them out while the result lives.
pub(crate) fn lock(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let lock = File::create(path.with_extension("lock"))?;
    lock.lock().map(|()| lock)
}

/// Writes a small file so that another process sees all of it or none.
pub fn write_whole(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    file.write_all(contents)?;
    Ok(file.persist(path).map(drop)?)
}

/// Where Hotseat keeps what it can make again: `HOTSEAT_CACHE`, or `hotseat` in the user's cache folder.
pub fn cache_folder() -> Result<PathBuf> {
    let chosen = std::env::var_os("HOTSEAT_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
    chosen.or_else(|| Some(dirs::cache_dir()?.join("hotseat"))).ok_or(Error::NoCacheFolder)
}
