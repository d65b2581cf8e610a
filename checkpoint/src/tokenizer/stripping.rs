//! Added tokens that strip: they take in all the white space before them (`lstrip`) or after them (`rstrip`).
//!
//! Such a token can span any number of bytes, and so more than a [window](super::windows). Shortening that space
//! beforehand changes no id.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use tokenizers::AddedToken;

use super::Tokenizer;

/// A run of white space that is not well within a window's margin.
static LONG_SPACE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\s{64,}").expect("the pattern is valid"));

/// The text with one space in place of each long run that a token strips.
pub(super) fn without_stripped_space<'a>(tokenizer: &Tokenizer, text: &'a str) -> Cow<'a, str> {
    let parses_special = !tokenizer.inner.get_encode_special_tokens();
    let strips = |token: &&AddedToken| (token.lstrip || token.rstrip) && (parses_special || !token.special);
    // A token that must be a word of its own may fail to match, and then strips nothing.
    let stripping: Vec<_> = tokenizer.added_tokens().filter(strips).filter(|token| !token.single_word).collect();
    if stripping.is_empty() {
        return text.into();
    }
    let mut shortened = String::new();
    let mut copied = 0;
    for run in LONG_SPACE.find_iter(text) {
        let is_stripped = stripping.iter().any(|token| {
            token.rstrip && text[..run.start()].ends_with(&token.content)
                || token.lstrip && text[run.end()..].starts_with(&token.content)
        });
        if is_stripped {
            shortened.push_str(&text[copied..run.start()]);
            shortened.push(' ');
            copied = run.end();
        }
    }
    if copied == 0 { text.into() } else { (shortened + &text[copied..]).into() }
}
