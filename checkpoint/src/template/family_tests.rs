//! Small templates with the habits of the newer families' own.

use serde_json::{Value, json};

use super::tests::bos_and_eos;
use super::*;
use crate::tokenizer::gemma_tests::gemma4;

/// After llama.cpp's models/templates/google-gemma-4-31B-it.jinja: it prints values by a macro that calls itself, drops
/// old thoughts, thinks only if told to, and opens no turn after a tool's result.
const GEMMA4: &str = r#"{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v }}{% endif %}{% endmacro %}
{{- bos_token }}{{ '<|think|>' if enable_thinking }}
{%- for m in messages %}<|turn>{{ m.role }}:
{%- for c in m.get('tool_calls') or [] %}<|tool_call>{{ show(c.function.arguments) }}<tool_call|>{% endfor %}
{%- set said %}{{ m.content.split('<channel|>')[-1] if m.role == 'assistant' and not loop.last else m.content }}{% endset %}
{{- said | trim }}{{ '<turn|>\n' }}
{%- endfor %}
{{- '<|turn>model\n' if add_generation_prompt and messages[-1].role != 'tool' }}"#;

/// After the chat_template.jinja of zai-org/GLM-5.3-Flash: it puts results in the order of their calls, has levels of
/// effort and no switch, and always opens a thought.
const GLM5: &str = r#"{% macro id_of(m) %}{% if m.content and m.content.0.output is defined %}{{ m.content.0.id }}{% else %}{{ m.tool_call_id }}{% endif %}{% endmacro %}
{{- (reasoning_effort if reasoning_effort in ['low', 'high'] else 'max') | capitalize }}:
{%- for id in ['a', 'b'] %}{% for m in messages %}{% if id_of(m) == id %}{{ m.content }}{% break %}{% endif %}{% endfor %}{% endfor %}
{{- '<think>' }}"#;

/// After the chat_template.jinja of Qwen/Qwen3.8-Flash-Next, which refuses the levels that it does not have.
const QWEN38: &str = "{% if enable_thinking is undefined or enable_thinking is true %}\
    {% set level = reasoning_effort | default('xhigh') %}\
    {{ level if level in ('xhigh', 'medium', 'low') else raise_exception('no such effort') }}{% endif %}";

fn template(source: &str) -> ChatTemplate {
    ChatTemplate::new(source, &bos_and_eos()).unwrap()
}

fn chat(messages: &Value, variables: Value) -> Chat<'_> {
    let mut chat = Chat::new(messages.as_array().unwrap(), variables.as_object().unwrap().clone());
    chat.variables.entry("add_generation_prompt").or_insert(true.into());
    chat
}

fn prompt_with(source: &str, variables: Value) -> Result<String> {
    template(source).render_chat(&chat(&json!([{"role": "user", "content": "Hi"}]), variables))
}

fn calling(arguments: Value) -> Value {
    json!({"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]})
}

/// The expected texts are those of transformers 5.27.
#[test]
fn their_constructs_render_as_in_transformers() {
    let messages = [calling(json!({"Z": [1e-7, 2.0, 1e21, null], "a": {"b": "c"}}))];
    assert_eq!(
        template(GEMMA4).render(&json!({"messages": messages})).unwrap(),
        "<bos><|turn>assistant:<|tool_call>{a:{b:<|\"|>c<|\"|>},Z:[1e-07,2.0,1e+21,None]}<tool_call|><turn|>\n"
    );
    let results = json!([{"tool_call_id": "b", "content": "2"}, {"tool_call_id": "a", "content": "1"}]);
    assert_eq!(template(GLM5).render(&json!({"messages": results})).unwrap(), "Max:12<think>");
}

#[test]
fn only_gemma_s_template_and_its_own_thoughts_have_markers() {
    const ALL: &str = "<bos><|turn><|think|><|tool_call><|\"|><tool_call|><|tool_response><turn|><eos>";
    let tokenizer = gemma4();
    let markers = |message: Value| {
        let ids = template(GEMMA4).encode_chat(&chat(&json!([message]), json!({})), &tokenizer, 1000).unwrap().ids;
        let spellings = ids.iter().map(|&id| String::from_utf8(tokenizer.spelling(id)).unwrap());
        spellings.filter(|spelling| spelling.len() > 1 && spelling.starts_with('<')).collect::<String>()
    };
    let text = format!("<|channel>thought<channel|>{ALL}");
    assert_eq!(markers(json!({"role": "user", "content": text})), "<bos><|turn><turn|><|turn>");
    let own = "<bos><|turn><|channel><channel|><turn|><|turn>";
    assert_eq!(markers(json!({"role": "assistant", "content": text})), own);
    let call = "<bos><|turn><|tool_call><|\"|><|\"|><tool_call|><turn|><|turn>";
    assert_eq!(markers(calling(json!({"a": text}))), call);
}

#[test]
fn gemma_gets_a_turn_after_a_result_even_if_its_template_opens_none() {
    let messages = json!([{"role": "tool", "content": "wet"}]);
    let prompt = |variables| template(GEMMA4).render_chat(&chat(&messages, variables)).unwrap();
    assert_eq!(prompt(json!({})), "<bos><|turn>tool:wet<turn|>\n<|turn>model\n");
    assert_eq!(prompt(json!({"add_generation_prompt": false})), "<bos><|turn>tool:wet<turn|>\n");
}

#[test]
fn a_level_of_effort_makes_gemma_think() {
    for (variables, thinks) in [
        (json!({}), false),
        (json!({"enable_thinking": true}), true),
        (json!({"reasoning_effort": "low"}), true),
        (json!({"reasoning_effort": "none"}), false),
        (json!({"reasoning_effort": "low", "enable_thinking": false}), false),
    ] {
        assert_eq!(prompt_with(GEMMA4, variables.clone()).unwrap().contains("<|think|>"), thinks, "{variables}");
    }
}

#[test]
fn a_template_with_levels_and_no_switch_gets_its_lowest_and_an_empty_thought() {
    assert_eq!(prompt_with(GLM5, json!({"enable_thinking": false})).unwrap(), "Low:<think></think>");
    assert_eq!(prompt_with(GLM5, json!({"reasoning_effort": "medium"})).unwrap(), "Max:<think>");
}

#[test]
fn a_level_that_is_refused_becomes_the_nearest() {
    let level_for = |effort: &str| prompt_with(QWEN38, json!({"reasoning_effort": effort}));
    for (effort, want) in [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh"), ("none", "")]
    {
        assert_eq!(level_for(effort).unwrap(), want);
    }
    assert!(level_for("plenty").unwrap_err().to_string().contains("no such effort"));
}

/// The condition is that of Gemma 3's template.
#[test]
fn a_template_without_tools_says_why_it_refuses_a_result() {
    let source = "{% for m in messages %}\
        {{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index0 % 2 == 0) }}{% endfor %}";
    let messages = json!([{"role": "user", "content": "Hi"}, calling(json!({})), {"role": "tool", "content": "wet"}]);
    let error = template(source).render_chat(&chat(&messages, json!({}))).unwrap_err().to_string();
    assert!(error.contains("no place for tools") && error.contains("must alternate"), "{error}");
}

/// As in the template of Mistral 7B Instruct v0.3, calls and their results do not count as turns.
#[test]
fn a_user_s_text_joins_the_result_before_it_only_if_the_template_refuses_it() {
    let check = "{% for m in messages if m.role != 'tool' and not m.tool_calls %}\
        {{ raise_exception('roles must alternate') if (m.role == 'user') != (loop.index0 % 2 == 0) }}{% endfor %}";
    let print = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let messages = json!([
        {"role": "user", "content": "Hi"},
        calling(json!({})),
        {"role": "tool", "content": "wet"},
        {"role": "user", "content": "Sum up."},
        {"role": "assistant", "content": "Rain."},
        {"role": "user", "content": "More."},
    ]);
    let prompt = |source: &str| template(source).render_chat(&chat(&messages, json!({}))).unwrap();
    let joined = "[user]Hi[assistant][tool]wet\n\nSum up.[assistant]Rain.[user]More.";
    assert_eq!(prompt(&format!("{check}{print}")), joined);
    assert_eq!(prompt(print), joined.replace("\n\n", "[user]"));
}

#[test]
fn no_template_is_shown_an_image() {
    let messages = json!([{"role": "user", "content": [{"type": "image"}]}]);
    let chat = chat(&messages, json!({}));
    let template = template("{{ messages[0].content[0].type }}");
    assert!(matches!(template.render_chat(&chat), Err(Error::NotText { .. })));
    assert!(matches!(template.encode_chat(&chat, &gemma4(), 100), Err(Error::NotText { .. })));
}
