//! The options of a sweep. `hotseat.study` has checked that their numbers are in range.

use hotseat_cache_policies::{Allowance, MIB, OnMiss, Pacing};
use hotseat_lab::Design;
use pyo3::prelude::*;

use crate::errors::{OptionError, ToPython};
use crate::machine::MachineFigures;
use crate::trace::Trace;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct Options {
    ram_policies: Option<String>,
    ram_sizes: Option<String>,
    warmup: usize,
    reset_per_request: bool,
    upload_mib: Option<Uploads>,
    on_miss: Option<String>,
    profile: Option<Py<Trace>>,
    machine: Option<MachineFigures>,
    token_mib: Option<f64>,
    predicts_all_modes: bool,
    threads: usize,
}

#[derive(FromPyObject)]
enum Uploads {
    Mebibytes(f64),
    Word(String),
}

impl Options {
    pub(crate) fn has_ram_cache(&self) -> bool {
        self.ram_policies.is_some() || self.ram_sizes.is_some()
    }

    pub(crate) fn apply_to(&self, design: &mut Design) -> PyResult<()> {
        if self.has_ram_cache() {
            design.sweep_ram(self.ram_policies.as_deref(), self.ram_sizes.as_deref()).to_python()?;
        }
        design.settings.warmup = self.warmup;
        design.settings.reset_per_request = self.reset_per_request;
        design.settings.on_miss = self.on_miss.as_deref().map(parse_on_miss).transpose()?;
        design.profile = self.profile.as_ref().map(|trace| trace.get().native.profile());
        design.machine = self.machine.as_ref().map(MachineFigures::machine).transpose()?;
        design.token_bytes = self.token_mib.map(|mib| (mib * MIB) as u64);
        design.predicts_all_modes = self.predicts_all_modes;
        design.threads = self.threads;
        match &self.upload_mib {
            None => {}
            Some(Uploads::Mebibytes(mib)) => {
                design.settings.allowance = Some(Allowance::BytesPerToken((mib * MIB) as u64));
            }
            Some(Uploads::Word(word)) if word == "unlimited" => design.settings.allowance = Some(Allowance::Unlimited),
            Some(Uploads::Word(word)) if word == "auto" && design.machine.is_some() => {
                design.has_automatic_allowance = true;
            }
            Some(Uploads::Word(word)) => {
                return Err(OptionError::new_err(format!(
                    r#"`upload_mib` takes a number, "unlimited", or with a `machine` "auto"; it was given {word:?}"#
                )));
            }
        }
        // Only an allowance that the trace itself recorded without pacing is replayed so.
        design.settings.pacing = design.settings.allowance.map(|_| Pacing::OverLayers);
        Ok(())
    }
}

fn parse_on_miss(text: &str) -> PyResult<OnMiss> {
    OnMiss::parse(text).ok_or_else(|| {
        OptionError::new_err(format!(
            r#"`on_miss` takes "cpu", "upload", or "split" with a share from 0 to 1, as in "split:0.3", not {text:?}"#
        ))
    })
}
