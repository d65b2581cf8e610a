//! Handing a grammar to llguidance, within limits.

use std::fmt::Display;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::{Logger, Matcher};

use super::{Vocabulary, invalid};
use crate::{Error, Result};

/// llguidance recurses once for each rule, reference and property in a chain, which takes more than a thread's usual stack
/// well within our limits. Only the pages that are touched take memory.
const STACK_BYTES: usize = 256 << 20;

pub(super) const OVERLAPPING_ONE_OF: &str =
    "`oneOf` cannot be enforced, since a value might fit two of its branches; use `anyOf`";

pub(super) fn limits() -> ParserLimits {
    ParserLimits {
        // llguidance's own limits suit grammars whose terminals are words. Those of a recursive GBNF grammar are single
        // characters, so the parser has work for every token of the vocabulary.
        max_items_in_row: 20_000,
        step_max_items: 10_000_000,
        step_lexer_fuel: 2_000_000,
        // Otherwise an error quotes the whole grammar and the reply.
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

/// Does work that may recurse deeply. A panic in it becomes an error.
pub(super) fn in_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        let thread = builder.spawn_scoped(scope, work);
        let thread = thread.map_err(|error| invalid(format!("cannot start a thread for the grammar: {error}")))?;
        thread.join().unwrap_or_else(|_| Err(invalid("the grammar engine cannot handle it; simplify it")))
    })
}

/// Finds the faults that a grammar has with any vocabulary.
pub(super) fn check(lark: String) -> Result<()> {
    let grammar = GrammarInit::Serialized(TopLevelGrammar::from_lark(lark));
    grammar.to_cgrammar(None, &mut Logger::new(0, 0), limits(), Vec::new()).map(drop).map_err(failure)
}

/// A matcher at the start of a reply.
pub(super) fn matcher(vocabulary: &Vocabulary, lark: String) -> Result<Matcher> {
    let parser = vocabulary.factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(failure)?;
    let mut matcher = Matcher::new(Ok(parser));
    // So that a grammar which allows no first token is refused before the prompt is read.
    matcher.compute_mask_or_eos().map_err(failure)?;
    Ok(matcher)
}

pub(super) fn failure(error: impl Display) -> Error {
    invalid(cause(error))
}

/// llguidance's message, without its place in the Lark grammar and its excerpt of that, which the user has never seen.
pub(super) fn cause(error: impl Display) -> String {
    let message = error.to_string();
    let is_excerpt = |line: &str| line.split_once(" | ").is_some_and(|(number, _)| number.parse::<u32>().is_ok());
    let is_appendix = |line: &str| is_excerpt(line) || ["<non-verbose/>", "<backtrace>"].contains(&line);
    let lines: Vec<&str> = message.lines().map(str::trim).take_while(|line| !is_appendix(line)).collect();
    let message = lines.join(" ");
    let after_place = message.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let message = after_place.map_or(message.as_str(), |(_, rest)| rest);
    match message.trim_start_matches("failed to compile JSON schema: ") {
        "NoExtensionBias" => "no token fits it".into(),
        other if other.starts_with("oneOf constraints") => OVERLAPPING_ONE_OF.into(),
        other => other.into(),
    }
}
