//! From a file's bytes to lines.

use std::io::{self, BufRead, Read};

use crate::Error;

/// The first few bytes, and a reader that still has them.
pub(super) fn peek<R: Read>(mut source: R) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut start = Vec::new();
    source.by_ref().take(4).read_to_end(&mut start)?;
    Ok((start.clone(), io::Cursor::new(start).chain(source)))
}

/// Takes a cut in a compressed stream as its end.
pub(super) struct UntilCut<R> {
    pub(super) inner: R,
    pub(super) cut: bool,
}

impl<R: Read> Read for UntilCut<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.inner.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.cut = true;
                Ok(0)
            }
            read => read,
        }
    }
}

/// The lines of a text that are not blank, with their numbers.
pub(super) struct Lines<R> {
    source: R,
    pub(super) line: Vec<u8>,
    pub(super) number: u64,
    /// Whether the line has its line break.
    pub(super) ended: bool,
}

impl<R: BufRead> Lines<R> {
    pub(super) fn new(source: R) -> Self {
        Self { source, line: Vec::new(), number: 0, ended: false }
    }

    pub(super) fn advance(&mut self) -> Result<bool, Error> {
        /// Above a prompt of 32,768 tokens of the largest model.
        const LONGEST: usize = 1 << 29;
        loop {
            self.line.clear();
            self.number += 1;
            self.ended = false;
            let mut after_return = false;
            while !self.ended || after_return {
                let buffer = self.source.fill_buf()?;
                if std::mem::take(&mut after_return) {
                    let line_feed = buffer.starts_with(b"\n");
                    self.source.consume(line_feed.into());
                    continue;
                }
                if buffer.is_empty() {
                    return Ok(!self.text().is_empty());
                }
                let end = memchr::memchr2(b'\n', b'\r', buffer);
                self.line.extend_from_slice(&buffer[..end.unwrap_or(buffer.len())]);
                (self.ended, after_return) = (end.is_some(), end.is_some_and(|end| buffer[end] == b'\r'));
                let used = end.map_or(buffer.len(), |end| end + 1);
                self.source.consume(used);
                if self.line.len() > LONGEST {
                    return Err(self.damaged(format!("it is longer than {} MiB", LONGEST >> 20)));
                }
            }
            if !self.text().is_empty() {
                return Ok(true);
            }
        }
    }

    pub(super) fn text(&self) -> &[u8] {
        self.line.trim_ascii()
    }

    pub(super) fn is_remark(&self) -> bool {
        ["#", "\"#", "//", "```"].iter().any(|mark| self.text().starts_with(mark.as_bytes()))
    }

    pub(super) fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        Error::Trace(format!("line {}: {problem}", self.number))
    }

    pub(super) fn cut_off(&self) -> String {
        format!("line {}, the last, is cut off and is left out", self.number)
    }
}
