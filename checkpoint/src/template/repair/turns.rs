//! Repairs to the roles and the order of turns.

use serde_json::Value;

use super::{calls_of, is_system, joined, thoughts};

pub(super) fn rename_role(messages: &mut [Value], old: &str, new: &str) {
    for message in messages {
        if message["role"] == old {
            message["role"] = new.into();
        }
    }
}

/// Makes one turn of each two neighbours that belong together, if both are text.
fn join_neighbours(messages: &mut Vec<Value>, belong_together: impl Fn(&Value, &Value) -> bool) {
    for mut message in std::mem::take(messages) {
        if let Some(last) = messages.last_mut()
            && belong_together(last, &message)
            && let Some(Value::String(first)) = last.get_mut("content")
            && let Some(second) = message["content"].as_str()
        {
            message["content"] = joined(std::mem::take(first), second).into();
            *last = message;
        } else {
            messages.push(message);
        }
    }
}

fn leading_system_turns(messages: &[Value]) -> usize {
    messages.iter().take_while(|message| is_system(message)).count()
}

pub(super) fn join_leading_system(messages: &mut Vec<Value>) {
    let rest = messages.split_off(leading_system_turns(messages));
    join_neighbours(messages, |_, _| true);
    messages.extend(rest);
}

pub(super) fn late_system_to_front(messages: &mut Vec<Value>) {
    messages.sort_by_key(|message| !is_system(message));
    join_leading_system(messages);
}

/// This keeps a late instruction in its place, so the prompt before it can still be reused.
pub(super) fn late_system_as_user(messages: &mut Vec<Value>) {
    let late = messages.split_off(leading_system_turns(messages));
    messages.extend(with_system_as_user(late));
}

/// For a template that has no system role. Instructions with no user's turn to go with them are left alone.
pub(super) fn system_as_user(messages: &mut Vec<Value>) {
    if messages.iter().any(|message| message["role"] == "user") {
        *messages = with_system_as_user(std::mem::take(messages));
    }
}

/// A system turn becomes part of a user's turn next to it, or else a user's turn of its own.
fn with_system_as_user(mut messages: Vec<Value>) -> Vec<Value> {
    let is_user = |message: &Value| message["role"] == "user";
    join_neighbours(&mut messages, |first, second| {
        is_system(first) && (is_system(second) || is_user(second)) || is_user(first) && is_system(second)
    });
    rename_role(&mut messages, "system", "user");
    rename_role(&mut messages, "developer", "user");
    messages
}

/// For a template that lets only the assistant speak after a tool's result.
pub(super) fn user_into_result(messages: &mut Vec<Value>) {
    for message in std::mem::take(messages) {
        if let Some(last) = messages.last_mut()
            && last["role"] == "tool"
            && message["role"] == "user"
            && let Some(Value::String(result)) = last.get_mut("content")
            && let Some(text) = message["content"].as_str()
        {
            *result = joined(std::mem::take(result), text);
        } else {
            messages.push(message);
        }
    }
}

/// For a template that wants the user and the assistant to take turns.
pub(super) fn join_equal_roles(messages: &mut Vec<Value>) {
    join_neighbours(messages, |first, second| {
        let is_only_text = calls_of(first).is_empty() && thoughts::thought_of(first).is_none();
        is_only_text && first["role"] == second["role"] && (first["role"] == "user" || first["role"] == "assistant")
    });
}
