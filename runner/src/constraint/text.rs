//! A text that fits a schema, where a call writes it without JSON's quotes and escapes.

use llguidance::regex_to_lark;
use serde_json::Value;

use super::lark::{ANY_TEXT, any_of, literal, text_without};
use super::schema::Keywords;

/// A terminal for the texts that fit a schema of the type `string`, and contain none of `tags`.
pub(super) fn terminal(keywords: &Keywords, tags: &[&str]) -> String {
    let mut conditions = Vec::new();
    match keywords.get("enum").and_then(Value::as_array) {
        Some(texts) => {
            conditions.push(any_of(&texts.iter().filter_map(Value::as_str).map(literal).collect::<Vec<_>>()))
        }
        None => conditions.push(text_without(tags)),
    }
    let least = keywords.get("minLength").and_then(Value::as_u64).unwrap_or(0);
    let most = keywords.get("maxLength").map(Value::to_string).unwrap_or_default();
    if least > 0 || !most.is_empty() {
        conditions.push(format!("/(?s:.{{{least},{most}}})/"));
    }
    if let Some(pattern) = keywords.get("pattern").and_then(Value::as_str) {
        conditions.push(containing_match(pattern));
    }
    if let Some(pattern) = keywords.get("format").and_then(Value::as_str).and_then(pattern_of_format) {
        conditions.push(format!("/{}/", regex_to_lark(&pattern, "dw")));
    }
    conditions.join(" & ")
}

/// Terminals for the texts that, without quotes, would be read as another of these alternatives, and might not fit that.
pub(super) fn lookalikes(alternatives: &[Keywords]) -> Vec<String> {
    const ABOUT_TYPE_OR_TEXT: [&str; 5] = ["type", "pattern", "format", "minLength", "maxLength"];
    let mut terminals = Vec::new();
    for keywords in alternatives {
        let takes_all_of_its_type = keywords.keys().all(|keyword| ABOUT_TYPE_OR_TEXT.contains(&keyword.as_str()));
        let spelling = match keywords["type"].as_str() {
            _ if takes_all_of_its_type => continue,
            Some("integer") => r"-?(0|[1-9][0-9]*)(\.0+|(\.[0-9]+)?[eE][+-]?[0-9]+)?",
            Some("number") => r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
            Some("boolean") => "[Tt]rue|[Ff]alse",
            Some("array") => r"\[(?s:.*)\]",
            Some("object") => r"\{(?s:.*)\}",
            _ => continue,
        };
        terminals.push(format!(r"/[ \t\r\n]*({spelling})[ \t\r\n]*/"));
    }
    terminals.sort();
    terminals.dedup();
    terminals
}

/// A schema's pattern may match anywhere in a text unless it has anchors, but a terminal matches all of one.
fn containing_match(pattern: &str) -> String {
    let before = if pattern.replace("[^", "").contains('^') { "" } else { ANY_TEXT };
    let after = if pattern.replace(r"\$", "").contains('$') { "" } else { ANY_TEXT };
    format!("({before} /(?:{})/ {after})", regex_to_lark(pattern, "dw"))
}

/// The usual spellings of each format that is enforced. llguidance has the same formats, but only within JSON.
pub(super) fn pattern_of_format(format: &str) -> Option<String> {
    const DAY: &str = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    const LEAP_YEAR: &str = r"\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00";
    const HOUR_AND_MINUTE: &str = r"([01]\d|2[0-3]):[0-5]\d";
    const LABEL: &str = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
    const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    const HEX: &str = "[0-9a-fA-F]";
    const URI_PART: &str = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*";
    let date = || format!(r"(\d{{4}}-({DAY})|({LEAP_YEAR})-02-29)");
    let time = || format!(r"{HOUR_AND_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{HOUR_AND_MINUTE})");
    Some(match format {
        "date" => date(),
        "time" => time(),
        "date-time" => format!("{}T{}", date(), time()),
        "duration" => {
            let days = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)";
            let hours = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
            format!(r"P({days}({hours})?|{hours}|\d+W)")
        }
        "email" => format!(r"[\w%+'-]+(\.[\w%+'-]+)*@{LABEL}(\.{LABEL})+"),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => {
            let group = format!("{HEX}{{1,4}}");
            format!("{group}(:{group}){{7}}|({group}(:{group}){{0,2}})?::({group}(:{group}){{0,3}})?")
        }
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uri" => format!("[A-Za-z][A-Za-z0-9+.-]*:{URI_PART}(#{URI_PART})?"),
        _ => return None,
    })
}
