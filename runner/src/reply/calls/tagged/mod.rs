//! Reads arguments that stand between tags, as Qwen3.5 and GLM write them, and writes JSON as it goes.

mod value;

use std::collections::HashSet;
use std::sync::Arc;

use self::value::{LINE_BREAKS, OpenValue};
use super::Halt;
use super::markers::{ENDS, STARTS};
use super::schema::{Place, Tool};
use super::tags::Tags;
use super::values::{TextValue, quoted};
use crate::reply::input::{Ahead, Ending, Input};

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
            let line_break = if self.keys.tags.has_values_on_own_lines { ahead.which(&LINE_BREAKS)? } else { None };
            ahead.at += line_break.map_or(0, str::len);
            input.at = ahead.at;

            json.push(if self.keys.seen.is_empty() { '{' } else { ',' });
            json.push_str(&quoted(&key));
            json.push(':');
            let text = TextValue::between_tags(Place::argument(&self.keys.tool, &key), json);
            self.value = Some(OpenValue::new(text, input.at, line_break));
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
