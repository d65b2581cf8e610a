//! The options that say how a conversation becomes a prompt.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde_json::{Map, Value};

use crate::files;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Choice {
    On,
    Off,
    /// As the template has it
    Auto,
}

impl Choice {
    fn is_on(self) -> Option<bool> {
        (self != Self::Auto).then_some(self == Self::On)
    }
}

/// The values of `--reasoning-format`, which says where a reply's thoughts go.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum ReasoningFormat {
    /// Apart from the content
    Auto,
    /// The same
    Deepseek,
    /// In the content, with their tags
    None,
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Chat template")]
pub(crate) struct ChatArgs {
    /// A Jinja template in place of the model's, or chatml
    #[arg(long, value_name = "SOURCE", overrides_with = "chat_template_file")]
    chat_template: Option<String>,
    /// A file with a Jinja template, in place of the model's
    #[arg(long, value_name = "FILE")]
    pub(crate) chat_template_file: Option<PathBuf>,
    /// Variables for the chat template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// [-rea] Whether the model thinks before it answers
    #[arg(long, value_name = "WHETHER", default_value = "auto")]
    reasoning: Choice,
    /// How hard it thinks, in its template's words, such as low or high; none turns thinking off
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// 0 turns thinking off, and -1 leaves that to --reasoning
    #[arg(long, value_name = "TOKENS", default_value = "-1", value_parser = -1..=0)]
    reasoning_budget: i64,
    /// Whether the thoughts of earlier turns stay in the prompt, where the template lets one choose
    #[arg(long, value_name = "WHETHER", default_value = "auto")]
    reasoning_preserve: Choice,
}

impl ChatArgs {
    /// The source of the template that replaces the model's, if one does.
    pub(crate) fn template(&self) -> Result<Option<String>> {
        let Some(path) = &self.chat_template_file else { return Ok(self.chat_template.clone()) };
        let source = files::read_text(path)?;
        ensure!(!source.trim().is_empty(), "{} is empty; it should hold a Jinja template", path.display());
        Ok(Some(source))
    }

    /// The variables to give the template.
    pub(crate) fn variables(&self) -> Map<String, Value> {
        let mut variables = self.chat_template_kwargs.clone().unwrap_or_default();
        let preserves = self.reasoning_preserve.is_on().or_else(|| variables.get("preserve_reasoning")?.as_bool());
        let mut set = |name: &str, value: Value| variables.insert(name.into(), value);
        match self.reasoning_effort.as_deref() {
            None | Some("default") => None,
            Some("none") => set("enable_thinking", false.into()),
            Some(level) => set("reasoning_effort", level.into()),
        };
        if self.reasoning_budget == 0 {
            set("enable_thinking", false.into());
        }
        if let Some(thinks) = self.reasoning.is_on() {
            set("enable_thinking", thinks.into());
        }
        if let Some(preserves) = preserves {
            // Each family has its own name for this. These are the ones in llama.cpp's `common/jinja/caps.cpp`.
            set("preserve_thinking", preserves.into());
            for name in ["clear_thinking", "truncate_history_thinking", "drop_thinking"] {
                set(name, (!preserves).into());
            }
        }
        variables
    }
}
