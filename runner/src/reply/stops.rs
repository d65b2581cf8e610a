//! Finding stop strings, which may be spread over several tokens.

use std::mem;

use super::Event;
use super::input::{Ending, Input, NeedsText};
use super::search::{earliest, settled_len};
use super::split::Splitter;

pub(super) struct Stops {
    strings: Vec<String>,
    /// Whether a stop string is part of the reply. If so, [`push`](Self::push) holds no text back.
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

/// In a chat, where only the answer's stop strings count. The splitter knows where the answer is, so it is given all the
/// text before a stop string and is then asked about the string's place.
impl Stops {
    /// Passes `text` on to `splitter`, up to a stop string in the answer, and returns that string.
    pub(super) fn push_in_turn(
        &mut self,
        text: &str,
        splitter: &mut Splitter,
        events: &mut Vec<Event>,
    ) -> Option<String> {
        self.tail.push_str(text);
        self.search_answer(None, splitter, events)
    }

    /// Passes on all that was held back. A stop string may have waited until it was known not to begin a thought.
    pub(super) fn finish_turn(&mut self, splitter: &mut Splitter, events: &mut Vec<Event>) -> Option<String> {
        let stop = self.search_answer(Some(Ending::CutOff), splitter, events);
        self.release(self.tail.len(), splitter, events);
        stop
    }

    fn search_answer(
        &mut self,
        ending: Option<Ending>,
        splitter: &mut Splitter,
        events: &mut Vec<Event>,
    ) -> Option<String> {
        while let Some(found) = earliest(&self.tail, &self.strings) {
            let stop = found.needle.to_owned();
            self.release(found.start, splitter, events);
            let next = Input { text: self.tail.clone(), ending, ..Input::default() };
            match splitter.would_be_answer(next) {
                Ok(true) => {
                    if self.keeps_stop {
                        self.release(self.tail.len(), splitter, events);
                    }
                    self.tail.clear();
                    return Some(stop);
                }
                // An empty stop string is found even in no text.
                Ok(false) if self.tail.is_empty() => break,
                // Another stop string may start within this one.
                Ok(false) => self.release(self.tail.ceil_char_boundary(1), splitter, events),
                Err(NeedsText) => return None,
            }
        }
        self.release(settled_len(&self.tail, &self.strings), splitter, events);
        None
    }

    /// Gives the splitter the first `len` bytes of the tail.
    fn release(&mut self, len: usize, splitter: &mut Splitter, events: &mut Vec<Event>) {
        splitter.push(&self.tail[..len], events);
        self.tail.drain(..len);
    }
}
