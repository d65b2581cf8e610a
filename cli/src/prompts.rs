//! Prompt lists: a request on each line, as plain text or as JSON with a `prompt` field.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hotseat_checkpoint::files::with_json_limit;

use crate::console::note;
use crate::files;
use crate::speaker::is_refusal;

/// One request of a list.
#[derive(Debug)]
pub(crate) struct Listed {
    /// Counted from 1.
    pub(crate) line: usize,
    pub(crate) text: String,
    /// Whether it was written as JSON, which has escapes of its own.
    pub(crate) is_json: bool,
}

/// Has `answer` reply to each prompt. One that is refused is named, and the rest go on. It fails at once only if all are.
pub(crate) fn answer_each(prompts: &[Listed], mut answer: impl FnMut(&str) -> Result<()>) -> Result<Refused> {
    let mut refused = Refused { count: 0, total: prompts.len() };
    for prompt in prompts {
        match answer(&prompt.text) {
            Err(error) if is_refusal(&error) => {
                note!("error: the prompt on line {} is left out: {error:#}", prompt.line);
                refused.count += 1;
            }
            outcome => outcome?,
        }
    }
    if refused.count == refused.total {
        refused.check()?;
    }
    Ok(refused)
}

/// How many prompts got no reply.
#[derive(Clone, Copy, Default)]
#[must_use]
pub(crate) struct Refused {
    pub(crate) count: usize,
    pub(crate) total: usize,
}

impl Refused {
    /// Fails if there are any. It is called last, so that the other prompts' results are kept.
    pub(crate) fn check(self) -> Result<()> {
        ensure!(self.count == 0, "{} of {} prompts got no reply, for the causes above", self.count, self.total);
        Ok(())
    }
}

pub(crate) fn read(path: &Path) -> Result<Vec<Listed>> {
    let name = files::name(path).display();
    let warn = |warning| tracing::warn!("{name}: {warning}");
    parse(&files::read_text(path)?, warn).with_context(|| name.to_string())
}

pub(crate) fn parse(text: &str, warn: impl FnOnce(String)) -> Result<Vec<Listed>> {
    if serde_json::from_str::<Vec<serde::de::IgnoredAny>>(text).is_ok() || text.lines().any(|line| line.trim() == "{") {
        bail!("this is one JSON document; put each request on a line of its own");
    }
    let has_json = text.lines().map(str::trim).any(is_json);
    let is_remark = |line: &str| has_json && ["```", "#", "//"].iter().any(|mark| line.starts_with(mark));
    let lines = (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !is_remark(line));
    if let Some((number, _)) = lines.clone().find(|(_, line)| has_json && !is_json(line)) {
        warn(format!(
            "line {number} is plain text among JSON, and is sent as a prompt; if it is a title, start it with #"
        ));
    }
    let mut prompts = Vec::new();
    for (number, line) in lines {
        let text = prompt(line).with_context(|| format!("line {number}"))?;
        prompts.push(Listed { line: number, text, is_json: is_json(line) });
    }
    ensure!(!prompts.is_empty(), "there are no prompts in it");
    Ok(prompts)
}

fn is_json(line: &str) -> bool {
    line.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with(['"', '}']))
}

fn prompt(line: &str) -> Result<String> {
    if !is_json(line) {
        return Ok(line.to_owned());
    }
    let fields: serde_json::Map<_, _> =
        serde_json::from_str(line).map_err(|error| anyhow!("not valid JSON: {}", with_json_limit(&error)))?;
    let field = fields.iter().find(|(name, _)| name.trim().eq_ignore_ascii_case("prompt"));
    let text = field.and_then(|(_, text)| text.as_str()).filter(|text| !text.is_empty());
    text.map(str::to_owned).context("it has no `prompt` field with a text")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_mixes_text_and_json_with_a_warning() {
        let (text, mut warning) =
            ("one\n\n# a remark\n{\"topic\": 1, \"Prompt\": \"two\\nlines\"}\n{braces} three\n", String::new());
        let prompts = parse(text, |own| warning = own).unwrap();
        let lines: Vec<_> = prompts.iter().map(|prompt| (prompt.line, &*prompt.text)).collect();
        assert_eq!(lines, [(1, "one"), (4, "two\nlines"), (5, "{braces} three")]);
        assert!(warning.starts_with("line 1 is plain text"));
        for (text, cause) in [
            ("a\n{\"text\": \"b\"}", "line 2"),
            ("{\"prompt\": \"a", "line 1"),
            ("a\n{\"prompt\": \"\"}", "line 2"),
            ("[\n\"a\"\n]", "one JSON"),
            ("\n", "no prompts"),
        ] {
            assert!(parse(text, drop).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
