//! One switch for thinking, `enable_thinking`, for templates that each have their own.

use serde_json::{Map, Value};

use super::ChatTemplate;

impl ChatTemplate {
    /// Passes `enable_thinking`, or a `reasoning_effort` of `none`, on to the variables that this template reads.
    /// Returns whether thinking is off.
    pub(super) fn switch_thinking(&self, variables: &mut Map<String, Value>) -> bool {
        // Most templates that have levels of effort refuse `none`, or print it for a model that has never seen it.
        if variables.get("reasoning_effort").is_some_and(|effort| effort == "none") {
            variables.shift_remove("reasoning_effort");
            variables.entry("enable_thinking").or_insert(false.into());
        }
        let Some(mut thinks) = variables.get("enable_thinking").and_then(Value::as_bool) else { return false };

        // DeepSeek's and Granite's name for it. Where that is given too, it is the more exact wish.
        if self.reads("thinking") {
            thinks = variables.entry("thinking").or_insert(thinks.into()).as_bool().unwrap_or(thinks);
        }
        if thinks {
            return false;
        }
        if self.reads("thinking_budget") {
            variables.entry("thinking_budget").or_insert(0.into());
        }
        if let Some(effort) = self.least_effort() {
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        true
    }

    /// The level of effort that comes nearest to no thinking, if the template has levels and that one is known.
    fn least_effort(&self) -> Option<&'static str> {
        if !self.reads("reasoning_effort") {
            return None;
        }
        let is_named =
            |level: &&str| ['"', '\''].iter().any(|mark| self.source.contains(&format!("{mark}{level}{mark}")));
        let named = ["none", "no_think"].into_iter().find(is_named);
        // gpt-oss always thinks, and its template prints any level.
        named.or(self.source.contains("<|channel|>").then_some("low"))
    }
}

/// Some templates open a thought whatever they are told. An empty thought is what the others write when it is off.
pub(super) fn close_open_thought(prompt: &mut String) {
    if prompt.ends_with("<think>\n") {
        prompt.push_str("\n</think>\n\n");
    } else if prompt.trim_end().ends_with("<think>") {
        prompt.push_str("</think>");
    }
}
