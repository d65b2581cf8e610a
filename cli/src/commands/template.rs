//! `hotseat template`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use hotseat_checkpoint::files::parse_json;
use hotseat_checkpoint::{Chat, Need, media};
use serde_json::Value;

use crate::args::{ChatArgs, ModelArgs};
use crate::files;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// JSON with `messages`, and optionally `tools`, `add_generation_prompt` and the template's own variables; `-` reads standard input
    #[arg(short, long)]
    file: PathBuf,
    /// Repair what the template would leave out, as `serve` does. Without it, only what the template refuses is repaired
    #[arg(long)]
    repair: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    chat: ChatArgs,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let name = files::name(&args.file).display();
    let request: Value = parse_json(&files::read_text(&args.file)?, files::name(&args.file))?;
    let (Value::Object(own_variables), Value::Array(messages)) = (&request, &request["messages"]) else {
        bail!("{name}: it needs a list of `messages`")
    };
    media::refuse_in_request(own_variables).with_context(|| name.to_string())?;
    let checkpoint = args.model.open(Need::Text)?;
    let template = match args.chat.template()? {
        Some(source) => checkpoint.chat_template_from(&source)?,
        None => checkpoint.chat_template()?.context("the model has no chat template")?,
    };
    if request["tools"].get(0).is_some() && !template.for_tools()?.source().contains("tool") {
        tracing::warn!("the chat template has no place for tools, so they are left out; `serve` refuses them");
    }
    // As in a request to the server, the file's own variables overrule the options.
    let mut variables = args.chat.variables();
    variables.extend(own_variables.clone());
    let mut chat = Chat::new(messages, variables.clone());
    chat.translates = true;
    let repaired = || template.render_chat(&chat);
    let prompt = if args.repair {
        repaired()?
    } else {
        template.render(&variables.into()).or_else(|refusal| {
            repaired().inspect(|_| tracing::warn!("the conversation is repaired, as by --repair, since {refusal}"))
        })?
    };
    let mut out = std::io::stdout();
    out.write_all(prompt.as_bytes())?;
    Ok(out.flush()?)
}
