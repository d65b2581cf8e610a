//! The header of one of gpt-oss's messages, as the model really writes it.
//!
//! The recipient may stand before or after the channel, and a channel may be named twice (openai/harmony#40 and #97).
//! There may be stray text, or no `<|message|>` at all (ggml-org/llama.cpp#27720).

use super::channels::{BODY_START, CHANNEL, CONSTRAIN, Channel, MESSAGE_END, NAMES, START};
use super::input::{Ahead, Input, Known, NeedsText};

/// A header that has not ended after so many bytes never will.
const LONGEST: usize = 256;

#[derive(Default)]
pub(super) struct Header {
    /// All of it, as it was written.
    pub(super) text: String,
    /// The first of the usual channels that it names.
    pub(super) channel: Option<&'static str>,
    pub(super) recipient: Option<String>,
    /// What it has before its end that does not belong in a header.
    pub(super) stray: String,
    /// Whether the reply has ended within it, or right after it.
    pub(super) is_last: bool,
    /// Whether another header starts after its stray text, so that it has no body.
    pub(super) is_abandoned: bool,
}

impl Header {
    /// Reads a header. One that never ends is read as far as it looks like one, so the rest is its message's body.
    pub(super) fn read(input: &mut Input) -> Known<Self> {
        let start = input.at;
        let unread = input.unread();
        let near = &unread[..unread.floor_char_boundary(LONGEST)];
        let end = [BODY_START, MESSAGE_END].into_iter().filter_map(|marker| near.find(marker)).min();
        if end.is_none() && unread.len() <= LONGEST && input.ending.is_none() {
            return Err(NeedsText);
        }

        let len = end.unwrap_or(near.len());
        let fields = Input::whole(&near[..len]);
        let mut ahead = fields.ahead();
        let mut header = Self::default();
        while header.read_field(&mut ahead)? {}

        let has_arguments_next = header.recipient.is_some() && ahead.sees("{")?;
        if let Some((stray, _)) = ahead.rest().split_once(CHANNEL)
            && header.recipient.is_none()
        {
            header.text = fields.text[..ahead.at + stray.len()].to_owned();
            header.stray = stray.trim().to_owned();
            header.is_abandoned = true;
            input.at = start + header.text.len();
        } else if unread[len..].starts_with(BODY_START) && !has_arguments_next {
            header.text = fields.text.clone();
            header.stray = ahead.rest().trim().to_owned();
            if let Channel::Call(tool) = Channel::of(&header.stray) {
                header.recipient = Some(tool);
            }
            input.at = start + len + BODY_START.len();
        } else {
            header.text = fields.text[..ahead.at].to_owned();
            header.is_last = end.is_none() && len == unread.len();
            input.at = start + ahead.at;
        }
        Ok(header)
    }

    /// Passes one part of a header, if one comes next. It also passes the space after the last.
    fn read_field(&mut self, ahead: &mut Ahead) -> Known<bool> {
        let is_first = ahead.at == 0;
        ahead.space()?;
        if ahead.skip(CHANNEL)? {
            ahead.space()?;
            let name = ahead.which(&NAMES)?;
            ahead.at += name.map_or(0, str::len);
            self.channel = self.channel.or(name);
        } else if ahead.skip("to=")? || ahead.sees("functions.")? {
            let recipient = ahead.take_while(is_in_name)?;
            if recipient != "assistant" {
                self.recipient = Some(recipient.to_owned());
            }
        } else if ahead.skip(CONSTRAIN)? {
            if !ahead.sees_any(&["functions.", "to="])? {
                ahead.space()?;
                ahead.take_while(is_in_name)?;
            }
        } else if ahead.skip(START)? || is_first {
            return Ok(ahead.skip("assistant")? || ahead.at > 0);
        } else {
            // The format of a call's body may stand without its marker, and so may its channel.
            return Ok(self.recipient.is_some() && ahead.skip_any(&["json", "code", "commentary"])?);
        }
        Ok(true)
    }
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}
