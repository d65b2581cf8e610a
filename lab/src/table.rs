//! Rows of named values, and their text as Markdown or CSV.

use std::borrow::Borrow;
use std::io::{self, Write};

use serde_json::{Map, Value};

/// A table's row: values by the name of their column, in order. Rows of one table may differ in their columns.
pub type Row = Map<String, Value>;

/// The fields of anything that serialises as an object. Anything else gives an empty row.
pub fn row(fields: impl serde::Serialize) -> Row {
    match serde_json::to_value(fields) {
        Ok(Value::Object(row)) => row,
        _ => Row::new(),
    }
}

/// A table as text, with as many cells in each line as in the header.
pub(crate) struct Grid {
    /// Every column that any row has, in the order of first appearance.
    pub(crate) header: Vec<String>,
    pub(crate) body: Vec<Vec<String>>,
}

impl Grid {
    /// `escape` makes text safe for the table's format. Numbers do not pass through it.
    pub(crate) fn new(rows: &[Row], escape: impl Fn(&str) -> String) -> Self {
        let names = column_names(rows.iter());
        Self {
            header: names.iter().map(|name| escape(name)).collect(),
            body: rows.iter().map(|row| cells(row, &names, &escape)).collect(),
        }
    }
}

/// Every column that any row has, in the order of first appearance.
fn column_names(rows: impl Iterator<Item = impl Borrow<Row>>) -> Vec<String> {
    let mut names = Row::new();
    for row in rows {
        for name in row.borrow().keys() {
            if !names.contains_key(name) {
                names.insert(name.clone(), Value::Null);
            }
        }
    }
    names.into_iter().map(|(name, _)| name).collect()
}

fn cells(row: &Row, names: &[String], escape: impl Fn(&str) -> String) -> Vec<String> {
    names.iter().map(|name| cell(row.get(name), &escape)).collect()
}

fn cell(value: Option<&Value>, escape: impl Fn(&str) -> String) -> String {
    match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => escape(text),
        Some(value) => value.to_string(),
    }
}

/// How a column of a Markdown table is laid out.
struct Column {
    name: String,
    /// In characters.
    width: usize,
    /// Whether it is aligned to the right.
    is_numeric: bool,
}

impl Column {
    /// Markdown's rule under a header needs this many characters.
    const LEAST_WIDTH: usize = 3;

    /// Every column that any row has, in the order of first appearance, each as wide as its widest cell.
    fn all(rows: impl Iterator<Item = impl Borrow<Row>>) -> Vec<Self> {
        let mut columns: Vec<Self> = Vec::new();
        for row in rows {
            for (name, value) in row.borrow() {
                let index = columns.iter().position(|column| column.name == *name).unwrap_or_else(|| {
                    columns.push(Self::named(name));
                    columns.len() - 1
                });
                columns[index].make_room(&cell(Some(value), escape_markdown));
            }
        }
        columns
    }

    fn named(name: &str) -> Self {
        let width = escape_markdown(name).chars().count().max(Self::LEAST_WIDTH);
        Self { name: name.to_owned(), width, is_numeric: true }
    }

    fn make_room(&mut self, cell: &str) {
        self.width = self.width.max(cell.chars().count());
        self.is_numeric &= cell.is_empty() || cell.starts_with(|first: char| first.is_ascii_digit() || first == '-');
    }

    fn rule(&self) -> String {
        let end = if self.is_numeric { ":" } else { "-" };
        "-".repeat(self.width - 1) + end
    }

    fn pad(&self, cell: &str) -> String {
        let padding = " ".repeat(self.width.saturating_sub(cell.chars().count()));
        if self.is_numeric { format!("{padding}{cell}") } else { format!("{cell}{padding}") }
    }
}

fn escape_markdown(text: &str) -> String {
    text.replace('|', "\\|").replace(char::is_control, " ")
}

fn escape_formula(text: &str) -> String {
    const FORMULA_STARTS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];
    if text.starts_with(FORMULA_STARTS) { format!("'{text}") } else { text.into() }
}

/// A Markdown table, padded so that it also reads as plain text.
pub fn markdown(rows: &[Row]) -> String {
    in_memory(|out| write_markdown(|| rows.iter(), out))
}

/// CSV with a header. Text that a spreadsheet would run as a formula gets a `'` before it.
pub fn csv(rows: &[Row]) -> String {
    in_memory(|out| write_csv(|| rows.iter(), out))
}

fn in_memory(write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    let mut bytes = Vec::new();
    write(&mut bytes).expect("writing to memory does not fail");
    String::from_utf8(bytes).expect("the cells are text")
}

/// [`markdown`] for more rows than memory holds. `rows` is called twice, since the widths must be known first.
pub fn write_markdown<I>(rows: impl Fn() -> I, mut out: impl Write) -> io::Result<()>
where
    I: Iterator<Item: Borrow<Row>>,
{
    let columns = Column::all(rows());
    let mut write_line = |cell_in: &dyn Fn(&Column) -> String| {
        let padded: Vec<String> = columns.iter().map(|column| column.pad(&cell_in(column))).collect();
        writeln!(out, "| {} |", padded.join(" | "))
    };
    write_line(&|column| escape_markdown(&column.name))?;
    write_line(&Column::rule)?;
    for row in rows() {
        write_line(&|column| cell(row.borrow().get(&column.name), escape_markdown))?;
    }
    Ok(())
}

/// [`csv()`] for more rows than memory holds. `rows` is called twice, since the columns must be known first.
pub fn write_csv<I>(rows: impl Fn() -> I, out: impl Write) -> io::Result<()>
where
    I: Iterator<Item: Borrow<Row>>,
{
    let names = column_names(rows());
    let header = names.iter().map(|name| escape_formula(name)).collect();
    let body = rows().map(|row| cells(row.borrow(), &names, escape_formula));
    let mut writer = csv::Writer::from_writer(out);
    for line in std::iter::once(header).chain(body) {
        // The writer's own error is passed on, so that a caller can tell a closed pipe.
        writer.write_record(&line).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        })?;
    }
    writer.flush()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_stays_text_and_rows_may_differ() {
        let rows = [row(json!({"name": "=a|b", "n": -1})), row(json!({"n": 2000, "why": "x,y"}))];
        assert_eq!(csv(&rows), "name,n,why\n'=a|b,-1,\n,2000,\"x,y\"\n");
        let want = "| name  |    n | why |\n| ----- | ---: | --- |\n| =a\\|b |   -1 |     |\n|       | 2000 | x,y |\n";
        assert_eq!(markdown(&rows), want);
    }
}
