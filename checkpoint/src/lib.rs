//! Model files, as named weights and one normalised configuration, with the tokenizer and chat template beside them.
//!
//! Weights are memory-mapped, and copied only where a file has them in an order of its own.
//!
//! ```no_run
//! use hotseat_checkpoint::{Checkpoint, Message, Need, Progress, locate};
//!
//! let path = locate("ibm-granite/granite-3.1-1b-a400m-instruct", Need::Text, &Progress::default())?;
//! let checkpoint = Checkpoint::open(path)?;
//! let template = checkpoint.chat_template()?.expect("it is a chat model");
//! let ids = template.encode(&[Message::new("user", "Hello")], &Default::default(), &checkpoint.tokenizer()?)?;
//! println!("{} tokens for {} layers", ids.len(), checkpoint.config()?.layers);
//! # Ok::<(), hotseat_checkpoint::Error>(())
//! ```

mod config;
mod error;
#[doc(hidden)]
pub mod files;
mod folder;
mod gguf;
mod hub;
#[doc(hidden)]
pub mod location;
#[doc(hidden)]
pub mod media;
mod progress;
mod quantize;
mod recommended;
mod reorder;
mod synthetic;
mod template;
mod tensor;
mod tokenizer;

use std::fmt;
use std::path::{Path, PathBuf};

pub use config::{
    Config, DeltaNet, Indexer, Latent, LayerShape, NgramHash, Ngrams, Rope, RopeOptions, RopeScaling, Router, Streams,
};
pub use error::{Error, Result};
pub use hub::{HeadOptions, HubOptions, Need, locate, locate_with, published_head};
pub use progress::Progress;
pub use quantize::Quantization;
pub use recommended::RecommendedSampling;
pub use template::{Chat, ChatPrompt, ChatTemplate, Message};
pub use tensor::{Tensor, Weights};
pub use tokenizer::{InfillTokens, TextStream, Tokenizer};

use crate::folder::Folder;
use crate::gguf::Metadata;

/// Whose conventions a checkpoint's names and layouts follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// llama.cpp's.
    Gguf,
    /// Those of Hugging Face transformers.
    Safetensors,
}

enum Source {
    Gguf(Metadata),
    Folder(Folder),
}

/// A model on disk. Each part is read when it is asked for, so a tokenizer needs no weights.
pub struct Checkpoint {
    name: String,
    /// The file or folder that was named.
    path: PathBuf,
    source: Source,
    /// Known already for a GGUF file, and after quantising.
    weights: Option<Weights>,
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Checkpoint({})", self.name)
    }
}

impl Checkpoint {
    /// Opens a GGUF file, a folder of safetensors, or a safetensors file or index with the other files of its folder.
    /// Any shard of a split model stands for all of them.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        let name_of = |folder: &Path| hub::repo_of_snapshot(folder).unwrap_or_else(|| folder.display().to_string());
        if path.is_dir() {
            let source = Source::Folder(Folder(path.into()));
            return Ok(Self { name: name_of(path), path: path.into(), source, weights: None });
        }
        if path.is_file() && (folder::is_weights(&file_name) || folder::is_index(&file_name)) {
            let folder = Folder::of(path);
            // Results must not pass for those of the folder's own weights.
            let named_files = folder.weight_files_with(&file_name).ok();
            let is_own = named_files.is_some() && named_files == folder.weight_files().ok();
            let name = if is_own { name_of(&folder.0) } else { path.display().to_string() };
            return Ok(Self { name, path: path.into(), source: Source::Folder(folder), weights: None });
        }
        let (metadata, weights) = gguf::open(path)?;
        Ok(Self {
            name: file_name.into_owned(),
            path: path.into(),
            source: Source::Gguf(metadata),
            weights: Some(weights),
        })
    }

    /// Enough of a model to plan for it, by its path or hub name. Of one that is not here only the headers are
    /// fetched, and it cannot be run.
    pub fn outline(name: &str, progress: &Progress) -> Result<Self> {
        Self::outline_with(name, &HubOptions::default(), progress)
    }

    /// [`outline`](Self::outline), with a choice of file, a token, or no network.
    pub fn outline_with(name: &str, options: &HubOptions, progress: &Progress) -> Result<Self> {
        hub::outline(name, options, progress)
    }

    /// Random weights in the shape of a real model, for timing without a download: `qwen3-30b-a3b`, `qwen3.5-35b-a3b`,
    /// `qwen3.8-flash-next` or `glm-5.3-flash`, any of which may be followed by `:layers=N`. Qwen3.5 has its prediction head.
    pub fn synthetic(specification: &str) -> Result<Self> {
        let (metadata, weights) = synthetic::generate(specification)?;
        let name = format!("synthetic {specification}");
        Ok(Self { path: name.clone().into(), name, source: Source::Gguf(metadata), weights: Some(weights) })
    }

    /// What to call the model in results.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whose conventions it follows.
    pub fn format(&self) -> Format {
        match self.source {
            Source::Gguf(_) => Format::Gguf,
            Source::Folder(_) => Format::Safetensors,
        }
    }

    /// Its family as the file spells it: GGUF's `general.architecture`, or `model_type` in `config.json`.
    pub fn architecture(&self) -> Result<String> {
        match &self.source {
            Source::Gguf(metadata) => config::gguf_architecture(metadata).map(str::to_owned),
            Source::Folder(folder) => config::json_architecture(&folder.required_config()?),
        }
        .map_err(|problem| Error::invalid(&self.path, problem))
    }

    /// Its sizes and constants.
    pub fn config(&self) -> Result<Config> {
        match &self.source {
            Source::Gguf(metadata) => Config::from_gguf(metadata),
            Source::Folder(folder) => Config::from_json(&folder.required_config()?),
        }
        .map_err(|problem| Error::invalid(&self.path, problem))
    }

    /// Its tensors.
    pub fn weights(&self) -> Result<Weights> {
        match (&self.weights, &self.source) {
            (None, Source::Folder(folder)) if folder.0 == self.path => folder.weights(&folder.weight_files()?),
            (None, Source::Folder(folder)) => {
                let named = self.path.file_name().unwrap_or_default().to_string_lossy();
                folder.weights(&folder.weight_files_with(&named)?)
            }
            (known, _) => Ok(known.clone().unwrap_or_default()),
        }
    }

    /// Replaces float matrices with quantised ones, which are made once and kept in the user's cache folder.
    pub fn quantize(&mut self, quantization: Quantization, progress: &Progress) -> Result<()> {
        self.quantize_in(&files::cache_folder()?, quantization, progress)
    }

    /// [`quantize`](Self::quantize) with another cache folder, for tests that share a process and so its environment.
    #[doc(hidden)]
    pub fn quantize_in(&mut self, cache: &Path, quantization: Quantization, progress: &Progress) -> Result<()> {
        self.weights = Some(quantize::quantized(&self.weights()?, quantization, cache, progress)?);
        self.name = format!("{} {quantization}", self.name);
        Ok(())
    }

    /// An outline of what [`quantize`](Self::quantize) would make, without the work.
    pub fn into_quantized_outline(self, quantization: Quantization) -> Result<Self> {
        let mut weights = self.weights()?.into_outline();
        for tensor in weights.tensors.values_mut() {
            if let Some((dtype, _)) = quantization.target(tensor) {
                tensor.dtype = dtype;
                tensor.storage = tensor::Storage::Absent { is_reordered: false };
            }
        }
        Ok(Self { name: format!("{} {quantization}", self.name), weights: Some(weights), ..self })
    }

    /// Its tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match &self.source {
            Source::Gguf(metadata) => {
                Tokenizer::from_gguf(metadata).map_err(|problem| Error::invalid(&self.path, problem))
            }
            Source::Folder(folder) => Tokenizer::from_folder(folder),
        }
    }

    /// Its chat template, if it has one.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        match &self.source {
            Source::Gguf(metadata) => ChatTemplate::from_gguf(metadata),
            Source::Folder(folder) => ChatTemplate::from_folder(folder),
        }
    }
}
