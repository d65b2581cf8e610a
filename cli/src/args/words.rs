//! Taking a command line apart. clap cannot do it alone, since llama.cpp's short options have several letters.

use std::ffi::OsString;
use std::path::Path;

use clap::error::ErrorKind;

use super::grammar::Grammar;
use super::llama_cpp::Takes;
use super::settings::{Given, switch_state};
use crate::commands::plan;

/// What follows a command's name.
#[derive(Default)]
pub(super) struct Words {
    pub(super) options: Vec<Given>,
    /// What is left to clap: traces' names, `--help`, and mistakes.
    pub(super) rest: Vec<OsString>,
}

/// An error that ends the program with the status for wrong usage.
pub(super) fn usage_error(kind: ErrorKind, problem: impl std::fmt::Display) -> clap::Error {
    clap::Error::raw(kind, format!("{problem}\n"))
}

impl Words {
    pub(super) fn read(grammar: &Grammar, arguments: &[OsString]) -> Result<Self, clap::Error> {
        let mut words = Self::default();
        let mut arguments = arguments.iter().cloned().peekable();
        while let Some(argument) = arguments.next() {
            let text = argument.to_str().unwrap_or_default();
            if text == "--" {
                words.rest.push(argument);
                words.rest.extend(arguments);
                break;
            }
            let Some(mut given) = option(grammar, text)? else {
                words.rest.push(argument);
                continue;
            };
            let takes = given.option.takes();
            let lacks_value =
                || usage_error(ErrorKind::InvalidValue, format!("a value is required for '{}'", given.spelling));
            if given.value.is_none() && takes == Takes::Switch {
                let is_trace = |word: &OsString| grammar.command() == "compare" && Path::new(word).is_file();
                given.value = arguments.next_if(|word| is_switch_value(word) && !is_trace(word));
            } else if given.value.is_none() {
                given.value = Some(arguments.next().ok_or_else(lacks_value)?);
            }
            if takes == Takes::TwoValues {
                // No option of this kind has an effect, so its second value is not kept.
                arguments.next().ok_or_else(lacks_value)?;
            }
            words.options.push(given);
        }
        Ok(words)
    }
}

/// llama-bench gives every switch a value, or a list of them: `-fa 1`, `-mmp 0,1`.
fn is_switch_value(word: &OsString) -> bool {
    word.to_str().is_some_and(|list| list.split(',').all(|item| switch_state(item).is_some()))
}

/// The option that a word is, with its value if that is attached; `None` if the word is for clap.
fn option(grammar: &Grammar, word: &str) -> Result<Option<Given>, clap::Error> {
    if !word.starts_with('-') || ["-", "-h", "--help"].contains(&word) {
        return Ok(None);
    }
    let spelling = word.split('=').next().unwrap_or(word);
    if let Some(option) = grammar.find(spelling) {
        let value = word.split_once('=').map(|(_, value)| value.into());
        return Ok(Some(Given { spelling: spelling.into(), option, value }));
    }
    if let Some(given) = letter_with_value(grammar, word) {
        return Ok(Some(given));
    }
    let command = grammar.command();
    if command == "plan"
        && let Some(cause) = plan::why_only_compare_takes(spelling)
    {
        return Err(usage_error(ErrorKind::UnknownArgument, format!("{spelling} is for `compare`: {cause}")));
    }
    let advice = match grammar.suggest(spelling) {
        Some(meant) => format!("did you mean '{meant}'?"),
        None => format!("`hotseat help {command}` lists the options"),
    };
    Err(usage_error(ErrorKind::UnknownArgument, format!("unexpected argument '{spelling}' for `{command}`; {advice}")))
}

/// Reads `-t4` or `-ojson`, unless the word is more likely a slip for an option of several letters, as `-nlg` is.
fn letter_with_value(grammar: &Grammar, word: &str) -> Option<Given> {
    let (spelling, value) = word.split_at_checked(2)?;
    let own = grammar.own_letter(spelling.chars().last()?).filter(|own| own.get_action().takes_values())?;
    let could_be_a_name = value.chars().all(|letter| letter.is_ascii_lowercase() || letter == '-');
    let is_plainly_a_value =
        own.get_possible_values().iter().any(|possible| possible.matches(value, true)) || Path::new(value).exists();
    if could_be_a_name && !is_plainly_a_value && grammar.suggest(word).is_some() {
        return None;
    }
    Some(Given { spelling: spelling.into(), option: grammar.find(spelling)?, value: Some(value.into()) })
}
