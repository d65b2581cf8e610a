//! Streams of replies whose events come in an order, or at moments, that a test's model cannot be made to produce.

use hotseat_runner::Stats;
use hotseat_runner::reply::{self, Event::*, Stop};
use serde_json::json;

use super::*;
use crate::event::{Part, Unsent};

const CHAT_APIS: [Dialect; 3] = [Dialect::Chat, Dialect::Messages, Dialect::Responses];

fn writer_of(dialect: Dialect) -> Box<dyn Writer> {
    let request = json!({"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "stream": true});
    let mut fields = Fields::parse(request.to_string().as_bytes()).unwrap();
    let layout = apis::translate(&mut fields, dialect).unwrap();
    writer(layout, Form::of(fields, dialect).unwrap(), "tiny")
}

fn data_of(chunks: Vec<Chunk>) -> Vec<Value> {
    let data = |chunk| match chunk {
        Chunk::Data(text) => serde_json::from_str(&text).ok(),
        Chunk::Typed(data) => Some(data),
        Chunk::Comment(_) => None,
    };
    chunks.into_iter().filter_map(data).collect()
}

/// The data of a stream in which each event is sent before the next one comes, and the model then ends its turn.
fn streamed(dialect: Dialect, events: &[reply::Event]) -> Vec<Value> {
    let mut writer = writer_of(dialect);
    let mut unsent = Unsent::new(true, 0);
    let mut chunks = Vec::new();
    for event in events {
        unsent.add(event.clone());
        if let Some(piece) = unsent.take_piece() {
            chunks.extend(writer.piece(&piece));
        }
    }
    unsent.add(reply::Event::Stop(Stop::EndToken(0)));
    chunks.extend(writer.end(&unsent.into_ending(1, Stats::default()).unwrap()));
    data_of(chunks)
}

fn arguments_in(stream: &[Value]) -> Vec<&str> {
    let places = ["/choices/0/delta/tool_calls/0/function/arguments", "/delta/partial_json"];
    let mut texts = Vec::new();
    for data in stream {
        texts.extend(places.iter().filter_map(|place| data.pointer(place)?.as_str()));
        if data["type"] == "response.function_call_arguments.delta" {
            texts.extend(data["delta"].as_str());
        }
    }
    texts.retain(|text| !text.is_empty());
    texts
}

fn is_cut_short(data: &Value) -> bool {
    data["choices"][0]["finish_reason"] == "length"
        || data["delta"]["stop_reason"] == "max_tokens"
        || data["type"] == "response.incomplete"
}

#[test]
fn a_broken_call_never_has_valid_arguments_and_its_reply_is_cut_short() {
    for dialect in CHAT_APIS {
        for (written, sent) in [
            (&[][..], &["{"][..]),
            (&[r#"{"a":"#, r#""b"#], &[r#"{"a":"#, r#""b"#]),
            (&[r#"{"a":{}"#, r#","b":1"#, "} "], &[r#"{"a":{"#, r#"},"b":1"#]),
        ] {
            let mut events = vec![CallStart("f".into())];
            events.extend(written.iter().map(|text| Arguments(text.to_string())));
            events.push(BrokenCall("as written".into()));
            let stream = streamed(dialect, &events);
            assert_eq!(arguments_in(&stream), sent, "{dialect:?}");
            assert!(stream.iter().any(is_cut_short), "{stream:?}");
        }
    }
}

#[test]
fn a_broken_call_leaves_what_came_before_it_complete() {
    let events = [Content("So.".into()), Thought("Hm.".into()), CallStart("g".into()), BrokenCall(String::new())];
    let found = |dialect, kind: &str, pointer: &str| -> Value {
        let stream = streamed(dialect, &events);
        let of_kind = stream.iter().filter(|data| data["type"] == kind || data["object"] == kind);
        of_kind.filter_map(|data| data.pointer(pointer).cloned()).collect()
    };
    let call_indices = found(Dialect::Chat, "chat.completion.chunk", "/choices/0/delta/tool_calls/0/index");
    assert_eq!(call_indices, json!([0, 0]));
    let blocks = found(Dialect::Messages, "content_block_start", "/content_block/type");
    assert_eq!(blocks, json!(["text", "thinking", "tool_use"]));
    assert_eq!(found(Dialect::Messages, "content_block_stop", "/index"), json!([0, 1, 2]));
    let statuses = found(Dialect::Responses, "response.output_item.done", "/item/status");
    assert_eq!(statuses, json!(["completed", "completed", "incomplete"]));
}

#[test]
fn a_stream_ends_at_a_broken_call() {
    let mut unsent = Unsent::new(true, 0);
    unsent.add(CallStart("f".into()));
    unsent.add(Arguments(r#"{"a":1,"#.into()));
    unsent.take_piece().unwrap();
    // One token may bring all of these.
    for event in [BrokenCall("f(".into()), Content("Again.".into()), CallStart("g".into())] {
        unsent.add(event);
        assert!(unsent.has_stopped());
    }
    let ending = unsent.into_ending(1, Stats::default()).unwrap();
    assert_eq!(ending.rest.parts, [Part::BrokenCall("f(".into())]);
    for dialect in CHAT_APIS {
        assert!(data_of(writer_of(dialect).end(&ending)).iter().any(is_cut_short), "{dialect:?}");
    }
}

#[test]
fn a_broken_call_of_which_nothing_was_sent_is_content() {
    for is_stream in [false, true] {
        let mut unsent = Unsent::new(is_stream, 0);
        unsent.add(Content("So ".into()));
        unsent.add(CallStart("f".into()));
        unsent.add(Arguments("{".into()));
        unsent.add(BrokenCall("f(".into()));
        unsent.add(reply::Event::Stop(Stop::Limit));
        assert_eq!(unsent.into_ending(1, Stats::default()).unwrap().rest.parts, [Part::Content("So f(".into())]);
    }
}

#[test]
fn a_stream_that_waits_and_then_fails_says_both_in_its_own_form() {
    let refusal = Refusal::context_full(600, 512);
    let stream_of = |dialect| {
        let mut writer = writer_of(dialect);
        let mut chunks = writer.open();
        chunks.push(writer.keep_alive());
        chunks.extend(writer.fail(&refusal));
        data_of(chunks)
    };
    let kinds = |stream: &[Value]| -> Value { stream.iter().map(|data| data["type"].clone()).collect() };

    let messages = stream_of(Dialect::Messages);
    assert_eq!(kinds(&messages), json!(["ping", "error"]));
    assert!(messages[1]["error"]["message"].as_str().unwrap().starts_with("prompt is too long: 600 tokens > 512"));

    let responses = stream_of(Dialect::Responses);
    let want = ["response.created", "response.in_progress", "response.in_progress", "error", "response.failed"];
    assert_eq!(kinds(&responses), json!(want));
    assert_eq!(responses[4]["response"]["error"]["code"], "context_length_exceeded");
}
