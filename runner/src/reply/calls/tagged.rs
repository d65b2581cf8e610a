//! Reads arguments that stand between tags, as Qwen3.5 and GLM write them, and writes JSON as it goes.
//!
//! Nothing in such a value is escaped, so a tag may be part of it, and the model may also forget a tag. What stands around
//! a tag tells which it is. Where that leaves doubt, the value is read on. If it then never ends, it ended at the doubt.

use std::collections::HashSet;
use std::sync::Arc;

use super::Halt;
use super::markers::{CALL_END, CALL_START, ENDS, FUNCTION_END, FUNCTION_START, STARTS};
use super::schema::{Place, Tool};
use super::tags::Tags;
use super::values::{TextValue, quoted};
use crate::reply::input::{Ahead, Ending, Input, Known};

/// After so many values that never ended, a value ends at its first doubt. Otherwise a model that writes one such call
/// over and over would have the rest of its reply read again for each.
const MOST_REREADS: usize = 8;

pub(super) struct TaggedReader {
    keys: Keys,
    value: Option<OpenValue>,
}

/// The keys of one call.
struct Keys {
    tags: &'static Tags,
    tool: Arc<Tool>,
    seen: HashSet<String>,
}

impl Keys {
    /// Whether the tool has this parameter, and the call has not given it yet.
    fn expects(&self, key: &str) -> bool {
        !self.seen.contains(key) && Place::argument(&self.tool, key).allowed().is_some()
    }
}

impl TaggedReader {
    pub(super) fn new(tags: &'static Tags, tool: Arc<Tool>) -> Self {
        Self { keys: Keys { tags, tool, seen: HashSet::new() }, value: None }
    }

    /// Reads as far as it can, and succeeds once the arguments are complete.
    pub(super) fn advance(&mut self, input: &mut Input, json: &mut String) -> Result<(), Halt> {
        loop {
            if let Some(value) = &mut self.value {
                value.advance(input, &self.keys, json)?;
                self.value = None;
            }
            input.skip_space();
            let mut ahead = input.ahead();
            let Some(key) = self.keys.tags.key(&mut ahead)? else { return self.end(input.ahead(), json) };
            let is_on_own_lines = self.keys.tags.has_values_on_own_lines && ahead.skip("\n")?;
            input.at = ahead.at;

            json.push(if self.keys.seen.is_empty() { '{' } else { ',' });
            json.push_str(&quoted(&key));
            json.push(':');
            self.value = Some(OpenValue {
                text: TextValue::between_tags(Place::argument(&self.keys.tool, &key), json),
                written: input.at,
                is_on_own_lines,
                quotes_a_call: false,
                open_keys: 0,
                doubt: None,
            });
            self.keys.seen.insert(key);
        }
    }

    /// Ends the arguments at a place where no key comes.
    fn end(&self, ahead: Ahead, json: &mut String) -> Result<(), Halt> {
        let seen = &self.keys.seen;
        let is_complete = match ahead.ending()? {
            Some(Ending::ByModel) => true,
            Some(Ending::CutOff) => !seen.is_empty() && self.keys.tool.required().all(|key| seen.contains(key)),
            // Any other tag may be an argument that cannot be read.
            None => ahead.sees_any(&ENDS)? || ahead.sees_any(&STARTS)? || !ahead.sees("<")?,
        };
        if !is_complete {
            return Err(Halt::Unreadable);
        }
        json.push_str(if seen.is_empty() { "{}" } else { "}" });
        Ok(())
    }
}

/// A value whose end has not been found yet.
struct OpenValue {
    text: TextValue,
    /// The place in the input up to which it has been passed to `text`.
    written: usize,
    /// Whether it began on a line of its own, so that its closing tag should stand on one too.
    is_on_own_lines: bool,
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
    /// Succeeds once the value has ended, with its closing tag read.
    fn advance(&mut self, input: &mut Input, keys: &Keys, json: &mut String) -> Result<(), Halt> {
        let tags = keys.tags;
        let marks = [tags.value_end, tags.key_start, CALL_START, FUNCTION_START, CALL_END, FUNCTION_END];
        loop {
            input.read_until(&marks);
            self.write_up_to(self.doubt.unwrap_or(input.at), input, tags, json);
            let Some(tag) = input.ahead().which(&marks)? else {
                input.at = self.end_at_last(input)?;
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
        self.text.push(text, json);
        self.written += text.len();
    }

    /// Where the value ends, now that the reply has ended within it.
    fn end_at_last(&self, input: &Input) -> Result<usize, Halt> {
        let is_call_closed = ENDS.iter().any(|end| input.text.trim_end().ends_with(end));
        match self.doubt {
            Some(doubt) if is_call_closed || input.ending == Some(Ending::ByModel) => Ok(doubt),
            None if input.ending == Some(Ending::ByModel) => Ok(input.at),
            _ => Err(Halt::Unreadable),
        }
    }

    /// `tag` is the next thing in the input.
    fn judge(&mut self, tag: &str, input: &Input, keys: &Keys) -> Known<Meaning> {
        let starts_line = input.since(0).ends_with('\n');
        let mut after = input.ahead();
        after.at += tag.len();
        if tag == keys.tags.value_end {
            self.judge_closing_tag(after, starts_line, keys)
        } else if tag == keys.tags.key_start {
            let Some(key) = keys.tags.key(&mut input.ahead())? else { return Ok(Meaning::Text) };
            let is_in_place = starts_line || !self.is_on_own_lines;
            let is_quoted = self.quotes_a_call || self.open_keys > 0 || self.doubt.is_some();
            if is_in_place && !is_quoted && keys.expects(&key) {
                return Ok(Meaning::End);
            }
            self.open_keys += 1;
            Ok(Meaning::Text)
        } else if STARTS.contains(&tag) {
            self.quotes_a_call = true;
            Ok(Meaning::Text)
        } else if starts_line || after.ending()?.is_some() || after.sees_any(&["\n", "<"])? {
            Ok(Meaning::PerhapsEnd)
        } else {
            Ok(Meaning::Text)
        }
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
    Ok(!ahead.sees_any(&["\"", "'", "`"])?)
}
