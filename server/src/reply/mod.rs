//! Making sense of a reply as it comes: where it stops, and what is reasoning, content or a call.

mod calls;
mod split;

pub(crate) use calls::Call;
pub(crate) use split::{Splitter, is_marker};

/// The earliest of some strings in a text, and where it starts.
fn find<'a>(text: &str, needles: &[&'a str]) -> Option<(usize, &'a str)> {
    needles.iter().filter_map(|&needle| Some((text.find(needle)?, needle))).min_by_key(|&(start, _)| start)
}

/// How much of a text cannot be the start of any of the strings.
fn settled(text: &str, needles: &[&str]) -> usize {
    let mut starts = text.char_indices().map(|(start, _)| start);
    starts.find(|&start| needles.iter().any(|needle| needle.starts_with(&text[start..]))).unwrap_or(text.len())
}

/// Holds text back for as long as it may be the start of a stop string.
pub(crate) struct Stops<'a> {
    words: Vec<&'a str>,
    held: String,
}

impl<'a> Stops<'a> {
    pub(crate) fn new(words: &'a [String]) -> Self {
        Self { words: words.iter().map(String::as_str).filter(|word| !word.is_empty()).collect(), held: String::new() }
    }

    /// The text that can be released, and the stop string if it has come.
    pub(crate) fn push(&mut self, text: &str) -> (String, Option<&'a str>) {
        self.held += text;
        match find(&self.held, &self.words) {
            Some((start, word)) => (std::mem::take(&mut self.held)[..start].into(), Some(word)),
            None => (self.held.drain(..settled(&self.held, &self.words)).collect(), None),
        }
    }

    pub(crate) fn finish(self) -> String {
        self.held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_string_is_found_across_pieces_and_a_false_start_is_released() {
        let words = ["éab".to_owned(), "zz".into()];
        let mut stops = Stops::new(&words);
        let released = ["xé", "a", "cé", "abz"].map(|text| stops.push(text));
        assert_eq!(released, [("x".into(), None), ("".into(), None), ("éac".into(), None), ("".into(), Some("éab"))]);
    }
}
