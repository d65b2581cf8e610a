//! `hotseat tokenize`.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use hotseat_checkpoint::Need;

use crate::args::{ModelArgs, unescaped};
use crate::files;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The text, which is taken byte for byte and given no BOS; `-` reads standard input
    #[arg(short, long)]
    file: PathBuf,
    /// Read \n, \t and the like in the text as the characters that they stand for
    #[arg(short, long)]
    escape: bool,
    /// Treat the text of special tokens as plain text
    #[arg(long)]
    no_parse_special: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let text = String::from_utf8(files::read_bytes(&args.file)?);
    let mut text = text.with_context(|| format!("{}: not UTF-8 text", files::name(&args.file).display()))?;
    if args.escape {
        text = unescaped(&text);
    }
    let mut tokenizer = args.model.open(Need::Text)?.tokenizer()?;
    tokenizer.set_parse_special(!args.no_parse_special);
    let mut out = BufWriter::new(std::io::stdout().lock());
    writeln!(out, "{:?}", tokenizer.encode(&text)?)?;
    Ok(out.flush()?)
}
