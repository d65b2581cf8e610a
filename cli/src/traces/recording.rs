//! The file that `--trace` records into.
//!
//! It is written in place, step by step, so that a run that is killed leaves a usable trace. So it cannot be protected
//! by a rename, as other outputs are. Instead a run locks it, and leaves an earlier trace in it until the first step.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use flate2::write::GzEncoder;
use serde_json::Value;

use crate::console::note;
use crate::files;

/// What happens when a trace can no longer be written, as on a full disk.
#[derive(Clone, Copy)]
pub(crate) enum OnTraceFailure {
    /// The command fails, since the trace may be all that it is run for.
    Fail,
    /// The trace ends with a warning, and the work goes on.
    Warn,
}

/// A file to record into, gzipped if its name says so. It is refused if another run is recording into it.
pub(crate) fn open(path: &Path, on_failure: OnTraceFailure) -> Result<Box<dyn Write + Send>> {
    let cannot_write = || format!("cannot write {}", path.display());
    let opened = if files::is_stream(path) { File::create(path).map(Some) } else { open_alone(path) };
    let Some(file) = opened.with_context(cannot_write)? else {
        bail!("another run is recording into {}; wait for it, or give --trace another file", path.display());
    };
    let has_earlier_trace = !files::is_stream(path) && file.metadata().with_context(cannot_write)?.len() > 0;
    let out = if has_earlier_trace {
        Box::new(FromFirstStep { path: path.into(), file, held: Vec::new(), line_start: 0, out: None })
    } else {
        encoder(path, file)
    };
    Ok(match on_failure {
        OnTraceFailure::Fail => out,
        OnTraceFailure::Warn => Box::new(UntilFailure { path: path.into(), out: Some(out) }),
    })
}

/// Opens a file for writing, and leaves its contents. `None` if another run has opened it so.
fn open_alone(path: &Path) -> io::Result<Option<File>> {
    let mut options = File::options();
    options.write(true).create(true).truncate(false);
    // A lock on Windows would keep readers out too, and a trace may be read while it grows.
    #[cfg(windows)]
    {
        use std::os::windows::fs::OpenOptionsExt;
        const FILE_SHARE_READ: u32 = 1;
        options.share_mode(FILE_SHARE_READ);
    }
    if cfg!(windows) {
        const ERROR_SHARING_VIOLATION: i32 = 32;
        return match options.open(path) {
            Err(error) if error.raw_os_error() == Some(ERROR_SHARING_VIOLATION) => Ok(None),
            opened => opened.map(Some),
        };
    }
    let file = options.open(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(None),
        Err(TryLockError::Error(error)) => {
            tracing::warn!("cannot lock {}: {error}; let no other run record into it", path.display());
        }
    }
    Ok(Some(file))
}

fn encoder(path: &Path, file: File) -> Box<dyn Write + Send> {
    let is_zipped = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
    if is_zipped { Box::new(GzEncoder::new(file, flate2::Compression::fast())) } else { Box::new(file) }
}

/// Replaces an earlier trace only when there is a step to record, so that a run that is refused destroys nothing.
struct FromFirstStep {
    path: PathBuf,
    file: File,
    /// The header and the control lines that have come before the first step.
    held: Vec<u8>,
    /// Where in `held` the line begins that has not been flushed yet.
    line_start: usize,
    /// Present from the first step on.
    out: Option<Box<dyn Write + Send>>,
}

impl Write for FromFirstStep {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.out {
            Some(out) => out.write(bytes),
            None => self.held.write(bytes),
        }
    }

    /// A trace's writer flushes once after each line.
    fn flush(&mut self) -> io::Result<()> {
        if let Some(out) = &mut self.out {
            return out.flush();
        }
        let line = serde_json::from_slice::<Value>(&self.held[self.line_start..]);
        self.line_start = self.held.len();
        let is_step = line.is_ok_and(|line| line.get("phase").is_some());
        if !is_step {
            return Ok(());
        }
        self.file.set_len(0)?;
        let out = self.out.insert(encoder(&self.path, self.file.try_clone()?));
        out.write_all(&std::mem::take(&mut self.held))?;
        out.flush()
    }
}

impl Drop for FromFirstStep {
    fn drop(&mut self) {
        if self.out.is_none() {
            note!("note: no step was recorded, so {} is left as it was", self.path.display());
        }
    }
}

/// Writes until the first failure, and then nothing more: a trace with a gap would replay wrongly.
struct UntilFailure {
    path: PathBuf,
    out: Option<Box<dyn Write + Send>>,
}

impl UntilFailure {
    fn attempt(&mut self, action: impl FnOnce(&mut dyn Write) -> io::Result<()>) {
        let Some(out) = &mut self.out else { return };
        if let Err(error) = action(out) {
            tracing::warn!(
                "cannot write {}: {error}; the trace ends here, and the server goes on",
                self.path.display()
            );
            self.out = None;
        }
    }
}

impl Write for UntilFailure {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|out| out.write_all(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(|out| out.flush());
        Ok(())
    }
}
