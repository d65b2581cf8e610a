mod calls;
mod stops;

use hotseat_checkpoint::Checkpoint;
use hotseat_test_models::{TinyModel, VOCABULARY};
use serde_json::json;

use super::channels::MESSAGE_START;
use super::*;

const END_TOKEN: u32 = VOCABULARY as u32 - 1;
const CHANNELS: &str = "<|channel|>analysis<|message|>hm<|end|>assistant<|channel|>final<|message|>Yes.";

/// The events of a reply, joined by kind.
#[derive(Debug, Default, PartialEq)]
struct Parts {
    thought: String,
    content: String,
    /// Each call's name and then its arguments.
    calls: String,
    headers: String,
}

impl Parts {
    fn text(thought: &str, content: &str) -> Self {
        Self { thought: thought.into(), content: content.into(), ..Self::default() }
    }

    /// Also checks that the events of calls come as [`Event`] promises. A broken call counts as content.
    fn of(events: Vec<Event>) -> Self {
        let mut parts = Self::default();
        // The name and the arguments of the call that has begun.
        let mut open_call: Option<String> = None;
        for event in events {
            match (event, &mut open_call) {
                (Event::Thought(text), None) if !text.is_empty() => parts.thought += &text,
                (Event::Content(text), None) if !text.is_empty() => parts.content += &text,
                (Event::Header(text), None) => parts.headers += &text,
                (Event::CallStart(name), None) => open_call = Some(name),
                (Event::Arguments(text), Some(streamed)) if !text.is_empty() => *streamed += &text,
                (Event::Call(call), Some(streamed)) => {
                    assert_eq!(*streamed, format!("{}{}", call.name, call.arguments_text));
                    assert_eq!(call.arguments, call.arguments_text.parse::<serde_json::Value>().unwrap());
                    parts.calls += streamed;
                    open_call = None;
                }
                (Event::BrokenCall(text), Some(_)) => {
                    parts.content += &text;
                    open_call = None;
                }
                (event, _) => panic!("{event:?} is out of place"),
            }
        }
        assert_eq!(open_call, None);
        parts
    }
}

/// A turn that may call the tool `rain`.
fn turn(prompt: &str, begun: &str) -> Turn {
    let properties = json!({"city": {"type": "string"}, "days": {"type": "integer"}});
    let tool = json!({"type": "function", "function": {"name": "rain", "parameters": {"properties": properties}}});
    Turn { tools: vec![tool], ..Turn::new(prompt, begun) }
}

/// `size` is in characters.
fn read_in_pieces(turn: &Turn, reply: &str, size: usize, ending: Ending) -> Parts {
    let characters: Vec<char> = reply.chars().collect();
    let mut splitter = Splitter::new(turn.clone());
    let mut events = Vec::new();
    for piece in characters.chunks(size) {
        splitter.push(&String::from_iter(piece), &mut events);
    }
    splitter.finish(ending, &mut events);
    Parts::of(events)
}

/// Also checks that the parts are the same wherever the reply is cut.
#[track_caller]
fn split_ending(turn: &Turn, reply: &str, ending: Ending) -> Parts {
    let whole = read_in_pieces(turn, reply, reply.len(), ending);
    for size in 1..9 {
        assert_eq!(read_in_pieces(turn, reply, size, ending), whole, "in pieces of {size}: {reply:.500}");
    }
    whole
}

#[track_caller]
fn split_turn(turn: &Turn, reply: &str) -> Parts {
    split_ending(turn, reply, Ending::ByModel)
}

#[track_caller]
fn split(prompt: &str, reply: &str) -> Parts {
    split_turn(&turn(prompt, ""), reply)
}

#[test]
fn a_thought_is_parted_from_content() {
    assert_eq!(split("", "<think>\nhm\n</think>\n\nYes <b> \n"), Parts::text("hm", "Yes <b> \n"));
    assert_eq!(split("assistant\n<think>\n", "a < b</think>So."), Parts::text("a < b", "So."));
    assert_eq!(split("", " no <think> here"), Parts::text("", " no <think> here"));
    assert_eq!(split("<think>", "cut short</thi"), Parts::text("cut short</thi", ""));
    assert_eq!(split(MESSAGE_START, CHANNELS), Parts::text("hm", "Yes."));
}

#[test]
fn a_thought_that_the_assistant_has_begun_goes_on() {
    let reply = " on\n</think>\n\nYes.";
    let continued = |template: &str, begun: &str| turn(&format!("{template}{begun}"), begun);
    // The message opens the thought, or the template does.
    assert_eq!(split_turn(&continued("assistant\n", "<think>\nGo"), reply), Parts::text(" on", "Yes."));
    assert_eq!(split_turn(&continued("assistant\n<think>\n", "Go"), reply), Parts::text(" on", "Yes."));
    let kept = Turn { keeps_thought_in_content: true, ..continued("assistant\n", "<think>\nGo") };
    assert_eq!(split_turn(&kept, reply), Parts::text("", reply));

    let analysis = continued(MESSAGE_START, "<|channel|>analysis<|message|>Go");
    let messages = " on<|end|>assistant<|channel|>final<|message|>Yes.";
    assert_eq!(split_turn(&analysis, messages), Parts::text(" on", "Yes."));
}

#[test]
fn no_thought_is_open_once_it_is_closed_or_if_another_turn_opened_it() {
    for (template, begun) in [
        ("assistant\n", "<think>hm</think>So"),
        ("assistant\n<think>\n", "hm</think>So"),
        ("assistant\n<think>\n\n</think>\n\n", "So"),
        ("assistant\n", "The tag <think> is"),
        ("user\nWhat is <think>\nassistant\n", ""),
        ("user\nWhat is <think>\nassistant\n", "It is"),
        ("assistant\n<think>cut short\nuser\nGo on.\nassistant\n", ""),
        ("user\n<|start|>assistant<|channel|>analysis<|message|>\nassistant\n", ""),
        ("<|start|>assistant<|channel|>final<|message|>", "So"),
    ] {
        let prompt = format!("{template}{begun}");
        assert_eq!(split_turn(&turn(&prompt, begun), " it is."), Parts::text("", " it is."), "{prompt}");
    }
}

/// As llama.cpp's tests/test-chat.cpp expects of the reasoning format `none`.
#[test]
fn a_thought_can_stay_in_the_content() {
    let keep = |prompt: &str, reply: &str| {
        let turn = Turn { keeps_thought_in_content: true, ..turn(prompt, "") };
        split_turn(&turn, reply)
    };
    let whole = "<think>\nhm\n</think>\n\nYes.";
    assert_eq!(keep("", whole), Parts::text("", whole));
    assert_eq!(keep("assistant\n<think>\n", "hm\n</think>\n\nYes."), Parts::text("", whole));
    assert_eq!(
        keep("", r#"<think>no <tool_call> yet</think><tool_call>{"name": "rain", "arguments": {}}</tool_call>"#),
        Parts { calls: "rain{}".into(), ..Parts::text("", "<think>no <tool_call> yet</think>") }
    );
    assert_eq!(keep(MESSAGE_START, CHANNELS), Parts::text("", "<|channel|>analysis<|message|>hm<|end|>Yes."));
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
        // GLM-4.5 ends each part with a line break.
        "<tool_call>rain\n<arg_key>city</arg_key>\n<arg_value>12</arg_value>\n<arg_key>days</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
        r#"<|tool_call>call:rain{city:<|"|>12<|"|>,days:3}<tool_call|>"#,
        r#"<|tool_call|>[{"name": "rain", "arguments": {"city": "12", "days": 3}}]"#,
    ] {
        let twice = Parts { calls: CALL.repeat(2), ..Parts::text("", "Wait.") };
        assert_eq!(split("", &format!("Wait.\n\n{reply}\n{reply}")), twice, "{reply}");
    }
    let once = Parts { calls: CALL.into(), ..Parts::default() };
    assert_eq!(split("", r#"{"name": "rain", "parameters": {"city": "12", "days": 3}}"#), once);
    let addressed = r#"<|channel|>commentary to=functions.rain <|constrain|>json<|message|>{"city":"12","days":3}"#;
    assert_eq!(split(MESSAGE_START, addressed), once);
}

#[test]
fn what_is_no_call_stays_text() {
    for reply in [r#"See <tool_call>{"name": "rain", "argum"#, r#"{"name": "Ada"}"#] {
        assert_eq!(split("", reply), Parts::text("", reply));
    }
}

#[test]
fn a_header_is_reported_only_if_it_says_more_than_its_channel() {
    for cut_short in ["", "assistant", "assistant<|channel|>", "assistant<|channel|>fin"] {
        let reply = format!("<|channel|>analysis<|message|>hm<|end|>{cut_short}");
        assert_eq!(split(MESSAGE_START, &reply), Parts::text("hm", ""), "{reply}");
    }
    let stray = "<|channel|>commentary 2?";
    let parts = Parts { headers: stray.into(), ..Parts::text("", "Yes.") };
    assert_eq!(split(MESSAGE_START, &format!("{stray}<|message|>Yes.")), parts);
    for not_on_offer in ["<|channel|>commentary to=functions.snow", "<|channel|>analysis to=python"] {
        let content = format!("{not_on_offer}\n1 + 1");
        assert_eq!(split(MESSAGE_START, &format!("{not_on_offer}<|message|>1 + 1")), Parts::text("", &content));
    }
    assert_eq!(split(MESSAGE_START, "No header at all."), Parts::text("", "No header at all."));
}

/// Gemma 4's markers and notation are those of llama.cpp's models/templates/google-gemma-4-31B-it.jinja. Its slips are
/// those that common/parsers/gemma4.cpp there allows for.
const GEMMA_TURN: &str = "<bos><|turn>user\nHi<turn|>\n<|turn>model\n";

#[test]
fn gemma_s_channel_is_a_thought_wherever_it_stands() {
    for (reply, thought, content) in [
        ("<|channel>thought\nhm <b>\n<channel|>Yes. \n", "hm <b>", "Yes. \n"),
        ("<|channel>thought\n<channel|>Yes.", "", "Yes."),
        ("<|channel><|channel> thought\nthoughts<channel|>Yes.", "thoughts", "Yes."),
        ("<|channel>no name<channel|>Yes.", "no name", "Yes."),
        ("Yes, <|channel>thought\nhm<channel|>I do.", "hm", "Yes, I do."),
        ("Yes.<channel|>", "", "Yes."),
        ("<|channel>thought\nA </think> and a <|tool_call>", "A </think> and a <|tool_call>", ""),
        ("<|channel>thou", "", ""),
    ] {
        assert_eq!(split(GEMMA_TURN, reply), Parts::text(thought, content), "{reply}");
        let kept = Turn { keeps_thought_in_content: true, ..turn(GEMMA_TURN, "") };
        assert_eq!(split_turn(&kept, reply), Parts::text("", reply));
    }
    // Another model may be talking about Gemma.
    let quoted = "It ends with <channel|>, after <|channel>thought.";
    assert_eq!(split(&format!("user\n{GEMMA_TURN}\nassistant\n"), quoted), Parts::text("", quoted));
}

#[test]
fn gemma_s_template_may_open_the_thought_or_close_it() {
    let open = format!("{GEMMA_TURN}<|channel>thought\n");
    assert_eq!(split(&open, "hm\n<channel|>Yes."), Parts::text("hm", "Yes."));
    assert_eq!(split(&format!("{open}<channel|>"), "Yes."), Parts::text("", "Yes."));
    let begun = "<|channel>thought\nGo";
    assert_eq!(
        split_turn(&turn(&format!("{GEMMA_TURN}{begun}"), begun), " on<channel|>Yes."),
        Parts::text(" on", "Yes.")
    );
}

#[test]
fn gemma_s_arguments_become_json() {
    for (written, want) in [
        ("{}", json!({})),
        ("{a:-1.5e3,b:true,c:null,d:None,e:[]}", json!({"a": -1500.0, "b": true, "c": null, "d": null, "e": []})),
        (r#"{a:{b:[1,{c:<|"|><|"|>},[2]]},my key:2}"#, json!({"a": {"b": [1, {"c": ""}, [2]]}, "my key": 2})),
        (r#"{a:<|"|> "é\n",b:}<tool_call|><|"|>}"#, json!({"a": r#" "é\n",b:}<tool_call|>"#})),
        (r#"{ <|"|>a:b<|"|>: [ 1, 2 ], "c": "\"", 'd': 'e' }"#, json!({"a:b": [1, 2], "c": "\"", "d": "e"})),
    ] {
        let reply = format!("<|channel>thought\nhm<channel|><|tool_call>call:rain{written}<tool_call|>");
        let parts = split(GEMMA_TURN, &reply);
        assert_eq!(parts.calls.strip_prefix("rain").unwrap().parse::<serde_json::Value>().unwrap(), want);
        assert_eq!(Parts { calls: String::new(), ..parts }, Parts::text("hm", ""));
    }
    let endless = format!("rain{{a:{}", "[".repeat(100_000));
    for no_call in [r#"rain{a:<|"|>Os"#, "rain{a:Oslo}<tool_call|>", "snow{}<tool_call|>", &endless] {
        let reply = format!("<|tool_call>call:{no_call}");
        assert!(split(GEMMA_TURN, &reply) == Parts::text("", &reply), "{reply:.50}");
    }
}

/// It has a token for each byte.
fn tokenizer() -> Tokenizer {
    let folder = TinyModel::mixtral().save();
    Checkpoint::open(folder.path()).unwrap().tokenizer().unwrap()
}

/// Pushes each byte of `text`, and leaves the [`Event::Token`]s out.
fn push_text(reply: &mut Reply, text: &str) -> Vec<Event> {
    let events = text.bytes().flat_map(|byte| reply.push(byte.into()));
    events.filter(|event| !matches!(event, Event::Token(_))).collect()
}

fn content(text: &str) -> Event {
    Event::Content(text.into())
}

#[test]
fn a_stop_string_is_found_across_tokens_and_a_false_start_is_released() {
    let tokenizer = tokenizer();
    let rules = Rules { stops: vec!["éab".into(), "zz".into()], ..Rules::default() };
    let stop = Event::Stop(Stop::String("éab".into()));

    let mut reply = Reply::new(&tokenizer, rules.clone());
    assert_eq!(push_text(&mut reply, "xéa"), [content("x")]);
    assert_eq!(push_text(&mut reply, "céab and more"), [content("éac"), stop.clone()]);
    assert_eq!(reply.room(), 0);
    assert_eq!(reply.finish(Stop::Limit), []);

    let mut reply = Reply::new(&tokenizer, Rules { keeps_stop: true, ..rules });
    assert_eq!(push_text(&mut reply, "éa"), [content("é"), content("a")]);
    assert_eq!(push_text(&mut reply, "b and more"), [content("b"), stop]);
}

#[test]
fn an_end_token_or_the_limit_releases_what_was_held() {
    let tokenizer = tokenizer();
    let rules = Rules { most_tokens: Some(2), stops: vec!["abc".into()], ..Rules::default() };

    let mut reply = Reply::new(&tokenizer, rules.clone());
    assert_eq!(reply.push(b'a'.into()), [Event::Token(b'a'.into())]);
    assert_eq!(reply.push(END_TOKEN), [content("a"), Event::Stop(Stop::EndToken(END_TOKEN))]);

    let mut reply = Reply::new(&tokenizer, rules);
    assert_eq!(push_text(&mut reply, "abc"), []);
    assert_eq!(reply.finish(Stop::Limit), [content("ab"), Event::Stop(Stop::Limit)]);
}
