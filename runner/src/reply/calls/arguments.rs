//! The arguments of a call that has begun, in whichever form, as events.

use std::mem;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::json::JsonReader;
use super::schema::{Place, Tool};
use super::tagged::TaggedReader;
use super::tags::Tags;
use super::{Call, Halt};
use crate::reply::input::{Ending, Input};
use crate::reply::{Event, channels};

pub(super) struct OpenCall {
    tool: Arc<Tool>,
    source: Source,
    /// All the JSON that is in events.
    json: String,
}

enum Source {
    /// One value, of which nothing has been read.
    Value,
    Object(JsonReader),
    /// A value that should be a string with the JSON of an object in it, as OpenAI's API has arguments.
    Encoded {
        reader: JsonReader,
        json: String,
    },
    Tagged(TaggedReader),
    /// Strict JSON that is known in full.
    Whole(String),
}

impl OpenCall {
    fn new(tool: Arc<Tool>, source: Source, events: &mut Vec<Event>) -> Self {
        events.push(Event::CallStart(tool.name.clone()));
        Self { tool, source, json: String::new() }
    }

    pub(super) fn with_value(tool: Arc<Tool>, events: &mut Vec<Event>) -> Self {
        Self::new(tool, Source::Value, events)
    }

    pub(super) fn with_tags(tool: Arc<Tool>, tags: &'static Tags, events: &mut Vec<Event>) -> Self {
        let reader = TaggedReader::new(tags, Arc::clone(&tool));
        Self::new(tool, Source::Tagged(reader), events)
    }

    pub(super) fn without_arguments(tool: Arc<Tool>, events: &mut Vec<Event>) -> Self {
        Self::new(tool, Source::Whole("{}".to_owned()), events)
    }

    /// Reads as far as it can, and succeeds once it has emitted the whole call.
    pub(super) fn advance(&mut self, input: &mut Input, events: &mut Vec<Event>) -> Result<(), Halt> {
        let mut piece = String::new();
        let outcome = self.read(input, &mut piece);
        if !piece.is_empty() {
            self.json.push_str(&piece);
            events.push(Event::Arguments(piece));
        }
        outcome?;
        let arguments: Map<String, Value> = serde_json::from_str(&self.json).map_err(|_| Halt::Unreadable)?;
        events.push(Event::Call(Call {
            name: self.tool.name.clone(),
            arguments: arguments.into(),
            arguments_text: mem::take(&mut self.json),
        }));
        Ok(())
    }

    fn read(&mut self, input: &mut Input, piece: &mut String) -> Result<(), Halt> {
        loop {
            self.source = match &mut self.source {
                Source::Value => {
                    input.skip_space();
                    let ahead = input.ahead();
                    if ahead.ending()? == Some(Ending::ByModel) || ahead.sees(channels::MESSAGE_END)? {
                        Source::Whole("{}".to_owned())
                    } else if ahead.sees("{")? {
                        Source::Object(JsonReader::new(Place::arguments(&self.tool)))
                    } else {
                        Source::Encoded { reader: JsonReader::new(Place::default()), json: String::new() }
                    }
                }
                Source::Encoded { reader, json } => {
                    reader.advance(input, json)?;
                    Source::Whole(decode(json, &self.tool).ok_or(Halt::Unreadable)?)
                }
                Source::Object(reader) => return reader.advance(input, piece),
                Source::Tagged(reader) => return reader.advance(input, piece),
                Source::Whole(json) => {
                    piece.push_str(json);
                    return Ok(());
                }
            };
        }
    }
}

/// The arguments that a JSON string holds. An empty string, or null, holds none.
fn decode(json: &str, tool: &Arc<Tool>) -> Option<String> {
    let text: Option<String> = serde_json::from_str(json).ok()?;
    match text.as_deref().unwrap_or_default().trim() {
        "" => Some("{}".to_owned()),
        text if text.starts_with('{') => JsonReader::read_whole(text, Place::arguments(tool)),
        _ => None,
    }
}
