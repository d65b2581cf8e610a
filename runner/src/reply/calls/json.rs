//! Reads one value in JSON as models write it, or in Gemma 4's notation, and writes strict JSON as it goes.
//!
//! It takes keys without quotes, Python's quotes and constants, line breaks in strings, escapes that JSON lacks, a comma
//! before a closing bracket, and brackets that are still open where the call ends. It does not guess where a string ends.

use super::Halt;
use super::markers::ENDS;
use super::schema::{Place, Step};
use super::values::{self, TextValue, quoted};
use crate::reply::gemma;
use crate::reply::input::{Ahead, Ending, Input, Known};

/// The deepest nesting of lists and objects that is read. serde_json refuses twice as much.
const DEEPEST: usize = 64;
const QUOTES: [&str; 3] = ["\"", "'", gemma::QUOTE];

pub(super) struct JsonReader {
    /// The place of the value that is being read.
    place: Place,
    /// The lists and objects that are open, the outermost first.
    open: Vec<Container>,
    next: Next,
}

struct Container {
    is_object: bool,
    /// How many of its values have begun.
    len: usize,
}

impl Container {
    fn end(&self) -> &'static str {
        if self.is_object { "}" } else { "]" }
    }
}

/// What has to come next.
enum Next {
    Value,
    /// A value of the innermost container, with its key in an object, or else the container's end.
    Member,
    RestOfText {
        quote: &'static str,
        value: TextValue,
    },
    /// A comma, or the end of the innermost container.
    Separator,
}

impl JsonReader {
    pub(super) fn new(place: Place) -> Self {
        Self { place, open: Vec::new(), next: Next::Value }
    }

    /// Strict JSON for a text that is one complete value.
    pub(super) fn read_whole(text: &str, place: Place) -> Option<String> {
        let mut input = Input::whole(text);
        let mut json = String::new();
        Self::new(place).advance(&mut input, &mut json).ok()?;
        input.unread().trim().is_empty().then_some(json)
    }

    /// Reads as far as it can, and succeeds once the value is complete.
    pub(super) fn advance(&mut self, input: &mut Input, json: &mut String) -> Result<(), Halt> {
        loop {
            match &mut self.next {
                Next::Value => self.begin_value(input, json)?,
                Next::Member => self.begin_member(input, json)?,
                Next::RestOfText { quote, value } => {
                    read_rest_of_text(input, quote, value, json)?;
                    self.end_value();
                }
                Next::Separator if self.open.is_empty() => return Ok(()),
                Next::Separator => self.read_separator(input, json)?,
            }
        }
    }

    fn begin_value(&mut self, input: &mut Input, json: &mut String) -> Result<(), Halt> {
        input.skip_space();
        let mut ahead = input.ahead();
        if let Some(bracket) = ahead.which(&["{", "["])? {
            if self.place.path.len() >= DEEPEST {
                return Err(Halt::Unreadable);
            }
            input.at += bracket.len();
            json.push_str(bracket);
            self.open.push(Container { is_object: bracket == "{", len: 0 });
            self.next = Next::Member;
        } else if let Some(quote) = ahead.which(&QUOTES)? {
            input.at += quote.len();
            self.next = Next::RestOfText { quote, value: TextValue::in_quotes(self.place.clone(), json) };
        } else {
            let word = ahead.take_while(|character| !",}]<\n".contains(character))?;
            json.push_str(&values::from_bare_word(word.trim_end(), &self.place).ok_or(Halt::Unreadable)?);
            input.at = ahead.at;
            self.end_value();
        }
        Ok(())
    }

    fn begin_member(&mut self, input: &mut Input, json: &mut String) -> Result<(), Halt> {
        input.skip_space();
        let container = self.open.last_mut().ok_or(Halt::Unreadable)?;
        if input.skip(container.end())? {
            self.close(json);
            return Ok(());
        }
        let step = if container.is_object {
            let mut ahead = input.ahead();
            let key = key(&mut ahead)?.ok_or(Halt::Unreadable)?;
            input.at = ahead.at;
            Step::Key(key)
        } else {
            Step::Index(container.len)
        };
        if container.len > 0 {
            json.push(',');
        }
        if let Step::Key(key) = &step {
            json.push_str(&quoted(key));
            json.push(':');
        }
        container.len += 1;
        self.place.path.push(step);
        self.next = Next::Value;
        Ok(())
    }

    fn read_separator(&mut self, input: &mut Input, json: &mut String) -> Result<(), Halt> {
        input.skip_space();
        let end = self.open.last().ok_or(Halt::Unreadable)?.end();
        if input.skip(",")? {
            self.next = Next::Member;
        } else if input.skip(end)? || is_end_of_call(input.ahead())? {
            self.close(json);
        } else {
            return Err(Halt::Unreadable);
        }
        Ok(())
    }

    fn close(&mut self, json: &mut String) {
        if let Some(container) = self.open.pop() {
            json.push_str(container.end());
        }
        self.end_value();
    }

    fn end_value(&mut self) {
        if !self.open.is_empty() {
            self.place.path.pop();
        }
        self.next = Next::Separator;
    }
}

/// Whether the model shows at this place that it is done with a call: by a closing marker, or by ending its turn.
pub(super) fn is_end_of_call(ahead: Ahead) -> Known<bool> {
    Ok(ahead.ending()? == Some(Ending::ByModel) || ahead.sees_any(&ENDS)?)
}

/// Passes a key and the colon after it.
pub(super) fn key(ahead: &mut Ahead) -> Known<Option<String>> {
    let key = if ahead.sees_any(&QUOTES)? {
        short_text(ahead)?
    } else {
        let word = ahead.take_while(|character| !":,{}[]<\"\n".contains(character))?.trim_end();
        (!word.is_empty()).then(|| word.to_owned())
    };
    Ok(if key.is_some() && ahead.skip_after_space(&[":"])? { key } else { None })
}

/// Passes a text in quotes that is short enough to be looked at ahead, such as a name.
pub(super) fn short_text(ahead: &mut Ahead) -> Known<Option<String>> {
    let Some(quote) = ahead.which(&QUOTES)? else { return Ok(None) };
    ahead.at += quote.len();
    let mut is_escaped = false;
    let text = ahead.take_while(|character| {
        let belongs = is_escaped || !quote.starts_with(character);
        is_escaped = !is_escaped && character == '\\';
        belongs
    })?;
    let unescaped = serde_json::from_str(&format!("\"{text}\"")).unwrap_or_else(|_| text.to_owned());
    Ok(ahead.skip(quote)?.then_some(unescaped))
}

/// Reads up to and with the closing `quote`.
fn read_rest_of_text(input: &mut Input, quote: &str, value: &mut TextValue, json: &mut String) -> Result<(), Halt> {
    let marks: &[&str] = if quote == gemma::QUOTE { &[quote] } else { &[quote, "\\"] };
    loop {
        value.push(&input.read_until(marks), json);
        if input.skip(quote)? {
            value.finish(json);
            return Ok(());
        }
        let mut ahead = input.ahead();
        if !ahead.skip("\\")? {
            return Err(Halt::Unreadable);
        }
        value.push(&escaped(&mut ahead, quote)?, json);
        input.at = ahead.at;
    }
}

/// Passes what follows a backslash, and returns what both stand for. An escape that JSON lacks, such as the `\d` of a
/// regular expression, keeps its backslash.
fn escaped(ahead: &mut Ahead, quote: &str) -> Known<String> {
    if ahead.skip(quote)? {
        return Ok(quote.to_owned());
    }
    // The lengths of `n`, of `u00e9`, and of a surrogate pair such as `ud83d\ude00`.
    for len in [1, 5, 11] {
        let mut after = *ahead;
        let mut taken = 0;
        let escape = after.take_while(|_| {
            taken += 1;
            taken <= len
        })?;
        if let Ok(text) = serde_json::from_str(&format!("\"\\{escape}\"")) {
            *ahead = after;
            return Ok(text);
        }
    }
    Ok("\\".to_owned())
}
