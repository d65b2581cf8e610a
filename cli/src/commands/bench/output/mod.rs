//! Printing each row as it finishes.

mod markdown;
pub(super) mod sql;

use std::fmt;
use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use markdown::Markdown;
pub(super) use markdown::Outlook;
use serde_json::Value;

use super::row::Row;
use crate::table;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Format {
    Md,
    Csv,
    Json,
    Jsonl,
    Sql,
    None,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stream {
    Output,
    Error,
}

/// The context of an error in writing a row, which is no fault of that row.
#[derive(Debug)]
pub(super) struct CannotPrint;

impl fmt::Display for CannotPrint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("cannot print the results")
    }
}

pub(super) struct Printer {
    format: Format,
    stream: Stream,
    markdown: Markdown,
    has_begun: bool,
    /// The table so far, if it is to be shown again at the end. On a terminal, what is said of each load of a model
    /// comes between its lines.
    whole_table: Option<String>,
}

impl Printer {
    pub(super) fn new(format: Format, stream: Stream, outlook: Outlook) -> Self {
        let shares_terminal = io::stderr().is_terminal() && (stream == Stream::Error || io::stdout().is_terminal());
        let whole_table = (format == Format::Md && outlook.has_several_points && shares_terminal).then(String::new);
        Self { format, stream, markdown: Markdown::new(outlook), has_begun: false, whole_table }
    }

    pub(super) fn print(&mut self, row: &Row) -> Result<()> {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        let text = match self.format {
            Format::None => return Ok(()),
            Format::Md => self.markdown.lines_for(row),
            Format::Csv if is_first => csv_with_header(row),
            Format::Csv => csv_with_header(row).split_inclusive('\n').skip(1).collect(),
            Format::Json => {
                let object = serde_json::to_string_pretty(&row.fields_as_released())?.replace('\n', "\n  ");
                format!("{}\n  {object}", if is_first { '[' } else { ',' })
            }
            Format::Jsonl => serde_json::to_string(&row.fields())? + "\n",
            Format::Sql if is_first => sql::create_table(row) + &sql::insert(row),
            Format::Sql => sql::insert(row),
        };
        if let Some(table) = &mut self.whole_table {
            *table += &text;
        }
        self.write(&text)
    }

    /// Closes a JSON list, or shows a table again. The other formats are complete after every row.
    pub(super) fn end(&mut self) -> Result<()> {
        if let Some(table) = &self.whole_table {
            return self.write(&format!("\n{table}"));
        }
        match self.format {
            Format::Json if self.has_begun => self.write("\n]\n"),
            Format::Json => self.write("[]\n"),
            _ => Ok(()),
        }
    }

    fn write(&self, text: &str) -> Result<()> {
        match self.stream {
            Stream::Output => {
                let mut output = io::stdout().lock();
                output.write_all(text.as_bytes()).and_then(|()| output.flush()).context(CannotPrint)
            }
            Stream::Error => {
                let _as_with_notes_a_closed_stream_stops_nothing = io::stderr().write_all(text.as_bytes());
                Ok(())
            }
        }
    }
}

fn csv_with_header(row: &Row) -> String {
    let mut fields = row.fields_as_released();
    // A spreadsheet would average a speed of 0 with the others.
    if row.figures.is_err() {
        for key in ["avg_ts", "stddev_ts", "samples_ts"] {
            fields[key] = Value::Null;
        }
    }
    // llama-bench's CSV has 0 and 1 for these.
    for value in fields.values_mut() {
        if let Some(is_true) = value.as_bool() {
            *value = u8::from(is_true).into();
        }
    }
    table::csv(&[fields])
}
