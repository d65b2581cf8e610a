//! A reply's text as far as it has come, and looking ahead in it.
//!
//! No question about the text is answered until more text could not change the answer. That is why nothing that is
//! read from an [`Input`] depends on where tokens cut it.

/// The most bytes of one word, or of one run of space, that are looked at ahead. A look that needs more text is repeated
/// with each token, so this bound keeps the work linear when a model writes space without end.
const LONGEST_LOOK: usize = 512;

#[cfg(test)]
thread_local! {
    /// How many marks have been compared and bytes passed over on this thread.
    pub(super) static WORK: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Lets a test bound the work that a reply takes.
fn count_work(_steps: usize) {
    #[cfg(test)]
    WORK.set(WORK.get() + _steps);
}

/// The answer depends on text that has not come yet.
pub(super) struct NeedsText;

/// An answer, unless it is too early for one.
pub(super) type Known<T> = Result<T, NeedsText>;

/// Why no more text will come.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    /// The model has ended its turn, so it has said all that it meant to.
    ByModel,
    /// A limit, a stop string or a failure has cut it off.
    CutOff,
}

#[derive(Default)]
pub(super) struct Input {
    pub(super) text: String,
    /// How many bytes of the text have been read.
    pub(super) at: usize,
    pub(super) ending: Option<Ending>,
    /// How often a value has been read to the end of the text in vain, so that the text after it is read again.
    pub(super) rereads: usize,
}

impl Input {
    /// A text to which nothing will be added.
    pub(super) fn whole(text: &str) -> Self {
        Self { text: text.to_owned(), ending: Some(Ending::CutOff), ..Self::default() }
    }

    pub(super) fn ahead(&self) -> Ahead<'_> {
        Ahead { input: self, at: self.at }
    }

    pub(super) fn unread(&self) -> &str {
        &self.text[self.at..]
    }

    /// What has been read from the byte `start` on.
    pub(super) fn since(&self, start: usize) -> &str {
        &self.text[start..self.at]
    }

    /// Reads `mark` if that comes next.
    pub(super) fn skip(&mut self, mark: &str) -> Known<bool> {
        let is_next = self.ahead().sees(mark)?;
        if is_next {
            self.at += mark.len();
        }
        Ok(is_next)
    }

    /// Reads all the space that has come.
    pub(super) fn skip_space(&mut self) {
        let len = self.unread().len() - self.unread().trim_start().len();
        count_work(len);
        self.at += len;
    }

    /// Reads up to the first of `marks`, or up to an ending that more text could make into one.
    pub(super) fn read_until(&mut self, marks: &[&str]) -> String {
        let start = self.at;
        let may_be_mark = |&at: &usize| {
            count_work(1);
            let first_byte = self.text.as_bytes()[at];
            let mut likely = marks.iter().filter(|mark| mark.as_bytes()[0] == first_byte);
            likely.any(|mark| Ahead { input: self, at }.sees(mark).unwrap_or(true))
        };
        self.at = (start..self.text.len()).find(may_be_mark).unwrap_or(self.text.len());
        self.since(start).to_owned()
    }
}

/// A place in the unread text. Moving it reads nothing: to keep what it has passed, copy its `at` to the input's.
#[derive(Clone, Copy)]
pub(super) struct Ahead<'a> {
    input: &'a Input,
    pub(super) at: usize,
}

impl<'a> Ahead<'a> {
    /// All the text that has come after this place.
    pub(super) fn rest(&self) -> &'a str {
        &self.input.text[self.at..]
    }

    /// How the reply has ended, if it has ended at this place.
    pub(super) fn ending(&self) -> Known<Option<Ending>> {
        if self.rest().is_empty() { self.input.ending.map(Some).ok_or(NeedsText) } else { Ok(None) }
    }

    /// Whether the reply ends with a part of `mark`, which starts at this place.
    pub(super) fn ends_within(&self, mark: &str) -> bool {
        self.input.ending.is_some() && self.rest().len() < mark.len() && mark.starts_with(self.rest())
    }

    pub(super) fn sees(&self, mark: &str) -> Known<bool> {
        count_work(1);
        let is_next = self.rest().starts_with(mark);
        if !is_next && self.input.ending.is_none() && mark.starts_with(self.rest()) {
            return Err(NeedsText);
        }
        Ok(is_next)
    }

    /// The first of `marks` that comes next.
    pub(super) fn which<'m>(&self, marks: &[&'m str]) -> Known<Option<&'m str>> {
        for mark in marks {
            if self.sees(mark)? {
                return Ok(Some(mark));
            }
        }
        Ok(None)
    }

    pub(super) fn sees_any(&self, marks: &[&str]) -> Known<bool> {
        Ok(self.which(marks)?.is_some())
    }

    /// Passes `mark` if that comes next.
    pub(super) fn skip(&mut self, mark: &str) -> Known<bool> {
        self.skip_any(&[mark])
    }

    pub(super) fn skip_any(&mut self, marks: &[&str]) -> Known<bool> {
        let mark = self.which(marks)?;
        self.at += mark.map_or(0, str::len);
        Ok(mark.is_some())
    }

    /// Passes any space and then one of `marks`, or else passes nothing.
    pub(super) fn skip_after_space(&mut self, marks: &[&str]) -> Known<bool> {
        let mut after = *self;
        after.space()?;
        let is_next = after.skip_any(marks)?;
        if is_next {
            *self = after;
        }
        Ok(is_next)
    }

    /// Passes the characters that `belongs` accepts, but no more than [`LONGEST_LOOK`] bytes of them.
    pub(super) fn take_while(&mut self, mut belongs: impl FnMut(char) -> bool) -> Known<&'a str> {
        let rest = self.rest();
        let mut characters = rest.char_indices().inspect(|_| count_work(1));
        let len = match characters.find(|&(at, character)| at >= LONGEST_LOOK || !belongs(character)) {
            Some((len, _)) => len,
            None if self.input.ending.is_some() => rest.len(),
            None => return Err(NeedsText),
        };
        self.at += len;
        Ok(&rest[..len])
    }

    pub(super) fn space(&mut self) -> Known<&'a str> {
        self.take_while(char::is_whitespace)
    }
}
