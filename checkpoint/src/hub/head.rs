//! The prediction head that a repository publishes beside a model, in a file `mtp-*.gguf`.
//!
//! A model runs without its head, so nothing here stops one from starting. A receipt records what came of asking the hub, so
//! that later starts need no network.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::choose::{Choice, Wanted, choose, file_name, shards_with, stem};
use super::environment::Environment;
use super::outline::outline_of;
use super::remote::Remote;
use super::request::Request;
use super::verify::Receipt;
use super::{HubOptions, Need, cache, on_own_thread};
use crate::{Checkpoint, Progress};

/// What a receipt has in place of a file's name if the hub has no head, and if the head could not be had.
const NOT_PUBLISHED: &str = "not-published";
const NOT_REACHED: &str = "not-reached";
/// How long the second stands.
const RETRY_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// How a published head is looked for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HeadOptions {
    /// Those by which the model was found.
    pub hub: HubOptions,
    /// Ask the hub even if it has had no head before, and wait its failures out.
    pub insists: bool,
    /// Download only its headers, as [`Checkpoint::outline`] does.
    pub is_for_outline: bool,
}

/// The prediction head that is published beside the model of a hub name, which is downloaded if need be. A path has
/// none. Where there may be one that cannot be had, `progress` gets a notice with the cause.
pub fn published_head(name: &str, options: &HeadOptions, progress: &Progress) -> Option<Checkpoint> {
    if Path::new(name).exists() {
        return None;
    }
    find_head(name, options, progress).unwrap_or_else(|problem| {
        progress.notice(&format!(
            "going on without a prediction head from {name}, since {problem}; --spec-type draft-mtp tries again"
        ));
        None
    })
}

fn open(path: PathBuf) -> Result<Checkpoint, String> {
    Checkpoint::open(path).map_err(|error| error.to_string())
}

fn find_head(name: &str, options: &HeadOptions, progress: &Progress) -> Result<Option<Checkpoint>, String> {
    let environment = Environment::of_process();
    // What there is to say of the name has been said with the model.
    let unheard = Progress::default();
    let mut request = Request::new(name, Need::Everything, &options.hub, &environment, &unheard)?;
    request.progress = progress;
    request.is_for_sidecar = true;
    request.retries = options.insists;

    let receipt = request.head_receipt().map_err(|error| error.to_string())?;
    let cached = || cache::find_head(&request)?.map(open).transpose();
    let cached_or = |problem: String| cached()?.ok_or(problem).map(Some);
    let receipted = Receipt::still_valid(&receipt);
    let says = |outcome: &str| receipted.as_ref().is_some_and(|path| path.ends_with(outcome));
    if let Some(path) = receipted.clone().filter(|_| !says(NOT_PUBLISHED) && !says(NOT_REACHED)) {
        return open(path).map(Some);
    }
    if options.hub.offline || environment.is_offline() || (says(NOT_PUBLISHED) && !options.insists) {
        return cached();
    }
    if says(NOT_REACHED) && !options.insists && age_of(&receipt).is_some_and(|age| age < RETRY_AFTER) {
        return cached_or("asking the hub for one failed less than a day ago".into());
    }

    // Without a receipt the hub is only asked again.
    let note = |outcome: &str| _ = Receipt::write(&receipt, Path::new(outcome), &[]);
    let ask_hub = || {
        let mut remote = Remote::list(&request, &environment)?;
        let names = remote.names();
        let Some(choice) = choose_head(&names, request.wanted) else {
            note(NOT_PUBLISHED);
            return Ok(None);
        };
        if options.is_for_outline {
            return outline_of(&format!("the prediction head of {name}"), &choice, remote).map(Some);
        }
        let head = choice.gather(Need::Everything, &names, |file| remote.fetch(file))?;
        let checkpoint = open(head.path.clone())?;
        _ = Receipt::write(&receipt, &head.path, &head.files);
        Ok(Some(checkpoint))
    };
    on_own_thread(ask_hub).or_else(|problem| {
        if !options.is_for_outline {
            note(NOT_REACHED);
        }
        cached_or(problem)
    })
}

fn age_of(file: &Path) -> Option<Duration> {
    file.metadata().ok()?.modified().ok()?.elapsed().ok()
}

/// As `find_best_sibling` in llama.cpp's `common/download.cpp`: of those in the model's folder or above it, the deepest, then
/// the one of the model's quant, and then the nearest in bits. Unlike there, a folder `MTP` counts as the one that it is in.
pub(super) fn choose_head(names: &[String], wanted: Wanted) -> Option<Choice> {
    let model = match choose(names, wanted) {
        Ok(Choice::Gguf(mut shards)) => shards.remove(0),
        Ok(Choice::Safetensors) => return None,
        // A repository may have only heads.
        Err(_) => match wanted {
            Wanted::Quant(name) | Wanted::File(name) => name.into(),
            Wanted::Any => String::new(),
        },
    };
    let model = model.to_lowercase();
    let rank = |name: &str| {
        let folder = folder_of(name);
        let folder = if folder == "mtp/" || folder.ends_with("/mtp/") {
            folder_of(folder.trim_end_matches('/'))
        } else {
            folder
        };
        let is_head = file_name(name).starts_with("mtp-") && name.ends_with(".gguf");
        let bits_apart = bits_of(name).abs_diff(bits_of(&model));
        (is_head && model.starts_with(folder))
            .then(|| (Reverse(folder.len()), quant_of(name) != quant_of(&model), bits_apart))
    };
    let ranked = names.iter().filter_map(|name| Some((rank(&name.to_lowercase())?, name)));
    ranked.min().map(|(_, name)| Choice::Gguf(shards_with(name)))
}

/// With its last `/`.
fn folder_of(path: &str) -> &str {
    &path[..path.len() - file_name(path).len()]
}

/// The last word of a file's name.
fn quant_of(path: &str) -> &str {
    file_name(stem(path)).rsplit(['-', '.']).next().unwrap_or_default()
}

/// The first number in its quant, or 0.
fn bits_of(path: &str) -> u32 {
    quant_of(path).split(|sign: char| !sign.is_ascii_digit()).find_map(|digits| digits.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head_among(names: &str, wanted: Wanted) -> Option<String> {
        let names: Vec<String> = names.split_whitespace().map(str::to_owned).collect();
        let Choice::Gguf(shards) = choose_head(&names, wanted)? else { panic!("a head is a GGUF file") };
        Some(shards.join(" "))
    }

    /// The names follow ggml-org's and unsloth's repositories.
    #[test]
    fn the_nearest_head_is_chosen() {
        let flat = "m-BF16.gguf m-Q4_K_M.gguf m-Q8_0.gguf mtp-m-Q4_0.gguf mtp-m-Q8_0.gguf";
        assert_eq!(head_among(flat, Wanted::Any).unwrap(), "mtp-m-Q4_0.gguf");
        assert_eq!(head_among(flat, Wanted::Quant("bf16")).unwrap(), "mtp-m-Q8_0.gguf");

        let nested = "MTP/mtp-m-Q8_0.gguf MTP/mtp-m-shared-Q4_K_M.gguf Q2_K/m-Q2_K.gguf Q2_K/mtp-m-BF16.gguf \
                      UD-Q4_K_XL/m-UD-Q4_K_XL-00001-of-00002.gguf UD-Q4_K_XL/m-UD-Q4_K_XL-00002-of-00002.gguf";
        assert_eq!(head_among(nested, Wanted::Quant("UD-Q4_K_XL")).unwrap(), "MTP/mtp-m-shared-Q4_K_M.gguf");
        assert_eq!(head_among(nested, Wanted::Quant("Q2_K")).unwrap(), "Q2_K/mtp-m-BF16.gguf");

        assert_eq!(head_among("mtp-m-Q4_0.gguf mtp-m-Q8_0.gguf", Wanted::Quant("Q8_0")).unwrap(), "mtp-m-Q8_0.gguf");
        assert_eq!(head_among("m-MTP-Q4_0.gguf eagle3-m-Q8_0.gguf other/mtp-m-Q4_0.gguf", Wanted::Any), None);
    }
}
