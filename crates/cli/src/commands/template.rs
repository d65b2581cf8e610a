//! `hotseat template`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use hotseat_checkpoint::Need;

use crate::args::ModelArgs;
use crate::files;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// JSON with `messages`, and optionally `tools`, `add_generation_prompt` and the template's own variables
    #[arg(short, long)]
    file: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let name = args.file.display();
    let request: serde_json::Value =
        serde_json::from_str(&files::read_text(&args.file)?).with_context(|| format!("{name}: not valid JSON"))?;
    ensure!(request["messages"].is_array(), "{name}: it needs a list of `messages`");
    let template = args.model.open(Need::Text)?.chat_template()?.context("the model has no chat template")?;
    let mut out = std::io::stdout();
    out.write_all(template.render(&request)?.as_bytes())?;
    Ok(out.flush()?)
}
