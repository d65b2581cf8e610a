//! The options that name a model.

use std::path::{Path, PathBuf};

use anyhow::Result;
use hotseat_checkpoint::{Checkpoint, HubOptions, Need};

use crate::console;

const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Model")]
pub(crate) struct ModelArgs {
    /// [-hf] A GGUF file, a folder of safetensors or a file in one, or a hub name owner/repo[:QUANT]
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// [-hff] The file to take from the hub's repository [default: Q4_K_M, else Q8_0, else another]
    #[arg(long, value_name = "FILE")]
    hf_file: Option<String>,
    /// [-hft] The hub's access token [default: HF_TOKEN, or the one that `hf auth login` saved]
    #[arg(long, value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Use only what has been downloaded
    #[arg(long)]
    offline: bool,
}

impl ModelArgs {
    pub(crate) fn path(&self) -> &Path {
        &self.model
    }

    /// Names another model, and keeps the options for the hub.
    pub(crate) fn set_path(&mut self, model: impl Into<PathBuf>) {
        self.model = model.into();
    }

    /// Fetches what is needed of the model, if it is on the hub.
    pub(crate) fn open(&self, need: Need) -> Result<Checkpoint> {
        // A hub name is text, so anything else is a path.
        let Some(name) = self.model.to_str() else { return Ok(Checkpoint::open(&self.model)?) };
        let path = hotseat_checkpoint::locate_with(name, need, &self.hub_options(), &console::file_progress())?;
        Ok(Checkpoint::open(path)?)
    }

    /// Reads the model's headers, and downloads nothing more.
    pub(super) fn outline(&self) -> Result<Checkpoint> {
        let Some(name) = self.model.to_str() else { return Ok(Checkpoint::open(&self.model)?) };
        Ok(Checkpoint::outline_with(name, &self.hub_options(), &console::file_progress())?)
    }

    pub(super) fn hub_options(&self) -> HubOptions {
        let mut options = HubOptions::default();
        options.file = self.hf_file.clone();
        options.token = self.hf_token.clone();
        options.offline = self.offline;
        options
    }
}
