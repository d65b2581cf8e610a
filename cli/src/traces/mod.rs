//! Trace files.

pub(crate) mod recording;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use hotseat_cache_policies::trace::{Stated, Trace};
use sha2::{Digest, Sha256};

pub(crate) use self::recording::OnTraceFailure;
use crate::console::note;

pub(crate) struct TraceFile {
    pub(crate) name: String,
    pub(crate) trace: Trace,
    pub(crate) sha256: String,
}

struct Hashed(File, Sha256);

impl Read for Hashed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&len| self.1.update(&buffer[..len]))
    }
}

impl TraceFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, &Stated::default())
    }

    /// Says on standard error what the file was taken to hold, so that a misreading shows at once.
    pub(crate) fn open_with(path: &Path, stated: &Stated) -> Result<Self> {
        let name = path.display().to_string();
        let mut file = Hashed(File::open(path).with_context(|| name.clone())?, Sha256::new());
        let trace = Trace::read_with(&mut file, stated).with_context(|| name.clone())?;
        note!("{name}: {}", trace.understood());
        for warning in trace.warnings() {
            tracing::warn!("{name}: {warning}");
        }
        Ok(Self { name, trace, sha256: file.1.finalize().iter().map(|byte| format!("{byte:02x}")).collect() })
    }
}
