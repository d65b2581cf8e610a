//! One self-contained page, with no script in it.

use anyhow::Result;

use super::study::Study;
use super::{charts, tables};
use crate::table;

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

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub(super) fn page(studies: &[Study]) -> Result<String> {
    let mut page = HEAD.to_owned();
    for study in studies {
        page += &format!("<h2>{}</h2>\n<p>{}</p>\n", escape(&study.name), escape(&study.description()));
        let plots = charts::of(study).iter().map(|chart| chart.svg()).collect::<Result<Vec<_>>>()?;
        page += &plots[0];
        for (caption, rows) in tables::captioned(study) {
            page += &format!("<p>{}</p>\n<div class=\"table\"><table>\n", escape(&caption));
            for (index, cells) in table::grid(&rows, escape).iter().enumerate() {
                let tag = if index == 0 { "th" } else { "td" };
                page += &format!("<tr><{tag}>{}</{tag}></tr>\n", cells.join(&format!("</{tag}><{tag}>")));
            }
            page += "</table></div>\n";
        }
        page.extend(plots.into_iter().skip(1));
        let policies: Vec<_> = study.contenders.iter().map(|contender| escape(&contender.resolved)).collect();
        let version = env!("CARGO_PKG_VERSION");
        page += &format!(
            "<p><small>Hotseat {version}. Trace SHA-256 {}. Policies: {}.</small></p>\n",
            study.sha256,
            policies.join(", ")
        );
    }
    Ok(page + "</html>\n")
}
