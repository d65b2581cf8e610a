//! One switch for thinking, `enable_thinking`, for templates that each have their own.

use serde_json::{Map, Value, json};

use super::ChatTemplate;

/// The levels of effort that clients ask for, from the least.
const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];
/// Gemma 4 thinks only if its template writes this, which by default it does not.
const GEMMA_SWITCH: &str = "<|think|>";

impl ChatTemplate {
    /// Passes `enable_thinking`, or a `reasoning_effort` of `none`, on to the variables that this template reads.
    /// Returns whether thinking is off.
    pub(super) fn switch_thinking(&self, variables: &mut Map<String, Value>) -> bool {
        // Most templates that have levels of effort refuse `none`, or print it for a model that has never seen it.
        if variables.get("reasoning_effort").is_some_and(|effort| effort == "none") {
            variables.shift_remove("reasoning_effort");
            variables.entry("enable_thinking").or_insert(false.into());
        }
        if let Some(effort) = variables.get("reasoning_effort").and_then(Value::as_str) {
            if let Some(accepted) = self.nearest_effort(effort) {
                variables.insert("reasoning_effort".into(), accepted.into());
            }
            if self.source.contains(GEMMA_SWITCH) {
                variables.entry("enable_thinking").or_insert(true.into());
            }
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

    /// The known level nearest to `effort` that the template does not refuse, and of two the higher. Qwen3.8's has no
    /// `high`, which many clients send by default.
    fn nearest_effort(&self, effort: &str) -> Option<&'static str> {
        if !self.reads("reasoning_effort") {
            return None;
        }
        let wanted = EFFORTS.iter().position(|level| *level == effort)?;
        let mut ranks: Vec<usize> = (0..EFFORTS.len()).rev().collect();
        ranks.sort_by_key(|rank| rank.abs_diff(wanted));
        let is_accepted = |level: &&str| {
            let messages = json!([{"role": "user", "content": "Hi"}]);
            self.run(&json!({"messages": messages, "add_generation_prompt": true, "reasoning_effort": level})).is_ok()
        };
        ranks.into_iter().map(|rank| EFFORTS[rank]).find(is_accepted)
    }

    /// The level of effort that comes nearest to no thinking, if the template has levels and that one is known.
    fn least_effort(&self) -> Option<&'static str> {
        if !self.reads("reasoning_effort") {
            return None;
        }
        let is_named =
            |level: &&str| ['"', '\''].iter().any(|mark| self.source.contains(&format!("{mark}{level}{mark}")));
        let named = ["none", "no_think"].into_iter().find(is_named);
        // gpt-oss's template prints any level. GLM-5.3's names its levels, and has no other switch.
        let has_switch = self.source.contains("enable_thinking") || self.reads("thinking");
        let has_only_levels = self.source.contains("<|channel|>") || !has_switch && is_named(&"low");
        named.or(has_only_levels.then_some("low"))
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
