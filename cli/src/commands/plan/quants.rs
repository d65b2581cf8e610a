//! `--quants`: a plan for each of several files of one hub repository, in one table.

use anyhow::{Result, ensure};
use hotseat_runner::{Alternative, Plan};
use serde_json::json;

use super::report::{self, rounded};
use super::{Args, Planner};
use crate::args::{ModelArgs, WrongUsage};
use crate::table::{self, Format, Row};

/// More than any repository has. Each costs a few requests.
const MOST_QUANTS: usize = 64;

/// The names of some quantisations, each once, in the order in which they were given.
#[derive(Clone)]
pub(super) struct Quants(Vec<String>);

/// What became of one of them.
struct Outcome<'a> {
    quant: &'a str,
    /// The hub name that `-m` takes for it.
    model: String,
    /// The plan, or why there is none.
    plan: Result<Plan, String>,
}

impl Quants {
    pub(super) fn parse(list: &str) -> Result<Self, String> {
        let mut quants: Vec<String> = Vec::new();
        for quant in list.split_terminator(',').map(str::trim) {
            if quant.is_empty() || quant.contains([':', '/']) {
                return Err("give names of quantisations with commas between them, as in Q4_K_M,Q8_0".into());
            }
            if !quants.iter().any(|earlier| earlier.eq_ignore_ascii_case(quant)) {
                quants.push(quant.into());
            }
            if quants.len() > MOST_QUANTS {
                return Err(format!("give at most {MOST_QUANTS} quantisations"));
            }
        }
        if quants.is_empty() {
            return Err("give at least one quantisation, such as Q4_K_M".into());
        }
        Ok(Self(quants))
    }

    /// Plans for each, and prints the table. As in a sweep of `bench`, it fails only if no row has a result.
    pub(super) fn print(&self, planner: &Planner, args: &Args) -> Result<()> {
        let repository = repository(&args.engine.model)?;
        let mut engine = args.engine.clone();
        let mut outcomes = Vec::new();
        for quant in &self.0 {
            let model = format!("{repository}:{quant}");
            engine.model.set_path(&model);
            let plan = match planner.plan(&engine) {
                Err(mistake) if mistake.is::<WrongUsage>() => return Err(mistake),
                plan => plan.map_err(|error| format!("{error:#}")),
            };
            for warning in plan.iter().flat_map(Plan::warnings) {
                tracing::warn!("{quant}: {warning}");
            }
            outcomes.push(Outcome { quant, model, plan });
        }
        let plans = || outcomes.iter().filter_map(|outcome| outcome.plan.as_ref().ok());
        args.machine.warn_of_unused_disk(plans());

        let rows = |row: &dyn Fn(&Outcome) -> Row| Vec::from_iter(outcomes.iter().map(row));
        super::print(&match args.output {
            Format::Md => format!(
                "{}model   {repository}\n\n{}, for the best placement of each file; sizes in MiB:\n\n{}{}",
                report::machine_line(planner),
                report::speeds_heading(planner),
                table::markdown(&rows(&|outcome| outcome.markdown_row())),
                String::from_iter(outcomes.iter().filter_map(Outcome::footnote)),
            ),
            Format::Csv => table::csv(&rows(&|outcome| outcome.csv_row(planner))),
            Format::Json => format!("{:#}\n", json!(rows(&|outcome| outcome.json(planner)))),
        })?;
        ensure!(plans().next().is_some(), "none of the files of {repository} could be planned for; each row says why");
        Ok(())
    }
}

/// The `owner/repo` that `-m` names.
fn repository(model: &ModelArgs) -> Result<&str, WrongUsage> {
    let path = model.path();
    let refusal = |what: &str| {
        let path = path.display();
        WrongUsage(format!("--quants lists the files of a hub repository, and {path} is {what}; give -m owner/repo"))
    };
    if path.exists() {
        return Err(refusal("on this machine"));
    }
    let name = path.to_str().unwrap_or_default();
    let repository = name.split_once(':').map_or(name, |(repository, _)| repository);
    if repository.split('/').count() != 2 || repository.ends_with(".gguf") {
        return Err(refusal("not the name of one"));
    }
    if repository != name {
        tracing::warn!("--quants names the files, so {} is not used", &name[repository.len()..]);
    }
    Ok(repository)
}

fn chosen(plan: &Plan) -> Option<&Alternative> {
    plan.alternatives().iter().find(|placement| placement.chosen)
}

/// Why a plan that would run does not hold the whole model in memory, if it does not.
fn shortage(plan: &Plan) -> Option<String> {
    let host = &plan.memory()[0];
    let usable_mib = host.usable_mib?;
    if host.total_mib > usable_mib {
        let needed = rounded(host.total_mib);
        return Some(format!("does not fit: it needs {needed} MiB of RAM, and there is {}", rounded(usable_mib)));
    }
    let tier = plan.disk_tier()?;
    let cause = if tier.is_automatic { "does not fit in RAM: " } else { "" };
    Some(format!("{cause}{} MiB of experts stay on disk", rounded(tier.experts_mib)))
}

impl Outcome<'_> {
    fn plan(&self) -> Option<&Plan> {
        self.plan.as_ref().ok()
    }

    /// Why there is no plan, or why it is slower than the file's size alone would make it.
    fn remark(&self) -> Option<String> {
        match &self.plan {
            Ok(plan) => shortage(plan),
            // An error's remedy follows a semicolon, and may list fifty files.
            Err(error) => error.split(';').next().map(Into::into),
        }
    }

    /// A paragraph with the whole of an error, if its row has only the cause.
    fn footnote(&self) -> Option<String> {
        let error = self.plan.as_ref().err().filter(|error| error.contains(';'))?;
        Some(format!("\n{}: {error}\n", self.quant))
    }

    fn markdown_row(&self) -> Row {
        let plan = self.plan();
        let chosen = plan.and_then(chosen);
        let mut row = table::row(json!({
            "quant": self.quant,
            "size": plan.map(|plan| rounded(report::model_mib(plan))),
            "context": plan.map(Plan::context),
            "decode": chosen.map(|chosen| rounded(chosen.predicted_decode_ts)),
            "prefill": chosen.map(|chosen| rounded(chosen.predicted_prefill_ts)),
            "GPU": chosen.map(|chosen| rounded(chosen.device_mib)),
            "RAM": plan.map(|plan| rounded(plan.memory()[0].total_mib)),
            "flags": plan.zip(chosen).map(|(plan, chosen)| format!("`{} -ub {}`", chosen.flags, plan.micro_batch())),
        }));
        if plan.is_some_and(crate::session::has_simulated_gpu) {
            row.insert("caveats".into(), "simulated GPU".into());
        }
        if let Some(remark) = self.remark() {
            row.insert("remark".into(), remark.into());
        }
        row
    }

    fn csv_row(&self, planner: &Planner) -> Row {
        let plan = self.plan();
        let chosen = plan.and_then(chosen);
        let mut row = table::row(json!({
            "quant": self.quant,
            "model": self.model,
            "model_mib": plan.map(report::model_mib),
            "context": plan.map(Plan::context),
            "micro_batch": plan.map(Plan::micro_batch),
            "placement": chosen.map(|chosen| chosen.placement),
            "flags": chosen.map(|chosen| &chosen.flags),
            "device_mib": chosen.map(|chosen| chosen.device_mib),
            "ram_mib": plan.map(|plan| plan.memory()[0].total_mib),
            "predicted_decode_ts": chosen.map(|chosen| chosen.predicted_decode_ts),
            "predicted_prefill_ts": chosen.map(|chosen| chosen.predicted_prefill_ts),
            "shortage": plan.and_then(shortage),
            "error": self.plan.as_ref().err(),
        }));
        row.extend(report::conditions(plan, planner));
        row
    }

    /// What `plan -o json` gives for this file alone, and a few keys more.
    fn json(&self, planner: &Planner) -> Row {
        let mut fields = table::row(json!({
            "quant": self.quant,
            "error": self.plan.as_ref().err(),
            "shortage": self.plan().and_then(shortage),
        }));
        fields.extend(report::fields(self.plan(), planner));
        fields.insert("model".into(), self.model.as_str().into());
        fields
    }
}
