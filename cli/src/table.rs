//! Printing results as Markdown, CSV or JSON.

use std::io::Write;

use anyhow::Result;
pub(crate) use hotseat_lab::table::{Row, csv, markdown, row};

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Md,
    Csv,
    Json,
}

/// Prints every field of `rows` for a program, or for a reader what `brief` makes of each.
pub(crate) fn print<T>(format: Format, rows: &[T], full: impl Fn(&T) -> Row, brief: impl Fn(&T) -> Row) -> Result<()> {
    let all = || rows.iter().map(&full).collect::<Vec<_>>();
    let text = match format {
        Format::Md => markdown(&rows.iter().map(brief).collect::<Vec<_>>()),
        Format::Csv => csv(&all()),
        Format::Json => serde_json::to_string_pretty(&all())? + "\n",
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
