//! The manual's page of llama.cpp's options, made from the table, and a test that the page in `docs/` is that.

use super::table::TOPICS;
use super::{Entry, Neutral, Sort, Topic};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/llama-cpp-options.md");

const INTRODUCTION: &str = "\
# llama.cpp's options, one by one

<!-- Made from cli/src/args/llama_cpp/table.rs. Change that, not this. -->

[Coming from llama.cpp](llama-cpp.md) explains the three sorts. Spellings after a `/` turn a switch off. An option's variable is
`LLAMA_ARG_` and a long spelling in capitals, as in `LLAMA_ARG_CTX_SIZE`; other variables are given with their option.
";

fn quoted(names: &str, prefix: &str) -> String {
    let names: Vec<String> = names.split_whitespace().map(|name| format!("`{prefix}{name}`")).collect();
    names.join(" ")
}

fn names(entry: &Entry) -> String {
    let mut names = quoted(entry.spellings, "");
    if !entry.negations.is_empty() {
        names += &format!(" / {}", quoted(entry.negations, ""));
    }
    if !entry.variables.is_empty() {
        names += &format!(" {}", quoted(entry.variables, "LLAMA_ARG_"));
    }
    names
}

fn refusal(neutral: Neutral, remedy: &str) -> String {
    let exception = match neutral {
        Neutral::None => String::new(),
        Neutral::OneOf(words) => format!(" unless {}", words.replace(' ', " or ")),
        Neutral::AtMost(most) => format!(" above {most}"),
        Neutral::AtLeast(least) => format!(" below {least}"),
        Neutral::Negative => " unless negative".into(),
    };
    format!("Refused{exception}: {remedy}.")
}

fn section(topic: &Topic) -> String {
    let mut honoured = Vec::new();
    let mut without_effect = Vec::new();
    let mut rows = String::new();
    for entry in topic.entries {
        let names = names(entry);
        match entry.sort {
            Sort::Honoured | Sort::HonouredUnlessEmpty if entry.remark.is_empty() => honoured.push(names),
            Sort::NoEffect if entry.remark.is_empty() => without_effect.push(names),
            Sort::Honoured | Sort::HonouredUnlessEmpty => {
                rows += &format!("| {names} | Honoured. {} |\n", entry.remark)
            }
            Sort::NoEffect => rows += &format!("| {names} | Without effect: {}. |\n", entry.remark),
            Sort::Refused(neutral) => rows += &format!("| {names} | {} |\n", refusal(neutral, entry.remark)),
            Sort::ByValue(_) => rows += &format!("| {names} | {} |\n", entry.remark),
        }
    }
    let mut text = format!("\n## {}\n", topic.title);
    for (label, list) in [("Honoured", honoured), ("Without effect", without_effect)] {
        if !list.is_empty() {
            text += &format!("\n**{label}:** {}.\n", list.join(", "));
        }
    }
    if !rows.is_empty() {
        text += &format!("\n| Option | What happens |\n|---|---|\n{rows}");
    }
    text
}

#[test]
fn the_manual_says_what_the_table_does() {
    let page = INTRODUCTION.to_owned() + &TOPICS.iter().map(section).collect::<String>();
    if std::env::var_os("HOTSEAT_WRITE_MANUAL").is_some() {
        std::fs::write(PAGE, &page).unwrap();
    }
    let committed = std::fs::read_to_string(PAGE).unwrap().replace("\r\n", "\n");
    assert!(committed == page, "{PAGE} is stale; run this test with HOTSEAT_WRITE_MANUAL=1");
}
