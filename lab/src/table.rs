//! Rows of named values, and their text as Markdown or CSV.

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
        let mut names: Vec<&String> = Vec::new();
        for name in rows.iter().flat_map(Row::keys) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        let cell = |value: Option<&Value>| match value {
            None | Some(Value::Null) => String::new(),
            Some(Value::String(text)) => escape(text),
            Some(value) => value.to_string(),
        };
        let line = |row: &Row| names.iter().map(|&name| cell(row.get(name))).collect();
        Self { header: names.iter().map(|name| escape(name)).collect(), body: rows.iter().map(line).collect() }
    }
}

/// How a column of a Markdown table is laid out.
struct Column {
    /// In characters.
    width: usize,
    /// Whether it is aligned to the right.
    is_numeric: bool,
}

impl Column {
    /// Markdown's rule under a header needs this many characters.
    const LEAST_WIDTH: usize = 3;

    fn of(grid: &Grid, index: usize) -> Self {
        let mut width = grid.header[index].chars().count().max(Self::LEAST_WIDTH);
        let mut is_numeric = true;
        for line in &grid.body {
            let cell = &line[index];
            width = width.max(cell.chars().count());
            is_numeric &= cell.is_empty() || cell.starts_with(|first: char| first.is_ascii_digit() || first == '-');
        }
        Self { width, is_numeric }
    }

    fn rule(&self) -> String {
        let end = if self.is_numeric { ":" } else { "-" };
        "-".repeat(self.width - 1) + end
    }

    fn pad(&self, cell: &str) -> String {
        let width = self.width;
        if self.is_numeric { format!("{cell:>width$}") } else { format!("{cell:width$}") }
    }
}

/// A Markdown table, padded so that it also reads as plain text.
pub fn markdown(rows: &[Row]) -> String {
    let grid = Grid::new(rows, |text| text.replace('|', "\\|").replace(char::is_control, " "));
    let columns: Vec<Column> = (0..grid.header.len()).map(|index| Column::of(&grid, index)).collect();
    let line = |cells: &[String]| {
        let padded: Vec<String> = columns.iter().zip(cells).map(|(column, cell)| column.pad(cell)).collect();
        format!("| {} |\n", padded.join(" | "))
    };
    let rule: Vec<String> = columns.iter().map(Column::rule).collect();

    let mut text = line(&grid.header);
    text += &line(&rule);
    for cells in &grid.body {
        text += &line(cells);
    }
    text
}

/// CSV with a header. Text that a spreadsheet would run as a formula gets a `'` before it.
pub fn csv(rows: &[Row]) -> String {
    const FORMULA_STARTS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];
    let grid = Grid::new(rows, |text| if text.starts_with(FORMULA_STARTS) { format!("'{text}") } else { text.into() });
    let mut writer = csv::Writer::from_writer(Vec::new());
    for cells in std::iter::once(&grid.header).chain(&grid.body) {
        writer.write_record(cells).expect("a grid's lines are equally long");
    }
    let bytes = writer.into_inner().expect("writing to memory does not fail");
    String::from_utf8(bytes).expect("the cells are text")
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
