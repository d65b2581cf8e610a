//! What Gemma 3 and Gemma 4 share: GELU, scaled embeddings, capped logits, and sliding layers with a rope of their own.

use hotseat_backend_api::op::Activation;
use serde_json::{Value as Json, json};

use super::Family;
use crate::config::settings::Settings;
use crate::config::{Config, LayerShape, Parsed, Rope, check_rotation, fields};
use crate::gguf::Value;

pub(super) const GLOBAL_BASE: f64 = 1e6;
const SLIDING_BASE: f64 = 1e4;
const SLIDING: &str = "sliding_attention";
const GLOBAL: &str = "full_attention";

/// transformers' sizes for both. Published files leave out every setting that has its default.
pub(super) fn defaults(own: Json) -> Json {
    let mut defaults = fields(&json!({
        "hidden_size": 2304,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131_072,
    }));
    defaults.extend(fields(&own));
    defaults.into()
}

pub(super) fn activation(settings: &Settings) -> Parsed<Activation> {
    settings.choice(("hidden_activation", &["hidden_activation"]), &["gelu_pytorch_tanh", "gelu_new"])?;
    Ok(Activation::Gelu)
}

/// Whether each layer slides. A file lists that, or gives the number of layers of which the last is global.
pub(super) fn sliding_layers(settings: &Settings, layers: usize) -> Parsed<Vec<bool>> {
    const PATTERN: (&str, &[&str]) = ("attention.sliding_window_pattern", &["sliding_window_pattern"]);
    let listed = match settings.choices(("", &["layer_types"]), &[SLIDING, GLOBAL])? {
        Some(types) => Some(types.into_iter().map(|kind| kind == SLIDING).collect()),
        None if settings.is_list(PATTERN) => {
            settings.list(PATTERN, |value| value.boolean().or(value.integer().map(|flag| flag != 0)))?
        }
        None => None,
    };
    match listed {
        Some(slides) if slides.len() >= layers => Ok(slides),
        Some(slides) => Err(format!("it has {layers} layers, but says of {} whether they slide", slides.len())),
        None => {
            let period = settings.size(PATTERN, Some(6))?;
            Ok((1..=layers).map(|nth| !nth.is_multiple_of(period)).collect())
        }
    }
}

pub(super) fn window(settings: &Settings) -> Parsed<Option<usize>> {
    let window = settings.count(("attention.sliding_window", &["sliding_window"]))?;
    Ok((window > 0).then_some(window))
}

/// The rope of a layer whose head length is settled.
pub(super) fn rope(settings: &Settings, family: &Family, shape: &LayerShape, slides: bool) -> Parsed<Rope> {
    let mut rope = read_rope(settings, family, shape, slides)?;
    rope.parameters.is_sliding = slides;
    Ok(rope)
}

fn read_rope(settings: &Settings, family: &Family, shape: &LayerShape, slides: bool) -> Parsed<Rope> {
    let trained_context = settings.size(("context_length", &["max_position_embeddings"]), None)?;
    if let Some(json) = settings.json() {
        check_rotation(shape.head_dim, shape.head_dim)?;
        return rope_in_json(json, family, shape.head_dim, slides, trained_context);
    }
    if !slides {
        let dims = settings.size(("rope.dimension_count", &[]), Some(shape.head_dim))?;
        check_rotation(dims, shape.head_dim)?;
        return Rope::read(settings, family, dims, trained_context);
    }
    let dims = settings.size(("rope.dimension_count_swa", &[]), Some(shape.head_dim))?;
    check_rotation(dims, shape.head_dim)?;
    Ok(Rope::with_base(settings.factor(("rope.freq_base_swa", &[]), Some(SLIDING_BASE))?, dims))
}

/// `rope_parameters` has a set for each kind of layer. Older files have the bases at the top, and a `rope_scaling` that
/// is for the global layers alone.
fn rope_in_json(json: &Json, family: &Family, dims: usize, slides: bool, trained_context: usize) -> Parsed<Rope> {
    let by_kind = fields(&json["rope_parameters"]);
    if let Some(key) = by_kind.keys().find(|&key| key != SLIDING && key != GLOBAL) {
        return Err(format!("rope_parameters in config.json has {key}, and only {SLIDING} and {GLOBAL} are supported"));
    }
    let mut parameters = fields(by_kind.get(if slides { SLIDING } else { GLOBAL }).unwrap_or_default());
    if !slides {
        parameters.extend(fields(&json["rope_scaling"]));
    }
    if let Some(kind) = parameters.remove("type") {
        parameters.insert("rope_type".into(), kind);
    }
    let older_base = &json[if slides { "rope_local_base_freq" } else { "rope_theta" }];
    let usual_base = json!(if slides { SLIDING_BASE } else { GLOBAL_BASE });
    parameters.entry("rope_theta").or_insert(if older_base.is_null() { usual_base } else { older_base.clone() });

    let own = json!({"rope_parameters": parameters});
    let settings = Settings::of_json(&own);
    if own["rope_parameters"]["rope_type"] == "proportional" {
        return Rope::read_proportional(&settings, dims, trained_context);
    }
    Rope::read(&settings, family, dims, trained_context)
}

pub(super) fn finish(settings: &Settings, config: &mut Config) -> Parsed<()> {
    config.dense_activation = config.expert_activation;
    config.embedding_scale *= (config.hidden as f32).sqrt();
    let cap = settings.optional_factor(("final_logit_softcapping", &["final_logit_softcapping"]))?;
    config.logit_cap = cap.map(|cap| cap as f32);
    Ok(())
}

/// A size for each layer, where GGUF has one number or a list.
pub(super) fn size_by_layer(settings: &Settings, key: &'static str, layer: usize) -> Parsed<usize> {
    let sizes = settings.required_list((key, &[]), Value::size)?;
    match sizes[..] {
        [size] => Ok(size),
        _ => sizes.get(layer).copied().ok_or_else(|| format!("{key} has no entry for layer {layer}")),
    }
}
