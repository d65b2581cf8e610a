//! llama-server's presets: an INI file with a section for each model, and `[*]` for what they share.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use clap::{CommandFactory, Parser};

use super::spelling::find_option;
use super::{Cli, Command};
use crate::commands::serve;

const MOST_SECTIONS: usize = 1000;
const MOST_LINES: usize = 10_000;
const SHARED: &str = "*";
const FIRST: &str = "load-on-startup";
/// What belongs to the server, and not to a model.
const NOT_FOR_A_MODEL: [&str; 10] = [
    "host",
    "port",
    "api-key",
    "cors-origin",
    "queue",
    "body-limit-mib",
    "models-preset",
    "alias",
    "no-webui",
    "parallel",
];

#[derive(Clone)]
enum Setting {
    Value(String),
    Flag(bool),
}

#[derive(Default)]
struct Section {
    name: String,
    /// By their long names.
    settings: Vec<(String, Setting)>,
    is_first: bool,
}

/// Each model's name and arguments, the one to load at the start first. The command line's `words` overrule a section,
/// which overrules `[*]`.
pub(crate) fn presets(
    text: &str,
    words: &[OsString],
    mut warn: impl FnMut(String),
) -> Result<Vec<(String, serve::Args)>> {
    let mut grammar = Cli::command();
    grammar.build();
    let grammar = grammar.find_subcommand("serve").context("there is no serve command")?;
    ensure!(text.lines().count() <= MOST_LINES, "it has more than {MOST_LINES} lines");
    let (mut sections, mut current) = (vec![Section { name: SHARED.into(), ..Section::default() }], None);
    for (number, line) in (1..).zip(text.lines().map(without_remark)).filter(|(_, line)| !line.is_empty()) {
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).map(str::trim) {
            ensure!(
                !name.is_empty() && sections.len() <= MOST_SECTIONS,
                "line {number}: a section needs a name, and there may be {MOST_SECTIONS}"
            );
            let known = sections.iter().position(|section| section.name == name);
            current = Some(known.unwrap_or(sections.len()));
            sections.extend(known.is_none().then(|| Section { name: name.into(), ..Section::default() }));
        } else if let Some((key, value)) = line.split_once('=') {
            let (key, section) = (normalise(key), &mut sections[current.unwrap_or(0)]);
            let known = section.set(grammar, &key, unquoted(value.trim())).with_context(|| format!("line {number}"))?;
            if !known && (key != "version" || current.is_some()) {
                warn(format!("line {number}: `{key}` is no option of a model in Hotseat, and is ignored"));
            }
        } else {
            ensure!(current.is_none(), "line {number} is neither a [section] nor key = value");
            warn(format!("line {number} is no setting, and is ignored"));
        }
    }
    let shared = sections.remove(0);
    ensure!(!sections.is_empty(), "it has no model; add a section such as [NAME] with model = FILE");
    sections.sort_by_key(|section| !section.is_first);
    let parse = |Section { name, settings, .. }: Section| {
        let mut own = Vec::new();
        for (option, setting) in shared.settings.iter().chain(&settings) {
            match setting {
                Setting::Value(value) => own.push(format!("--{option}={value}")),
                Setting::Flag(true) => own.push(format!("--{option}")),
                Setting::Flag(false) => own.retain(|word| word[2..] != *option),
            }
        }
        // As in llama-server, a section that names no model is named after one.
        let preset = [format!("--model={name}")].into_iter().chain(own).map(OsString::from);
        let all =
            ["hotseat", "serve"].map(OsString::from).into_iter().chain(preset).chain(words.iter().skip(2).cloned());
        match Cli::try_parse_from(all).map(|cli| cli.command) {
            Ok(Command::Serve(args)) => Ok((name, *args)),
            other => bail!(
                "[{name}]: {}",
                other
                    .err()
                    .map(|error| error.to_string())
                    .unwrap_or_default()
                    .lines()
                    .next()
                    .unwrap_or_default()
                    .trim_start_matches("error: ")
            ),
        }
    };
    sections.into_iter().map(parse).collect()
}

/// A remark starts a line, or follows a space outside quotes.
fn without_remark(line: &str) -> &str {
    let starts_remark = |&(at, _): &(usize, &str)| {
        (at == 0 || line[..at].ends_with([' ', '\t'])) && line[..at].matches('"').count().is_multiple_of(2)
    };
    line[..line.match_indices([';', '#']).take(64).find(starts_remark).map_or(line.len(), |(at, _)| at)].trim()
}

fn unquoted(value: &str) -> &str {
    ['"', '\''].iter().find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(value)
}

/// A key is an option's long or short name, or the name of llama.cpp's environment variable for it.
fn normalise(key: &str) -> String {
    key.trim().to_lowercase().replace('_', "-").trim_start_matches('-').trim_start_matches("llama-arg-").into()
}

fn flag(value: &str) -> Result<bool> {
    match &*value.to_lowercase() {
        "true" | "on" | "yes" | "enabled" | "1" | "" => Ok(true),
        "false" | "off" | "no" | "disabled" | "0" => Ok(false),
        _ => bail!("`{value}` is neither true nor false"),
    }
}

impl Section {
    /// Tells whether the key is known.
    fn set(&mut self, grammar: &clap::Command, key: &str, value: &str) -> Result<bool> {
        let find =
            |spelling: String| find_option(grammar, &spelling).filter(|(_, name)| !NOT_FOR_A_MODEL.contains(name));
        match (find(format!("--{key}")).or_else(|| find(format!("-{key}"))), find(format!("--no-{key}"))) {
            _ if key == FIRST => self.is_first = flag(value)?,
            (Some((option, name)), _) if option.get_action().takes_values() => {
                self.settings.push((name.into(), Setting::Value(value.into())))
            }
            (Some((_, name)), _) => self.settings.push((name.into(), Setting::Flag(flag(value)?))),
            (None, Some((_, name))) => self.settings.push((name.into(), Setting::Flag(!flag(value)?))),
            (None, None) => return Ok(false),
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "version = 1\n[*]\nc = 512\ncpu-moe = true\n\n[a/b:Q8_0]\nLLAMA_ARG_N_GPU_LAYERS = 3\ncache-reuse = 256\n\n[two]\nmodel = my é.gguf\ncpu-moe = false\nmmap = off\nctx-size = 64\nt = 9\nload-on-startup = true\n";

    fn read(text: &str) -> Result<(Vec<String>, Vec<String>)> {
        let (mut warnings, words) = (Vec::new(), ["hotseat", "serve", "--threads=2"].map(OsString::from));
        let describe = |(name, args): (String, serve::Args)| {
            let (options, model) =
                (args.engine.options(&crate::App::default()).unwrap(), args.engine.model.path().display());
            format!(
                "{name} {model} {:?}",
                (
                    options.context,
                    options.gpu_layers,
                    options.cpu_expert_layers.is_some(),
                    options.threads,
                    options.load_mode
                )
            )
        };
        Ok((presets(text, &words, |warning| warnings.push(warning))?.into_iter().map(describe).collect(), warnings))
    }

    #[test]
    fn the_command_line_overrules_a_section_which_overrules_what_is_shared() {
        let (models, warnings) = read(CLEAN).unwrap();
        assert_eq!(
            models,
            [
                "two my é.gguf (Some(64), None, false, Some(2), Copied)",
                "a/b:Q8_0 a/b:Q8_0 (Some(512), Some(3), true, Some(2), Auto)"
            ]
        );
        assert!(warnings.len() == 1 && warnings[0].contains("line 8: `cache-reuse`"), "{warnings:?}");
        let saved = format!(
            "My models\n# a remark\n{}",
            CLEAN.replace("my é.gguf", "\"my é.gguf\" ; the good one").replace("ctx-size", " --CTX_SIZE\t")
        );
        assert_eq!(read(&saved).unwrap().0, models);
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("[a]\nc = many", "[a]: invalid value 'many'"),
            ("[a]\nmlock = perhaps", "line 2"),
            ("[a]\n[b", "line 2"),
            ("c = 1", "no model"),
        ] {
            assert!(format!("{:#}", read(text).unwrap_err()).contains(cause), "{text}");
        }
    }
}
