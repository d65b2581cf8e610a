//! The options that describe the machine for which speeds are predicted.

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use hotseat_cache_policies::MIB;
use hotseat_cache_policies::timing::{Machine, Traffic};
use hotseat_lab::{Prediction, Preset};
use serde_json::json;

use crate::args::{gigabytes_per_second, mebibytes, number};
use crate::table::{self, Row};

#[derive(clap::Args)]
#[command(next_help_heading = "Predicted speed")]
pub(super) struct MachineArgs {
    /// Typical figures, which the next four options overrule
    #[arg(long, ignore_case = true, default_value = Preset::default().name, value_parser = preset_parser())]
    machine: Preset,
    /// The link's bandwidth
    #[arg(long, value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    link_gbs: Option<f64>,
    /// The rate at which the CPU computes experts
    #[arg(long, value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    cpu_gbs: Option<f64>,
    /// The rate at which the GPU computes experts
    #[arg(long, value_name = "GB_PER_S", value_parser = gigabytes_per_second)]
    gpu_gbs: Option<f64>,
    /// The time for all of a token but its routed experts
    #[arg(long, value_name = "MS", value_parser = |text: &str| number(text, 1e6))]
    rest_ms: Option<f64>,
    /// The size of one token's experts [default: the trace's]
    #[arg(long, value_name = "MIB", value_parser = mebibytes)]
    pub(super) token_mib: Option<u64>,
    /// Predict for this hit rate, from 0 to 1, in place of a trace
    #[arg(long, value_name = "RATE", requires = "token_mib", conflicts_with = "traces", value_parser = |text: &str| number(text, 1.0))]
    hit_rate: Option<f64>,
}

/// Takes a preset's name, and lists the presets in the help.
fn preset_parser() -> impl TypedValueParser<Value = Preset> {
    let names = Preset::all().into_iter().map(|preset| PossibleValue::new(preset.name).help(preset.summary));
    PossibleValuesParser::new(names).try_map(|name| Preset::named(&name).ok_or("there is no such preset"))
}

impl MachineArgs {
    /// The preset, with the figures that were given in place of its own.
    pub(super) fn machine(&self) -> Machine {
        let preset = self.machine.machine;
        // The parsers have turned GB/s into bytes a second.
        let link = self.link_gbs.unwrap_or(preset.link);
        let cpu = self.cpu_gbs.unwrap_or(preset.cpu);
        let gpu = self.gpu_gbs.unwrap_or(preset.gpu);
        let rest = self.rest_ms.map_or(preset.rest, |milliseconds| milliseconds / 1e3);
        Machine::new(link, cpu, gpu, rest)
    }

    /// The prediction for `--hit-rate`, if that was given.
    pub(super) fn hypothetical(&self) -> Option<Row> {
        let hit_rate = self.hit_rate?;
        let token_bytes = self.token_mib? as f64;
        let prediction = Prediction::new(self.machine(), &Traffic::new(token_bytes, hit_rate));
        let mut row = table::row(json!({"token_mib": token_bytes / MIB, "hit_rate": hit_rate}));
        row.extend(prediction.row());
        Some(row)
    }
}
