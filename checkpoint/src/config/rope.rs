//! Rotary position embeddings, and the ways of stretching them over a longer context.

use std::f64::consts::TAU;

use super::families::Family;
use super::settings::Settings;
use super::{Parsed, RopeScaling};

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
    pub(super) parameters: Parameters,
}

/// What a file says of a rope, from which [`RopeOptions`](super::RopeOptions) work out another.
#[derive(Clone, Debug)]
pub(super) struct Parameters {
    pub(super) base: f64,
    pub(super) scaling: RopeScaling,
    /// How many times as long the scaling makes the context.
    pub(super) factor: f64,
    /// The positions that the model was trained on before it was stretched.
    pub(super) original_context: f64,
    pub(super) beta_fast: f64,
    pub(super) beta_slow: f64,
    /// Whether YaRN's ramp starts and ends at whole pairs.
    pub(super) truncates_ramp: bool,
    /// GGUF's `rope.scaling.attn_factor`, which multiplies any other magnitude.
    pub(super) attn_factor: f64,
    /// DeepSeek's `mscale_all_dim`, or 0.
    pub(super) latent_weight: f64,
    /// A factor on each pair's frequency, for the kinds of scaling that GGUF stores as a tensor. Otherwise empty.
    pub(super) pair_factors: Vec<f64>,
    /// Whether it is a sliding layer's own rope, whose base and factor no option changes.
    pub(super) is_sliding: bool,
}

/// They take no part in comparing ropes: two that turn alike are equal however they were described, so that layers can
/// share one.
impl PartialEq for Parameters {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Parameters {
    fn with_base(base: f64) -> Self {
        Self {
            base,
            scaling: RopeScaling::Linear,
            factor: 1.0,
            original_context: 1.0,
            beta_fast: 32.0,
            beta_slow: 1.0,
            truncates_ramp: true,
            attn_factor: 1.0,
            latent_weight: 0.0,
            pair_factors: Vec::new(),
            is_sliding: false,
        }
    }
}

impl Rope {
    /// A rotation of a head's first `dims` dimensions that is not stretched.
    pub(super) fn with_base(base: f64, dims: usize) -> Self {
        let frequencies = (0..dims / 2).map(|pair| base.powf(-2.0 * pair as f64 / dims as f64)).collect();
        Self { frequencies, magnitude: 1.0, latent_scale: 1.0, parameters: Parameters::with_base(base) }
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
        rope.parameters.original_context = original;
        // In GGUF a factor with no type is linear.
        match kind.or(factor.filter(|_| settings.is_gguf()).map(|_| "linear")) {
            Some("linear") => rope.stretch_evenly(required()?),
            Some("llama3") => {
                let low = settings.factor(("", &["rope_parameters.low_freq_factor"]), None)?;
                let high = settings.factor(("", &["rope_parameters.high_freq_factor"]), None)?;
                rope.stretch(required()?, |_, frequency| (high - original * frequency / TAU) / (high - low));
                let plain = Self::with_base(base, dims).frequencies;
                rope.parameters.pair_factors =
                    rope.frequencies.iter().zip(plain).map(|(own, plain)| own / plain).collect();
                // A GGUF file of this model has no original context.
                rope.parameters.original_context = trained_context as f64;
            }
            Some("yarn") => {
                let factor = factor.unwrap_or(trained_context as f64 / original);
                rope.yarn(settings, family, base, factor, original)?;
            }
            Some("none") => {
                rope.parameters.scaling = RopeScaling::None;
                rope.parameters.factor = factor.unwrap_or(1.0);
            }
            _ => {}
        }
        rope.parameters.attn_factor = settings.factor(("rope.scaling.attn_factor", &[]), Some(1.0))?;
        rope.magnitude *= rope.parameters.attn_factor;
        Ok(rope)
    }

    /// A rotation of only the first share of a whole head's pairs, at the frequencies that they have in the whole head.
    pub(super) fn read_proportional(settings: &Settings, dims: usize, trained_context: usize) -> Parsed<Self> {
        let mut rope = Self::with_base(settings.factor(("", &["rope_parameters.rope_theta"]), None)?, dims);
        rope.stretch_evenly(settings.factor(("", &["rope_parameters.factor"]), Some(1.0))?);
        let share = settings.factor(("", &["rope_parameters.partial_rotary_factor"]), Some(1.0))?;
        let turned = (share * dims as f64) as usize / 2;
        for frequency in rope.frequencies.iter_mut().skip(turned) {
            *frequency = 0.0;
        }
        rope.parameters.pair_factors = (0..dims / 2).map(|pair| if pair < turned { 1.0 } else { 0.0 }).collect();
        rope.parameters.original_context = trained_context as f64;
        Ok(rope)
    }

    fn stretch_evenly(&mut self, factor: f64) {
        self.stretch(factor, |_, _| 1.0);
        self.parameters.factor = factor;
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
        let stated = &mut self.parameters;
        stated.scaling = RopeScaling::Yarn;
        stated.factor = factor;
        stated.beta_fast =
            settings.factor(("rope.scaling.yarn_beta_fast", &["rope_parameters.beta_fast"]), Some(stated.beta_fast))?;
        stated.beta_slow =
            settings.factor(("rope.scaling.yarn_beta_slow", &["rope_parameters.beta_slow"]), Some(stated.beta_slow))?;
        stated.truncates_ramp = settings.flag(("", &["rope_parameters.truncate"]))?.unwrap_or(family.truncates_yarn);
        let mut first = pair_that_turns(stated.beta_fast);
        let mut last = pair_that_turns(stated.beta_slow);
        if stated.truncates_ramp {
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
        self.parameters.latent_weight = all_dims.unwrap_or(0.0);
        Ok(())
    }
}
