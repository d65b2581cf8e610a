//! The files of one model, each opened once however many layers lie in it.

use std::collections::HashMap;
use std::sync::Arc;

use hotseat_checkpoint::location::SourceFile;

use super::file::{DiskFile, Opener};
use super::{DiskError, DiskFault, DiskReads, ReadMode, system};

pub(crate) struct Files {
    mode: ReadMode,
    /// Whether a file that refuses direct reads is read in the ordinary way, or is an error.
    may_fall_back: bool,
    pub(super) opener: Opener,
    open: HashMap<Arc<SourceFile>, Arc<DiskFile>>,
    /// The first file that refused direct reads, and what the system said. Its shards nearly always do the same.
    refusal: Option<String>,
    warnings: Vec<String>,
}

impl Files {
    /// A file that refuses direct reads falls back to ordinary ones, with a warning.
    pub(crate) fn new(mode: ReadMode) -> Self {
        Self {
            mode,
            may_fall_back: true,
            opener: system::open,
            open: HashMap::new(),
            refusal: None,
            warnings: Vec::new(),
        }
    }

    /// Under [`DiskReads::Direct`], a file that refuses direct reads is an error instead.
    #[must_use]
    pub(crate) fn chosen_by(self, option: DiskReads) -> Self {
        Self { may_fall_back: option != DiskReads::Direct, ..self }
    }

    pub(crate) fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// Why a file is read in the ordinary way although direct reads were wanted.
    pub(super) fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }

    /// `tensor` is the one for whose sake the file is opened, which an error names.
    pub(super) fn open(&mut self, source: &Arc<SourceFile>, tensor: &str) -> Result<Arc<DiskFile>, DiskError> {
        if let Some(file) = self.open.get(source) {
            return Ok(Arc::clone(file));
        }
        let opened = match DiskFile::open(source, self.mode, self.opener) {
            Err(DiskFault::DirectRefused(cause)) if self.may_fall_back => {
                self.note_refusal(format!(
                    "the file system of {} refuses direct reads ({cause})",
                    source.path().display()
                ));
                DiskFile::open(source, ReadMode::Ordinary, self.opener)
            }
            opened => opened,
        };
        let file = opened.map_err(|fault| DiskError { path: source.path().into(), tensor: tensor.into(), fault })?;
        let file = Arc::new(file);
        self.open.insert(Arc::clone(source), Arc::clone(&file));
        Ok(file)
    }

    fn note_refusal(&mut self, refusal: String) {
        if self.refusal.is_none() {
            self.warnings.push(format!("{refusal}, so experts are read through the page cache, which costs a copy"));
            self.refusal = Some(refusal);
        }
    }
}
