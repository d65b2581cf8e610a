//! Looking for strings in a text of which more is still to come.

/// A string that was found in a text.
pub(super) struct Found<'a> {
    /// Where it starts, in bytes.
    pub(super) start: usize,
    pub(super) needle: &'a str,
}

/// The needle that comes first in `text`.
pub(super) fn earliest<'a>(text: &str, needles: &'a [impl AsRef<str>]) -> Option<Found<'a>> {
    let find = |needle: &'a str| Some(Found { start: text.find(needle)?, needle });
    needles.iter().map(AsRef::as_ref).filter_map(find).min_by_key(|found| found.start)
}

/// The length in bytes of `text` without an ending that more text could make into a needle.
pub(super) fn settled_len(text: &str, needles: &[impl AsRef<str>]) -> usize {
    for (start, _) in text.char_indices() {
        let ending = &text[start..];
        if needles.iter().any(|needle| needle.as_ref().starts_with(ending)) {
            return start;
        }
    }
    text.len()
}
