//! Finds the end of a value that stands between tags.
//!
//! Nothing in such a value is escaped, so a tag may be part of it, and the model may also forget a tag. What stands around
//! a tag tells which it is. Where that leaves doubt, the value is read on. If it then never ends, it ended at the doubt.

use super::Keys;
use crate::reply::calls::Halt;
use crate::reply::calls::markers::{CALL_END, CALL_START, ENDS, FUNCTION_END, FUNCTION_START, STARTS};
use crate::reply::calls::tags::Tags;
use crate::reply::calls::values::TextValue;
use crate::reply::input::{Ahead, Ending, Input, Known};

/// After so many values that never ended, a value ends at its first doubt. Otherwise a model that writes one such call
/// over and over would have the rest of its reply read again for each.
const MOST_REREADS: usize = 8;

const CRLF: &str = "\r\n";
pub(super) const LINE_BREAKS: [&str; 2] = ["\n", CRLF];
const QUOTES: [&str; 3] = ["\"", "'", "`"];

/// A value whose end has not been found yet.
pub(super) struct OpenValue {
    text: TextValue,
    /// Where in the input it starts.
    start: usize,
    /// The place in the input up to which it has been passed to `text`.
    written: usize,
    /// Whether it began on a line of its own, so that its closing tag should stand on one too.
    is_on_own_lines: bool,
    /// Whether the line break before it was CRLF, so that the one after it will be too.
    has_carriage_returns: bool,
    /// Whether the start of another call is part of it, so that the keys that follow may be that call's.
    quotes_a_call: bool,
    /// How many keys are part of it whose closing tags have not come.
    open_keys: usize,
    /// The place of the first tag that may have ended it.
    doubt: Option<usize>,
}

/// What a tag within a value means.
#[derive(PartialEq)]
enum Meaning {
    End,
    PerhapsEnd,
    Text,
}

impl OpenValue {
    /// `line_break` is the one between its key and `start`, if there is one.
    pub(super) fn new(text: TextValue, start: usize, line_break: Option<&str>) -> Self {
        Self {
            text,
            start,
            written: start,
            is_on_own_lines: line_break.is_some(),
            has_carriage_returns: line_break == Some(CRLF),
            quotes_a_call: false,
            open_keys: 0,
            doubt: None,
        }
    }

    /// Succeeds once the value has ended, with its closing tag read.
    pub(super) fn advance(&mut self, input: &mut Input, keys: &Keys, json: &mut String) -> Result<(), Halt> {
        let tags = keys.tags;
        let marks = [tags.value_end, tags.key_start, CALL_START, FUNCTION_START, CALL_END, FUNCTION_END];
        loop {
            input.read_until(&marks);
            self.write_up_to(self.doubt.unwrap_or(input.at), input, tags, json);
            let Some(tag) = input.ahead().which(&marks)? else {
                input.at = self.end_at_last(input, tags)?;
                input.rereads += 1;
                break;
            };
            match self.judge(tag, input, keys)? {
                Meaning::End => break,
                Meaning::PerhapsEnd if input.rereads >= MOST_REREADS => break,
                Meaning::PerhapsEnd => _ = self.doubt.get_or_insert(input.at),
                Meaning::Text => {}
            }
            input.at += tag.len();
        }
        self.write_up_to(input.at, input, tags, json);
        self.text.finish(json);
        if input.unread().starts_with(tags.value_end) {
            input.at += tags.value_end.len();
        }
        Ok(())
    }

    /// Leaves out a last line break where that may belong to the closing tag.
    fn write_up_to(&mut self, end: usize, input: &Input, tags: &Tags, json: &mut String) {
        let mut text = &input.text[self.written..end];
        if tags.has_values_on_own_lines {
            text = text.strip_suffix('\n').unwrap_or(text);
        }
        if self.has_carriage_returns {
            text = text.strip_suffix('\r').unwrap_or(text);
        }
        self.text.push(text, json);
        self.written += text.len();
    }

    /// Where the value ends, now that the reply has ended within it.
    fn end_at_last(&self, input: &Input, tags: &Tags) -> Result<usize, Halt> {
        let is_call_closed =
            ENDS.iter().any(|end| input.text.trim_end().ends_with(end)) || self.is_closed_at_doubt(input, tags);
        match self.doubt {
            Some(doubt) if is_call_closed || input.ending == Some(Ending::ByModel) => Ok(doubt),
            None if input.ending == Some(Ending::ByModel) => Ok(input.at),
            _ => Err(Halt::Unreadable),
        }
    }

    /// Whether the tags at the doubt close a whole call, which cannot be one that the value quotes.
    fn is_closed_at_doubt(&self, input: &Input, tags: &Tags) -> bool {
        let Some(doubt) = self.doubt else { return false };
        let mut rest = &input.text[doubt..];
        for inner_tag in [tags.value_end, FUNCTION_END] {
            rest = rest.strip_prefix(inner_tag).unwrap_or(rest).trim_start();
        }
        let value = &input.text[self.start..doubt];
        rest.starts_with(CALL_END) && !STARTS.iter().any(|start| value.contains(start))
    }

    /// `tag` is the next thing in the input.
    fn judge(&mut self, tag: &str, input: &Input, keys: &Keys) -> Known<Meaning> {
        let starts_line = input.since(0).ends_with('\n');
        let mut after = input.ahead();
        after.at += tag.len();
        if tag == keys.tags.value_end {
            self.judge_closing_tag(after, starts_line, keys)
        } else if tag == keys.tags.key_start {
            self.judge_key(input, keys)
        } else if STARTS.contains(&tag) {
            self.quotes_a_call = true;
            Ok(Meaning::Text)
        } else if starts_line || after.ending()?.is_some() || after.sees_any(&["\n", CRLF, "<"])? {
            Ok(Meaning::PerhapsEnd)
        } else {
            Ok(Meaning::Text)
        }
    }

    /// A key ends a value that lacks its closing tag if it is laid out as the value's own key was, and not as in prose.
    fn judge_key(&mut self, input: &Input, keys: &Keys) -> Known<Meaning> {
        let mut after = input.ahead();
        let Some(key) = keys.tags.key(&mut after)? else { return Ok(Meaning::Text) };
        let before = input.since(self.start);
        let is_in_place = if self.is_on_own_lines {
            input.since(0).ends_with('\n') && (after.sees_any(&LINE_BREAKS)? || after.ending()?.is_some())
        } else {
            !before.ends_with(' ') && !QUOTES.iter().any(|quote| before.ends_with(quote)) && !after.sees(" ")?
        };
        let is_quoted = self.quotes_a_call || self.open_keys > 0 || self.doubt.is_some();
        if is_in_place && !is_quoted && keys.expects(&key) {
            return Ok(Meaning::End);
        }
        // A key that is only mentioned has no value, so no closing tag will be its own.
        if !after.sees(" ")? && !after.sees_any(&QUOTES)? {
            self.open_keys += 1;
        }
        Ok(Meaning::Text)
    }

    /// A value's own closing tag is followed by the next key or by the end of the call.
    fn judge_closing_tag(&mut self, mut after: Ahead, starts_line: bool, keys: &Keys) -> Known<Meaning> {
        let ends_line = after.space()?.contains('\n');
        let next_key = keys.tags.key(&mut { after })?;
        let is_followed_well = next_key.is_some() || is_past_arguments(after)?;
        let is_in_place = starts_line || ends_line || !self.is_on_own_lines;
        let is_expected = is_in_place || next_key.is_some_and(|key| keys.expects(&key));

        let closes_quoted_key = self.open_keys > 0;
        self.open_keys = self.open_keys.saturating_sub(1);
        Ok(if is_followed_well && is_expected && !closes_quoted_key {
            Meaning::End
        } else if is_followed_well || (starts_line && ends_line) {
            Meaning::PerhapsEnd
        } else {
            Meaning::Text
        })
    }
}

/// Whether the call ends at this place, or the next begins. Closing tags before a quotation mark are only quoted.
fn is_past_arguments(mut ahead: Ahead) -> Known<bool> {
    if !ahead.skip_any(&ENDS)? {
        return Ok(ahead.ending()?.is_some() || ahead.sees_any(&STARTS)?);
    }
    ahead.skip(CALL_END)?;
    Ok(!ahead.sees_any(&QUOTES)?)
}
