//! llama-server's presets: an INI file with a section for each model, and `[*]` for what they share.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::grammar::Grammar;
use super::llama_cpp::ON;
use super::settings::{Given, Notices, Objection, Setting, Settings, check_values, complaint, switch_state};
use super::variables::no_such_option;
use super::{Command, Inherited};
use crate::commands::serve;

const MOST_SECTIONS: usize = 1000;
const MOST_LINES: usize = 10_000;
const SHARED: &str = "*";
const REMARK_SIGNS: [char; 2] = [';', '#'];
/// What belongs to the server, and not to a model.
const NOT_FOR_A_MODEL: [&str; 14] = [
    "api-key",
    "api-key-file",
    "api-prefix",
    "body-limit-mib",
    "cors-origin",
    "cors-origins",
    "host",
    "models-dir",
    "models-max",
    "models-preset",
    "no-webui",
    "port",
    "queue",
    "timeout",
];

/// A model on offer.
pub(crate) struct Preset {
    pub(crate) name: String,
    /// The other names that a request may use. They are known even if the section is bad, so that its cause is told.
    pub(crate) aliases: Vec<String>,
    /// Its options, or what is wrong with them.
    pub(crate) args: Result<Box<serve::Args>, String>,
}

#[derive(Default)]
struct Section {
    name: String,
    aliases: Vec<String>,
    settings: Vec<Setting>,
    loads_on_startup: bool,
    /// The first line of it that makes no sense.
    mistake: Option<String>,
}

/// The models of a presets file's `text` and of a folder, the one to load at the start first. The command line
/// overrules a section, which overrules `[*]`, which overrules the variables. `files` has the folder's models by name.
pub(crate) fn presets(
    text: &str,
    files: &BTreeMap<String, PathBuf>,
    inherited: &Inherited,
    notices: &mut Notices,
) -> Result<Vec<Preset>> {
    let grammar = Grammar::of("serve").context("there is no serve command")?;
    let mut sections = read_sections(&grammar, text, notices)?;
    let shared = sections.remove(0);
    let shared_settings = Settings::of_source(&grammar, &shared.settings, notices);
    for name in files.keys() {
        if !sections.iter().any(|section| section.name == *name) {
            sections.push(Section { name: name.clone(), ..Section::default() });
        }
    }
    ensure!(!sections.is_empty(), "there is no model; add a section such as [NAME] with model = FILE");
    sections.sort_by_key(|section| !section.loads_on_startup);

    let mut presets = Vec::new();
    for section in sections {
        // As in llama-server, a section that names no model is named after one.
        let mut settings = Settings::default();
        settings.overrule(&grammar, [Setting::text("model", &section.name)]);
        settings.overrule(&grammar, shared_settings.iter());
        // The name of a folder's file means that file, whatever model is given for all.
        let file = files.get(&section.name);
        settings.overrule(&grammar, file.map(|path| Setting::text("model", path)));
        settings.overrule(&grammar, Settings::of_source(&grammar, &section.settings, notices).iter());
        let applies = |setting: &Setting| file.is_none() || setting.name != "model";
        settings.overrule(&grammar, inherited.command_line.iter().filter(applies));
        let args = match section.mistake.or_else(|| shared.mistake.clone()) {
            Some(mistake) => Err(mistake),
            None => serve_args(&grammar, &settings.over(&inherited.variables)),
        };
        presets.push(Preset { name: section.name, aliases: section.aliases, args });
    }
    Ok(presets)
}

fn serve_args(grammar: &Grammar, settings: &Settings) -> Result<Box<serve::Args>, String> {
    match settings.parse(grammar, &[]).map_err(|error| complaint(&error))? {
        Command::Serve(mut args) => {
            args.engine.drafts.are_optional = true;
            Ok(args)
        }
        _ => Err("these are not the options of a server".into()),
    }
}

/// The first section is `[*]`, which also has the keys that come before any section.
fn read_sections(grammar: &Grammar, text: &str, notices: &mut Notices) -> Result<Vec<Section>> {
    ensure!(text.lines().count() <= MOST_LINES, "it has more than {MOST_LINES} lines");
    let mut sections = vec![Section { name: SHARED.into(), ..Section::default() }];
    let mut current = 0;
    for (number, line) in (1..).zip(text.lines().map(without_remark)) {
        if let Some(heading) = line.strip_prefix('[') {
            ensure!(sections.len() <= MOST_SECTIONS, "it has more than {MOST_SECTIONS} sections");
            let heading = without_remark_after_bracket(heading);
            let name = heading.strip_suffix(']').unwrap_or(heading).trim();
            current = sections.iter().position(|section| section.name == name).unwrap_or(sections.len());
            if current == sections.len() {
                sections.push(Section { name: name.into(), ..Section::default() });
            }
            if name.is_empty() || !heading.ends_with(']') {
                sections[current].note_mistake(number, "a section starts with [NAME]");
            }
        } else if let Some((key, value)) = line.split_once('=') {
            sections[current].set(grammar, number, key.trim(), unquoted(value.trim()), notices);
        } else if !line.is_empty() && current == 0 {
            notices.warnings.push(format!("line {number} is no setting, and is ignored"));
        } else if !line.is_empty() {
            sections[current].note_mistake(number, "it is neither a [section] nor key = value");
        }
    }
    Ok(sections)
}

/// A remark starts a line, or follows a space outside quotes.
fn without_remark(line: &str) -> &str {
    let mut is_quoted = false;
    let mut follows_space = true;
    for (at, sign) in line.char_indices() {
        if REMARK_SIGNS.contains(&sign) && follows_space && !is_quoted {
            return line[..at].trim();
        }
        is_quoted ^= sign == '"';
        follows_space = [' ', '\t'].contains(&sign);
    }
    line.trim()
}

fn without_remark_after_bracket(heading: &str) -> &str {
    match heading.find(']') {
        Some(bracket) if heading[bracket + 1..].trim_start().starts_with(REMARK_SIGNS) => &heading[..=bracket],
        _ => heading,
    }
}

/// llama-server needs no space before a remark. A path or a list may have `;` or `#` in it too, so this keeps as much of
/// the value as makes sense. If none of it does, it stays whole, to be named in the error.
fn without_remark_after_value(grammar: &Grammar, whole: Given, value: &str) -> Given {
    /// Each try has clap read the value again.
    const MOST_CUTS: usize = 8;
    if !value.contains(REMARK_SIGNS) || !is_malformed(grammar, &whole) {
        return whole;
    }
    for (sign, _) in value.rmatch_indices(REMARK_SIGNS).take(MOST_CUTS) {
        let cut = Given { value: Some(unquoted(value[..sign].trim_end()).into()), ..whole.clone() };
        if !is_malformed(grammar, &cut) {
            return cut;
        }
    }
    whole
}

/// Whether an option's value is not even of the right form.
fn is_malformed(grammar: &Grammar, given: &Given) -> bool {
    match given.translate(grammar, &mut Notices::default()) {
        Ok(settings) => check_values(grammar, &settings).is_err(),
        Err(objection) => matches!(objection, Objection::Invalid { .. }),
    }
}

fn unquoted(value: &str) -> &str {
    ['"', '\''].iter().find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(value)
}

impl Section {
    fn note_mistake(&mut self, line: usize, problem: impl std::fmt::Display) {
        self.mistake.get_or_insert_with(|| format!("line {line}: {problem}"));
    }

    fn set(&mut self, grammar: &Grammar, line: usize, key: &str, value: &str, notices: &mut Notices) {
        match key.to_lowercase().replace('_', "-").trim_start_matches('-') {
            "version" => {}
            "load-on-startup" => match switch_state(value.split(REMARK_SIGNS).next().unwrap_or(value).trim_end()) {
                Some(state) => self.loads_on_startup = state == ON,
                None if value.is_empty() => self.loads_on_startup = true,
                None => self.note_mistake(line, format!("`{value}` is neither true nor false")),
            },
            _ => {
                if let Err(reason) = self.set_option(grammar, line, key, value, notices) {
                    notices.warnings.push(format!("line {line}: `{key}` is ignored: {reason}"));
                }
            }
        }
    }

    /// The error is the reason to ignore the key. A value that makes no sense spoils the section instead.
    fn set_option(
        &mut self,
        grammar: &Grammar,
        line: usize,
        key: &str,
        value: &str,
        notices: &mut Notices,
    ) -> Result<(), String> {
        let option = grammar.find_key(key).ok_or_else(|| no_such_option(grammar, key))?;
        if option.name() == "alias" {
            if self.name == SHARED {
                return Err("models cannot share a name".into());
            }
            self.aliases = serve::names(value);
            return Ok(());
        }
        if NOT_FOR_A_MODEL.contains(&option.name()) {
            return Err("it belongs to the server, so give it on the command line".into());
        }
        let given = Given { spelling: key.into(), option, value: Some(value.into()) };
        let given = without_remark_after_value(grammar, given, value);
        match given.translate(grammar, notices) {
            Ok(settings) => self.settings.extend(settings),
            Err(mistake @ Objection::Invalid { .. }) => self.note_mistake(line, mistake),
            Err(objection) => return Err(objection.to_string()),
        }
        Ok(())
    }
}
