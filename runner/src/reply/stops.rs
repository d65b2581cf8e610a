//! Finding stop strings, which may be spread over several tokens.

use std::mem;

use super::search::{earliest, settled_len};

pub(super) struct Stops {
    strings: Vec<String>,
    /// Whether a stop string is part of the reply. If so, no text has to wait until it is known not to be one.
    keeps_stop: bool,
    /// The end of the text so far, if that may be the start of a stop string.
    tail: String,
}

/// What became of some text.
pub(super) struct Checked {
    /// The text that is now known to be part of the reply.
    pub(super) text: String,
    /// The stop string, if one is complete.
    pub(super) stop: Option<String>,
}

impl Stops {
    pub(super) fn new(strings: Vec<String>, keeps_stop: bool) -> Self {
        Self { strings, keeps_stop, tail: String::new() }
    }

    pub(super) fn push(&mut self, text: &str) -> Checked {
        let mut unchecked = mem::take(&mut self.tail) + text;
        let found = earliest(&unchecked, &self.strings);
        match &found {
            Some(found) => unchecked.truncate(found.start),
            None => self.tail = unchecked.split_off(settled_len(&unchecked, &self.strings)),
        }
        Checked {
            text: if self.keeps_stop { text.to_owned() } else { unchecked },
            stop: found.map(|found| found.needle.to_owned()),
        }
    }

    /// The text that was held back for a stop string that never came.
    pub(super) fn take_held(&mut self) -> String {
        if self.keeps_stop { String::new() } else { mem::take(&mut self.tail) }
    }
}
