//! Trace files.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result};
use flate2::write::GzEncoder;
use hotseat_cache_policies::trace::Trace;
use sha2::{Digest, Sha256};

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
        let name = path.display().to_string();
        let mut file = Hashed(File::open(path).with_context(|| name.clone())?, Sha256::new());
        let trace = Trace::read(&mut file).with_context(|| name.clone())?;
        trace.warnings().iter().for_each(|warning| note!("warning: {name}: {warning}"));
        Ok(Self { name, trace, sha256: file.1.finalize().iter().map(|byte| format!("{byte:02x}")).collect() })
    }
}

/// A file to record into, gzipped if its name says so.
pub(crate) fn create(path: &Path) -> Result<Box<dyn Write + Send>> {
    let file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
    let zipped = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
    Ok(if zipped { Box::new(GzEncoder::new(file, flate2::Compression::fast())) } else { Box::new(file) })
}
