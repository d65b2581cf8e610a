//! What becomes of each of llama.cpp's options. The command line, presets and `LLAMA_ARG_*` variables all go through
//! the one table in [`table`], and the manual's page is made from it.

#[cfg(test)]
mod manual;
mod rules;
mod table;

use std::ffi::OsStr;

use super::settings::Setting;

/// How a switch's state is handed to a rule, however it was spelt.
pub(super) const ON: &str = "on";
pub(super) const OFF: &str = "off";

/// Options that stand under one heading of the manual.
struct Topic {
    #[cfg_attr(not(test), expect(dead_code, reason = "only the manual has headings"))]
    title: &'static str,
    entries: &'static [Entry],
}

/// Every option in the table.
pub(super) fn entries() -> impl Iterator<Item = &'static Entry> {
    table::TOPICS.iter().flat_map(|topic| topic.entries)
}

/// One option of llama.cpp's. The lists of names are separated by spaces.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) spellings: &'static str,
    /// The name that it shares with another option, if the two count as one when repeated or swept.
    shared_name: Option<&'static str>,
    /// The spellings that turn a switch off.
    pub(super) negations: &'static str,
    /// What follows `LLAMA_ARG_` in its variables, where that is not one of its spellings.
    pub(super) variables: &'static str,
    /// The commands in which the spellings mean this; all, if there are none.
    commands: &'static str,
    pub(super) takes: Takes,
    sort: Sort,
    /// The remedy for a refusal, or else what a user should know.
    pub(super) remark: &'static str,
}

/// What follows an option on the command line.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Takes {
    /// Nothing, or a word such as `on` or `0`.
    Switch,
    /// One word. In `bench`, commas in it make a sweep.
    Value,
    /// One word, whose commas belong to it.
    WholeValue,
    /// Two words.
    TwoValues,
}

#[derive(Clone, Copy)]
enum Sort {
    /// Hotseat has an option with the first of its long spellings, and that takes the same values.
    Honoured,
    /// The same, but an empty value asks for nothing. Scripts pass one for what they do not use.
    HonouredUnlessEmpty,
    /// It changes no result here.
    NoEffect,
    /// It would change the result, except with a neutral value.
    Refused(Neutral),
    /// A function tells by the value. The remark says how, for the manual.
    ByValue(fn(&str) -> Verdict),
}

/// The values with which an unsupported option asks for nothing. A switch that is off never asks for anything.
#[derive(Clone, Copy)]
enum Neutral {
    None,
    /// Words or numbers, separated by spaces.
    OneOf(&'static str),
    AtMost(f64),
    AtLeast(f64),
    Negative,
}

/// What one use of an option comes to.
pub(super) enum Verdict {
    /// These options of Hotseat's do the same.
    Honoured(Vec<Setting>),
    /// It changes no result here.
    NoEffect,
    /// A setting that is at least as exact takes its place, and the user is told what it is.
    StandIn { settings: Vec<Setting>, what: &'static str },
    /// It is not supported, and this is the remedy.
    Refused(&'static str),
    /// llama.cpp would not take the value either; this says what to give.
    Invalid(&'static str),
    /// In place of the command, `hotseat` is run with these arguments.
    Instead(&'static [&'static str]),
}

/// Starts the entry of an option that is on or off. It has no effect unless the entry goes on to say otherwise.
const fn switch(spellings: &'static str) -> Entry {
    Entry {
        spellings,
        shared_name: None,
        negations: "",
        variables: "",
        commands: "",
        takes: Takes::Switch,
        sort: Sort::NoEffect,
        remark: "",
    }
}

/// Starts the entry of an option that takes a value. It has no effect unless the entry goes on to say otherwise.
const fn value(spellings: &'static str) -> Entry {
    Entry { takes: Takes::Value, ..switch(spellings) }
}

/// The words in which the table is written.
impl Entry {
    const fn off(self, negations: &'static str) -> Self {
        Self { negations, ..self }
    }

    const fn known_as(self, name: &'static str) -> Self {
        Self { shared_name: Some(name), ..self }
    }

    const fn variable(self, variables: &'static str) -> Self {
        Self { variables, ..self }
    }

    const fn only(self, commands: &'static str) -> Self {
        Self { commands, ..self }
    }

    const fn taking(self, takes: Takes) -> Self {
        Self { takes, ..self }
    }

    const fn remark(self, remark: &'static str) -> Self {
        Self { remark, ..self }
    }

    const fn honoured(self) -> Self {
        Self { sort: Sort::Honoured, ..self }
    }

    const fn honoured_unless_empty(self) -> Self {
        Self { sort: Sort::HonouredUnlessEmpty, ..self }
    }

    const fn refused(self, remedy: &'static str) -> Self {
        self.refused_unless(Neutral::None, remedy)
    }

    const fn refused_unless(self, neutral: Neutral, remedy: &'static str) -> Self {
        Self { sort: Sort::Refused(neutral), remark: remedy, ..self }
    }

    const fn by_value(self, rule: fn(&str) -> Verdict, remark: &'static str) -> Self {
        Self { sort: Sort::ByValue(rule), remark, ..self }
    }
}

impl Entry {
    /// Unless it shares a name, its first long spelling, or else its first, without the dashes.
    pub(super) fn name(&self) -> &'static str {
        if let Some(name) = self.shared_name {
            return name;
        }
        let long = self.spellings.split(' ').find(|spelling| spelling.starts_with("--"));
        long.or(self.spellings.split(' ').next()).unwrap_or_default().trim_start_matches('-')
    }

    pub(super) fn applies_to(&self, command: &str) -> bool {
        self.commands.is_empty() || self.commands.split(' ').any(|own| own == command)
    }

    pub(super) fn never_has_effect(&self) -> bool {
        matches!(self.sort, Sort::NoEffect)
    }

    /// What to add when the user is told that it has no effect.
    pub(super) fn caveat(&self) -> Option<&'static str> {
        (self.never_has_effect() && !self.remark.is_empty()).then_some(self.remark)
    }

    /// `value` is [`ON`] or [`OFF`] for a switch.
    pub(super) fn judge(&self, value: &OsStr) -> Verdict {
        let is_switch = self.takes == Takes::Switch;
        let text = value.to_string_lossy();
        match self.sort {
            Sort::Honoured if is_switch => Verdict::Honoured(vec![Setting::flag(self.name(), text == ON)]),
            Sort::HonouredUnlessEmpty if text.trim().is_empty() => Verdict::NoEffect,
            Sort::Honoured | Sort::HonouredUnlessEmpty => Verdict::Honoured(vec![Setting::text(self.name(), value)]),
            Sort::NoEffect => Verdict::NoEffect,
            Sort::Refused(_) if is_switch && text == OFF => Verdict::NoEffect,
            Sort::Refused(neutral) if neutral.includes(text.trim()) => Verdict::NoEffect,
            Sort::Refused(_) => Verdict::Refused(self.remark),
            Sort::ByValue(rule) => rule(&text),
        }
    }
}

impl Neutral {
    fn includes(self, text: &str) -> bool {
        let number = text.parse::<f64>().ok();
        match self {
            // Scripts pass an empty value for what they do not use.
            _ if text.is_empty() => true,
            Self::None => false,
            Self::OneOf(words) => {
                words.split(' ').any(|word| word == text || (number.is_some() && word.parse().ok() == number))
            }
            Self::AtMost(most) => number.is_some_and(|number| number <= most),
            Self::AtLeast(least) => number.is_some_and(|number| number >= least),
            Self::Negative => number.is_some_and(|number| number < 0.0),
        }
    }
}
