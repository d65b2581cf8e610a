//! Calls as models write them. Every reply here is read in pieces of several sizes, with the same result.

use serde_json::Value;

use super::*;
use crate::reply::input::WORK;

const THINKING: &str = "assistant\n<think>\n";

/// A call of `rain` for Oslo in each family's form.
const FORMS: [&str; 14] = [
    "<tool_call>\n{\"name\": \"rain\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>",
    "<tool_call>\n<function=rain>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>rain<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
    r#"<|tool_call>call:rain{city:<|"|>Oslo<|"|>}<tool_call|>"#,
    r#"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>rain<｜tool▁sep｜>{"city": "Oslo"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"#,
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>rain\n```json\n{\"city\": \"Oslo\"}\n```<｜tool▁call▁end｜>",
    r#"<tool_call>[{"arguments": {"city": "Oslo"}, "name": "rain"}]"#,
    r#"<|tool_call|>[{"name": "rain", "arguments": {"city": "Oslo"}}]"#,
    r#"<|python_tag|>{"type": "function", "name": "rain", "parameters": {"city": "Oslo"}}"#,
    r#"<function=rain>{"city": "Oslo"}</function>"#,
    r#"[TOOL_CALLS] [{"name": "rain", "arguments": {"city": "Oslo"}, "id": "abcdefghi"}]"#,
    r#"[TOOL_CALLS]rain[ARGS]{"city": "Oslo"}"#,
    r#"[TOOL_CALLS]rain[CALL_ID]abcdefghi[ARGS]{"city": "Oslo"}"#,
    r#"[TOOL_CALLS]rain{"city": "Oslo"}"#,
];
const OSLO: &str = r#"rain{"city":"Oslo"}"#;

fn calling(calls: &str, thought: &str, content: &str) -> Parts {
    Parts { calls: calls.into(), ..Parts::text(thought, content) }
}

#[track_caller]
fn cut_off(prompt: &str, reply: &str) -> Parts {
    split_ending(&turn(prompt, ""), reply, Ending::CutOff)
}

/// Checks a reply that reads the same whether the model ends it or a limit does.
#[track_caller]
fn check(prompt: &str, reply: &str, want: &Parts) {
    assert_eq!(&split(prompt, reply), want, "{reply}");
    assert_eq!(&cut_off(prompt, reply), want, "cut off: {reply}");
}

fn qwen(key: &str, value: &str) -> String {
    format!("<tool_call>\n<function=rain>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>")
}

fn glm(key: &str, value: &str) -> String {
    format!("<tool_call>rain<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>")
}

#[test]
fn text_may_stand_around_and_between_calls() {
    for call in FORMS {
        check("", call, &calling(OSLO, "", ""));
        check("", &format!("{call}{call}\n"), &calling(&OSLO.repeat(2), "", ""));
        check("", &format!("One.{call}\nTwo.\n{call}Three."), &calling(&OSLO.repeat(2), "", "One.\n\nTwo.\n\nThree."));
        let only_one = Turn { calls_in_parallel: false, ..turn("", "") };
        assert_eq!(split_turn(&only_one, &call.repeat(2)), calling(OSLO, "", ""));
    }
}

#[test]
fn a_call_in_a_thought_counts_only_if_the_reply_ends_with_it() {
    let musing = "But wait. ".repeat(30);
    for call in FORMS {
        check(THINKING, &format!("Hm.\n\n{call}\n{call}\n"), &calling(&OSLO.repeat(2), "Hm.", ""));
        check(THINKING, &format!("Hm. {call}\n</think>No."), &Parts::text(&format!("Hm. {call}"), "No."));
        check(THINKING, &format!("{call} Yes.</think>{call}"), &calling(OSLO, &format!("{call} Yes."), ""));
        check(THINKING, &format!("{call} or\n{call}"), &calling(&OSLO.repeat(2), " or", ""));
        check(THINKING, &format!("{call}{musing}{call}"), &calling(OSLO, format!("{call}{musing}").trim(), ""));
        check(THINKING, &format!("{call}{musing}"), &Parts::text(&format!("{call}{musing}"), ""));
        check(THINKING, &format!("Hm.\n{call}\nThere."), &calling(OSLO, "Hm.\nThere.", ""));
        check(THINKING, &format!("Hm.\n{call}\n</think>\n\n"), &calling(OSLO, "Hm.", ""));
    }
    let half = "Like <function=rain><parameter=city>X";
    check(THINKING, &format!("{half}</think>{}", FORMS[1]), &calling(OSLO, half, ""));
    check(GEMMA_TURN, &format!("<|channel>thought\nHm.{}", FORMS[3]), &calling(OSLO, "Hm.", ""));
}

#[test]
fn the_end_of_a_thought_may_be_part_of_a_value() {
    let value = "a </think> b";
    for call in [qwen("city", value), glm("city", value)] {
        check(THINKING, &format!("Hm.\n{call}"), &calling(r#"rain{"city":"a </think> b"}"#, "Hm.", ""));
    }
    let half = "Like <function=rain><parameter=city>X";
    for answer in ["Yes.".to_owned(), "Yes. ".repeat(300)] {
        check(THINKING, &format!("{half}</think>{answer}"), &Parts::text(half, &answer));
    }
}

#[test]
fn a_stray_backtick_hides_no_call() {
    let long = "There. ".repeat(40);
    for call in FORMS.iter().filter(|call| !call.contains('`')) {
        check("", &format!("Let`s see. {call} {long}"), &calling(OSLO, "", &format!("Let`s see.\n\n{long}")));
    }
    check(THINKING, &format!("A `b. {}", qwen("city", "a`b")), &calling(r#"rain{"city":"a`b"}"#, "A `b.", ""));
}

#[test]
fn a_call_without_its_value_s_closing_tag_may_be_followed_by_text() {
    let call = FORMS[1].replace("</parameter>\n", "");
    check("", &format!("{call}\nThere."), &calling(OSLO, "", "There."));
    check(THINKING, &format!("{call}\n</think>"), &calling(OSLO, "", ""));
    // Here the limit may have cut off the rest of the value.
    for quoted in [FORMS[0], FORMS[1], "</function>"] {
        let reply = format!("<tool_call>\n<function=rain>\n<parameter=city>\n{quoted}\nand");
        assert_eq!(cut_off("", &reply), Parts::text("", &reply));
    }
}

#[test]
fn a_value_may_mention_another_of_the_tool_s_parameters() {
    for value in ["<parameter=days> is a tag", r#"a "<parameter=days>" b"#, "a `<arg_key>days</arg_key>` b"] {
        let inline = format!("<function=rain><parameter=city>{value}</parameter></function>");
        for call in [qwen("city", value), glm("city", value), inline] {
            let want = format!("rain{}", json!({"city": value}));
            check("", &format!("{call}\nThere."), &calling(&want, "", "There."));
        }
    }
}

#[test]
fn a_call_s_lines_may_end_with_carriage_returns() {
    check("", &qwen("city", "a\nb").replace('\n', "\r\n"), &calling(r#"rain{"city":"a\r\nb"}"#, "", ""));
    check("", &qwen("city", "a\r"), &calling(r#"rain{"city":"a\r"}"#, "", ""));
}

#[test]
fn gpt_oss_may_leave_out_the_end_of_a_message() {
    for channel in ["analysis", "commentary"] {
        let call = format!(r#"<|channel|>{channel} to=functions.rain<|message|>{{"city": "Oslo"}}"#);
        check(MESSAGE_START, &format!("<|channel|>analysis<|message|>Hm.{call}"), &calling(OSLO, "Hm.", ""));
        check(MESSAGE_START, &format!("<|channel|>commentary<|message|>So.{call}"), &calling(OSLO, "", "So."));
    }
    let mention = "It writes `<|channel|>final` first.";
    check(MESSAGE_START, &format!("<|channel|>final<|message|>{mention}"), &Parts::text("", mention));
}

#[test]
fn a_mention_is_no_call() {
    let mut mentions = vec![
        "I use <tool_call> and </tool_call> tags.".to_owned(),
        "Write `<tool_call>`, `<function=rain>` or [TOOL_CALLS] first.".to_owned(),
        "So <function=rain> it is: <tool_call>rain or shine.".to_owned(),
        r#"It takes {"name": "rain", "arguments": {"city": "Oslo"}}."#.to_owned(),
        r#"It takes <tool_call>{"name": "rain", "arguments": {...}}</tool_call> as a rule."#.to_owned(),
        "```xml\n<function=rain>\n<parameter=city>\n```".to_owned(),
        "rain\nrain [1] {a} call:rain".to_owned(),
    ];
    for call in FORMS.iter().filter(|call| !call.contains('`')) {
        mentions.push(format!("Like this:\n```\n{call}\n```"));
        mentions.push(format!("~~~\n{call}\n~~~\nSee?"));
        mentions.push(format!("Like `{}`.", call.replace('\n', "")));
    }
    for mention in mentions {
        check("", &mention, &Parts::text("", &mention));
        for call in FORMS {
            check("", &format!("{mention}\n{call}"), &calling(OSLO, "", &mention));
        }
    }
    for unclosed in ["It`s so.", "```\nls\n"] {
        check("", &format!("{unclosed}{}", FORMS[1]), &calling(OSLO, "", unclosed.trim()));
    }
}

/// The missing `</parameter>` is from vLLM's tests/tool_parsers/test_qwen3coder_tool_parser.py.
#[test]
fn tags_may_be_missing() {
    let want = calling(r#"rain{"city":"Oslo","days":3}"#, "", "So.");
    for call in [
        "<function=rain>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        "<tool_call><function=rain><parameter=city>Oslo</parameter><parameter=days>3</parameter></function>",
        "<tool_call><function=rain><parameter=city>Oslo</parameter><parameter=days>3</parameter></tool_call>",
        "<tool_call><function=rain><parameter=city>Oslo</parameter><parameter=days>3</parameter>",
        "<function=rain>\n<parameter=city>\nOslo\n<parameter=days>\n3\n</function>\n</tool_call>",
        "<function=rain>\n<parameter=city>\nOslo</parameter><parameter=days>\n3</parameter></function>",
        "<function=rain>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_",
        "rain<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key><arg_value>3</arg_value>",
        "<tool_call>raincity</arg_key><arg_value>Oslo</arg_value><arg_key>days</arg_key>3</arg_value></tool_call>",
        "<tool_call>rain<arg_key>city</arg_key><arg_value>Oslo<arg_key>days</arg_key><arg_value>3</tool_call>",
        "{\"name\": \"rain\", \"arguments\": {\"city\": \"Oslo\", \"days\": 3}}\n</tool_call>",
        r#"<tool_call>{"name": "rain", "arguments": {"city": "Oslo", "days": 3}"#,
        r#"<tool_call>{"name": "rain", "arguments": {"city": "Oslo", "days": 3</tool_call>"#,
        r#"rain[ARGS]{"city": "Oslo", "days": 3}"#,
        r#"call:rain{city:<|"|>Oslo<|"|>,days:3}"#,
    ] {
        check("", &format!("So.\n{call}"), &want);
    }
    let unclosed = "<tool_call>\n<function=rain>\n<parameter=city>\nOslo\n</function>\n</tool_call>\n";
    check("", &unclosed.repeat(2), &calling(&OSLO.repeat(2), "", ""));
}

#[test]
fn only_the_model_can_end_a_call_in_the_middle() {
    for call in [
        "<tool_call>\n<function=rain>\n<parameter=city>\nOslo",
        "<tool_call>rain<arg_key>city</arg_key><arg_value>Oslo",
        r#"<tool_call>{"name": "rain", "arguments": {"city": "Oslo""#,
    ] {
        assert_eq!(split("", call), calling(OSLO, "", ""));
        assert_eq!(cut_off("", call), Parts::text("", call));
    }
    let mut needs_days = turn("", "");
    needs_days.tools[0]["function"]["parameters"]["required"] = json!(["days"]);
    let city = "<function=rain><parameter=city>Oslo</parameter>";
    assert_eq!(split_ending(&needs_days, city, Ending::CutOff), Parts::text("", city));
}

#[test]
fn a_call_that_is_cut_anywhere_is_whole_or_is_content() {
    for call in FORMS {
        for (len, _) in call.char_indices().skip(1) {
            let reply = format!("So. {}", &call[..len]);
            let parts = cut_off("", &reply);
            assert!(parts == Parts::text("", &reply) || parts.calls == OSLO, "{reply}: {parts:?}");
        }
    }
}

#[test]
fn a_value_may_hold_tags() {
    let mut values = vec![
        r#"find "<tool_call>" and "</tool_call>" here"#,
        r#"end = "</parameter>"; next = "</arg_value>"; last = "</function>""#,
        r#"end = "</parameter></function></tool_call>" or "</arg_value></tool_call>"."#,
        "a\n</parameter>\nb\n</function>\nc\n</tool_call>\nd",
        "<parameter=x> opens, and <arg_key>x</arg_key><arg_value> too",
        "<parameter=x>1</parameter> and </think> and ``` and \\n",
        "\n  indented\n\n",
        "",
    ];
    values.extend(FORMS);
    for value in values {
        let arguments = json!({"city": value});
        let want = format!("rain{arguments}");
        let in_json = format!("<tool_call>{}</tool_call>", json!({"name": "rain", "arguments": arguments}));
        for call in [qwen("city", value), glm("city", value), in_json] {
            check("", &call, &calling(&want, "", ""));
            check("", &format!("{call}\n{}", FORMS[1]), &calling(&format!("{want}{OSLO}"), "", ""));
        }
    }
}

#[test]
fn json_may_be_loose() {
    for (body, want) in [
        (r#"{"name": "rain"}"#, json!({})),
        (r#"{"name": "rain", "arguments": null}"#, json!({})),
        (r#"{"name": "rain", "arguments": ""}"#, json!({})),
        (r#"{"name": "rain", "arguments": "{\"city\": 1.10}"}"#, json!({"city": "1.10"})),
        (r#"{"arguments": {"city": 12, "days": "3"}, "name": "rain"}"#, json!({"city": "12", "days": 3})),
        (r#"{"type": "function", "function": {"name": "rain", "arguments": {"days": 3,}}}}"#, json!({"days": 3})),
        ("{\"name\": \"rain\", \"arguments\": {\"city\": \"a\n\tb\"}}", json!({"city": "a\n\tb"})),
        (r#"{"name": "rain", "arguments": {"city": "\d\u00e9\ud83d\ude00\\\/"}}"#, json!({"city": r"\dé😀\/"})),
        (r"{'name': 'rain', 'arguments': {'city': 'it\'s', 'x': [True]}}", json!({"city": "it's", "x": [true]})),
        ("```json\n{\"name\": \"rain\", \"arguments\": {}}\n```", json!({})),
        ("rain", json!({})),
        ("<function=rain>\n</function>", json!({})),
    ] {
        check("", &format!("<tool_call>\n{body}\n</tool_call>"), &calling(&format!("rain{want}"), "", ""));
    }
    let call = r#"{"name": "rain", "parameters": {"city": "Oslo"}}"#;
    for several in [format!("{call}; {call}"), format!("[{call}, {call}]"), format!("<tool_call>{call}\n{call}")] {
        check("", &several, &calling(&OSLO.repeat(2), "", ""));
    }
}

#[test]
fn what_cannot_be_read_is_content() {
    for text in [
        r#"<tool_call>{"name": "snow", "arguments": {}}</tool_call>"#,
        r#"<tool_call>{"name": "rain", "city": "Oslo"}</tool_call>"#,
        r#"<tool_call>{"name": "rain", "arguments": [1]}</tool_call>"#,
        r#"<tool_call>{"name": "rain", "arguments": {"city": "say "hi""}}</tool_call>"#,
        "<tool_call><function=rainbow></function></tool_call>",
        "<tool_call><function=rain><city>Oslo</city></function></tool_call>",
        "[TOOL_CALLS]rainbow[ARGS]{}",
        r#"{"name": "rain"}"#,
    ] {
        check("", text, &Parts::text("", text));
        check("", &format!("{text}\n{}", FORMS[0]), &calling(OSLO, "", text));
    }
}

/// The text of the value `a`, which has this schema, in a reply's only call.
#[track_caller]
fn typed(schema: &Value, reply: &str) -> String {
    let definitions = json!({
        "Text": {"type": "string"},
        "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/Text"}]},
        "Tree": {"type": "object", "properties": {"id": {"$ref": "#/$defs/Text"}, "more": {"items": {"$ref": "#/$defs/Tree"}}}},
    });
    let mut turn = turn("", "");
    turn.tools[0]["function"]["parameters"] = json!({"properties": {"a": schema}, "$defs": definitions});
    let calls = split_turn(&turn, reply).calls;
    calls.strip_prefix(r#"rain{"a":"#).and_then(|rest| rest.strip_suffix('}')).expect(reply).to_owned()
}

#[test]
fn a_value_takes_its_type_from_the_schema() {
    const LONG: &str = "123456789012345678901234567890";
    let long_text = format!("\"{LONG}\"");
    let tree = json!({"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Tree"}]});
    for (schema, written, want) in [
        (json!({"type": "string"}), "null", r#""null""#),
        (json!({"type": ["null", "string"]}), "10115", r#""10115""#),
        (json!({"type": ["null", "string"]}), "null", "null"),
        (json!({"type": "string", "nullable": true}), "None", "null"),
        (json!({"enum": ["1", "2"]}), "2", r#""2""#),
        (json!({"enum": [1, "2"]}), "2", r#""2""#),
        (json!({"enum": [1, "2"]}), "1", "1"),
        (json!({"oneOf": [{"const": "true"}, {"const": "off"}]}), "true", r#""true""#),
        (json!({"allOf": [{"type": ["string", "integer"]}, {"$ref": "#/$defs/Text"}]}), "1", r#""1""#),
        (json!({"$ref": "#/$defs/Loop"}), "1", r#""1""#),
        (json!({"$ref": "#/properties/a"}), "1", "1"),
        (json!({"type": "boolean"}), "TRUE", "true"),
        (json!({"type": "integer"}), " 007 ", "7"),
        (json!({"type": "integer"}), "\"7\"", "7"),
        (json!({"type": "integer"}), "ten", r#""ten""#),
        (json!({"type": "integer"}), "1.10", r#""1.10""#),
        (json!({"type": "integer"}), LONG, LONG),
        (json!({"type": "number"}), "1.10", "1.10"),
        (json!({"type": "number"}), "1e999", r#""1e999""#),
        (json!({"type": ["number", "string"]}), "1.10", r#""1.10""#),
        (json!({"type": ["number", "string"]}), "1.5", "1.5"),
        (json!({}), "1.10", r#""1.10""#),
        (json!({}), LONG, &long_text),
        (json!({}), "12", "12"),
        (json!({}), "{a: 1}", r#""{a: 1}""#),
        (json!({}), "[1.10]", "[1.10]"),
        (json!({"type": "array", "prefixItems": [{"type": "string"}]}), "[1.10, 2, 'x']", r#"["1.10",2,"x"]"#),
        (tree.clone(), r#"{"more": [{"id": 1.10}]}"#, r#"{"more":[{"id":"1.10"}]}"#),
    ] {
        assert_eq!(typed(&schema, &qwen("a", written)), want, "{schema}");
        assert_eq!(typed(&schema, &glm("a", written)), want, "{schema}");
    }
    let gemma = "<|tool_call>call:rain{a:{id:Oslo,more:[{id:1.10}]}}<tool_call|>";
    assert_eq!(typed(&tree, gemma), r#"{"id":"Oslo","more":[{"id":"1.10"}]}"#);
    assert_eq!(typed(&json!({"type": "array"}), r#"[TOOL_CALLS]rain[ARGS]{"a": "[1]"}"#), "[1]");
}

#[test]
fn gpt_oss_s_headers_may_be_out_of_order_or_never_end() {
    const THOUGHT: &str = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    for header in [
        " to=functions.rain<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=functions.rain code<|message|>",
        "<|channel|>commentary to=rain<|channel|>commentary<|message|>",
        "<|channel|>commentary <|constrain|>functions.rain<|message|>",
        "<|channel|>commentary? to=functions.rain<|message|>",
        "<|channel|>commentary to=functions.rain <|constrain|>json",
        "<|channel|>commentary to=functions.rain ",
    ] {
        let call = format!(r#"{header}{{"city": "Oslo"}}"#);
        check(MESSAGE_START, &format!("{THOUGHT}{call}"), &calling(OSLO, "Hm.", ""));
        let several = format!("{call}<|call|><|start|>assistant{call}<|start|>assistant<|channel|>final<|message|>So.");
        check(MESSAGE_START, &several, &calling(&OSLO.repeat(2), "", "So."));
    }
    let long = "Yes. ".repeat(100);
    for (reply, thought, content) in [
        (format!("{THOUGHT}<|channel|>final Yes."), "Hm.", "Yes."),
        (format!("{THOUGHT}<|channel|>final {long}"), "Hm.", &long),
        ("<|channel|>analysis Yes.".to_owned(), "", "Yes."),
        ("<|channel|>I cannot.".to_owned(), "", "I cannot."),
        ("<|channel|>final Yes.<|message|>".to_owned(), "", "Yes.\n"),
        ("<|channel|>analysis Hm.<|channel|>final<|message|>Yes.".to_owned(), "Hm.", "Yes."),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Yes.".to_owned(), "Hm.", "Yes."),
        (format!("<|channel|>commentary<|message|>So.<|end|>{THOUGHT}<|channel|>final Yes."), "Hm.", "So.\n\nYes."),
    ] {
        check(MESSAGE_START, &reply, &Parts::text(thought, content));
    }
    let no_body = "<|channel|>commentary to=functions.rain";
    assert_eq!(split(MESSAGE_START, no_body), calling("rain{}", "", ""));
    assert_eq!(cut_off(MESSAGE_START, no_body), Parts::text("", no_body));
}

#[test]
fn a_text_is_streamed_while_it_is_written() {
    let mut cases: Vec<_> = FORMS.iter().map(|call| ("", *call)).collect();
    // These arguments have to wait for the name.
    cases.retain(|(_, call)| !call.contains(r#"{"arguments""#));
    cases.push((MESSAGE_START, r#"<|channel|>commentary to=functions.rain<|message|>{"city": "Oslo"}"#));
    for (prompt, call) in cases {
        let mut events = Vec::new();
        Splitter::new(turn(prompt, "")).push(call.split_once("lo").unwrap().0, &mut events);
        assert_eq!(events, [Event::CallStart("rain".into()), Event::Arguments(r#"{"city":"Os"#.into())], "{call}");
    }

    let long = "word ".repeat(10);
    let mut events = Vec::new();
    Splitter::new(turn("", "")).push(&format!("<function=rain><parameter=no_schema>{long}"), &mut events);
    assert_eq!(events[1], Event::Arguments(format!(r#"{{"no_schema":"{long}"#)));
}

#[test]
fn a_thought_streams_again_after_a_rehearsed_call() {
    let thought = format!("{} {}and", FORMS[1], "But wait. ".repeat(30));
    let mut events = Vec::new();
    Splitter::new(turn(THINKING, "")).push(&thought, &mut events);
    assert_eq!(Parts::of(events), Parts::text(&thought, ""));
}

/// Each reply has a start and then one thing many times over. Work that grew with the square of that would be four times as
/// much for a reply of twice the length.
#[test]
fn long_replies_take_linear_work() {
    const LEN: usize = 20_000;
    for (prompt, start, repeated) in [
        ("", "", "<tool_call>"),
        ("", "So", " "),
        ("", "<tool_call>", "\n"),
        ("", "", r#"<tool_call>{"arguments":{"a":""#),
        ("", "<function=rain><parameter=city>", "x </parameter> y\n"),
        ("", "<function=rain><parameter=days>", " "),
        ("", "<function=rain><parameter=city>x</parameter>", " "),
        ("", r#"[TOOL_CALLS]rain[ARGS]{"city":""#, r"a\n"),
        ("", "", FORMS[1]),
        ("", "", "<function=rain><parameter=city>\nOslo\n</function>\n"),
        (THINKING, "<function=rain><parameter=city>", "word "),
        (THINKING, "", &format!("{} or ", FORMS[0])),
        (THINKING, "", "<function=rain><parameter=city></think><think>"),
        ("", "", &format!("` {} ", FORMS[2])),
        (MESSAGE_START, "<|channel|>", "word "),
    ] {
        let [short, long] = [LEN, 2 * LEN].map(|len| {
            let reply = format!("{start}{}", repeated.repeat(len / repeated.len()));
            WORK.set(0);
            read_in_pieces(&turn(prompt, ""), &reply, 4, Ending::ByModel);
            WORK.get()
        });
        assert!(short >= LEN / 2 && long < short * 5 / 2, "{start}{repeated}: {short} steps, and then {long}");
    }
}

#[test]
fn any_jumble_of_markers_reads_the_same_wherever_it_is_cut() {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    let mut bits: Vec<&str> = FORMS.iter().flat_map(|call| call.split_inclusive(['>', ']', '{', ':'])).collect();
    bits.extend(FORMS);
    bits.extend(["</think>", "<think>", "`", "\n```\n", "\n", " ", "é", "\\", "<|channel>", "<channel|>", "<|end|>"]);
    bits.extend(["<|channel|>", "<|message|>", "<|start|>assistant", "analysis", "final", " to=functions.rain"]);
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    for _ in 0..1500 {
        let reply: String = (0..random.random_range(1..12)).map(|_| *bits.choose(&mut random).unwrap()).collect();
        let prompt = ["", THINKING, GEMMA_TURN, MESSAGE_START].choose(&mut random).unwrap();
        let ending = [Ending::ByModel, Ending::CutOff].choose(&mut random).unwrap();
        split_ending(&turn(prompt, ""), &reply, *ending);
    }
}
