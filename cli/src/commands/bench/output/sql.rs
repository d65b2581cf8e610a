//! Rows as SQL, in the table that `sql_printer` makes in llama.cpp's `tools/llama-bench/llama-bench.cpp`.
//!
//! The table has llama-bench's columns and no others, so that both programs can add to one database, whichever made it.
//! What else a reader of the row must know is in a comment before it.

use serde_json::Value;

use crate::commands::bench::row::Row;
use crate::table;

pub(crate) const INSERT: &str = "INSERT INTO llama_bench (";
/// What starts the comment. A JSON object follows, which escapes any line break.
pub(crate) const COMMENT: &str = "-- ";
const IN_THE_COMMENT: [&str; 11] = [
    "test",
    "model",
    "device",
    "options",
    "cache_mib",
    "policy",
    "ram_policy",
    "samples_ts",
    "change_percent",
    "caveats",
    "error",
];

pub(super) fn create_table(row: &Row) -> String {
    let column = |(name, value): (&String, &Value)| match value {
        Value::String(_) => format!("  {name} TEXT"),
        _ if value.is_f64() => format!("  {name} REAL"),
        _ => format!("  {name} INTEGER"),
    };
    let columns: Vec<String> = table::row(&row.llama_bench).iter().map(column).collect();
    format!("CREATE TABLE IF NOT EXISTS llama_bench (\n{}\n);\n\n", columns.join(",\n"))
}

/// A row that could not run is only a comment: the table has no column to say so, and its 0 would be taken for a speed.
pub(super) fn insert(row: &Row) -> String {
    let mut remarks = row.fields();
    remarks.retain(|name, value| IN_THE_COMMENT.contains(&name.as_str()) && !value.is_null());
    let comment = format!("{COMMENT}{}\n", Value::Object(remarks));
    if row.figures.is_err() {
        return comment;
    }
    let columns = table::row(&row.llama_bench);
    let names: Vec<&str> = columns.keys().map(String::as_str).collect();
    let values: Vec<String> = columns.values().map(literal).collect();
    format!("{comment}{INSERT}{}) VALUES ({});\n", names.join(", "), values.join(", "))
}

/// Numbers are quoted too, as llama-bench's are. The column's type turns them back.
fn literal(value: &Value) -> String {
    match value {
        Value::String(text) => format!("'{}'", text.replace('\'', "''")),
        Value::Bool(is_true) => format!("'{}'", u8::from(*is_true)),
        number => format!("'{number}'"),
    }
}
