//! `--export`: the file, and the format that its name asks for.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use flate2::write::GzEncoder;
use hotseat_cache_policies::trace::Trace;
use hotseat_lab::export;

use crate::files::Output;

#[derive(Clone)]
pub(super) struct Target {
    pub(super) path: PathBuf,
    format: ExportFormat,
}

#[derive(Clone, Copy)]
enum ExportFormat {
    JsonLines,
    GzippedJsonLines,
    NumPy,
    OracleGeneral,
}

impl Target {
    pub(super) fn parse(path: &str) -> Result<Self, &'static str> {
        let name = path.to_ascii_lowercase();
        let format = if name.ends_with(".jsonl") {
            ExportFormat::JsonLines
        } else if name.ends_with(".jsonl.gz") {
            ExportFormat::GzippedJsonLines
        } else if name.ends_with(".npz") {
            ExportFormat::NumPy
        } else if name.ends_with(".oraclegeneral") || name.ends_with(".bin") {
            ExportFormat::OracleGeneral
        } else {
            return Err("the name must end in .jsonl or .jsonl.gz for Hotseat's own format, in .npz for NumPy, or in \
                        .oracleGeneral or .bin for libCacheSim");
        };
        Ok(Self { path: path.into(), format })
    }

    /// Shows a bad path before there is a trace to write.
    pub(super) fn create(&self) -> Result<Export> {
        Ok(Export { target: self.clone(), file: Output::create(&self.path)? })
    }
}

/// A target whose file is ready to be written.
pub(super) struct Export {
    target: Target,
    file: Output,
}

impl Export {
    pub(super) fn write(self, trace: &Trace) -> Result<()> {
        let Self { target, mut file } = self;
        let written = match target.format {
            ExportFormat::JsonLines => trace.write(file.writer()),
            ExportFormat::GzippedJsonLines => write_gzipped(trace, file.writer()),
            ExportFormat::NumPy => export::numpy(trace, file.writer()),
            ExportFormat::OracleGeneral => export::oracle_general(trace, file.writer()),
        };
        written.with_context(|| format!("cannot write {}", target.path.display()))?;
        file.finish()
    }
}

fn write_gzipped(trace: &Trace, out: impl Write) -> io::Result<()> {
    let mut zipped = GzEncoder::new(out, flate2::Compression::default());
    trace.write(&mut zipped)?;
    zipped.try_finish()
}
