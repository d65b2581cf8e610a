//! The grammar of a call's arguments in the families that do not write them as JSON.
//!
//! llguidance knows only JSON, so the parts that these notations spell otherwise are written here: the arguments' names,
//! texts, and Gemma 4's lists and objects. Every other value is still left to llguidance.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::lark::{Lark, NOTHING, any_of, literal, repeated};
use super::schema::{Keywords, Schema};
use super::{invalid, text};
use crate::Result;

const GEMMA_QUOTE: &str = r#"<|"|>"#;
/// The names that a model may give to properties that the schema does not list.
const FREE_NAME: &str = r"/[A-Za-z0-9_][A-Za-z0-9_.\-]{0,63}/";
/// The keywords of objects and lists that only llguidance enforces.
const ONLY_IN_JSON: [&str; 4] = ["patternProperties", "minProperties", "maxProperties", "prefixItems"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notation {
    /// `<parameter=city>`, `Oslo` and `</parameter>`, on a line each.
    Xml,
    /// `<arg_key>city</arg_key><arg_value>Oslo</arg_value>`
    Glm,
    /// `{city:<|"|>Oslo<|"|>,days:[1,2]}`
    Gemma,
}

pub(super) struct Arguments<'a, 'v> {
    schema: &'a Schema,
    notation: Notation,
    /// The markers that no text may contain.
    tags: &'a [&'a str],
    lark: &'a mut Lark<'v>,
    /// The rules for the values of subschemas, by their JSON. A schema that contains itself finds its own rule here.
    value_rules: HashMap<String, String>,
}

fn only_in_json(keywords: &Keywords) -> Option<&'static str> {
    ONLY_IN_JSON.into_iter().find(|keyword| keywords.contains_key(*keyword))
}

impl<'a, 'v> Arguments<'a, 'v> {
    pub(super) fn new(schema: &'a Schema, notation: Notation, tags: &'a [&'a str], lark: &'a mut Lark<'v>) -> Self {
        Self { schema, notation, tags, lark, value_rules: HashMap::new() }
    }

    /// The expression for all the arguments of a call.
    pub(super) fn write(mut self) -> Result<String> {
        if self.notation == Notation::Gemma {
            return self.value(self.schema.root());
        }
        let mut alternatives = Vec::new();
        for object in self.schema.alternatives(self.schema.root())? {
            if let Some(keyword) = only_in_json(&object) {
                return Err(invalid(format!("`{keyword}` cannot be enforced in this model's calls; leave it out")));
            }
            alternatives.push(self.properties(&object, "")?);
        }
        if alternatives.is_empty() {
            return Err(invalid("no object fits them"));
        }
        Ok(any_of(&alternatives))
    }

    /// An object's properties in their order, with `separator` between those that are present.
    fn properties(&mut self, object: &Keywords, separator: &str) -> Result<String> {
        let unlisted = object.get("additionalProperties").unwrap_or(&Value::Bool(true));
        let required = object.get("required").and_then(Value::as_array).cloned().unwrap_or_default();
        let mut listed = object.get("properties").and_then(Value::as_object).cloned().unwrap_or_default();
        for name in required.iter().filter_map(Value::as_str) {
            listed.entry(name).or_insert_with(|| unlisted.clone());
        }
        // Gemma 4's template sorts both a tool's parameters and the arguments of earlier calls.
        if self.notation == Notation::Gemma {
            listed.sort_keys();
        }

        // These match the properties from some place to the end: if one has come before that place, and if none has.
        let mut after_one = NOTHING.to_owned();
        let mut after_none = NOTHING.to_owned();
        if *unlisted != false {
            let taken: String = listed.keys().map(|name| format!(" & ~{}", literal(name))).collect();
            let name = self.lark.terminal(&format!("{FREE_NAME}{taken}"))?;
            let property = self.property(&name, unlisted)?;
            after_one = self.lark.rule(&format!("({separator} {property})*"))?;
            after_none = self.lark.rule(&format!("({property} {after_one})?"))?;
        }
        for (name, schema) in listed.iter().rev().filter(|(_, schema)| **schema != false) {
            let property = self.property(&self.name(name), schema)?;
            if required.iter().any(|required| required == name) {
                after_none = self.lark.rule(&format!("{property} {after_one}"))?;
                after_one = self.lark.rule(&format!("{separator} {property} {after_one}"))?;
            } else {
                after_none = self.lark.rule(&format!("{property} {after_one} | {after_none}"))?;
                after_one = self.lark.rule(&format!("({separator} {property})? {after_one}"))?;
            }
        }
        Ok(after_none)
    }

    fn name(&self, name: &str) -> String {
        let needs_quotes = name.contains([':', '}', '"', '\'', '<']) || name.trim() != name;
        if self.notation == Notation::Gemma && needs_quotes {
            return literal(&Value::from(name).to_string());
        }
        literal(name)
    }

    /// `name` is a terminal.
    fn property(&mut self, name: &str, schema: &Value) -> Result<String> {
        let value = self.value(schema)?;
        let marker = |spelling| self.lark.marker(spelling);
        let property = match self.notation {
            Notation::Xml => format!(r#""<parameter=" {name} ">\n" {value} "\n""#),
            // GLM-4.6 breaks its lines here, and GLM-4.7 does not.
            Notation::Glm => {
                let key = format!("{} {name} {}", marker("<arg_key>"), marker("</arg_key>"));
                format!(r#"{key} "\n"? {} {value} "\n"?"#, marker("<arg_value>"))
            }
            Notation::Gemma => format!(r#"{name} ":" {value}"#),
        };
        self.lark.rule(&property)
    }

    /// A value, with the tag that closes it if the notation has one.
    fn value(&mut self, schema: &Value) -> Result<String> {
        let key = schema.to_string();
        if let Some(rule) = self.value_rules.get(&key) {
            return Ok(rule.clone());
        }
        let rule = self.lark.rule_name();
        self.value_rules.insert(key, rule.clone());

        let mut alternatives = Vec::new();
        let choices = self.schema.alternatives(schema)?;
        let lookalikes = text::lookalikes(&choices);
        for keywords in choices {
            alternatives.push(match self.notation {
                Notation::Xml => self.tagged_value(keywords, &lookalikes, "\n</parameter>")?,
                Notation::Glm => self.tagged_value(keywords, &lookalikes, "</arg_value>")?,
                Notation::Gemma => self.gemma_value(keywords)?,
            });
        }
        if alternatives.is_empty() {
            return Err(invalid("no value fits one of them"));
        }
        self.lark.define(&rule, &any_of(&alternatives))?;
        Ok(rule)
    }

    /// Between tags a text stands as it is, and any other value as JSON. A text must match none of `lookalikes`.
    fn tagged_value(&mut self, keywords: Keywords, lookalikes: &[String], end: &str) -> Result<String> {
        if keywords["type"] == "string" {
            let mut text = text::terminal(&keywords, self.tags);
            // A text that the schema lists is always read as a text.
            if !lookalikes.is_empty() && !keywords.contains_key("enum") {
                text = format!("{text} & ~{}", any_of(lookalikes));
            }
            return self.lark.text_until(&text, end);
        }
        let json = self.schema.write_json(&keywords.into(), self.lark)?;
        Ok(format!("{json} {}", self.lark.marker(end)))
    }

    fn gemma_value(&mut self, keywords: Keywords) -> Result<String> {
        // JSON within Gemma 4's notation is read too.
        let needs_json = only_in_json(&keywords).is_some() || keywords.contains_key("enum");
        match keywords["type"].as_str() {
            Some("string") => {
                let text = self.lark.text_until(&text::terminal(&keywords, self.tags), GEMMA_QUOTE)?;
                Ok(format!("{} {text}", self.lark.marker(GEMMA_QUOTE)))
            }
            Some("object") if !needs_json => Ok(format!(r#""{{" {} "}}""#, self.properties(&keywords, r#"",""#)?)),
            Some("array") if !needs_json => Ok(format!(r#""[" {} "]""#, self.gemma_items(&keywords)?)),
            _ => self.schema.write_json(&keywords.into(), self.lark),
        }
    }

    fn gemma_items(&mut self, list: &Keywords) -> Result<String> {
        let least = list.get("minItems").and_then(Value::as_u64).unwrap_or(0);
        let most = list.get("maxItems").and_then(Value::as_u64);
        let schema = list.get("items").cloned().unwrap_or(json!(true));
        if most == Some(0) || schema == false {
            return Ok(NOTHING.into());
        }
        let item = self.value(&schema)?;
        let others = repeated(&format!(r#""," {item}"#), least.saturating_sub(1), most.map(|most| most - 1));
        let items = format!("{item} {others}");
        Ok(if least == 0 { format!("({items})?") } else { items })
    }
}
