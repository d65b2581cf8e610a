//! `config.json` with its old and new spellings made one, and with the defaults that transformers would fill in.

use serde_json::{Map, Value as Json};

use super::Parsed;
use super::families::Family;

/// An object's fields. A key in another letter case would otherwise be passed over for its default.
pub(crate) fn fields(json: &Json) -> Map<String, Json> {
    json.as_object().into_iter().flatten().map(|(key, value)| (key.trim().to_lowercase(), value.clone())).collect()
}

/// The language model's settings as one object, with all those of the rotation in `rope_parameters`.
pub(super) fn normalise(json: &Json, family: &Family) -> Parsed<Json> {
    let mut given = language_model_fields(json);
    gather_rope_parameters(&mut given, family)?;
    let mut settings = fields(&(family.defaults)());
    settings.extend(given);
    Ok(settings.into())
}

/// A multimodal model has its language model's settings in `text_config`, but ties its embeddings by the outer one.
fn language_model_fields(json: &Json) -> Map<String, Json> {
    const TIED: &str = "tie_word_embeddings";
    let mut settings = fields(json);
    let outer_tied = settings.remove(TIED);
    settings.extend(fields(settings.get("text_config").unwrap_or_default()));
    if let Some(tied) = outer_tied {
        settings.insert(TIED.into(), tied);
    }
    settings
}

/// Merges the older `rope_scaling` into `rope_parameters`, and spells its `type` as `rope_type`.
fn gather_rope_parameters(settings: &mut Map<String, Json>, family: &Family) -> Parsed<()> {
    let mut gathered = Map::new();
    for key in ["rope_parameters", "rope_scaling"] {
        if family.own_settings.contains(&key) {
            continue;
        }
        let mut parameters = match settings.remove(key).unwrap_or_default() {
            Json::Null => continue,
            Json::Object(flat) if !flat.values().any(Json::is_object) => fields(&flat.into()),
            other => {
                return Err(format!("{key} in config.json is {other}, and only one set of parameters is supported"));
            }
        };
        if let Some(rope_type) = parameters.remove("type") {
            gathered.insert("rope_type".into(), rope_type);
        }
        gathered.extend(parameters);
    }
    if !gathered.is_empty() {
        settings.insert("rope_parameters".into(), gathered.into());
    }
    Ok(())
}
