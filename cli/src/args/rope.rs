//! llama.cpp's options for the rope, with the values that leave a setting to the model's file there.

use std::ops::RangeInclusive;

use hotseat_checkpoint::{Checkpoint, RopeOptions, RopeScaling};

use super::values::{Automatic, within};
use crate::console;

/// YaRN's sharpening, 1 + ln(scale) / 10, is positive throughout.
const SCALES: RangeInclusive<f64> = 1e-4..=1e4;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Scaling {
    /// Do not stretch, whatever the scale
    None,
    /// Slow all of a head's rotations down alike
    Linear,
    /// Slow down only those that turn seldom within the original context
    Yarn,
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Rope")]
pub(super) struct RopeArgs {
    /// How positions are stretched over a longer context [default: as the model's file says, else linear]
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    rope_scaling: Option<Scaling>,
    /// Make the context N times as long [default: the file's]
    #[arg(long, value_name = "N", value_parser = scale, overrides_with = "rope_freq_scale")]
    rope_scale: Option<f64>,
    /// The same as --rope-scale 1/N; 0 for the file's
    #[arg(long, value_name = "N", value_parser = freq_scale)]
    rope_freq_scale: Option<Automatic<f64>>,
    /// The base of the rotations' frequencies; 0 for the file's
    #[arg(long, value_name = "N", value_parser = freq_base)]
    rope_freq_base: Option<Automatic<f64>>,
    /// YaRN: the context that the model was trained on before it was stretched; 0 for the file's
    #[arg(long, value_name = "N", value_parser = within(0, 1 << 24))]
    yarn_orig_ctx: Option<usize>,
    /// YaRN: how far the fast rotations keep their speed [default: 1 under YaRN, else 0]
    #[arg(long, value_name = "N", value_parser = yarn_setting)]
    yarn_ext_factor: Option<Automatic<f64>>,
    /// A factor on rotated queries and keys. As in llama.cpp, it counts only while the ext factor is 0 [default: 1]
    #[arg(long, value_name = "N", value_parser = yarn_setting)]
    yarn_attn_factor: Option<Automatic<f64>>,
    /// YaRN: rotations with N turns or more in the original context keep their speed [default: the file's, else 32]
    #[arg(long, value_name = "N", value_parser = beta)]
    yarn_beta_fast: Option<Automatic<f64>>,
    /// YaRN: rotations with N turns or fewer are slowed down in full [default: the file's, else 1]
    #[arg(long, value_name = "N", value_parser = beta)]
    yarn_beta_slow: Option<Automatic<f64>>,
}

fn finite(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

fn scale(text: &str) -> Result<f64, &'static str> {
    finite(text).filter(|scale| SCALES.contains(scale)).ok_or("give a factor from 0.0001 to 10000, such as 4")
}

fn freq_scale(text: &str) -> Result<Automatic<f64>, &'static str> {
    match finite(text) {
        Some(0.0) => Ok(Automatic(None)),
        Some(scale) if SCALES.contains(&scale) => Ok(Automatic(Some(scale))),
        _ => Err("give a factor from 0.0001 to 10000, such as 0.25, or 0 for the file's"),
    }
}

fn freq_base(text: &str) -> Result<Automatic<f64>, &'static str> {
    match finite(text) {
        Some(0.0) => Ok(Automatic(None)),
        Some(base) if base > 1.0 => Ok(Automatic(Some(base))),
        _ => Err("give a base above 1, such as 1000000, or 0 for the file's"),
    }
}

fn yarn_setting(text: &str) -> Result<Automatic<f64>, &'static str> {
    let number =
        finite(text).filter(|&number| number <= 1e6).ok_or("give a number up to a million, or -1 for the default")?;
    Ok(Automatic((number >= 0.0).then_some(number)))
}

fn beta(text: &str) -> Result<Automatic<f64>, &'static str> {
    match yarn_setting(text)? {
        Automatic(Some(0.0)) => Err("give a number of turns above 0, or -1 for the default"),
        turns => Ok(turns),
    }
}

impl RopeArgs {
    pub(super) fn options(&self) -> RopeOptions {
        let given = |value: Option<Automatic<f64>>| value?.0;
        let mut options = RopeOptions::default();
        options.scaling = self.rope_scaling.map(|scaling| match scaling {
            Scaling::None => RopeScaling::None,
            Scaling::Linear => RopeScaling::Linear,
            Scaling::Yarn => RopeScaling::Yarn,
        });
        options.freq_base = given(self.rope_freq_base);
        options.freq_scale = self.rope_scale.map(f64::recip).or(given(self.rope_freq_scale));
        options.yarn_orig_ctx = self.yarn_orig_ctx.filter(|&positions| positions > 0);
        options.yarn_ext_factor = given(self.yarn_ext_factor);
        options.yarn_attn_factor = given(self.yarn_attn_factor);
        options.yarn_beta_fast = given(self.yarn_beta_fast);
        options.yarn_beta_slow = given(self.yarn_beta_slow);
        options
    }

    /// Which options count depends on the scaling that the model's file has.
    pub(super) fn warn_of_unused(&self, checkpoint: &Checkpoint) {
        // A configuration that cannot be read is reported when the model is planned.
        let Ok(config) = checkpoint.config() else { return };
        for warning in self.options().without_effect(&config) {
            console::warn_once(warning);
        }
    }
}
