//! `--list-policies`.

use std::io::Write;

use anyhow::Result;
use hotseat_cache_policies::{Input, Parameter, PolicyKind, Registry};
use serde_json::{Value, json};

use crate::table::{self, Format, Row};

/// The names of the policies that `default` stands for.
#[derive(Clone, Copy)]
struct Defaults {
    device: &'static str,
    ram: &'static str,
}

pub(super) fn list(registry: &Registry, format: Format) -> Result<()> {
    let defaults =
        Defaults { device: registry.resolve("default")?.name(), ram: registry.resolve_for_ram("default")?.name() };
    if format != Format::Md {
        let rows: Vec<Row> = registry.kinds().iter().map(|kind| row(kind, defaults)).collect();
        return table::print(format, &rows, Row::clone, Row::clone);
    }
    let mut text: String = registry.kinds().iter().map(|kind| description(kind, defaults)).collect();
    text += "\nEvery policy also takes per-layer=1, which divides the slots evenly among the layers.\n";
    std::io::stdout().write_all(text.as_bytes())?;
    Ok(())
}

/// A line for the policy, and under its summary one for each parameter.
fn description(kind: &PolicyKind, defaults: Defaults) -> String {
    let remark = if kind.name() == defaults.device {
        " The default."
    } else if kind.name() == defaults.ram {
        " The RAM cache's default."
    } else if kind.needs(Input::Future) {
        " Replay only."
    } else if kind.needs(Input::Scores) || kind.needs(Input::LookAhead) {
        " Needs --signals."
    } else {
        ""
    };
    let mut text = format!("{:18} {}{remark}\n", kind.name(), kind.summary());
    for parameter in kind.parameters() {
        let setting = format!("{}={}", parameter.name, parameter.default);
        text += &format!("{:20} {setting:15} {}\n", "", parameter.help);
    }
    text
}

fn row(kind: &PolicyKind, defaults: Defaults) -> Row {
    let parameters: Vec<Value> = kind.parameters().iter().map(parameter_fields).collect();
    table::row(json!({
        "policy": kind.name(),
        "summary": kind.summary(),
        "default": kind.name() == defaults.device,
        "ram_default": kind.name() == defaults.ram,
        "replay_only": kind.needs(Input::Future),
        "needs_scores": kind.needs(Input::Scores),
        "needs_look_ahead": kind.needs(Input::LookAhead),
        "parameters": parameters,
    }))
}

fn parameter_fields(parameter: &Parameter) -> Value {
    json!({
        "name": parameter.name,
        "default": parameter.default,
        "min": parameter.range.start(),
        "max": parameter.range.end(),
        "help": parameter.help,
    })
}
