//! Files that users name: read as they were saved, and written whole or not at all.

use std::fs::File;
use std::io::{BufWriter, Stdin, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail, ensure};
use hotseat_checkpoint::files;
use tempfile::NamedTempFile;

/// The name of a file that stands for standard input.
const STANDARD_INPUT: &str = "-";

/// What a message calls an input file.
pub(crate) fn name(path: &Path) -> &Path {
    if path == STANDARD_INPUT { "standard input".as_ref() } else { path }
}

pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    if path == STANDARD_INPUT {
        return Ok(files::read_bytes_from(take_standard_input()?, name(path))?);
    }
    Ok(files::read_bytes(path)?)
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    if path == STANDARD_INPUT {
        return Ok(files::read_text_from(take_standard_input()?, name(path))?);
    }
    Ok(files::read_text(path)?)
}

/// A second reader would get nothing, and take that for an empty file.
pub(crate) fn take_standard_input() -> Result<Stdin> {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    ensure!(
        !IS_TAKEN.swap(true, Ordering::Relaxed),
        "standard input can be read only once; give - to one option, and to none in a chat that reads from a pipe"
    );
    Ok(std::io::stdin())
}

/// Refuses outputs that are inputs, or each other.
pub(crate) fn keep_apart<'a>(
    outputs: impl IntoIterator<Item = &'a PathBuf>,
    inputs: impl IntoIterator<Item = &'a Path>,
) -> Result<()> {
    let resolve =
        |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.into());
    let mut taken: Vec<PathBuf> = inputs.into_iter().map(resolve).collect();
    for output in outputs.into_iter().filter(|path| !is_stream(path)) {
        if taken.contains(&resolve(output)) {
            bail!("{} is already an input or an output of this command; name another file", output.display());
        }
        taken.push(resolve(output));
    }
    Ok(())
}

/// A terminal, a pipe or the like, which must not be replaced by a file.
pub(crate) fn is_stream(path: &Path) -> bool {
    path.starts_with("/dev") && !path.starts_with("/dev/shm") || path.metadata().is_ok_and(|kind| !kind.is_file())
}

/// A file that takes its name only once it is complete. Creating it early shows a bad path before the work is done.
pub(crate) struct Output {
    path: PathBuf,
    writer: BufWriter<File>,
    partial: Option<NamedTempFile>,
}

impl Output {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let create = || -> std::io::Result<Self> {
            if is_stream(path) {
                let writer = BufWriter::new(File::options().append(true).open(path)?);
                return Ok(Self { path: path.into(), writer, partial: None });
            }
            let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            let open = |name: &Path| File::create_new(name);
            let partial = tempfile::Builder::new().suffix(".partial").make_in(path.parent().unwrap_or(&path), open)?;
            Ok(Self { writer: BufWriter::new(partial.as_file().try_clone()?), partial: Some(partial), path })
        };
        create().with_context(|| format!("cannot write {}", path.display()))
    }

    pub(crate) fn writer(&mut self) -> &mut BufWriter<File> {
        &mut self.writer
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.writer.write_all(bytes).with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        let persist = |partial: NamedTempFile| {
            partial.as_file().sync_all().and_then(|()| Ok(partial.persist(&self.path).map(drop)?))
        };
        let finished = self.writer.flush().and_then(|()| self.partial.map_or(Ok(()), persist));
        finished.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
