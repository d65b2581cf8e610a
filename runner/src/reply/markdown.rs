//! Follows a text as it comes, to tell whether its end is within Markdown's code, and at the start of a line.
//!
//! A Markdown parser needs the whole text, and takes a span that is not closed yet for no span.

use super::calls::Position;

/// The fewest backticks or tildes that open a block of code.
const SHORTEST_FENCE: usize = 3;

/// Backticks or tildes in a row.
#[derive(Clone, Copy)]
struct Run {
    mark: char,
    len: usize,
    starts_line: bool,
}

impl Run {
    fn may_be_fence(&self) -> bool {
        self.starts_line && self.len >= SHORTEST_FENCE
    }
}

/// Code that is open, with what would close it.
pub(super) enum Code {
    Span { closer: String },
    Block { fence: String },
}

#[derive(Default)]
pub(super) struct Markdown {
    /// The run that the text ends with.
    run: Option<Run>,
    /// The run that has opened code on this line. At the end of the line it becomes a fence, or is forgotten.
    span: Option<Run>,
    /// The run that has opened a block of code.
    fence: Option<Run>,
    has_text: bool,
    line_has_text: bool,
    /// Whether anything is on this line, even space.
    is_within_line: bool,
}

impl Markdown {
    pub(super) fn read(&mut self, text: &str) {
        for character in text.chars() {
            if let Some(run) = &mut self.run
                && run.mark == character
            {
                run.len += 1;
                continue;
            }
            self.end_run();
            self.is_within_line = character != '\n';
            if character == '\n' {
                self.fence = self.fence.or(self.span.take().filter(Run::may_be_fence));
                self.line_has_text = false;
            } else if !character.is_whitespace() {
                if matches!(character, '`' | '~') {
                    self.run = Some(Run { mark: character, len: 1, starts_line: !self.line_has_text });
                }
                self.line_has_text = true;
                self.has_text = true;
            }
        }
    }

    pub(super) fn position(&self) -> Position {
        if !self.has_text {
            Position::ReplyStart
        } else if self.is_within_line {
            Position::WithinLine
        } else {
            Position::LineStart
        }
    }

    /// The code that is open, given that no backtick or tilde comes next.
    pub(super) fn open_code(&mut self) -> Option<Code> {
        self.end_run();
        let run = self.fence.or(self.span)?;
        let marks = run.mark.to_string().repeat(run.len);
        Some(if run.may_be_fence() { Code::Block { fence: marks } } else { Code::Span { closer: marks } })
    }

    /// Takes the marks that have opened code for stray ones.
    pub(super) fn forget_code(&mut self) {
        self.span = None;
        self.fence = None;
    }

    fn end_run(&mut self) {
        let Some(run) = self.run.take() else { return };
        if let Some(fence) = self.fence {
            if run.starts_line && run.mark == fence.mark && run.len >= fence.len {
                self.fence = None;
            }
        } else if let Some(span) = self.span {
            if run.mark == span.mark && run.len == span.len {
                self.span = None;
            }
        } else if run.mark == '`' || run.may_be_fence() {
            self.span = Some(run);
        }
    }
}
