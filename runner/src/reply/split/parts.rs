//! Where thoughts, content and gpt-oss's messages start and end.

use super::{Calls, Part, Splitter};
use crate::reply::calls::{CallReader, Tool};
use crate::reply::header::Header;
use crate::reply::input::{Input, Known, NeedsText};
use crate::reply::output::Audience;
use crate::reply::turn::{THOUGHT_END, THOUGHT_START};
use crate::reply::{Event, channels, gemma};

impl Splitter {
    /// Tells by its first characters whether the text is a thought or content.
    pub(super) fn decide(&mut self) -> Known<()> {
        let mut ahead = self.input.ahead();
        let is_kept = self.turn.keeps_thought_in_content;
        let part = if ahead.skip_after_space(&[THOUGHT_START])? {
            Part::Thought(THOUGHT_END)
        } else if ahead.skip_after_space(&[gemma::CHANNEL_START])? {
            if is_kept { Part::Thought(gemma::CHANNEL_END) } else { Part::ChannelName }
        } else {
            Part::Content
        };
        if part != Part::Content && !is_kept {
            self.input.at = ahead.at;
            self.is_skipping_space = true;
        }
        self.enter(part);
        Ok(())
    }

    /// Whether the first character of `next` would belong to the answer, if that were pushed now. Calls are part of the
    /// answer. Thoughts are not, nor are their markers, the space around them, or the headers of gpt-oss's messages.
    pub(in crate::reply) fn would_be_answer(&self, mut next: Input) -> Known<bool> {
        match self.part {
            Part::Content => Ok(true),
            Part::Thought(_) | Part::ChannelName | Part::Header => Ok(false),
            Part::Undecided => {
                let unread = self.input.unread();
                let is_leading_space = unread.trim().is_empty() && next.text.starts_with(char::is_whitespace);
                if self.has_thought && is_leading_space {
                    return Ok(false);
                }
                next.text.insert_str(0, unread);
                let begins_thought = next.ahead().skip_after_space(&[THOUGHT_START, gemma::CHANNEL_START])?;
                Ok(!begins_thought)
            }
        }
    }

    /// Gemma 4 may repeat the marker, or leave the name out. All that is in a channel is a thought, as for its template.
    pub(super) fn read_channel_name(&mut self) -> Known<()> {
        let ahead = self.input.ahead();
        if ahead.ends_within(gemma::CHANNEL_START) || ahead.ends_within(gemma::CHANNEL_NAME) {
            self.input.at = self.input.text.len();
        } else if !self.input.skip(gemma::CHANNEL_START)? {
            self.input.skip(gemma::CHANNEL_NAME)?;
            self.enter(Part::Thought(gemma::CHANNEL_END));
        }
        self.is_skipping_space = true;
        Ok(())
    }

    /// The markers that would end the thought or the content that is being read.
    pub(super) fn ending_markers(&self) -> Vec<&'static str> {
        match self.part {
            Part::Thought(channels::MESSAGE_END) => {
                [&channels::ENDS[..], &channels::NEXT_HEADERS, &channels::SURE_HEADERS].concat()
            }
            Part::Thought(end) => vec![end],
            _ if self.turn.has_channels() => [&channels::ENDS[..], &channels::SURE_HEADERS].concat(),
            _ if self.turn.is_gemma_s && !self.turn.keeps_thought_in_content => {
                vec![gemma::CHANNEL_START, gemma::CHANNEL_END]
            }
            _ => Vec::new(),
        }
    }

    /// `marker` is the next thing in the input.
    pub(super) fn end_part(&mut self, marker: &'static str) {
        let is_kept_thought = self.is_in_kept_thought();
        self.has_thought |= matches!(self.part, Part::Thought(_));
        // Where gpt-oss has left out the end of a message, the marker is the start of the next header.
        let is_next_header = self.turn.has_channels() && !channels::ENDS.contains(&marker);
        if !is_next_header {
            self.input.at += marker.len();
        }
        if is_kept_thought {
            self.write(if is_next_header { channels::MESSAGE_END } else { marker });
        }
        match self.part {
            Part::Content if self.turn.has_channels() => self.output.break_content(),
            // Content goes on after a channel of Gemma 4's, so the space before one may part two words.
            Part::Content => self.output.release_space(Audience::User),
            _ => self.output.drop_space(),
        }
        self.enter(match marker {
            THOUGHT_END => Part::Undecided,
            gemma::CHANNEL_START => Part::ChannelName,
            gemma::CHANNEL_END => Part::Content,
            _ => Part::Header,
        });
        self.is_skipping_space = matches!(marker, THOUGHT_END | gemma::CHANNEL_START) && !is_kept_thought;
    }

    pub(super) fn read_header(&mut self) -> Known<()> {
        if self.input.ending.is_some() && channels::is_routine(self.input.unread()) {
            return Err(NeedsText);
        }
        let start = self.input.at;
        let header = Header::read(&mut self.input)?;
        if let Some(recipient) = &header.recipient {
            self.enter(Part::Content);
            match Tool::find(&self.tools, recipient) {
                Some(tool) => self.calls = Some(Calls::InContent(CallReader::of_message(start, tool))),
                None => self.write(&format!("{}\n", header.text.trim_start_matches(channels::MESSAGE_START))),
            }
            return Ok(());
        }

        // If the reply ends in a header, what the model wrote there is all the answer that there is.
        let is_thought = header.channel == Some(channels::ANALYSIS) && !header.is_last;
        self.enter(if is_thought { Part::Thought(channels::MESSAGE_END) } else { Part::Content });
        if self.is_in_kept_thought() {
            self.write(channels::ANALYSIS_HEADER);
        }
        if header.stray.contains(char::is_alphabetic) && header.channel != Some(channels::COMMENTARY) {
            self.write(&format!("{}\n", header.stray));
        } else if !header.stray.is_empty() {
            self.output.events.push(Event::Header(header.text));
        }
        if header.is_abandoned {
            self.end_part(channels::CHANNEL);
        }
        Ok(())
    }
}
