//! Which of a repository's files make up the model that is meant.
//!
//! GGUF files are chosen by the rules of llama.cpp's `common/download.cpp`, so that a pasted name means the same file.

use std::path::PathBuf;

use super::Need;
use crate::folder::{CONFIG, Folder, INDEX, SINGLE_FILE, is_index, is_side_file};

/// In order of preference, where no quant is named.
const DEFAULT_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// What marks the name of a sidecar, a GGUF file that only accompanies a model: a vision projector or a draft head.
const SIDECARS: [&str; 5] = ["mmproj", "mtp-", "eagle3-", "dflash-", "dspark-"];
/// What marks the name of an importance matrix.
const IMATRIX: &str = "imatrix";

/// What the user said about the file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Wanted<'a> {
    Any,
    Quant(&'a str),
    File(&'a str),
}

#[derive(Debug, PartialEq)]
pub(super) enum Choice {
    /// One file, or all the shards of one in order.
    Gguf(Vec<String>),
    Safetensors,
}

/// A model whose files are in the cache.
pub(super) struct Model {
    /// What to open: the first shard, or the folder.
    pub(super) path: PathBuf,
    pub(super) files: Vec<PathBuf>,
}

impl Choice {
    /// Gets each file that is needed from `fetch`, which returns its path. `names` are the files that there are.
    pub(super) fn gather(
        &self,
        need: Need,
        names: &[String],
        mut fetch: impl FnMut(&str) -> Result<PathBuf, String>,
    ) -> Result<Model, String> {
        let has = |name: &str| names.iter().any(|listed| listed == name);
        let require = |name: &str| if has(name) { Ok(()) } else { Err(format!("it has no {name}")) };
        let mut files = Vec::new();
        let mut weights = Vec::new();
        let path = match self {
            Self::Gguf(shards) => {
                weights.clone_from(shards);
                None
            }
            Self::Safetensors => {
                require(CONFIG)?;
                files.push(fetch(CONFIG)?);
                for name in names.iter().filter(|name| is_side_file(name, has) || *name == INDEX) {
                    files.push(fetch(name)?);
                }
                let folder = Folder(files[0].with_file_name(""));
                let configured = folder.configured_weights().map_err(|error| error.to_string())?;
                if let Some(index) = configured.filter(|name| is_index(name) && name != INDEX && has(name)) {
                    files.push(fetch(&index)?);
                }
                if need == Need::Everything {
                    weights = folder.weight_files_among(has).map_err(|error| error.to_string())?;
                }
                Some(folder.0)
            }
        };
        // A missing shard is reported before hours go into the others.
        for name in &weights {
            require(name)?;
        }
        for name in &weights {
            files.push(fetch(name)?);
        }
        Ok(Model { path: path.unwrap_or_else(|| files[0].clone()), files })
    }
}

/// Of several files that fit equally, the first in `names` wins. The hub lists them sorted.
pub(super) fn choose(names: &[String], wanted: Wanted) -> Result<Choice, String> {
    let ggufs: Vec<&str> = names.iter().map(String::as_str).filter(|name| name.ends_with(".gguf")).collect();
    let mut models: Vec<&str> = ggufs.iter().copied().filter(|name| is_model(name)).collect();
    // `MTP/model-Q8_0.gguf` may be a head alone, or a model that includes one, so a plainer name goes first.
    models.sort_by_key(|name| hints_at_sidecar(name));
    let chosen = match wanted {
        Wanted::File(file) => ggufs.iter().copied().find(|name| *name == file),
        Wanted::Quant(quant) => with_quant(&models, quant).or_else(|| {
            let calibrated: Vec<&str> = ggufs.iter().copied().filter(|name| is_made_with_imatrix(name)).collect();
            with_quant(&calibrated, quant)
        }),
        Wanted::Any => {
            let has = |file: &str| names.iter().any(|name| name == file);
            // Other safetensors files, such as an adapter or a draft head, are no model.
            let has_shards = has(INDEX) && names.iter().any(|name| name.ends_with(".safetensors"));
            let has_safetensors = has(SINGLE_FILE) || has_shards;
            // A cache may hold a model's text files without its weights.
            if has(CONFIG) && (has_safetensors || ggufs.is_empty()) {
                return Ok(Choice::Safetensors);
            }
            let whole: Vec<&str> = models.iter().copied().filter(|name| !is_likely_head(name)).collect();
            let candidates = if whole.is_empty() { &models } else { &whole };
            DEFAULT_QUANTS.iter().find_map(|quant| with_quant(candidates, quant)).or(candidates.first().copied())
        }
    };
    match chosen {
        Some(name) => Ok(Choice::Gguf(shards_with(name))),
        None => Err(explain_absence(wanted, &ggufs, &models)),
    }
}

/// A file, or all the shards that it is one of.
pub(super) fn shards_with(name: &str) -> Vec<String> {
    Split::of(name).map_or_else(|| vec![name.into()], |split| split.names())
}

fn explain_absence(wanted: Wanted, ggufs: &[&str], models: &[&str]) -> String {
    match wanted {
        Wanted::Any if ggufs.is_empty() => "it has neither GGUF files nor safetensors with a config.json".into(),
        Wanted::Quant(quant) if ggufs.is_empty() => format!("it has no GGUF files; leave out :{quant}"),
        Wanted::File(file) if ggufs.is_empty() => format!("it has no GGUF files, so no {file}; leave out -hff"),
        Wanted::File(file) => format!("it has no GGUF file {file}; name one of these: {}", list(ggufs)),
        Wanted::Quant(quant) if !models.is_empty() => {
            format!("it has no {quant} file; add `:` and the quant of one of these: {}", list(models))
        }
        Wanted::Any | Wanted::Quant(_) => format!(
            "its GGUF files are named as projectors, importance matrices or draft heads; if one is a model, name it \
             with -hff: {}",
            list(ggufs)
        ),
    }
}

/// Names for a message, with one shard standing for all.
fn list(names: &[&str]) -> String {
    const MOST: usize = 50;
    let mut names = names.to_vec();
    names.dedup_by_key(|name| stem(name));
    match names.len().saturating_sub(MOST) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names[..MOST].join(", ")),
    }
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// Capitals within a name do not count: `Model-MTP-Q4_0.gguf` is a whole model that includes its draft head.
fn is_sidecar(path: &str) -> bool {
    let name = file_name(path);
    let lower_case = name.to_lowercase();
    lower_case.contains("mmproj") || SIDECARS.iter().any(|mark| name.contains(mark) || lower_case.starts_with(mark))
}

fn hints_at_sidecar(path: &str) -> bool {
    let path = path.to_lowercase();
    let is_mark = |word: &str| word == IMATRIX || SIDECARS.iter().any(|mark| mark.trim_end_matches('-') == word);
    path.split(['/', '-', '.', '_']).any(is_mark)
}

/// Whole models carry `MTP` in their names, but are seldom kept in a folder of that name, or named after other heads.
fn is_likely_head(path: &str) -> bool {
    let path = path.to_lowercase();
    let is_in_heads_folder = path.split('/').any(|folder| folder == "mtp");
    is_in_heads_folder || path.split(['/', '-', '.', '_']).any(|word| ["eagle3", "dflash", "dspark"].contains(&word))
}

pub(super) fn is_model(path: &str) -> bool {
    path.ends_with(".gguf") && !is_sidecar(path) && !file_name(path).contains(IMATRIX)
}

/// Some publishers note the importance matrix in a model's name, as in `model-imatrix-Q4_K_M.gguf`. Only a quant that
/// the user names tells such a file from a matrix.
fn is_made_with_imatrix(path: &str) -> bool {
    !is_sidecar(path) && file_name(path).find(IMATRIX).is_some_and(|at| at > 0)
}

/// The first name that has `quant` as a whole word, in any case: `F16` is not in `BF16`, nor `Q4_K` in `Q4_K_M`.
fn with_quant<'a>(names: &[&'a str], quant: &str) -> Option<&'a str> {
    let quant = quant.to_lowercase();
    let has_word = |name: &&str| {
        let name = format!("/{}", name.to_lowercase());
        name.match_indices(&quant)
            .any(|(at, _)| name[..at].ends_with(['-', '.', '/']) && name[at + quant.len()..].starts_with(['-', '.']))
    };
    // `_` is part of most quants, so it parts words only as a last resort, as in `model_Q4_0.gguf`.
    let ends_in_quant = |name: &&str| stem(name).to_lowercase().ends_with(&format!("_{quant}"));
    names.iter().copied().find(has_word).or_else(|| names.iter().copied().find(ends_in_quant))
}

/// A GGUF file's path without its extension and its shard number.
pub(super) fn stem(name: &str) -> &str {
    Split::of(name).map_or(name.trim_end_matches(".gguf"), |split| split.stem)
}

/// A model in shards, whose names are `STEM-00001-of-00003.gguf` and so on.
struct Split<'a> {
    stem: &'a str,
    count: u32,
}

impl<'a> Split<'a> {
    fn of(shard: &'a str) -> Option<Self> {
        let is_number = |text: &str| text.len() == 5 && text.bytes().all(|digit| digit.is_ascii_digit());
        let (numbered, count) = shard.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = numbered.rsplit_once('-')?;
        if !is_number(number) || !is_number(count) {
            return None;
        }
        Some(Self { stem, count: count.parse().ok().filter(|&count| count > 1)? })
    }

    fn names(&self) -> Vec<String> {
        (1..=self.count).map(|number| format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<String> {
        text.split_whitespace().map(str::to_owned).collect()
    }

    #[track_caller]
    fn assert_chosen(names: &str, wanted: Wanted, chosen: &str) {
        assert_eq!(choose(&words(names), wanted), Ok(Choice::Gguf(words(chosen))));
    }

    #[test]
    fn the_default_is_q4_k_m_then_q8_0_then_the_first() {
        assert_chosen("m-BF16.gguf m-Q8_0.gguf m.q4_k_m.gguf", Wanted::Any, "m.q4_k_m.gguf");
        assert_chosen("m-BF16.gguf m-Q4_K_S.gguf m-Q8_0.gguf", Wanted::Any, "m-Q8_0.gguf");
        assert_chosen("config.json m-IQ4_XS.gguf m-Q5_0.gguf", Wanted::Any, "m-IQ4_XS.gguf");
        assert_eq!(choose(&words("config.json m-Q8_0.gguf model.safetensors"), Wanted::Any), Ok(Choice::Safetensors));
    }

    #[test]
    fn only_a_whole_safetensors_model_goes_before_gguf_files() {
        for extra in ["adapter_model.safetensors", "mtp/model.safetensors", INDEX] {
            assert_chosen(&format!("config.json {extra} m-Q8_0.gguf"), Wanted::Any, "m-Q8_0.gguf");
        }
        let sharded = format!("config.json m-Q8_0.gguf model-00001-of-00002.safetensors {INDEX}");
        assert_eq!(choose(&words(&sharded), Wanted::Any), Ok(Choice::Safetensors));
    }

    #[test]
    fn a_quant_is_a_whole_word_in_any_case() {
        assert_chosen("m-BF16.gguf m-F16.gguf", Wanted::Quant("f16"), "m-F16.gguf");
        assert_chosen("m-Q6_K_L.gguf m-Q6_K.gguf", Wanted::Quant("Q6_K"), "m-Q6_K.gguf");
        assert_chosen("m-Q4_K_M.gguf m-UD-Q4_K_XL.gguf", Wanted::Quant("Q4_K_XL"), "m-UD-Q4_K_XL.gguf");
        assert_chosen("m-IQ2_M.gguf m-UD-IQ2_M.gguf", Wanted::Quant("ud-iq2_m"), "m-UD-IQ2_M.gguf");
        assert_chosen("m-Q4_0-pure.gguf", Wanted::Quant("Q4_0"), "m-Q4_0-pure.gguf");
        assert_chosen("m_F16.gguf m_Q4_0.gguf", Wanted::Quant("Q4_0"), "m_Q4_0.gguf");
        let problem = choose(&words("m-BF16.gguf m-Q8_0.gguf mmproj-F16.gguf"), Wanted::Quant("F16")).unwrap_err();
        assert!(problem.ends_with(": m-BF16.gguf, m-Q8_0.gguf"), "{problem}");
    }

    #[test]
    fn what_only_accompanies_a_model_is_chosen_only_by_name() {
        let sidecars = "MTP-m-Q8_0.gguf dflash-m-Q8_0.gguf dspark-m-Q8_0.gguf eagle3-m-Q8_0.gguf imatrix-Q8_0.gguf \
                        m.imatrix.gguf m.mmproj-Q8_0.gguf mtp-m-Q4_K_M.gguf";
        assert_chosen(&format!("{sidecars} z-MXFP4.gguf"), Wanted::Any, "z-MXFP4.gguf");
        assert_chosen(sidecars, Wanted::File("mtp-m-Q4_K_M.gguf"), "mtp-m-Q4_K_M.gguf");
        for wanted in [Wanted::Any, Wanted::Quant("Q8_0")] {
            assert!(choose(&words(sidecars), wanted).unwrap_err().contains("-hff"));
        }
    }

    #[test]
    fn a_model_may_mention_its_head_or_its_matrix() {
        assert_chosen("m-BF16.gguf m-MTP-Q4_K_M.gguf", Wanted::Any, "m-MTP-Q4_K_M.gguf");
        assert_chosen("imatrix/m-Q4_K_M.gguf m-F16.gguf", Wanted::Any, "imatrix/m-Q4_K_M.gguf");
        assert_chosen("MTP/m-Q8_0-MTP.gguf m-Q8_0.gguf", Wanted::Any, "m-Q8_0.gguf");
        assert_chosen("MTP/m-Q8_0-MTP.gguf m-EAGLE3-Q8_0.gguf m-MXFP4.gguf", Wanted::Any, "m-MXFP4.gguf");
        assert_chosen("imatrix.gguf m-imatrix-Q5_0.gguf", Wanted::Quant("Q5_0"), "m-imatrix-Q5_0.gguf");
    }

    #[test]
    fn any_shard_stands_for_all() {
        let shards = "Q8_0/m-Q8_0-00001-of-00002.gguf Q8_0/m-Q8_0-00002-of-00002.gguf";
        let names = format!("BF16/m-BF16-00001-of-00002.gguf {shards} Q8_0/m-Q8_0-00003-of-00003.gguf");
        for wanted in [Wanted::Any, Wanted::Quant("q8_0"), Wanted::File("Q8_0/m-Q8_0-00002-of-00002.gguf")] {
            assert_chosen(&names, wanted, shards);
        }
    }

    /// The names that are fetched from a repository of these files.
    fn fetched(files: &[(&str, &str)]) -> Vec<String> {
        let cache = tempfile::tempdir().unwrap();
        let names: Vec<String> = files.iter().map(|(name, _)| (*name).into()).collect();
        let mut fetched = Vec::new();
        let fetch = |name: &str| {
            let (_, contents) = files.iter().find(|(listed, _)| *listed == name).unwrap();
            let path = cache.path().join(name);
            crate::files::write_whole(&path, contents.as_bytes()).unwrap();
            fetched.push(name.to_owned());
            Ok(path)
        };
        Choice::Safetensors.gather(Need::Everything, &names, fetch).unwrap();
        fetched
    }

    #[test]
    fn the_side_files_are_fetched_with_the_weights_that_transformers_would_take() {
        let index = r#"{"weight_map": {"a": "shard.safetensors"}}"#;
        let side_files = "added_tokens.json additional_chat_templates/tool_use.jinja chat_template.json \
                          special_tokens_map.json tokenizer.json";
        let mut files = vec![(CONFIG, "{}"), (INDEX, index), (SINGLE_FILE, ""), ("shard.safetensors", "")];
        files.extend(side_files.split(' ').chain(["README.md", "vocab.json"]).map(|name| (name, "")));
        assert_eq!(fetched(&files), words(&format!("{CONFIG} {INDEX} {side_files} {SINGLE_FILE}")));

        let own_index = "own.safetensors.index.json";
        let config = format!(r#"{{"transformers_weights": "{own_index}"}}"#);
        let files = [(CONFIG, &*config), (own_index, index), (SINGLE_FILE, ""), ("shard.safetensors", "")];
        assert_eq!(fetched(&files), [CONFIG, own_index, "shard.safetensors"]);
    }

    #[test]
    fn a_missing_shard_is_noticed_before_any_is_fetched() {
        let names = words("m-00001-of-00002.gguf");
        let choice = choose(&names, Wanted::Any).unwrap();
        let gathered = choice.gather(Need::Everything, &names, |name| panic!("fetched {name}"));
        assert_eq!(gathered.err().unwrap(), "it has no m-00002-of-00002.gguf");
    }
}
