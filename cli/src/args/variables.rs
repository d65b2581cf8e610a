//! llama.cpp's `LLAMA_ARG_*` environment variables. They are often set for llama.cpp itself, so one that Hotseat cannot
//! take gets a warning and stops nothing.

use std::ffi::OsString;

use super::grammar::Grammar;
use super::settings::{Given, Notices, Setting, Settings, check_values};

/// The variables of that family, sorted by name. One that is empty counts as not set.
pub(super) fn relevant(environment: impl IntoIterator<Item = (OsString, OsString)>) -> Vec<(String, OsString)> {
    let mut variables = Vec::new();
    for (name, value) in environment {
        let name = name.to_string_lossy().into_owned();
        if name.starts_with("LLAMA_ARG_") && !value.is_empty() {
            variables.push((name, value));
        }
    }
    variables.sort();
    variables
}

pub(super) fn settings(grammar: &Grammar, variables: Vec<(String, OsString)>, notices: &mut Notices) -> Settings {
    let mut settings = Vec::new();
    for (name, value) in variables {
        match read(grammar, &name, value, notices) {
            Ok(own) if own.is_empty() => {}
            Ok(own) => {
                settings.extend(own);
                notices.variables.push(name);
            }
            Err(problem) => notices.warnings.push(format!("{name} is ignored: {problem}")),
        }
    }
    Settings::of_source(grammar, &settings, notices)
}

fn read(grammar: &Grammar, name: &str, value: OsString, notices: &mut Notices) -> Result<Vec<Setting>, String> {
    let option = grammar.find_key(name).ok_or_else(|| no_such_option(grammar, name))?;
    let given = Given { spelling: name.into(), option, value: Some(value) };
    let settings = given.translate(grammar, notices).map_err(|objection| objection.to_string())?;
    check_values(grammar, &settings)?;
    Ok(settings)
}

/// What to say of a variable's name, or a preset's key, that names no option.
pub(super) fn no_such_option(grammar: &Grammar, name: &str) -> String {
    match grammar.suggest(name) {
        Some(meant) => format!("there is no such option; the nearest is {meant}"),
        None => "there is no such option".into(),
    }
}
