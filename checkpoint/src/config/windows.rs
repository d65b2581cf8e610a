//! Which layers attend within a sliding window.

use super::Parsed;
use super::families::Family;
use super::settings::Settings;

const SLIDING: &str = "sliding_attention";

/// What a file says that bears on which layers slide. Each family draws its own conclusion.
pub(super) struct Sliding {
    /// One for each layer, where `config.json` lists them.
    layer_types: Option<Vec<&'static str>>,
    /// The layer at which some families change between full and sliding attention; 0 if it is not given.
    pub(super) max_window_layers: usize,
    pub(super) is_gguf: bool,
}

impl Sliding {
    /// Whether `layer_types` says that a layer slides, where the file has that list.
    pub(super) fn as_listed(&self, layer: usize) -> Option<bool> {
        self.layer_types.as_ref().map(|types| types[layer] == SLIDING)
    }
}

/// For each layer, the positions that a token sees, if not all.
pub(super) fn read(settings: &Settings, family: &Family, layers: usize) -> Parsed<Vec<Option<usize>>> {
    let window = settings.count(("attention.sliding_window", &["sliding_window"]))?;
    let is_used = window > 0 && settings.flag(("", &["use_sliding_window"]))? != Some(false);
    let layer_types = settings.choices(("", &["layer_types"]), &["full_attention", SLIDING, "linear_attention"])?;
    if let Some(types) = &layer_types
        && types.len() != layers
    {
        return Err(format!("it has {layers} layers, but {} layer_types", types.len()));
    }
    settings.refuse(("attention.sliding_window_pattern", &[]))?;
    let max_window_layers = settings.count(("", &["max_window_layers"]))?;

    let sliding = Sliding { layer_types, max_window_layers, is_gguf: settings.is_gguf() };
    let slides = |layer| is_used && (family.slides)(layer, &sliding);
    Ok((0..layers).map(|layer| slides(layer).then_some(window)).collect())
}
