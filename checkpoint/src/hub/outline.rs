//! A hub model's headers, by ranged reads.

use hotseat_backend_api::HostBytes;
use rayon::prelude::*;

use super::choose::Choice;
use super::remote::Remote;
use super::request::Request;
use super::{HubOptions, Need, find};
use crate::folder::{Folder, header_end};
use crate::tensor::WeightFile;
use crate::{Checkpoint, Progress, Result, Source, Weights, gguf};

const FIRST_READ: u64 = 256 << 10;
/// Many times the largest vocabulary.
const LONGEST_HEADER: u64 = 256 << 20;

struct Headers {
    source: Source,
    weights: Weights,
}

pub(crate) fn outline(name: &str, options: &HubOptions, progress: &Progress) -> Result<Checkpoint> {
    let read_headers = |request: &Request, remote: Remote| outline_of(name, &request.choose(&remote.names())?, remote);
    find(name, Need::Everything, options, progress, Checkpoint::open, read_headers)
}

/// `name` is what the checkpoint is to be called.
pub(super) fn outline_of(name: &str, choice: &Choice, remote: Remote) -> Result<Checkpoint, String> {
    let Headers { source, weights } = match choice {
        Choice::Gguf(shards) => gguf_headers(&remote, shards)?,
        Choice::Safetensors => safetensors_headers(remote)?,
    };
    Ok(Checkpoint { name: name.into(), path: name.into(), source, weights: Some(weights.into_outline()) })
}

fn gguf_headers(remote: &Remote, shards: &[String]) -> Result<Headers, String> {
    let is_enough = |file: &WeightFile| {
        !gguf::parse(file, &mut Weights::default()).is_err_and(|problem| gguf::is_cut_short(&problem))
    };
    let mut weights = Weights::default();
    let mut read = |name: &str| {
        gguf::parse(&start_of(remote, name, is_enough)?, &mut weights).map_err(|problem| format!("{name}: {problem}"))
    };
    // The first shard has the metadata. The others only add tensors.
    let metadata = read(&shards[0])?;
    for name in &shards[1..] {
        read(name)?;
    }
    Ok(Headers { source: Source::Gguf(metadata), weights })
}

fn safetensors_headers(mut remote: Remote) -> Result<Headers, String> {
    let text = Choice::Safetensors.gather(Need::Text, &remote.names(), |name| remote.fetch(name))?;
    let folder = Folder(text.path);
    let names = remote.names();
    let is_listed = |name: &str| names.iter().any(|listed| listed == name);
    let shards = folder.weight_files_among(is_listed).map_err(|error| error.to_string())?;
    let is_enough = |file: &WeightFile| header_end(&file.bytes).is_none_or(|end| end <= file.bytes.len());
    let start = |name: &String| Ok((start_of(&remote, name, is_enough)?, name.into()));
    let starts = shards.par_iter().map(start).collect::<Result<Vec<_>, String>>()?;
    let weights = folder.weights_in(starts.into_iter().map(Ok)).map_err(|error| error.to_string())?;
    Ok(Headers { source: Source::Folder(folder), weights })
}

/// Reads four times as much each time, until there is enough.
fn start_of(remote: &Remote, name: &str, is_enough: impl Fn(&WeightFile) -> bool) -> Result<WeightFile, String> {
    let size = remote.size(name)?;
    let mut start = Vec::new();
    loop {
        let len = start.len() as u64;
        let end = (4 * len).clamp(FIRST_READ, LONGEST_HEADER).min(size);
        start.extend(remote.read(name, len..end)?);
        let bytes = HostBytes::copy_of(&start).map_err(|error| error.to_string())?;
        let file = WeightFile { bytes, len: size as usize, source: None };
        if is_enough(&file) || end == size.min(LONGEST_HEADER) {
            return Ok(file);
        }
    }
}
