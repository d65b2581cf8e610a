//! Studies as a page of HTML.

use crate::summary::Summary;
use crate::table::Grid;
use crate::{Error, Study, VERSION};

const HEAD: &str = r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Expert cache policies</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 880px; margin: 2em auto; padding: 0 1em }
h2, small { overflow-wrap: anywhere }
svg { display: block; max-width: 100%; height: auto; margin: 2em 0 }
.table { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: 3px 9px; text-align: right; border-bottom: 1px solid #e4e4e4 }
th:nth-child(2), td:nth-child(2) { text-align: left }
small { color: #666 }
</style>
<h1>Expert cache policies</h1>
"#;

/// One self-contained page of HTML with each study's tables and charts. It has no script, and fetches nothing.
pub fn report(studies: &[Study]) -> Result<String, Error> {
    let mut page = HEAD.to_owned();
    for study in studies {
        page += &section(study)?;
    }
    page += "</html>\n";
    Ok(page)
}

/// The chart of misses leads, and the other charts follow the tables.
fn section(study: &Study) -> Result<String, Error> {
    let mut html = format!("<h2>{}</h2>\n<p>{}</p>\n", escape(&study.source.name), escape(&study.description()));
    let charts = study.charts();
    html += &charts[0].svg()?;
    for summary in study.summaries() {
        html += &table(&summary);
    }
    for chart in &charts[1..] {
        html += &chart.svg()?;
    }
    html += &provenance(study);
    Ok(html)
}

fn table(summary: &Summary) -> String {
    let grid = Grid::new(&summary.rows, escape);
    let mut html = format!("<p>{}</p>\n<div class=\"table\"><table>\n", escape(&summary.caption));
    html += &table_row("th", &grid.header);
    for cells in &grid.body {
        html += &table_row("td", cells);
    }
    html += "</table></div>\n";
    html
}

/// `cells` are escaped already.
fn table_row(tag: &str, cells: &[String]) -> String {
    let cells: String = cells.iter().map(|cell| format!("<{tag}>{cell}</{tag}>")).collect();
    format!("<tr>{cells}</tr>\n")
}

fn provenance(study: &Study) -> String {
    let sha256 = escape(&study.source.sha256);
    let policies: Vec<String> = study.contenders.iter().map(|contender| escape(&contender.resolved)).collect();
    let policies = policies.join(", ");
    format!("<p><small>Hotseat {VERSION}. Trace SHA-256 {sha256}. Policies: {policies}.</small></p>\n")
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
