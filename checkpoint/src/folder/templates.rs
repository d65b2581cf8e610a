//! Where a folder keeps its chat templates.
//!
//! A tokenizer's places are those of `_from_pretrained` in transformers' `tokenization_utils_base.py`. A multimodal
//! model may have a template only for its processor, in those of `get_processor_dict` in `processing_utils.py`.

use serde_json::Value;

use super::Folder;
use super::tokens::SETTINGS;
use crate::Result;

const TEMPLATE: &str = "chat_template.jinja";
const NAMED_DEFAULT: &str = "additional_chat_templates/default.jinja";
const NAMED_TOOL_USE: &str = "additional_chat_templates/tool_use.jinja";
const PROCESSOR_SETTINGS: &str = "processor_config.json";
const PROCESSOR_TEMPLATE: &str = "chat_template.json";

pub(super) const FILES: [&str; 5] = [TEMPLATE, NAMED_DEFAULT, NAMED_TOOL_USE, PROCESSOR_SETTINGS, PROCESSOR_TEMPLATE];

/// The sources of the two templates that transformers chooses between by itself.
pub(crate) struct Templates {
    pub(crate) default: Option<String>,
    /// For a conversation that has tools.
    pub(crate) tool_use: Option<String>,
}

impl Templates {
    /// From a key `chat_template`: one template, a list of named ones, or an object with one for each name.
    fn declared(value: &Value) -> Self {
        let named = |name: &str| match value {
            Value::Array(entries) => entries.iter().rfind(|entry| entry["name"] == name)?["template"].as_str(),
            _ => value[name].as_str(),
        };
        Self {
            default: value.as_str().or(named("default")).map(str::to_owned),
            tool_use: named("tool_use").map(str::to_owned),
        }
    }
}

impl Folder {
    /// Its chat templates. The first place that has a default one hides all the later places.
    pub(crate) fn templates(&self) -> Result<Templates> {
        let mut templates = Templates {
            default: self.text(NAMED_DEFAULT)?.or(self.text(TEMPLATE)?),
            tool_use: self.text(NAMED_TOOL_USE)?,
        };
        for file in [SETTINGS, PROCESSOR_SETTINGS, PROCESSOR_TEMPLATE] {
            if templates.default.is_some() {
                break;
            }
            let declared = Templates::declared(&self.json(file)?.unwrap_or_default()["chat_template"]);
            templates = Templates { default: declared.default, tool_use: templates.tool_use.or(declared.tool_use) };
        }
        Ok(templates)
    }
}
