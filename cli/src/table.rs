//! Printing results as Markdown, CSV or JSON.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
pub(crate) use hotseat_lab::table::{Row, csv, markdown, row};
use hotseat_lab::table::{write_csv, write_markdown};
use serde::Serializer;

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Md,
    Csv,
    Json,
}

/// Prints every field of `rows` for a program, or for a reader what `brief` makes of each.
pub(crate) fn print<T>(format: Format, rows: &[T], full: impl Fn(&T) -> Row, brief: impl Fn(&T) -> Row) -> Result<()> {
    if format == Format::Md {
        stream(format, || rows.iter().map(&brief))
    } else {
        stream(format, || rows.iter().map(&full))
    }
}

/// Prints a table without holding its rows. `rows` makes them afresh each time that it is called.
pub(crate) fn stream<I: Iterator<Item = Row>>(format: Format, rows: impl Fn() -> I) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match format {
        Format::Md => write_markdown(rows, &mut out)?,
        Format::Csv => write_csv(rows, &mut out)?,
        Format::Json => {
            // As an `io::Error`, a closed pipe is known for what it is.
            serde_json::Serializer::pretty(&mut out).collect_seq(rows()).map_err(io::Error::from)?;
            writeln!(out)?;
        }
    }
    Ok(out.flush()?)
}
