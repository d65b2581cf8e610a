//! Rotary position embeddings, and the ways of stretching them over a longer context.

use std::f64::consts::TAU;

use super::Parsed;
use super::families::Family;
use super::settings::Settings;

/// How queries and keys are turned by their position.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// For each pair of rotated dimensions, its angle per position. They are the first of a head, and there are none
    /// in a model without rope.
    pub frequencies: Vec<f64>,
    /// A factor on the rotated dimensions.
    pub magnitude: f64,
    /// A factor on all of latent attention's scores, which DeepSeek uses in place of a magnitude.
    pub(super) latent_scale: f64,
}

impl Rope {
    /// A rotation of a head's first `dims` dimensions that is not stretched.
    pub(super) fn with_base(base: f64, dims: usize) -> Self {
        let frequencies = (0..dims / 2).map(|pair| base.powf(-2.0 * pair as f64 / dims as f64)).collect();
        Self { frequencies, magnitude: 1.0, latent_scale: 1.0 }
    }

    pub(super) fn read(settings: &Settings, family: &Family, dims: usize, trained_context: usize) -> Parsed<Self> {
        let base = settings
            .factor(("rope.freq_base", &["rope_parameters.rope_theta", "rope_theta"]), Some(family.rope_base))?;
        let mut rope = Self::with_base(base, dims);

        let kind = settings.choice(
            ("rope.scaling.type", &["rope_parameters.rope_type"]),
            &["default", "none", "linear", "llama3", "yarn"],
        )?;
        let factor = settings.optional_factor(("rope.scaling.factor", &["rope_parameters.factor"]))?;
        let factor = factor.or(settings.optional_factor(("rope.scale_linear", &[]))?);
        const ORIGINAL: &[&str] =
            &["original_max_position_embeddings", "rope_parameters.original_max_position_embeddings"];
        let original = settings.size(("rope.scaling.original_context_length", ORIGINAL), Some(trained_context))? as f64;
        let required = || factor.ok_or("its rope scaling has no factor");
        // In GGUF a factor with no type is linear.
        match kind.or(factor.filter(|_| settings.is_gguf()).map(|_| "linear")) {
            Some("linear") => rope.stretch(required()?, |_, _| 1.0),
            Some("llama3") => {
                let low = settings.factor(("", &["rope_parameters.low_freq_factor"]), None)?;
                let high = settings.factor(("", &["rope_parameters.high_freq_factor"]), None)?;
                rope.stretch(required()?, |_, frequency| (high - original * frequency / TAU) / (high - low));
            }
            Some("yarn") => {
                let factor = factor.unwrap_or(trained_context as f64 / original);
                rope.yarn(settings, family, base, factor, original)?;
            }
            _ => {}
        }
        rope.magnitude *= settings.factor(("rope.scaling.attn_factor", &[]), Some(1.0))?;
        Ok(rope)
    }

    /// A rotation of only the first share of a whole head's pairs, at the frequencies that they have in the whole head.
    pub(super) fn read_proportional(settings: &Settings, dims: usize) -> Parsed<Self> {
        let mut rope = Self::with_base(settings.factor(("", &["rope_parameters.rope_theta"]), None)?, dims);
        rope.stretch(settings.factor(("", &["rope_parameters.factor"]), Some(1.0))?, |_, _| 1.0);
        let share = settings.factor(("", &["rope_parameters.partial_rotary_factor"]), Some(1.0))?;
        let turned = (share * dims as f64) as usize / 2;
        for frequency in rope.frequencies.iter_mut().skip(turned) {
            *frequency = 0.0;
        }
        Ok(rope)
    }

    /// Slows each pair down by the factor, to the degree (from 0 to 1) that its number and frequency give.
    fn stretch(&mut self, factor: f64, degree: impl Fn(f64, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let degree = degree(pair as f64, *frequency).clamp(0.0, 1.0);
            *frequency *= 1.0 - degree + degree / factor;
        }
    }

    /// Pairs that turn often within the original context are left alone, and those that turn seldom are stretched.
    fn yarn(&mut self, settings: &Settings, family: &Family, base: f64, factor: f64, original: f64) -> Parsed<()> {
        settings.choice(("rope.scaling.yarn_ext_factor", &[]), &["1"])?;
        let pairs = self.frequencies.len() as f64;
        let pair_that_turns = |times: f64| pairs * (original / (times * TAU)).ln() / base.ln();
        let mut first = pair_that_turns(
            settings.factor(("rope.scaling.yarn_beta_fast", &["rope_parameters.beta_fast"]), Some(32.0))?,
        );
        let mut last = pair_that_turns(
            settings.factor(("rope.scaling.yarn_beta_slow", &["rope_parameters.beta_slow"]), Some(1.0))?,
        );
        if settings.flag(("", &["rope_parameters.truncate"]))?.unwrap_or(family.truncates_yarn) {
            first = first.floor();
            last = last.ceil();
        }
        first = first.max(0.0);
        last = last.min(2.0 * pairs - 1.0);
        self.stretch(factor, |pair, _| (pair - first) / if last == first { 0.001 } else { last - first });

        let sharpening = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let all_dims =
            settings.optional_factor(("rope.scaling.yarn_log_multiplier", &["rope_parameters.mscale_all_dim"]))?;
        let (all_dims, rotated) = match settings.is_gguf() {
            // It stores a tenth of one weight, and the other is the same in every published model.
            true => (all_dims.map(|tenth| 10.0 * tenth), all_dims.map(|tenth| 10.0 * tenth)),
            false => (all_dims, settings.optional_factor(("", &["rope_parameters.mscale"]))?),
        };
        let implied =
            rotated.zip(all_dims).map_or(sharpening(1.0), |(rotated, all)| sharpening(rotated) / sharpening(all));
        self.magnitude =
            settings.factor(("rope.scaling.yarn_attn_factor", &["rope_parameters.attention_factor"]), Some(implied))?;
        self.latent_scale = all_dims.map_or(1.0, |weight| sharpening(weight).powi(2));
        Ok(())
    }
}
