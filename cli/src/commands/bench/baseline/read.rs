//! Reading rows back from JSON, JSON Lines, CSV or SQL, whether Hotseat or llama-bench printed them. Several runs may
//! have been appended to one file.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::commands::bench::output::sql;
use crate::table;

/// The key that every version's rows have, and by which a CSV's header is known.
const SPEED_KEY: &str = "avg_ts";

/// A row's values as text, which is all that CSV and SQL have. A list or an object is JSON, and null is empty.
#[derive(Default)]
pub(super) struct Record(BTreeMap<String, String>);

impl From<table::Row> for Record {
    fn from(row: table::Row) -> Self {
        let text_of = |value| match value {
            Value::Null => String::new(),
            Value::String(text) => text,
            value => value.to_string(),
        };
        let mut record = Self::default();
        for (key, value) in row {
            record.set(&key, text_of(value));
        }
        record
    }
}

impl Record {
    pub(super) fn set(&mut self, key: &str, text: impl Into<String>) {
        self.0.insert(key.trim().to_lowercase(), text.into());
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// `None` if it is absent or empty.
    pub(super) fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(|text| text.trim()).filter(|text| !text.is_empty())
    }

    pub(super) fn number(&self, key: &str) -> Result<f64> {
        let text = self.text(key).with_context(|| format!("it has no `{key}`"))?;
        let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
        number.with_context(|| format!("`{key}` is '{text}'; give a number such as 1234.5"))
    }

    pub(super) fn list_len(&self, key: &str) -> Option<usize> {
        serde_json::from_str::<Vec<Value>>(self.text(key)?).ok().map(|list| list.len())
    }
}

pub(super) fn records(text: &str) -> Result<Vec<Record>> {
    let start = text.trim_start();
    if start.is_empty() {
        bail!("it is empty");
    } else if start.starts_with(['[', '{']) {
        from_json(text)
    } else if start.starts_with("CREATE TABLE") || start.starts_with(sql::INSERT) || start.starts_with(sql::COMMENT) {
        from_sql(text)
    } else if start.starts_with('|') {
        bail!("it is a Markdown table, which leaves most settings out");
    } else if text.contains(&format!("\"{SPEED_KEY}\":")) {
        bail!("other text comes before its JSON; save only standard output");
    } else {
        from_csv(text)
    }
}

fn from_json(text: &str) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for value in serde_json::Deserializer::from_str(text).into_iter() {
        let rows = match value? {
            Value::Array(rows) => rows,
            row => vec![row],
        };
        for row in rows {
            let Value::Object(row) = row else { bail!("row {} is not a JSON object", records.len() + 1) };
            records.push(row.into());
        }
    }
    Ok(records)
}

fn from_csv(text: &str) -> Result<Vec<Record>> {
    let header_line = text.lines().find(|line| line.to_lowercase().contains(SPEED_KEY));
    let header_line = header_line.with_context(|| format!("no line is a header with `{SPEED_KEY}`"))?;
    // A spreadsheet may have saved it with another delimiter.
    let delimiter =
        [b'\t', b';', b'|', b','].into_iter().max_by_key(|&sign| header_line.matches(char::from(sign)).count());
    let delimiter = delimiter.unwrap_or(b',');
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);

    let mut header = None;
    let mut records = Vec::new();
    for line in builder.from_reader(text.as_bytes()).into_records() {
        let line = line?;
        if line.iter().any(|cell| cell.eq_ignore_ascii_case(SPEED_KEY)) {
            header = Some(line);
            continue;
        }
        // A title, a note or an empty line is no row.
        let is_row = line.iter().filter(|cell| !cell.is_empty()).count() > 1;
        let Some(header) = header.as_ref().filter(|_| is_row) else { continue };
        let mut record = Record::default();
        for (key, cell) in header.iter().zip(&line) {
            let with_point = cell.replace(',', ".");
            let has_decimal_comma = delimiter != b',' && with_point.parse::<f64>().is_ok();
            // Our CSV puts a `'` before text that a spreadsheet would run.
            record.set(key, if has_decimal_comma { &with_point } else { cell.strip_prefix('\'').unwrap_or(cell) });
        }
        let named_columns = header.iter().filter(|key| !key.is_empty()).count();
        let number = line.position().map_or(0, csv::Position::line);
        // The last column, `error`, is usually empty, and so may have been trimmed.
        ensure!(line.len() + 1 >= named_columns, "line {number} has {} of {named_columns} columns", line.len());
        records.push(record);
    }
    Ok(records)
}

/// Reads the statements that `-o sql` prints, and no other SQL.
fn from_sql(text: &str) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    let mut commented = Record::default();
    let mut rest = text;
    while !rest.is_empty() {
        if let Some(statement) = rest.strip_prefix(sql::INSERT) {
            let mut record = std::mem::take(&mut commented);
            let after = read_insert(statement, &mut record);
            rest = after.with_context(|| format!("INSERT number {} is not as -o sql prints it", records.len() + 1))?;
            records.push(record);
            continue;
        }
        let (line, after) = rest.split_once('\n').unwrap_or((rest, ""));
        if let Some(Ok(remarks)) = line.strip_prefix(sql::COMMENT).map(serde_json::from_str::<table::Row>) {
            // The comment of a row that could not run has no statement of its own.
            commented = if remarks.contains_key("error") { Record::default() } else { remarks.into() };
        }
        rest = after;
    }
    Ok(records)
}

/// Reads `a, b) VALUES ('1', 'it''s');` into a record, and returns what follows.
fn read_insert<'a>(statement: &'a str, record: &mut Record) -> Option<&'a str> {
    let (keys, mut rest) = statement.split_once(") VALUES (")?;
    for key in keys.split(',') {
        rest = rest.trim_start_matches([',', ' ']);
        // A doubled quote reads as two literals with nothing between them.
        let mut pieces = Vec::new();
        while let Some(quoted) = rest.strip_prefix('\'') {
            let (piece, after) = quoted.split_once('\'')?;
            pieces.push(piece);
            rest = after;
        }
        if pieces.is_empty() {
            return None;
        }
        record.set(key, pieces.join("'"));
    }
    rest.strip_prefix(");")
}
