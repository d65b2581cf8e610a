//! The tokens that a folder declares beside its `tokenizer.json`.
//!
//! The rules are those of `_from_pretrained` in transformers' `tokenization_utils_base.py`, and of
//! `TokenizersBackend.__init__` in `tokenization_utils_tokenizers.py`.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::{Folder, TOKENIZER, newest_listed};
use crate::{Error, Result};

pub(super) const SETTINGS: &str = "tokenizer_config.json";
/// These two older files count only where the settings have no `added_tokens_decoder`.
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";

pub(super) const FILES: [&str; 3] = [SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS];

/// The key of the special tokens beyond the standard ones: a list, or an object that names them.
const EXTRA: &str = "extra_special_tokens";
/// The older key of that list.
const ADDITIONAL: &str = "additional_special_tokens";

/// The names that every tokenizer has, in the order in which new tokens get their ids. A model's own names follow.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The named tokens that a `tokenizer_class` has unless the files say otherwise, from each class's `__init__`.
fn class_defaults(class: &str) -> &'static [(&'static str, &'static str)] {
    const END: &str = "<|endoftext|>";
    match class {
        "LlamaTokenizer" => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
        "GemmaTokenizer" => &[
            ("bos_token", "<bos>"),
            ("eos_token", "<eos>"),
            ("unk_token", "<unk>"),
            ("pad_token", "<pad>"),
            ("mask_token", "<mask>"),
        ],
        "Qwen2Tokenizer" | "Qwen3_5Tokenizer" => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
        "GPT2Tokenizer" => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
        "GPTNeoXTokenizer" => {
            &[("bos_token", END), ("eos_token", END), ("unk_token", END), ("pad_token", "<|padding|>")]
        }
        _ => &[],
    }
}

/// A token as the side files describe it.
#[derive(Clone, Default, Deserialize, PartialEq)]
struct Declared {
    content: String,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    /// Unless the file says, a token is matched in normalised text if it is not special.
    normalized: Option<bool>,
    #[serde(default)]
    special: bool,
}

impl Declared {
    /// A special token, from its text or from an object that describes it.
    fn special(value: &Value) -> Option<Self> {
        let token = match value {
            Value::String(text) => Self { content: text.clone(), ..Self::default() },
            _ => Self::deserialize(value).ok()?,
        };
        Some(Self { special: true, ..token })
    }

    fn to_added(&self) -> AddedToken {
        AddedToken::from(self.content.clone(), self.special)
            .single_word(self.single_word)
            .lstrip(self.lstrip)
            .rstrip(self.rstrip)
            .normalized(self.normalized.unwrap_or(!self.special))
    }
}

/// A special token that a template can use by its name, such as `bos_token`.
struct Named {
    name: String,
    token: Declared,
}

/// What the side files say about a folder's tokenizer.
pub(crate) struct DeclaredTokens {
    /// `tokenizer_config.json`, with any `special_tokens_map.json` laid over it.
    pub(crate) settings: Value,
    /// The tokens that are matched whole, by the ids that the files give them.
    added: BTreeMap<u32, Declared>,
    /// Whether `added` comes from the older files, which yield to `tokenizer.json`.
    is_legacy: bool,
    named: Vec<Named>,
    /// The special tokens that have no name.
    extra: Vec<Declared>,
}

impl DeclaredTokens {
    pub(crate) fn read(folder: &Folder) -> Result<Self> {
        let mut settings = object(folder.json(SETTINGS)?);
        if settings.get(EXTRA).is_none_or(is_empty)
            && let Some(list) = settings.shift_remove(ADDITIONAL)
        {
            settings.insert(EXTRA.into(), list);
        }
        let mut own_names = take_own_names(&mut settings);
        let is_legacy = settings.get("added_tokens_decoder").is_none_or(Value::is_null);
        let mut added = BTreeMap::new();
        if is_legacy {
            overlay(&mut settings, object(folder.json(SPECIAL_TOKENS)?));
            own_names.extend(take_named_extras(&mut settings));
            let standard = STANDARD_NAMES.iter().filter_map(|&name| Declared::special(settings.get(name)?));
            let special: Vec<Declared> = standard.chain(listed(settings.get(EXTRA))).collect();
            let ids: HashMap<String, u32> = folder.exact_json(ADDED_TOKENS)?.unwrap_or_default();
            for (content, id) in ids {
                let special = special.iter().any(|token| token.content == content);
                added.insert(id, Declared { content, special, ..Declared::default() });
            }
        } else {
            added = serde_json::from_value(settings["added_tokens_decoder"].take()).map_err(|error| {
                let problem = format!("added_tokens_decoder must give a token for each id: {error}");
                Error::invalid(&folder.0.join(SETTINGS), problem)
            })?;
        }
        let extra = listed(settings.get(EXTRA).or(settings.get(ADDITIONAL)));
        let mut tokens = Self { settings: settings.into(), added, is_legacy, named: Vec::new(), extra };
        tokens.named = tokens.named_tokens(own_names);
        Ok(tokens)
    }

    /// The standard names, then each other key of the settings that ends in `_token`, then `own_names`.
    fn named_tokens(&self, own_names: Map<String, Value>) -> Vec<Named> {
        let mut values: Map<String, Value> = STANDARD_NAMES.iter().map(|&name| (name.into(), Value::Null)).collect();
        for &(name, text) in class_defaults(self.class()) {
            values.insert(name.into(), text.into());
        }
        let keys = self.settings.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("_token"));
        values.extend(keys.map(|(name, value)| (name.clone(), value.clone())));
        values.extend(own_names);

        let mut named = Vec::new();
        for (name, value) in values {
            // A null takes a default away, and `add_bos_token` is no token.
            let Some(mut token) = Declared::special(&value) else { continue };
            if STANDARD_NAMES.contains(&name.as_str())
                && let Some(added) = self.added.values().find(|added| added.content == token.content)
            {
                token = Declared { special: true, ..added.clone() };
            }
            named.push(Named { name, token });
        }
        named
    }

    /// The `tokenizer_class`, without the `Fast` of older files. It is empty if the files name none.
    pub(crate) fn class(&self) -> &str {
        self.settings["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast")
    }

    /// The name of the file that describes the tokenizer.
    pub(crate) fn tokenizer_file(&self) -> &str {
        newest_listed(&self.settings["fast_tokenizer_files"], "tokenizer").unwrap_or(TOKENIZER)
    }

    /// The text of the token that has a name, such as `bos_token`.
    pub(crate) fn text_of(&self, name: &str) -> Option<&str> {
        self.named.iter().find(|named| named.name == name).map(|named| named.token.content.as_str())
    }

    /// The text of each named token, by its name.
    pub(crate) fn template_variables(&self) -> BTreeMap<String, String> {
        self.named.iter().map(|named| (named.name.clone(), named.token.content.clone())).collect()
    }

    /// Adds the tokens that `tokenizer` lacks, and corrects those that it describes otherwise. As in transformers, a
    /// token outside the vocabulary gets the next free id: the ids in the files only give the order.
    pub(crate) fn add_to(&self, tokenizer: &mut tokenizers::Tokenizer) -> tokenizers::Result<()> {
        let present = tokenizer.get_added_tokens_decoder();
        let mut by_id: BTreeMap<u32, AddedToken> =
            self.added.iter().map(|(&id, token)| (id, token.to_added())).collect();
        if self.is_legacy {
            by_id.extend(present.clone());
        }
        let mut additions: Vec<AddedToken> = by_id.into_values().collect();
        for token in &mut additions {
            token.special |= self.named.iter().any(|named| named.token.content == token.content);
        }
        let known: HashSet<String> = present.values().chain(&additions).map(|token| token.content.clone()).collect();
        // Of a token's several descriptions the last counts, unless it only repeats an earlier one.
        let mut lacking: Vec<&Declared> = Vec::new();
        for token in self.named.iter().map(|named| &named.token).chain(&self.extra) {
            if !known.contains(&token.content) && !lacking.contains(&token) {
                lacking.push(token);
            }
        }
        additions.extend(lacking.into_iter().map(Declared::to_added));
        tokenizer.add_tokens(additions).map(drop)
    }
}

fn object(json: Option<Value>) -> Map<String, Value> {
    if let Some(Value::Object(fields)) = json { fields } else { Map::new() }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Map::is_empty)
}

/// The special tokens in a list.
fn listed(list: Option<&Value>) -> Vec<Declared> {
    list.and_then(Value::as_array).into_iter().flatten().filter_map(Declared::special).collect()
}

/// Takes out the tokens that have a name of the model's own, such as `image_token`, and are given as plain text or
/// among the extra tokens. `special_tokens_map.json` does not overrule these.
fn take_own_names(settings: &mut Map<String, Value>) -> Map<String, Value> {
    let mut own_names = Map::new();
    settings.retain(|key, value| {
        let is_own = key.ends_with("_token") && !STANDARD_NAMES.contains(&key.as_str()) && value.is_string();
        if is_own {
            own_names.insert(key.clone(), value.take());
        }
        !is_own
    });
    own_names.extend(take_named_extras(settings));
    own_names
}

/// Takes out the extra tokens if they are an object, and leaves them if they are a list.
fn take_named_extras(settings: &mut Map<String, Value>) -> Map<String, Value> {
    if settings.get(EXTRA).is_some_and(Value::is_object) { object(settings.shift_remove(EXTRA)) } else { Map::new() }
}

/// Lays `special_tokens_map.json` over the settings. Two lists of extra tokens are joined.
fn overlay(settings: &mut Map<String, Value>, special_tokens: Map<String, Value>) {
    for (key, value) in special_tokens {
        match (settings.get_mut(&key), value) {
            (Some(Value::Array(own)), Value::Array(more)) if key == EXTRA => own.extend(more),
            (_, value) => _ = settings.insert(key, value),
        }
    }
}
