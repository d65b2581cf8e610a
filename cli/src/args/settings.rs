//! Options from any source, turned into Hotseat's own, with what the user should be told about them.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::Path;

use clap::Parser;
use clap::error::ErrorKind;

use super::grammar::{Grammar, Known};
use super::llama_cpp::{OFF, ON, Takes, Verdict};
use super::{Cli, Command};
use crate::console::note;

/// One use of an option, on the command line, in a preset or as a variable.
#[derive(Clone)]
pub(super) struct Given {
    /// As it was typed.
    pub(super) spelling: String,
    pub(super) option: Known,
    /// A switch may have none, and is then on.
    pub(super) value: Option<OsString>,
}

/// One of Hotseat's own options, as clap knows it.
#[derive(Clone)]
pub(super) struct Setting {
    /// Its long name.
    pub(super) name: String,
    value: Value,
}

#[derive(Clone)]
enum Value {
    Flag(bool),
    Text(OsString),
    /// A model that was given as a repository on the hub, as by `-hf` and not by `-m`.
    Repository(OsString),
}

impl Setting {
    pub(super) fn flag(name: &str, is_on: bool) -> Self {
        Self { name: name.into(), value: Value::Flag(is_on) }
    }

    pub(super) fn text(name: &str, value: impl AsRef<OsStr>) -> Self {
        Self { name: name.into(), value: Value::Text(value.as_ref().into()) }
    }

    pub(super) fn repository(name: &str) -> Self {
        Self { name: "model".into(), value: Value::Repository(name.into()) }
    }

    fn repository_name(&self) -> Option<&str> {
        match &self.value {
            Value::Repository(name) => name.to_str(),
            Value::Flag(_) | Value::Text(_) => None,
        }
    }

    /// Its value, if that is the path of a GGUF file that is not on this machine.
    fn absent_gguf(&self) -> Option<&Path> {
        let Value::Text(value) = &self.value else { return None };
        let path = Path::new(value);
        let is_gguf = path.extension().is_some_and(|extension| extension == "gguf");
        (is_gguf && !path.exists()).then_some(path)
    }

    /// Whether it turns thinking on or off, if it does either. Four options can.
    fn thinks(&self) -> Option<bool> {
        let Value::Text(value) = &self.value else { return None };
        match (self.name.as_str(), value.to_str()?) {
            ("reasoning", ON) => Some(true),
            ("reasoning", OFF) | ("reasoning-budget", "0") | ("reasoning-effort", "none") => Some(false),
            ("chat-template-kwargs", json) => {
                let variables: serde_json::Value = serde_json::from_str(json).ok()?;
                variables["enable_thinking"].as_bool()
            }
            _ => None,
        }
    }

    /// The word that says this to clap. A flag that is off needs none.
    fn word(&self) -> Option<OsString> {
        let mut word = OsString::from(format!("--{}", self.name));
        match &self.value {
            Value::Flag(is_on) => is_on.then_some(word),
            Value::Text(value) | Value::Repository(value) => {
                word.push("=");
                word.push(value);
                Some(word)
            }
        }
    }
}

/// Reads a switch's value as [`ON`], [`OFF`] or `auto`.
pub(super) fn switch_state(word: &str) -> Option<&'static str> {
    match word.trim().to_lowercase().as_str() {
        "true" | "on" | "yes" | "enabled" | "1" => Some(ON),
        "false" | "off" | "no" | "disabled" | "0" => Some(OFF),
        "auto" | "-1" => Some("auto"),
        _ => None,
    }
}

/// Why one use of an option cannot be taken.
pub(super) enum Objection {
    /// It would change the result, and is not supported.
    Unsupported { spelling: String, remedy: &'static str },
    /// Its value makes no sense.
    Invalid { spelling: String, value: String, remedy: &'static str },
    /// It asks for another command, with these arguments.
    OtherCommand(&'static [&'static str]),
}

impl fmt::Display for Objection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unsupported { spelling, remedy } => write!(f, "`{spelling}` is not supported: {remedy}"),
            Self::Invalid { spelling, value, remedy } => {
                write!(f, "invalid value '{value}' for `{spelling}`: {remedy}")
            }
            Self::OtherCommand(words) => write!(f, "for that, run `hotseat {}`", words.join(" ")),
        }
    }
}

/// What a user is told about the options, before the command starts.
#[derive(Default)]
pub(crate) struct Notices {
    pub(super) without_effect: Vec<String>,
    pub(super) warnings: Vec<String>,
    /// The variables that gave a setting. They are easily forgotten, and a later error does not name them.
    pub(super) variables: Vec<String>,
}

impl Notices {
    fn no_effect(&mut self, option: String) {
        if !self.without_effect.contains(&option) {
            self.without_effect.push(option);
        }
    }

    /// `source` goes before each line: nothing, or a file's name with a colon and a space.
    pub(crate) fn print(&self, source: &str) {
        for warning in &self.warnings {
            tracing::warn!("{source}{warning}");
        }
        if !self.variables.is_empty() {
            note!("note: read from the environment: {}", self.variables.join(", "));
        }
        if !self.without_effect.is_empty() {
            note!("note: {source}these change no result here: {}", self.without_effect.join(", "));
        }
    }
}

impl Given {
    /// Its value, or for a switch its state once a negative spelling is allowed for.
    fn plain_value(&self) -> Result<OsString, Objection> {
        let value = self.value.clone().unwrap_or_default();
        if self.option.takes() != Takes::Switch {
            return Ok(value);
        }
        let state = if value.is_empty() { Some(ON) } else { value.to_str().and_then(switch_state) };
        let is_negated = matches!(self.option, Known::LlamaCpp { is_negated: true, .. });
        Ok(match state.ok_or_else(|| self.invalid("give true or false"))? {
            ON if is_negated => OFF.into(),
            OFF if is_negated => ON.into(),
            state => state.into(),
        })
    }

    /// The option's long name, and its value as text. A switch is `on`, `off` or `auto`.
    pub(super) fn name_and_text(&self) -> Option<(&str, String)> {
        Some((self.option.name(), self.plain_value().ok()?.to_string_lossy().into_owned()))
    }

    fn typed_value(&self) -> String {
        self.value.as_deref().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn invalid(&self, remedy: &'static str) -> Objection {
        Objection::Invalid { spelling: self.spelling.clone(), value: self.typed_value(), remedy }
    }

    /// The settings that do what it asks. If it has no effect, or something stands in for it, `notices` hears of that.
    pub(super) fn translate(&self, grammar: &Grammar, notices: &mut Notices) -> Result<Vec<Setting>, Objection> {
        let value = match &self.option {
            // Its value is not looked at, so it cannot be wrong.
            Known::LlamaCpp { entry, .. } if entry.never_has_effect() => OsString::new(),
            _ => self.plain_value()?,
        };
        let entry = match &self.option {
            Known::LlamaCpp { entry, .. } => entry,
            Known::Own { name, takes: Takes::Switch } => return Ok(vec![Setting::flag(name, value == ON)]),
            Known::Own { name, .. } => return Ok(vec![Setting::text(name, value)]),
        };
        let spelling = self.spelling.clone();
        let mut settings = match entry.judge(&value) {
            Verdict::Honoured(settings) => settings,
            Verdict::StandIn { settings, what } => {
                let typed = format!("{spelling} {}", self.typed_value());
                notices.no_effect(format!("{} (as {what})", typed.trim_end()));
                settings
            }
            Verdict::NoEffect => {
                notices.no_effect(entry.caveat().map_or(spelling.clone(), |caveat| format!("{spelling} ({caveat})")));
                return Ok(Vec::new());
            }
            Verdict::Refused(remedy) => return Err(Objection::Unsupported { spelling, remedy }),
            Verdict::Invalid(remedy) => return Err(self.invalid(remedy)),
            Verdict::Instead(words) => return Err(Objection::OtherCommand(words)),
        };
        // A server's line may be given to `plan`, for one, where `--port` and `--temp` mean nothing.
        let asked_for_something = !settings.is_empty();
        settings.retain(|setting| grammar.own_option(&setting.name).is_some());
        if asked_for_something && settings.is_empty() {
            notices.no_effect(spelling);
        }
        Ok(settings)
    }
}

/// Settings in the order in which they were given.
#[derive(Clone, Default)]
pub(super) struct Settings(Vec<Setting>);

impl Settings {
    /// The settings of one source: the command line, a section of the presets, or the variables.
    pub(super) fn of_source(grammar: &Grammar, given: &[Setting], notices: &mut Notices) -> Self {
        let mut settings = Self::default();
        settings.add(grammar, given.iter().cloned());
        settings.pair_repository_with_file(grammar, given, notices);
        settings
    }

    /// Of two models the last wins. But to llama.cpp an `-m` beside `-hf` is the file to take from that repository or,
    /// if `-hff` names one, where its older versions saved it. It is read so where it would win, and name nothing here.
    fn pair_repository_with_file(&mut self, grammar: &Grammar, given: &[Setting], notices: &mut Notices) {
        let models: Vec<&Setting> = given.iter().filter(|setting| setting.name == "model").collect();
        let [.., earlier, last] = models[..] else { return };
        if earlier.repository_name().is_some()
            && let Some(path) = last.absent_gguf()
        {
            self.add(grammar, [earlier.clone()]);
            if self.has("hf-file") {
                notices.no_effect(format!("-m {} (downloads go to the hub's cache)", path.display()));
            } else {
                self.add(grammar, [Setting::text("hf-file", path)]);
            }
        } else if last.repository_name().is_some()
            && let Some(path) = earlier.absent_gguf()
        {
            let path = path.display();
            notices
                .warnings
                .push(format!("-m {path} is ignored for the later -hf; -hff names a file of the repository"));
        }
    }

    /// Adds the settings of a source that overrules this one. Of `-ot`'s rules the first that matches wins, so that
    /// source's go first.
    pub(super) fn overrule(&mut self, grammar: &Grammar, stronger: impl IntoIterator<Item = Setting>) {
        let weaker_rules: Vec<Setting> = self.0.extract_if(.., |setting| setting.name == "override-tensor").collect();
        self.add(grammar, stronger);
        self.0.extend(weaker_rules);
    }

    /// Adds settings, each of which replaces any earlier one of its name, unless that option adds up.
    fn add(&mut self, grammar: &Grammar, later: impl IntoIterator<Item = Setting>) {
        for setting in later {
            if !grammar.adds_up(&setting.name) {
                self.0.retain(|earlier| earlier.name != setting.name);
            }
            self.0.push(setting);
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Setting> {
        self.0.iter().cloned()
    }

    /// Each setting's name, and its value as text. A flag is `on`, or is left out.
    pub(super) fn texts(&self) -> impl Iterator<Item = (&str, String)> {
        self.0.iter().filter_map(|setting| {
            let text = match &setting.value {
                Value::Flag(false) => return None,
                Value::Flag(true) => ON.into(),
                Value::Text(text) | Value::Repository(text) => text.to_string_lossy().into_owned(),
            };
            Some((setting.name.as_str(), text))
        })
    }

    pub(super) fn without(mut self, name: &str) -> Self {
        self.0.retain(|setting| setting.name != name);
        self
    }

    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|setting| setting.name == name)
    }

    /// These settings, with the variables' for what they leave open.
    pub(super) fn over(&self, variables: &Self) -> Self {
        // A variable's file belongs to the variables' own model or, if they have none, to a repository that is named here
        // without a `:QUANT`.
        let leaves_file_open = self.0.iter().filter_map(Setting::repository_name).any(|name| !name.contains(':'));
        let lacks_its_repository = variables.has("model") || !leaves_file_open;
        let is_overruled = |name: &str| match name {
            "hf-file" if self.has("model") && lacks_its_repository => true,
            // As in llama-server, to name a model is to serve that one alone.
            "models-dir" | "models-preset" if self.has("model") || variables.has("model") => true,
            _ => self.has(name),
        };
        let open = variables.iter().filter(|setting| !is_overruled(&setting.name));
        Self(open.chain(self.iter()).collect())
    }

    /// Has clap read the settings, followed by words that are no options of ours.
    pub(super) fn parse(&self, grammar: &Grammar, rest: &[OsString]) -> Result<Command, clap::Error> {
        let mut settings = self.clone();
        // Only here is their order known, so the last word on thinking is given to the option that overrules the others.
        if let Some(thinks) = self.0.iter().rev().find_map(Setting::thinks) {
            settings.add(grammar, [Setting::text("reasoning", if thinks { ON } else { OFF })]);
        }
        let mut words = vec![OsString::from("hotseat"), grammar.command().into()];
        words.extend(settings.0.iter().filter_map(Setting::word));
        words.extend_from_slice(rest);
        Ok(Cli::try_parse_from(words)?.command)
    }
}

/// Has clap check the values of a few settings, and returns its complaint.
pub(super) fn check_values(grammar: &Grammar, settings: &[Setting]) -> Result<(), String> {
    // On their own they may lack what the command requires, and that does not count.
    match Settings(settings.to_vec()).parse(grammar, &[]) {
        Err(error) if error.kind() != ErrorKind::MissingRequiredArgument => Err(complaint(&error)),
        _ => Ok(()),
    }
}

/// clap's complaint on one line, without its advice on usage.
pub(super) fn complaint(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines: Vec<&str> = text.lines().map(str::trim).take_while(|line| !line.is_empty()).collect();
    lines.join(" ").trim_start_matches("error: ").into()
}
