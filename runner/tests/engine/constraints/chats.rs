//! Thoughts and calls in each family's spelling, and what a reply's reader makes of them.
//!
//! The calls are laid out as the chat templates in llama.cpp's `models/templates` print them.

use hotseat_runner::constraint::{ChatReply, check_tool};
use hotseat_runner::reply::{Call, Event, Reply, Rules, Turn};

use super::*;

struct Family {
    /// The part of its template that tells it from the others.
    template: &'static str,
    prompt: &'static str,
    markers: &'static [&'static str],
    /// A call of `rain` with the arguments of [`in_oslo`].
    call: &'static str,
}

const QWEN3: Family = Family {
    template: "<think> <tool_call>",
    prompt: "assistant\n",
    markers: &["<think>", "</think>", "<tool_call>", "</tool_call>"],
    call: "<tool_call>\n{\"name\": \"rain\", \"arguments\": {\"city\": \"Oslo\", \"days\": [1, 2]}}\n</tool_call>",
};
const QWEN3_5: Family = Family {
    template: "<tool_call> <function= <parameter=",
    call: "<tool_call>\n<function=rain>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n\
           </function>\n</tool_call>",
    ..QWEN3
};
const GLM: Family = Family {
    template: "<tool_call> <arg_key>",
    prompt: "<|assistant|></think>",
    markers: &["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    call: "<tool_call>rain\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key>\
           <arg_value>[1, 2]</arg_value></tool_call>",
};
const GEMMA: Family = Family {
    template: "<|think|> <|tool_call>",
    prompt: "<bos><|turn>model\n",
    markers: &["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>"],
    call: "<|tool_call>call:rain{city:<|\"|>Oslo<|\"|>,days:[1,2]}<tool_call|>",
};
const DEEPSEEK: Family = Family {
    template: "<｜tool▁calls▁begin｜>",
    prompt: "<｜Assistant｜></think>",
    markers: &[],
    call: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>rain<｜tool▁sep｜>{\"city\": \"Oslo\", \"days\": [1, 2]}\
           <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
};
const DEEPSEEK_R1: Family = Family {
    template: "<｜tool▁calls▁begin｜> ```json",
    call: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>rain\n```json\n\
           {\"city\": \"Oslo\", \"days\": [1, 2]}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ..DEEPSEEK
};
const GPT_OSS: Family = Family {
    template: "<|channel|>",
    prompt: "<|start|>assistant",
    markers: &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"],
    call: "<|channel|>commentary to=functions.rain <|constrain|>json<|message|>{\"city\":\"Oslo\",\"days\":[1,2]}",
};
const LLAMA: Family = Family {
    template: "<|start_header_id|>",
    prompt: "assistant<|end_header_id|>\n\n",
    markers: &["<|python_tag|>"],
    call: r#"{"name": "rain", "parameters": {"city": "Oslo", "days": [1, 2]}}"#,
};
const MISTRAL: Family = Family {
    template: "[TOOL_CALLS]",
    prompt: "[/INST]",
    markers: &["[TOOL_CALLS]"],
    call: r#"[TOOL_CALLS] [{"name": "rain", "arguments": {"city": "Oslo", "days": [1, 2]}}]"#,
};
const NEWER_MISTRAL: Family = Family {
    template: "[TOOL_CALLS] [ARGS]",
    markers: &["[TOOL_CALLS]", "[ARGS]"],
    call: r#"[TOOL_CALLS]rain[ARGS]{"city": "Oslo", "days": [1, 2]}"#,
    ..MISTRAL
};
const GRANITE: Family = Family {
    template: "<|start_of_role|>",
    prompt: "assistant<|end_of_role|>",
    markers: &["<|tool_call|>"],
    call: r#"<tool_call>[{"name": "rain", "arguments": {"city": "Oslo", "days": [1, 2]}}]"#,
};
const UNKNOWN: Family = Family { template: "tools", markers: &[], ..QWEN3 };

const FAMILIES: [Family; 11] =
    [QWEN3, QWEN3_5, GLM, GEMMA, DEEPSEEK, DEEPSEEK_R1, GPT_OSS, LLAMA, MISTRAL, GRANITE, UNKNOWN];

fn in_oslo() -> Value {
    json!({"city": "Oslo", "days": [1, 2]})
}

fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn rain() -> Value {
    let days = json!({"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 2});
    let properties = json!({"city": {"type": "string", "minLength": 1, "maxLength": 6}, "days": days});
    let day = json!({"type": "integer", "minimum": 1, "maximum": 7});
    tool("rain", json!({"type": "object", "properties": properties, "required": ["city"], "$defs": {"day": day}}))
}

#[track_caller]
fn assert_fits_rain(arguments: &Value) {
    let city_len = arguments["city"].as_str().unwrap().chars().count();
    let days: Vec<u8> = arguments.get("days").map_or(vec![1], |days| serde_json::from_value(days.clone()).unwrap());
    let days_fit = (1..=2).contains(&days.len()) && days.iter().all(|day| (1..=7).contains(day));
    assert!((1..=6).contains(&city_len) && days_fit, "{arguments}");
}

/// One reply of a family's, to be set up and then tried.
struct Chat {
    speaker: Speaker,
    template: &'static str,
    prompt: String,
    begun: &'static str,
    tools: Vec<Value>,
    calls_in_parallel: bool,
    /// Without one, a call is forced.
    form: Option<Form>,
}

impl Chat {
    fn calling(family: &Family, are_markers_special: bool) -> Self {
        Self {
            speaker: Speaker::with_tokens(family.markers, are_markers_special),
            template: family.template,
            prompt: family.prompt.into(),
            begun: "",
            tools: vec![rain(), tool("rainbow", Value::Null)],
            calls_in_parallel: true,
            form: None,
        }
    }

    fn answering(family: &Family, are_markers_special: bool) -> Self {
        let schema = json!({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]});
        Self { tools: Vec::new(), form: Form::json_schema(&schema).ok(), ..Self::calling(family, are_markers_special) }
    }

    fn turn(&self) -> Turn {
        let mut turn = Turn::new(&self.prompt, self.begun);
        turn.tools = self.tools.clone();
        turn.calls_in_parallel = self.calls_in_parallel;
        turn
    }

    fn constraint(&self) -> Result<Constraint, Error> {
        let turn = self.turn();
        let mut reply = ChatReply::new(&turn, self.template, &self.prompt);
        reply.begun = self.begun;
        reply.form = self.form.as_ref();
        reply.must_call = self.form.is_none();
        Constraint::for_chat(&self.speaker.vocabulary, &reply).map(Option::unwrap)
    }

    #[track_caller]
    fn assert_allows(&self, allowed: &[&str], refused: &[&str]) {
        self.speaker.assert_allows(&self.constraint().unwrap(), allowed, refused);
    }

    /// The content and the calls that the reader finds.
    fn read(&self, tokens: &[u32]) -> (String, Vec<Call>) {
        let mut rules = Rules::default();
        rules.turn = Some(self.turn());
        let mut reply = Reply::new(&self.speaker.tokenizer, rules);
        let mut content = String::new();
        let mut calls = Vec::new();
        for event in tokens.iter().chain([&END]).flat_map(|&token| reply.push(token)) {
            match event {
                Event::Content(text) | Event::BrokenCall(text) | Event::Header(text) => content += &text,
                Event::Call(call) => calls.push(call),
                _ => {}
            }
        }
        (content, calls)
    }
}

fn assert_calls_are_forced_and_read_back(family: &Family) {
    for are_markers_special in [false, true] {
        let chat = Chat::calling(family, are_markers_special);
        let spoilt = [("rain", "snow"), ("Oslo", "Trondheim"), ("2]", "8]"), ("city", "town")];
        let spoilt = spoilt.map(|(right, wrong)| family.call.replace(right, wrong));
        chat.assert_allows(&[family.call], &["Hello", "", &spoilt[0], &spoilt[1], &spoilt[2], &spoilt[3]]);
        let (_, calls) = chat.read(&chat.speaker.tokenizer.encode(family.call).unwrap());
        assert_eq!(calls.iter().map(|call| &call.arguments).collect::<Vec<_>>(), [&in_oslo()]);

        let constraint = chat.constraint().unwrap();
        for seed in 0..15 {
            let tokens = chat.speaker.babble(&constraint, seed);
            let (content, calls) = chat.read(&tokens);
            assert!(content.is_empty() && !calls.is_empty(), "{:?} is read as {content:?}", chat.speaker.text(&tokens));
            for call in calls {
                match call.name.as_str() {
                    "rain" => assert_fits_rain(&call.arguments),
                    _ => assert_eq!(call.arguments, json!({})),
                }
            }
        }
    }
}

#[test]
fn a_forced_call_is_in_the_family_s_own_form_and_is_read_back() {
    FAMILIES.iter().for_each(assert_calls_are_forced_and_read_back);
}

#[test]
fn so_is_one_in_mistral_s_newer_form() {
    assert_calls_are_forced_and_read_back(&NEWER_MISTRAL);
}

#[test]
fn calls_come_in_parallel_only_if_they_may() {
    for (family, separator) in [(QWEN3, "\n"), (QWEN3_5, "\n"), (GLM, ""), (GEMMA, ""), (NEWER_MISTRAL, "")] {
        let two = [family.call; 2].join(separator);
        let mut chat = Chat::calling(&family, false);
        chat.assert_allows(&[&two], &[]);
        chat.calls_in_parallel = false;
        chat.assert_allows(&[family.call], &[&two]);
    }
}

#[test]
fn values_without_quotes_keep_to_their_schemas() {
    let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "id": {"type": "string"}}});
    let properties = json!({
        "level": {"enum": ["low", 2]},
        "note": {"anyOf": [{"type": "string", "pattern": r"^\d/"}, {"type": "null"}]},
        "day": {"type": "string", "format": "date"},
        "tree": {"$ref": "#/$defs/node"},
        "free": {"type": "object"},
    });
    let tools = vec![tool("set", json!({"properties": properties, "$defs": {"node": node}}))];

    let chat = Chat { tools: tools.clone(), ..Chat::calling(&QWEN3_5, false) };
    let call = |(name, value)| {
        format!("<tool_call>\n<function=set>\n<parameter={name}>\n{value}\n</parameter>\n</function>\n</tool_call>")
    };
    let allowed =
        [("level", "low"), ("level", "2"), ("note", "1/\"a\"\n<b>\n"), ("note", "null"), ("day", "2024-02-29")];
    let refused =
        [("level", "\"low\""), ("note", "a1/"), ("note", "1/</parameter>"), ("day", "2023-02-29"), ("tree", "a")];
    chat.assert_allows(
        &allowed.map(call).each_ref().map(String::as_str),
        &refused.map(call).each_ref().map(String::as_str),
    );

    let chat = Chat { tools, ..Chat::calling(&GEMMA, true) };
    let call = |arguments: &str| format!("<|tool_call>call:set{{{}}}<tool_call|>", arguments.replace('\'', "<|\"|>"));
    let allowed = ["", "free:{a:[1.5,'b',{}],c:true},level:'low',note:null,tree:{id:'',next:{next:{}}}"];
    let refused = ["level:low", ",level:2", "level:2,", "tree:{id:1}", "tree:{other:1}"];
    chat.assert_allows(
        &allowed.map(call).each_ref().map(String::as_str),
        &refused.map(call).each_ref().map(String::as_str),
    );
}

#[test]
fn a_value_without_quotes_is_read_as_the_type_that_it_was_written_for() {
    let digits = |pattern| json!({"type": ["string", "integer"], "pattern": pattern, "minimum": 0, "maximum": 9});
    let list = json!({"type": ["string", "array"], "maxItems": 1});
    let share = json!({"anyOf": [{"const": "auto"}, {"type": "number"}]});
    for (schema, written, want, refused) in [
        (digits("^[0-9]{2}$"), "05", json!("05"), "56"),
        (digits("^[1-9][0-9]$"), "5", json!(5), "56"),
        (list, "[1] a", json!("[1] a"), "[1, 2]"),
        (share, "0.50", json!(0.5), "half"),
    ] {
        for (family, call) in [
            (&QWEN3_5, "<tool_call>\n<function=set>\n<parameter=a>\nVALUE\n</parameter>\n</function>\n</tool_call>"),
            (&GLM, "<tool_call>set<arg_key>a</arg_key><arg_value>VALUE</arg_value></tool_call>"),
        ] {
            let tools = vec![tool("set", json!({"properties": {"a": schema}}))];
            let chat = Chat { tools, ..Chat::calling(family, true) };
            let allowed = call.replace("VALUE", written);
            chat.assert_allows(&[&allowed], &[&call.replace("VALUE", refused)]);
            let (_, calls) = chat.read(&chat.speaker.tokenizer.encode(&allowed).unwrap());
            assert_eq!(calls[0].arguments, json!({"a": want}));
        }
    }
}

const ANSWER: &str = r#"{"name": "Ada"}"#;

#[test]
fn beside_a_form_a_tool_may_be_called_even_if_its_schema_cannot_be_enforced() {
    let unique = tool("pick", json!({"properties": {"ids": {"uniqueItems": true}}}));
    assert_refused(check_tool(&unique), "the parameters of `pick`: `uniqueItems` at #/properties/ids");
    assert_refused(check_tool(&tool("pick", json!({"type": "string"}))), "must be \"object\"");
    for family in &FAMILIES {
        let chat = Chat { tools: vec![rain(), unique.clone()], ..Chat::answering(family, true) };
        let header = if family.prompt == GPT_OSS.prompt { "<|channel|>final<|message|>" } else { "" };
        let allowed = [
            family.call,
            &family.call.replace("rain", "pick").replace("constpick", "constrain"),
            &format!("{header}{ANSWER}"),
        ];
        chat.assert_allows(&allowed, &["Hello", &family.call.replace("2]", "8]")]);
    }
}

#[test]
fn the_form_follows_a_thought_and_is_all_of_the_content() {
    for (family, end_of_prompt, thought) in [
        (&QWEN3, "", "<think>\nIs 1 < 2? {\n</think>\n\n"),
        (&UNKNOWN, "<think>\n", "Hm.</think>"),
        (&GEMMA, "<|think|>", "<|channel>thought\nHm.<channel|>"),
        (&GEMMA, "<|channel>thought\n", "Hm.<channel|>"),
        (&GPT_OSS, "", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"),
    ] {
        for are_markers_special in [false, true] {
            let mut chat = Chat::answering(family, are_markers_special);
            chat.prompt += end_of_prompt;
            let unfinished = &thought[..thought.find(['.', '?']).unwrap()];
            chat.assert_allows(&[&format!("{thought}{ANSWER}")], &[thought, unfinished, &format!("{thought}Hello")]);
            if !family.markers.is_empty() {
                let constraint = chat.constraint().unwrap();
                for seed in 0..10 {
                    let (content, _) = chat.read(&chat.speaker.babble(&constraint, seed));
                    assert!(content.starts_with('{') && content.ends_with('}'), "{content:?}");
                    assert!(serde_json::from_str::<Value>(&content).unwrap()["name"].is_string());
                }
            }
        }
    }
}

#[test]
fn a_model_that_does_not_think_cannot_open_a_thought() {
    let thought_and_answer = format!("<think>Hm.</think>{ANSWER}");
    let mut chat = Chat::answering(&QWEN3, false);
    chat.assert_allows(&[ANSWER, &thought_and_answer], &[&format!("\n{ANSWER}")]);
    chat.prompt += "<think>\n\n</think>\n\n";
    chat.assert_allows(&[ANSWER], &[&thought_and_answer]);
    Chat::answering(&QWEN3_5, false).assert_allows(&[ANSWER], &[&thought_and_answer]);
    Chat::answering(&GEMMA, true).assert_allows(&[ANSWER], &[&format!("<|channel>thought\n<channel|>{ANSWER}")]);
}

#[test]
fn a_begun_message_is_the_start_of_the_form_if_it_can_be() {
    for (begun, allowed, refused) in [
        (r#"{"name": "A"#, r#"da"}"#, ANSWER),
        (r#"<think>Hm.</think> {"name""#, r#": "Ada"}"#, ANSWER),
        (ANSWER, "", ANSWER),
        ("Here it is: ", ANSWER, "Ada"),
        ("<think>Hm", r#".</think>{"name": "Ada"}"#, ANSWER),
    ] {
        let mut chat = Chat { begun, ..Chat::answering(&QWEN3, false) };
        chat.prompt += begun;
        chat.assert_allows(&[allowed], &[refused]);
    }
}

#[test]
fn a_strict_tool_leaves_a_reply_free_until_it_begins_a_call() {
    for family in FAMILIES.iter().chain([&NEWER_MISTRAL]) {
        for are_markers_special in [false, true] {
            let mut chat = Chat::calling(family, are_markers_special);
            let constraint_of = |chat: &Chat| {
                let turn = chat.turn();
                Constraint::for_chat(&chat.speaker.vocabulary, &ChatReply::new(&turn, chat.template, &chat.prompt))
            };
            assert!(constraint_of(&chat).unwrap().is_none());
            chat.tools[0]["function"]["strict"] = true.into();
            let constraint = constraint_of(&chat).unwrap().unwrap();

            let spoilt = family.call.replace("Oslo", "Trondheim");
            let (start, end) =
                if family.call == GEMMA.call { ("<|channel>", "<channel|>") } else { ("<think>", "</think>") };
            let rehearsed = format!("{start}{spoilt}{end}{}", family.call);
            let after_words = [family.call, &spoilt].map(|call| format!("Let me see.\n{call}"));
            let allowed = ["Hello", r#"{"name": "Ada"}"#, family.call, &after_words[0], &rehearsed];
            chat.speaker.assert_allows(&constraint, &allowed, &[&spoilt, &after_words[1]]);

            chat.tools[0]["function"]["parameters"]["not"] = json!({"required": ["days"]});
            assert!(constraint_of(&chat).unwrap_err().to_string().contains("`not`"));
        }
    }
}
