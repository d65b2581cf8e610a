//! Parting reasoning, content and calls. Calls are held until the end, and stay text if they cannot be read.

use super::{calls, find, settled};
use crate::Defaults;
use crate::generate::Piece;
use crate::messages::Conversation;

const THINK: &str = "<think>";
const END_OF_THOUGHT: &str = "</think>";
const OPENERS: [&str; 5] = ["<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>", calls::DEEPSEEK_CALLS];
/// Llama 3 calls with no marker, by a reply that is one JSON object.
const BARE_CALLS: [&str; 2] = [r#"{"name":"#, r#"{"type": "function""#];
/// gpt-oss writes messages, each with a header that names its channel and its recipient.
const HEADER: &str = "<|start|>assistant";
const BODY: &str = "<|message|>";
const ANALYSIS: &str = "<|channel|>analysis<|message|>";
const END_OF_MESSAGE: &str = "<|end|>";

/// Whether a special token, which is otherwise silent, matters here.
pub(crate) fn is_marker(spelling: &[u8]) -> bool {
    const OTHERS: [&str; 8] =
        [THINK, END_OF_THOUGHT, BODY, END_OF_MESSAGE, "<|channel|>", "<|constrain|>", "<arg_", "</arg_"];
    let starts_with = |marker: &&str| spelling.starts_with(marker.as_bytes());
    OTHERS.iter().chain(&OPENERS).chain(&["</tool_call>", "<｜tool▁"]).any(starts_with)
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Nothing but space has come since the start, or since a thought.
    Start,
    Reasoning,
    Content,
    Calls,
    Header,
}

pub(crate) struct Splitter<'a> {
    conversation: &'a Conversation,
    has_channels: bool,
    /// Whether a thought goes to the content as it was written, tags and all.
    keeps_thought: bool,
    state: State,
    /// Whether space is dropped until something else comes.
    is_trimming: bool,
    held: String,
    recipient: String,
}

impl<'a> Splitter<'a> {
    pub(crate) fn new(prompt: &str, conversation: &'a Conversation, defaults: &Defaults) -> Self {
        let ending = prompt.trim_end();
        // A thought that the prompt opens is read as if the reply had opened it.
        let opened_thought = ending.strip_suffix(THINK).map_or("", |before| &prompt[before.len()..]);
        let has_channels = ending.ends_with(HEADER);
        Self {
            conversation,
            has_channels,
            keeps_thought: conversation.keeps_reasoning_in_content(defaults),
            state: if has_channels { State::Header } else { State::Start },
            is_trimming: false,
            held: opened_thought.into(),
            recipient: String::new(),
        }
    }

    pub(crate) fn push(&mut self, text: &str, out: &mut Piece) {
        self.held += text;
        while self.advance(out) {}
    }

    /// Releases what it can, and tells whether the state has changed.
    fn advance(&mut self, out: &mut Piece) -> bool {
        if self.is_trimming {
            self.held.drain(..self.held.len() - self.held.trim_start().len());
            self.is_trimming = self.held.is_empty();
        }
        let may_call = !self.conversation.tools.is_empty();
        let ends: &[&str] = match self.state {
            State::Calls => return false,
            State::Start => return self.begin(may_call),
            State::Header => return self.read_header(out),
            _ if self.has_channels => &[END_OF_MESSAGE],
            State::Reasoning => &[END_OF_THOUGHT],
            State::Content if may_call => &OPENERS,
            State::Content => &[],
        };
        let found = find(&self.held, ends);
        let end = found.map_or_else(|| settled(&self.held, ends), |(start, _)| start);
        let is_kept_thought = self.state == State::Reasoning && self.keeps_thought;
        // Space before a marker is dropped with it, and so is held too.
        let released = if ends.is_empty() || is_kept_thought { end } else { self.held[..end].trim_end().len() };
        self.section(out).extend(self.held.drain(..released));
        let Some((_, marker)) = found else { return false };
        if is_kept_thought {
            out.content += marker;
        }
        self.state = match marker {
            END_OF_MESSAGE => State::Header,
            END_OF_THOUGHT => State::Start,
            _ => State::Calls,
        };
        self.is_trimming = marker == END_OF_THOUGHT && !self.keeps_thought;
        if self.state != State::Calls {
            self.held.drain(..end - released + marker.len());
        }
        true
    }

    /// Where text goes in the present state.
    fn section<'p>(&self, out: &'p mut Piece) -> &'p mut String {
        if self.state == State::Reasoning && !self.keeps_thought { &mut out.reasoning } else { &mut out.content }
    }

    fn begin(&mut self, may_call: bool) -> bool {
        let text = self.held.trim_start();
        let calls: &[&str] = if may_call { &BARE_CALLS } else { &[] };
        if let Some(thought) = text.strip_prefix(THINK) {
            self.state = State::Reasoning;
            if !self.keeps_thought {
                self.held = thought.into();
                self.is_trimming = true;
            }
        } else if calls.iter().any(|call| text.starts_with(call)) {
            self.state = State::Calls;
        } else if calls.iter().chain([&THINK]).all(|start| !start.starts_with(text)) {
            self.state = State::Content;
        }
        self.state != State::Start
    }

    fn read_header(&mut self, out: &mut Piece) -> bool {
        let Some((header, body)) = self.held.split_once(BODY) else { return false };
        let recipient = header.split_once("to=functions.").and_then(|(_, rest)| rest.split([' ', '<']).next());
        self.state = match recipient {
            Some(_) => State::Calls,
            None if header.contains("analysis") => State::Reasoning,
            None => State::Content,
        };
        if self.state == State::Reasoning && self.keeps_thought {
            out.content += ANALYSIS;
        }
        self.recipient = recipient.unwrap_or_default().into();
        self.held = body.into();
        true
    }

    pub(crate) fn finish(self, out: &mut Piece) {
        let calls = match self.state {
            State::Calls if self.has_channels => calls::with_json(&self.recipient, &self.held).map(|call| vec![call]),
            State::Calls => calls::parse(&self.held, &OPENERS, &self.conversation.tools),
            _ => None,
        };
        let is_offered =
            |call: &calls::Call| self.conversation.tools.iter().any(|tool| tool["function"]["name"] == *call.name);
        match (calls.filter(|calls| !calls.is_empty() && calls.iter().all(is_offered)), self.state) {
            (Some(calls), _) => out.calls.extend(calls.into_iter().take(if self.conversation.calls_in_parallel {
                usize::MAX
            } else {
                1
            })),
            (None, State::Header) if self.held.contains("<|channel|>") => {}
            (None, _) => self.section(out).push_str(&self.held),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::request::Fields;

    /// Reasoning, content and calls, which must be the same wherever the reply is cut.
    fn split(prompt: &str, reply: &str) -> [String; 3] {
        split_with(&Defaults::default(), prompt, reply)
    }

    fn split_with(defaults: &Defaults, prompt: &str, reply: &str) -> [String; 3] {
        let properties = json!({"city": {"type": "string"}, "days": {"type": "integer"}});
        let tools =
            json!([{"type": "function", "function": {"name": "rain", "parameters": {"properties": properties}}}]);
        let body = json!({"messages": [{"role": "user", "content": ""}], "tools": tools}).to_string();
        let conversation = Conversation::new(&mut Fields::parse(body.as_bytes()).unwrap()).unwrap();
        let in_pieces = |size: usize| {
            let (mut splitter, mut out) = (Splitter::new(prompt, &conversation, defaults), Piece::default());
            reply
                .chars()
                .collect::<Vec<_>>()
                .chunks(size)
                .for_each(|piece| splitter.push(&String::from_iter(piece), &mut out));
            splitter.finish(&mut out);
            [
                out.reasoning,
                out.content,
                out.calls.iter().map(|call| format!("{}{}", call.name, call.arguments)).collect(),
            ]
        };
        (1..9).for_each(|size| assert_eq!(in_pieces(size), in_pieces(999), "in pieces of {size}"));
        in_pieces(1)
    }

    #[test]
    fn reasoning_is_parted_from_content() {
        assert_eq!(split("", "<think>\nhm\n</think>\n\nYes <b> \n"), ["hm", "Yes <b> \n", ""]);
        assert_eq!(split("assistant\n<think>\n", "a < b</think>So."), ["a < b", "So.", ""]);
        assert_eq!(split("", " no <think> here"), ["", " no <think> here", ""]);
        assert_eq!(split("<think>", "cut short</thi"), ["cut short</thi", "", ""]);
        let channels = "<|channel|>analysis<|message|>hm<|end|>assistant<|channel|>final<|message|>Yes.";
        assert_eq!(split(HEADER, channels), ["hm", "Yes.", ""]);
    }

    /// As llama.cpp's tests/test-chat.cpp expects of the reasoning format `none`.
    #[test]
    fn reasoning_can_stay_in_the_content() {
        let defaults = Defaults { reasoning_in_content: true, ..Defaults::default() };
        let whole = "<think>\nhm\n</think>\n\nYes.";
        assert_eq!(split_with(&defaults, "", whole), ["", whole, ""]);
        assert_eq!(split_with(&defaults, "assistant\n<think>\n", "hm\n</think>\n\nYes."), ["", whole, ""]);
        let call = r#"<think>no <tool_call> yet</think><tool_call>{"name": "rain", "arguments": {}}</tool_call>"#;
        assert_eq!(split_with(&defaults, "", call), ["", "<think>no <tool_call> yet</think>", "rain{}"]);
        let channels = "<|channel|>analysis<|message|>hm<|end|>assistant<|channel|>final<|message|>Yes.";
        assert_eq!(split_with(&defaults, HEADER, channels), ["", "<|channel|>analysis<|message|>hm<|end|>Yes.", ""]);
    }

    #[test]
    fn each_family_s_calls_are_read() {
        const CALL: &str = r#"rain{"city":"12","days":3}"#;
        for reply in [
            r#"<tool_call>{"name": "rain", "arguments": {"city": "12", "days": 3}}</tool_call>"#,
            "<tool_call>\n<function=rain>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
            "<tool_call>rain<arg_key>city</arg_key><arg_value>12</arg_value>\n<arg_key>days</arg_key>\n<arg_value>3</arg_value></tool_call>",
            r#"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>rain<｜tool▁sep｜>{"city": "12", "days": 3}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"#,
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>rain\n```json\n{\"city\": \"12\", \"days\": 3}\n```<｜tool▁call▁end｜>",
            r#"<|tool_call|>[{"name": "rain", "arguments": {"city": "12", "days": 3}}]"#,
        ] {
            assert_eq!(split("", &format!("Wait.\n\n{reply}\n{reply}")), ["", "Wait.", &CALL.repeat(2)], "{reply}");
        }
        assert_eq!(split("", r#"{"name": "rain", "parameters": {"city": "12", "days": 3}}"#), ["", "", CALL]);
        let addressed = r#"<|channel|>commentary to=functions.rain <|constrain|>json<|message|>{"city":"12","days":3}"#;
        assert_eq!(split(HEADER, addressed), ["", "", CALL]);
    }

    #[test]
    fn what_is_no_call_stays_text() {
        for reply in [
            r#"See <tool_call>{"name": "rain", "argum"#,
            r#"{"name": "Ada"}"#,
            "<tool_call><function=rain><parameter=city>Os",
        ] {
            assert_eq!(split("", reply), ["", reply, ""]);
        }
    }
}
