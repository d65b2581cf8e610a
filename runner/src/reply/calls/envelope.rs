//! A call that is one JSON object, `{"name": "rain", "arguments": {"days": 3}}`, with its members in any order.

use std::sync::Arc;

use super::Halt;
use super::json::{self, JsonReader, is_end_of_call};
use super::markers::ENDS;
use super::schema::{Place, Tool};
use crate::reply::input::{Ahead, Input, Known};

const NAME_KEYS: [&str; 2] = ["name", "function"];
const ARGUMENTS_KEYS: [&str; 4] = ["arguments", "parameters", "args", "input"];
/// These say nothing that the client needs. Mistral writes an id, and Llama 3 a type.
const IDLE_KEYS: [&str; 2] = ["id", "type"];

/// Whether an object whose opening brace has been passed starts as a call does.
pub(super) fn may_start(mut ahead: Ahead) -> Known<bool> {
    ahead.space()?;
    if !ahead.sees_any(&["\"", "'"])? {
        return Ok(false);
    }
    let Some(key) = json::key(&mut ahead)? else { return Ok(false) };
    Ok(NAME_KEYS.iter().chain(&ARGUMENTS_KEYS).chain(&IDLE_KEYS).any(|known| *known == key))
}

/// Passes a member that is left after the name and the arguments, if it says nothing of use.
pub(super) fn skip_idle_member(ahead: &mut Ahead) -> Known<bool> {
    let mut after = *ahead;
    if !after.skip_after_space(&[","])? {
        return Ok(false);
    }
    after.space()?;
    if !after.sees("\"")? || !json::key(&mut after)?.is_some_and(|key| IDLE_KEYS.contains(&key.as_str())) {
        return Ok(false);
    }
    after.space()?;
    let is_idle = json::short_text(&mut after)?.is_some();
    if is_idle {
        *ahead = after;
    }
    Ok(is_idle)
}

/// Reads an object up to where it is known to be a call.
pub(super) struct Envelope {
    /// Whether a marker has announced a call. If not, a name alone makes none.
    is_marked: bool,
    tool: Option<Arc<Tool>>,
    /// Where the arguments start, if they came before the name.
    early_arguments: Option<usize>,
    /// Present while those arguments are passed over. They get their types only once the tool is known.
    passing: Option<JsonReader>,
}

/// A call that an [`Envelope`] has found.
pub(super) struct Opened {
    pub(super) tool: Arc<Tool>,
    pub(super) arguments: Arguments,
}

pub(super) enum Arguments {
    /// They are the next thing in the input.
    Next,
    /// They have been passed over, and start at this place in the input.
    At(usize),
    Missing,
}

impl Envelope {
    pub(super) fn new(is_marked: bool) -> Self {
        Self { is_marked, tool: None, early_arguments: None, passing: None }
    }

    pub(super) fn advance(&mut self, input: &mut Input, tools: &[Arc<Tool>]) -> Result<Opened, Halt> {
        loop {
            if let Some(reader) = &mut self.passing {
                reader.advance(input, &mut String::new())?;
                self.passing = None;
            }
            if let (Some(tool), Some(start)) = (&self.tool, self.early_arguments) {
                return Ok(Opened { tool: Arc::clone(tool), arguments: Arguments::At(start) });
            }

            let mut ahead = input.ahead();
            ahead.skip_after_space(&[","])?;
            ahead.space()?;
            if ahead.sees("}")? || is_end_of_call(ahead)? {
                return self.without_arguments(ahead);
            }
            let key = json::key(&mut ahead)?.ok_or(Halt::Unreadable)?;
            ahead.space()?;
            if ARGUMENTS_KEYS.contains(&key.as_str()) {
                input.at = ahead.at;
                if let Some(tool) = self.tool.take() {
                    return Ok(Opened { tool, arguments: Arguments::Next });
                }
                self.early_arguments = Some(input.at);
                self.passing = Some(JsonReader::new(Place::default()));
            } else {
                self.read_member(&key, &mut ahead, tools)?;
                input.at = ahead.at;
            }
        }
    }

    fn read_member(&mut self, key: &str, ahead: &mut Ahead, tools: &[Arc<Tool>]) -> Result<(), Halt> {
        // In OpenAI's form, the name and the arguments are one object further in.
        if key == "function" && ahead.skip("{")? {
            return Ok(());
        }
        let text = json::short_text(ahead)?.ok_or(Halt::Unreadable)?;
        if NAME_KEYS.contains(&key) {
            self.tool = Some(Tool::find(tools, text.trim()).ok_or(Halt::Unreadable)?);
        } else if !IDLE_KEYS.contains(&key) {
            return Err(Halt::Unreadable);
        }
        Ok(())
    }

    /// `ahead` is at the end of the object.
    fn without_arguments(&self, mut ahead: Ahead) -> Result<Opened, Halt> {
        let tool = self.tool.clone().ok_or(Halt::Unreadable)?;
        ahead.skip("}")?;
        if self.is_marked || ahead.skip_after_space(&ENDS)? {
            Ok(Opened { tool, arguments: Arguments::Missing })
        } else {
            Err(Halt::Unreadable)
        }
    }
}
