//! Results as Markdown, CSV or JSON.

use std::io::Write;

use anyhow::Result;
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Md,
    Csv,
    Json,
}

pub(crate) type Row = Map<String, Value>;

/// The fields of anything that serialises as an object.
pub(crate) fn row(fields: impl serde::Serialize) -> Row {
    match serde_json::to_value(fields) {
        Ok(Value::Object(row)) => row,
        _ => Row::new(),
    }
}

/// Prints every field of `rows` for a program, or for a reader what `brief` makes of each.
pub(crate) fn print<T>(format: Format, rows: &[T], full: impl Fn(&T) -> Row, brief: impl Fn(&T) -> Row) -> Result<()> {
    let all = || rows.iter().map(&full).collect::<Vec<_>>();
    let text = match format {
        Format::Md => markdown(&rows.iter().map(brief).collect::<Vec<_>>()),
        Format::Csv => csv(&all())?,
        Format::Json => serde_json::to_string_pretty(&all())? + "\n",
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// The header, with every field that any row has, and then the cells.
pub(crate) fn grid(rows: &[Row], text: impl Fn(&str) -> String) -> Vec<Vec<String>> {
    let mut names: Vec<&String> = Vec::new();
    for name in rows.iter().flat_map(Row::keys) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let cell = |value: Option<&Value>| match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(value)) => text(value),
        Some(value) => value.to_string(),
    };
    let body = rows.iter().map(|row| names.iter().map(|&name| cell(row.get(name))).collect());
    [names.iter().map(|name| text(name)).collect()].into_iter().chain(body).collect()
}

pub(crate) fn markdown(rows: &[Row]) -> String {
    let grid = grid(rows, |text| text.replace('|', "\\|").replace(char::is_control, " "));
    let columns = (0..grid[0].len()).map(|column| {
        let cells = || grid.iter().map(|line| line[column].as_str());
        let numeric =
            cells().skip(1).all(|cell| cell.chars().next().is_none_or(|first| first.is_ascii_digit() || first == '-'));
        (cells().map(|cell| cell.chars().count()).fold(3, usize::max), numeric)
    });
    let columns: Vec<(usize, bool)> = columns.collect();
    let rule =
        columns.iter().map(|&(width, numeric)| "-".repeat(width - 1) + if numeric { ":" } else { "-" }).collect();
    let line = |cells: &Vec<String>| {
        let pad = |(cell, &(width, numeric)): (&String, _)| {
            if numeric { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        };
        format!("| {} |\n", cells.iter().zip(&columns).map(pad).collect::<Vec<_>>().join(" | "))
    };
    [&grid[0], &rule].into_iter().chain(&grid[1..]).map(line).collect()
}

pub(crate) fn csv(rows: &[Row]) -> Result<String> {
    // A spreadsheet would run text that starts like a formula.
    let inert = |text: &str| {
        if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{text}") } else { text.to_owned() }
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    grid(rows, inert).iter().try_for_each(|line| writer.write_record(line))?;
    Ok(String::from_utf8(writer.into_inner()?)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_stays_text_and_rows_may_differ() {
        let rows = [row(json!({"name": "=a|b", "n": -1})), row(json!({"n": 2000, "why": "x,y"}))];
        assert_eq!(csv(&rows).unwrap(), "name,n,why\n'=a|b,-1,\n,2000,\"x,y\"\n");
        let want = "| name  |    n | why |\n| ----- | ---: | --- |\n| =a\\|b |   -1 |     |\n|       | 2000 | x,y |\n";
        assert_eq!(markdown(&rows), want);
    }
}
