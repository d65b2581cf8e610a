//! What is done to a conversation so that a template takes it, as `template` shows it.
//!
//! Each small template has one habit of a real one in llama.cpp's models/templates, which its test names.

use serde_json::json;

use crate::*;

const PRINT_TURN: &str = "[{{ m.role }}]{{ m.content }}";

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

#[track_caller]
fn prompt(template: &str, request: &Value) -> String {
    let bench = Bench::new();
    bench.write("chat_template.jinja", template);
    bench.write("request.json", request.to_string());
    bench.run("template --repair -m . -f request.json").out
}

fn for_each_turn(body: &[&str]) -> String {
    ["{% for m in messages %}", &body.concat(), "{% endfor %}"].concat()
}

#[test]
fn system_turns_are_moved_only_as_far_as_the_template_needs() {
    let turns =
        [("system", "A"), ("developer", "B"), ("user", "C"), ("assistant", "D"), ("system", "E"), ("user", "F")];
    let request = json!({"messages": turns.map(|(role, content)| turn(role, content))});
    let refuse_if = |condition: &str| {
        for_each_turn(&["{% if ", condition, " %}{{ raise_exception('no') }}{% endif %}", PRINT_TURN])
    };
    // Qwen3 takes them anywhere, Qwen3.5 refuses a late one, gpt-oss drops it, and Gemma 2 has none at all.
    assert_eq!(prompt(&refuse_if("false"), &request), "[system]A[system]B[user]C[assistant]D[system]E[user]F");
    let one_in_front = "[system]A\n\nB[user]C[assistant]D[user]E\n\nF";
    assert_eq!(prompt(&refuse_if("m.role == 'system' and not loop.first"), &request), one_in_front);
    let dropping = for_each_turn(&["{% if m.role != 'system' or loop.first %}", PRINT_TURN, "{% endif %}"]);
    assert_eq!(prompt(&dropping, &request), one_in_front);
    assert_eq!(prompt(&refuse_if("m.role == 'system'"), &request), "[user]A\n\nB\n\nC[assistant]D[user]E\n\nF");
}

/// gpt-oss joins a description on, Qwen3.5 walks the arguments, and Mistral Nemo counts an id's characters.
#[test]
fn gaps_are_filled_only_for_a_template_that_needs_it() {
    let request = json!({
        "tools": [{"type": "function", "function": {"name": "now"}}],
        "messages": [{"role": "assistant", "content": null, "tool_calls": [call("a", "now", "")]}],
    });
    let strict = "{{ tools[0].function.description + '.' + messages[0].content }}{% set c = messages[0].tool_calls[0] %}\
        {{ c.function.arguments.items() | list }}{{ c.id if c.id | length == 9 else raise_exception('no') }}";
    assert_eq!(prompt(strict, &request), ".[]call00000");
    assert_eq!(prompt("{{ tools[0].function | tojson }}", &request), r#"{"name": "now"}"#);
}

/// gpt-oss takes a thought or content, and one call a turn. Qwen3 drops the thoughts before the last question.
#[test]
fn a_thought_beside_a_call_is_kept_and_an_old_one_is_not() {
    for field in ["reasoning_content", "reasoning", "thinking"] {
        let request = json!({"messages": [
            {"role": "assistant", "content": "A", field: "OLD"},
            turn("user", "B"),
            {"role": "assistant", "content": "C", field: "NEW", "tool_calls": [call("1", "f", "{}"), call("2", "g", "{}")]},
            {"role": "tool", "content": "G", "tool_call_id": "2"},
            {"role": "tool", "content": "F", "tool_call_id": "1"},
        ]});
        let channels = for_each_turn(&[
            "{% if m.tool_calls %}{{ raise_exception('not both') if m.content and m.thinking }}",
            "({{ m.content or m.thinking }}){{ m.tool_calls[0].function.name }}{% else %}{{ m.content }}{% endif %}",
        ]);
        assert_eq!(prompt(&channels, &request), "AB(NEW\n\nC)fF()gG", "{field}");
        let tags = for_each_turn(&[
            "{{ m.reasoning_content if loop.index0 > 1 }}{{ m.content }}",
            "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}",
        ]);
        assert_eq!(prompt(&tags, &request), "ABNEWCfgGF", "{field}");
    }
}

/// Qwen3.5 reads `enable_thinking`, DeepSeek's own V3.1 `thinking`, MiniMax-M2 nothing, and gpt-oss a level.
#[test]
fn thinking_is_turned_off_in_each_template_s_way() {
    for (name, value) in [("enable_thinking", json!(false)), ("reasoning_effort", json!("none"))] {
        let request = json!({"messages": [], "add_generation_prompt": true, name: value});
        for (template, want) in [
            ("{{ 'off' if enable_thinking is false else 'on' }}", "off"),
            (
                "{% if thinking is not defined %}{% set thinking = true %}{% endif %}{{ 'on' if thinking else 'off' }}",
                "off",
            ),
            ("{{ '<think>\\n' }}", "<think>\n\n</think>\n\n"),
            ("{{ reasoning_effort or 'medium' }}<|channel|>", "low<|channel|>"),
        ] {
            assert_eq!(prompt(template, &request), want, "{name}");
        }
    }
}

#[test]
fn the_template_command_takes_the_options_for_templates() {
    let bench = Bench::new();
    bench.write("other.jinja", "{{ enable_thinking }} {{ reasoning_effort }}");
    bench.write("request.json", json!({"messages": [], "reasoning_effort": "low"}).to_string());
    let options = "--chat-template-file other.jinja --reasoning off --reasoning-effort high";
    assert_eq!(bench.run(&format!("template -m . -f request.json {options}")).out, "False low");
}

#[test]
fn a_refusal_that_no_repair_ends_is_reported() {
    let bench = Bench::new();
    bench.write("chat_template.jinja", "{{ raise_exception('got ' ~ messages | length) }}");
    bench.write("request.json", json!({"messages": [turn("system", "A"), turn("user", "B")]}).to_string());
    bench.assert_refused("template --repair -m . -f request.json", 1, "got 2");
}

/// Gemma 3's template prints a placeholder for an image, and knows no tools.
#[test]
fn the_template_command_refuses_an_image_and_says_that_tools_are_left_out() {
    let bench = Bench::new();
    bench.write("chat_template.jinja", for_each_turn(&[PRINT_TURN]));
    bench.write("image.json", json!({"messages": [{"role": "user", "content": [{"type": "image"}]}]}).to_string());
    bench.assert_refused("template -m . -f image.json", 1, "Hotseat reads text only");
    bench.write("tools.json", json!({"messages": [], "tools": [{"function": {"name": "now"}}]}).to_string());
    assert!(bench.run("template -m . -f tools.json").err.contains("no place for tools"));
}
