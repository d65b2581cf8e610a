//! What `run` makes of a reply, from models that recite one.

use candle_core::{Device, Tensor};
use serde_json::json;

use crate::*;

const TURNS: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";

/// A model that answers any prompt with these tokens and then its end token. Those that start with `<` or `[`
/// are special. They must differ from each other, and the prompt must not end in one.
pub(crate) fn reciting(script: &[&str]) -> Bench {
    let mut model = TinyModel::mixtral();
    let hidden = model.config["hidden_size"].as_u64().unwrap() as usize;
    let vocabulary = VOCABULARY + script.len();
    let end_token = VOCABULARY - 1;
    model.config["vocab_size"] = vocabulary.into();

    // The layers add nothing, so a token's embedding alone chooses the next. It has a 1 at the number of tokens that
    // have been recited, and the head maps that place to the token that is due.
    for (name, tensor) in &mut model.tensors {
        if name.ends_with("o_proj.weight") || name.ends_with("w2.weight") {
            *tensor = tensor.zeros_like().unwrap();
        }
    }
    let mut embeddings = vec![vec![0f32; hidden]; vocabulary];
    let mut head = embeddings.clone();
    for (token, embedding) in embeddings.iter_mut().enumerate() {
        embedding[token.saturating_sub(end_token)] = 1.0;
    }
    for (recited, due) in (VOCABULARY..vocabulary).chain([end_token]).enumerate() {
        head[due][recited] = 100.0;
    }
    model.tensors.insert("model.embed_tokens.weight".into(), Tensor::new(embeddings, &Device::Cpu).unwrap());
    model.tensors.insert("lm_head.weight".into(), Tensor::new(head, &Device::Cpu).unwrap());

    let bench = Bench { folder: model.save(), environment: Vec::new() };
    let mut tokenizer = read_json(&bench.path("tokenizer.json"));
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for (id, text) in (VOCABULARY..).zip(script) {
        let mut token = added[0].clone();
        token["id"] = id.into();
        token["content"] = json!(text);
        token["special"] = text.starts_with(['<', '[']).into();
        added.push(token);
    }
    bench.write("tokenizer.json", tokenizer.to_string());
    bench
}

fn printed(bench: &Bench, options: &str) -> String {
    bench.run(&format!("run -m . -dev cpu -t 1 -p hi {options}")).out
}

#[test]
fn a_plain_reply_is_printed_as_it_is_up_to_the_token_with_a_reverse_prompt() {
    let bench = reciting(&[" \n", "<|tool_call|>", "One", "<|start|>", ", two", " three "]);
    assert_eq!(printed(&bench, "-n 9"), " \nOne, two three \n");
    assert_eq!(printed(&bench, "-n 1"), " \n\n");
    assert_eq!(printed(&bench, "-r ne,"), " \nOne, two\n");
}

#[test]
fn gpt_oss_s_channels_are_shown_apart() {
    let bench = reciting(&[
        "<|channel|>",
        "analysis",
        "<|message|>",
        "Hm.",
        "<|end|>",
        "<|start|>",
        "assistant",
        "<|channel|>final<|message|>",
        "Yes.",
        // Only in a vocabulary with these two does a reply go on after `<|end|>`.
        "<|return|>",
        "<|call|>",
    ]);
    bench.write("chat_template.jinja", [TURNS, "<|start|>assistant "].concat());
    assert_eq!(printed(&bench, "-n 20"), "[Start thinking]\nHm.\n[End thinking]\n\nYes.\n");
    assert_eq!(printed(&bench, "-n 7"), "[Start thinking]\nHm.\n[End thinking]\n");
    assert_eq!(printed(&bench, "--raw"), "analysisHm.assistantYes.\n");
}

#[test]
fn a_message_to_a_tool_is_printed_with_its_header() {
    let bench = reciting(&["<|channel|>", "commentary to=functions.rain", "<|message|>", "{}"]);
    bench.write("chat_template.jinja", [TURNS, "<|start|>assistant"].concat());
    assert_eq!(printed(&bench, "-n 20"), "<|channel|>commentary to=functions.rain\n{}\n");
}

#[test]
fn a_thought_that_the_template_opens_is_marked() {
    let bench = reciting(&["Hm.\n", "</think>", "\n\nYes."]);
    bench.write("chat_template.jinja", [TURNS, "[assistant]{{ '<think>\\n' }}"].concat());
    assert_eq!(printed(&bench, "-n 20"), "[Start thinking]\nHm.\n[End thinking]\n\nYes.\n");
    assert_eq!(printed(&bench, "--reasoning-format none"), "<think>\nHm.\n</think>\n\nYes.\n");
}

#[test]
fn a_thought_that_the_model_opens_keeps_its_tags_unless_a_format_is_named() {
    let bench = reciting(&["<think>", "\nHm.\n", "</think>", "\n\nYes."]);
    assert_eq!(printed(&bench, "-n 20"), "<think>\nHm.\n</think>\n\nYes.\n");
    assert_eq!(printed(&bench, "--reasoning-format auto"), "[Start thinking]\nHm.\n[End thinking]\n\nYes.\n");
}

#[test]
fn a_chat_gives_the_template_thought_and_content_apart() {
    let bench = reciting(&["<think>", "Hm.", "</think>", "Yes."]);
    // The template's refusal shows what it was given.
    let template = "{% for m in messages if m.role == 'assistant' %}\
        {{ raise_exception('thought ' ~ m.reasoning_content ~ ' content ' ~ m.content ~ ';') }}{% endfor %}go";
    bench.write("chat_template.jinja", template);
    bench.write("lines", "one\ntwo\n");
    let done = bench
        .attempt("run -m . -dev cpu -t 1 --reasoning-format auto", std::fs::File::open(bench.path("lines")).unwrap());
    assert!(done.err.contains("thought Hm. content Yes.;"), "{}", done.err);
}

/// A model whose prompts start as Gemma 4's do, and which thinks and then recites `rest`.
pub(crate) fn gemma4_reciting(rest: &[&str]) -> Bench {
    let bench = reciting(&[&["<|channel>", "thought\n", "Hm.\n", "<channel|>"], rest].concat());
    bench.write("chat_template.jinja", ["<|turn>{# tools #}", TURNS, "<|turn>model:"].concat());
    bench
}

#[test]
fn gemma_s_channel_is_shown_apart() {
    let bench = gemma4_reciting(&["Yes."]);
    assert_eq!(printed(&bench, "-n 20"), "[Start thinking]\nHm.\n[End thinking]\n\nYes.\n");
    assert_eq!(printed(&bench, "--reasoning-format none"), "<|channel>thought\nHm.\n<channel|>Yes.\n");
}

#[test]
fn mistral_s_call_is_read_from_special_tokens() {
    use hotseat_runner::reply::{Event, Reply, Rules, Stop, Turn};

    let script = ["[TOOL_CALLS]", "rain", "[CALL_ID]", "a1", "[ARGS]", r#"{"days": 3}"#];
    let bench = reciting(&script);
    let tokenizer = hotseat_checkpoint::Checkpoint::open(bench.path("")).unwrap().tokenizer().unwrap();
    let mut turn = Turn::new("", "");
    turn.tools = vec![json!({"function": {"name": "rain"}})];
    let mut rules = Rules::default();
    rules.turn = Some(turn);

    let mut reply = Reply::new(&tokenizer, rules);
    let mut events: Vec<_> = (VOCABULARY as u32..).take(script.len()).flat_map(|token| reply.push(token)).collect();
    events.extend(reply.finish(Stop::Limit));
    events.retain(|event| !matches!(event, Event::Token(_)));
    assert_eq!(events[..2], [Event::CallStart("rain".into()), Event::Arguments(r#"{"days":3}"#.into())]);
    assert!(matches!(events[2..], [Event::Call(_), Event::Stop(_)]), "{events:?}");
}

#[test]
fn a_grammar_or_a_schema_on_the_command_line_holds_for_every_reply() {
    let bench = Bench::new();
    bench.write("choice.gbnf", "\u{feff}root ::= \"yes\" | \"no\"\r\n");
    bench.write("prompts", "one\ntwo\nthree\n");
    for raw in ["", " --raw"] {
        let replies =
            bench.run(&format!("run -m . -dev cpu --prompts prompts -j {{}} --grammar-file choice.gbnf{raw}")).out;
        assert!(replies.lines().count() == 3 && replies.lines().all(|line| line == "yes" || line == "no"), "{replies}");
    }
    assert!(bench.json(r#"run -m . -dev cpu -p hi -j {"type":"boolean"}"#).is_boolean());
    bench.assert_refused("run -m . -dev cpu -p hi --grammar root::=absent", 2, "absent");
    bench.assert_refused("run -m . -dev cpu -p hi -jf choice.gbnf", 1, "choice.gbnf: it is not valid JSON");
}

#[test]
fn special_tokens_are_printed_on_request_and_the_end_token_stays_out_of_the_history() {
    let bench = reciting(&["Yes."]);
    assert_eq!(bench.run("run -m . -dev cpu -p hi --raw --special").out, "Yes.<end>\n");
    bench.write("lines", "one\ntwo\n");
    let prompt_tokens = |options: &str| {
        let lines = std::fs::File::open(bench.path("lines")).unwrap();
        assert_eq!(bench.attempt(&format!("run -m . -dev cpu --stats s.json{options}"), lines).status, 0);
        read_json(&bench.path("s.json"))["timings"]["prompt_n"].clone()
    };
    assert_eq!(prompt_tokens(" -sp"), prompt_tokens(""));
}
