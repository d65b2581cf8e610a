//! llama.cpp's options that overrule a file's rope, with the meaning that they have there.
//!
//! The rules are those of `llama_context`'s constructor and `llama_init_from_model` (`src/llama-context.cpp`), of
//! `llama_model::get_rope_freq_base` (`src/llama-model.cpp`), of `src/models/deepseek2.cpp`, and of `rope_yarn` and
//! `ggml_rope_yarn_corr_dims` in ggml. Where they are odd, they are followed, so that a line gives the same logits in both.

use std::f64::consts::TAU;

use super::rope::Parameters;
use super::{Config, Rope};

/// The longest context that a file may declare.
const LONGEST_CONTEXT: f64 = (1 << 24) as f64;

/// How a rope is stretched over a longer context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// It is not stretched, whatever the scale.
    None,
    /// Every pair of dimensions is slowed down alike.
    Linear,
    /// Only the pairs that turn seldom within the original context are slowed down.
    Yarn,
}

/// Changes to the rope that a model's file describes. What is `None` stays as the file has it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RopeOptions {
    /// `--rope-scaling`. A file that names none counts as linear.
    pub scaling: Option<RopeScaling>,
    /// `--rope-freq-base`. Above 1.
    pub freq_base: Option<f64>,
    /// `--rope-freq-scale`, the inverse of `--rope-scale`: 0.25 makes the context four times as long. Above 0.
    pub freq_scale: Option<f64>,
    /// `--yarn-orig-ctx`: the positions that the model was trained on before it was stretched.
    pub yarn_orig_ctx: Option<usize>,
    /// `--yarn-ext-factor`: how far the fast pairs keep their speed. It is 1 under YaRN, and otherwise 0.
    pub yarn_ext_factor: Option<f64>,
    /// `--yarn-attn-factor`: a factor on rotated queries and keys. It counts only while the ext factor is 0.
    pub yarn_attn_factor: Option<f64>,
    /// `--yarn-beta-fast`: pairs that turn this often within the original context are not slowed down.
    pub yarn_beta_fast: Option<f64>,
    /// `--yarn-beta-slow`: pairs that turn this seldom are slowed down in full.
    pub yarn_beta_slow: Option<f64>,
}

impl RopeOptions {
    /// Gives a model's layers the ropes that these options ask for. A YaRN scale that is not the file's own also sets
    /// [`Config::trained_context`], to the stretched length.
    pub fn apply(&self, config: &mut Config) {
        if *self == Self::default() {
            return;
        }
        let Some(stated) = model_rope(config).cloned() else { return };
        let settled = Settled::new(self, &stated.parameters);
        for shape in &mut config.layer_shapes {
            let rope = settled.rope_in_place_of(&shape.rope);
            if config.latent.is_some() {
                shape.attention_scale *= (rope.latent_scale / shape.rope.latent_scale) as f32;
            }
            shape.rope = rope;
        }
        config.rope = config.layer_shapes[0].rope.clone();
        config.attention_scale = config.layer_shapes[0].attention_scale;
        if settled.scaling == RopeScaling::Yarn && !is_same(settled.factor, stated.parameters.factor) {
            config.trained_context =
                (settled.original_context * settled.factor).round().clamp(1.0, LONGEST_CONTEXT) as usize;
        }
    }

    /// A sentence for each kind of option that is given and has no effect on this model, with the reason.
    pub fn without_effect(&self, config: &Config) -> Vec<&'static str> {
        if *self == Self::default() {
            return Vec::new();
        }
        let Some(stated) = model_rope(config) else {
            return vec!["the rope and YaRN options have no effect, since this model has no rope"];
        };
        let settled = Settled::new(self, &stated.parameters);
        let shapes_ramp =
            self.yarn_orig_ctx.is_some() || self.yarn_beta_fast.is_some() || self.yarn_beta_slow.is_some();
        let is_stretched = config.layer_shapes.iter().any(|shape| settled.factor_of(&shape.rope.parameters) != 1.0);
        let asks_for_stretch = self.scaling.is_some_and(|scaling| scaling != RopeScaling::None);

        let mut sentences = Vec::new();
        if settled.scaling == RopeScaling::None && self.freq_scale.is_some() {
            sentences
                .push("the rope's scale has no effect while its scaling is none; give --rope-scaling linear or yarn");
        }
        if !is_stretched && (asks_for_stretch || settled.extrapolates()) {
            sentences.push("the rope is not stretched, since its scale is 1; give --rope-scale");
        }
        if !settled.extrapolates() && shapes_ramp {
            sentences.push("--yarn-orig-ctx and the YaRN betas have no effect on the rope without --rope-scaling yarn");
        }
        if settled.extrapolates() && self.yarn_attn_factor.is_some() {
            sentences.push("--yarn-attn-factor has no effect unless --yarn-ext-factor is 0, as in llama.cpp");
        }
        sentences
    }
}

/// The rope that the options speak of: that of the first layer which has no sliding rope. `None` in a model without rope.
fn model_rope(config: &Config) -> Option<&Rope> {
    let mut ropes = config.layer_shapes.iter().map(|shape| &shape.rope);
    let rope = ropes.find(|rope| !rope.parameters.is_sliding).unwrap_or(&config.rope);
    (!rope.frequencies.is_empty()).then_some(rope)
}

/// Whether two factors agree as far as a file's 32-bit floats can tell.
fn is_same(one: f64, other: f64) -> bool {
    one as f32 == other as f32
}

/// What the options and the file come to together, for the whole model.
struct Settled<'a> {
    file: &'a Parameters,
    scaling: RopeScaling,
    base: f64,
    /// How many times as long the context becomes.
    factor: f64,
    original_context: f64,
    ext_factor: f64,
    attn_factor: f64,
    beta_fast: f64,
    beta_slow: f64,
}

impl<'a> Settled<'a> {
    fn new(options: &RopeOptions, file: &'a Parameters) -> Self {
        let scaling = options.scaling.unwrap_or(file.scaling);
        let factor = match scaling {
            RopeScaling::None => 1.0,
            _ => options.freq_scale.map_or(file.factor, f64::recip),
        };
        Self {
            file,
            scaling,
            base: options.freq_base.unwrap_or(file.base),
            factor,
            original_context: options.yarn_orig_ctx.map_or(file.original_context, |positions| positions as f64),
            ext_factor: options.yarn_ext_factor.unwrap_or(if scaling == RopeScaling::Yarn { 1.0 } else { 0.0 }),
            attn_factor: options.yarn_attn_factor.unwrap_or(1.0),
            beta_fast: options.yarn_beta_fast.unwrap_or(file.beta_fast),
            beta_slow: options.yarn_beta_slow.unwrap_or(file.beta_slow),
        }
    }

    /// Whether YaRN's ramp applies. It is the ext factor that decides, and not the kind of scaling.
    fn extrapolates(&self) -> bool {
        self.ext_factor != 0.0
    }

    /// llama.cpp's ramp always starts and ends at whole pairs. gpt-oss was trained with one that does not, which it keeps
    /// unless an option moves it.
    fn truncates_ramp(&self) -> bool {
        let file = self.file;
        let is_files_ramp = is_same(self.base, file.base)
            && is_same(self.original_context, file.original_context)
            && is_same(self.beta_fast, file.beta_fast)
            && is_same(self.beta_slow, file.beta_slow);
        file.truncates_ramp || !is_files_ramp
    }

    fn factor_of(&self, layer: &Parameters) -> f64 {
        if layer.is_sliding { layer.factor } else { self.factor }
    }

    fn rope_in_place_of(&self, stated: &Rope) -> Rope {
        let layer = &stated.parameters;
        let mut rope = stated.clone();
        rope.frequencies = self.frequencies(layer, stated.frequencies.len());

        // A file may state magnitudes that the formula does not give. They hold for its own YaRN factor.
        let is_own_yarn = self.file.scaling == RopeScaling::Yarn && is_same(self.factor, self.file.factor);
        if is_own_yarn && self.extrapolates() {
            return rope;
        }
        let common = self.common_magnitude();
        rope.magnitude = if self.extrapolates() { common * sharpening(self.factor_of(layer), 1.0) } else { common };
        let latent = common * sharpening(self.factor, 1.0) * sharpening(self.factor, self.file.latent_weight);
        rope.latent_scale = latent * latent;
        rope
    }

    fn frequencies(&self, layer: &Parameters, pairs: usize) -> Vec<f64> {
        let base = if layer.is_sliding { layer.base } else { self.base };
        let factor = self.factor_of(layer);

        // YaRN's ramp runs from the last pair that keeps its speed to the first that is slowed down in full.
        let pair_that_turns = |times: f64| pairs as f64 * (self.original_context / (times * TAU)).ln() / base.ln();
        let mut ramp_start = pair_that_turns(self.beta_fast);
        let mut ramp_end = pair_that_turns(self.beta_slow);
        if self.truncates_ramp() {
            ramp_start = ramp_start.floor();
            ramp_end = ramp_end.ceil();
        }
        ramp_start = ramp_start.max(0.0);
        ramp_end = ramp_end.min(2.0 * pairs as f64 - 1.0);
        let ramp_length = (ramp_end - ramp_start).max(0.001);

        let mut frequencies = Rope::with_base(base, 2 * pairs).frequencies;
        for (pair, frequency) in frequencies.iter_mut().enumerate() {
            let along_ramp = ((pair as f64 - ramp_start) / ramp_length).clamp(0.0, 1.0);
            let kept = self.ext_factor * (1.0 - along_ramp);
            *frequency *= kept + (1.0 - kept) / factor;
            *frequency *= layer.pair_factors.get(pair).unwrap_or(&1.0);
        }
        frequencies
    }

    /// The part of the magnitude that all layers share. Under YaRN, each layer's own sharpening comes on top, so the
    /// model's is divided out here.
    fn common_magnitude(&self) -> f64 {
        if !self.extrapolates() {
            return self.attn_factor * self.file.attn_factor;
        }
        // A model that sharpens its latent scores leaves its rotated dimensions as they are.
        let wanted = if self.file.latent_weight == 0.0 { sharpening(self.factor.max(1.0), 1.0) } else { 1.0 };
        wanted / sharpening(self.factor, 1.0) * self.file.attn_factor
    }
}

/// YaRN's factor on queries and keys, which keeps attention as sharp over a context that is `factor` times as long.
fn sharpening(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.ln()
}
