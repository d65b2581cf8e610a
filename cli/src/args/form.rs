//! The options that keep every reply to a grammar or a JSON schema.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use hotseat_checkpoint::files::with_json_limit;
use hotseat_runner::constraint::Form;

use super::WrongUsage;
use crate::files;

const ALL: [&str; 4] = ["grammar", "grammar_file", "json_schema", "json_schema_file"];

/// Of these the last wins, as in llama.cpp.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Reply")]
pub(crate) struct FormArgs {
    /// Keep replies to this GBNF grammar
    #[arg(long, value_name = "GBNF", overrides_with_all = ALL)]
    grammar: Option<String>,
    /// A file that holds the grammar
    #[arg(long, value_name = "FILE", overrides_with_all = ALL)]
    pub(crate) grammar_file: Option<PathBuf>,
    /// [-j] Keep replies to this JSON schema; {} is any object
    #[arg(long, value_name = "SCHEMA", overrides_with_all = ALL)]
    json_schema: Option<String>,
    /// [-jf] A file that holds the schema
    #[arg(long, value_name = "FILE", overrides_with_all = ALL)]
    pub(crate) json_schema_file: Option<PathBuf>,
}

fn of_grammar(source: &str) -> Result<Form> {
    Ok(Form::gbnf(source)?)
}

fn of_schema(source: &str) -> Result<Form> {
    let schema =
        serde_json::from_str(source).map_err(|error| anyhow!("it is not valid JSON: {}", with_json_limit(&error)))?;
    Ok(Form::json_schema(&schema)?)
}

fn of_option(option: &str, form: Result<Form>) -> Result<Option<Form>> {
    Ok(Some(form.map_err(|error| WrongUsage(format!("{option}: {error:#}")))?))
}

fn of_file(path: &Path, read: fn(&str) -> Result<Form>) -> Result<Option<Form>> {
    read(&files::read_text(path)?).with_context(|| path.display().to_string()).map(Some)
}

impl FormArgs {
    pub(crate) fn form(&self) -> Result<Option<Form>> {
        if let Some(source) = &self.grammar {
            return of_option("--grammar", of_grammar(source));
        }
        if let Some(source) = &self.json_schema {
            return of_option("--json-schema", of_schema(source));
        }
        if let Some(path) = &self.grammar_file {
            return of_file(path, of_grammar);
        }
        self.json_schema_file.as_ref().map_or(Ok(None), |path| of_file(path, of_schema))
    }
}
