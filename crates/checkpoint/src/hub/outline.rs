//! A hub model's headers, by ranged reads.

use hotseat_backend_api::HostBytes;
use rayon::prelude::*;

use super::{Fetch, Found, Need, explain, find};
use crate::folder::{Folder, header_end};
use crate::tensor::WeightFile;
use crate::{Checkpoint, Error, Progress, Result, Source, Weights, gguf};

const FIRST_READ: u64 = 256 << 10;
/// Many times the largest vocabulary.
const LONGEST_HEADER: u64 = 256 << 20;

pub(crate) fn outline(name: &str, progress: &Progress) -> Result<Checkpoint> {
    let mut fetch = match find(name, Need::Everything, progress)? {
        Found::Here(path) => return Checkpoint::open(path),
        Found::OnHub(fetch, _) if fetch.offline => {
            return Checkpoint::open(super::locate(name, Need::Everything, progress)?);
        }
        Found::OnHub(fetch, _) => fetch,
    };
    let (source, weights) = fetch.headers().map_err(|problem| Error::Unavailable { name: name.into(), problem })?;
    Ok(Checkpoint { name: name.into(), path: name.into(), source, weights: Some(weights.into_outline()) })
}

impl Fetch<'_> {
    fn headers(&mut self) -> Result<(Source, Weights), String> {
        let (mut weights, mut first) = (Weights::default(), None);
        for name in self.gguf_files()? {
            let is_enough = |file: &WeightFile| {
                !gguf::parse(file, &mut Weights::default()).is_err_and(|problem| gguf::is_cut_short(&problem))
            };
            let metadata = gguf::parse(&self.start_of(&name, is_enough)?, &mut weights)
                .map_err(|problem| format!("{name}: {problem}"))?;
            first.get_or_insert(metadata);
        }
        if let Some(metadata) = first {
            return Ok((Source::Gguf(metadata), weights));
        }
        let folder = Folder(self.model(Need::Text)?);
        let is_enough = |file: &WeightFile| header_end(&file.bytes).is_none_or(|end| end <= file.bytes.len());
        let start = |name: &String| Ok((self.start_of(name, is_enough)?, name.into()));
        let starts: Result<Vec<_>, String> =
            folder.weight_files().map_err(|error| error.to_string())?.par_iter().map(start).collect();
        let weights = folder.weights_in(starts?.into_iter().map(Ok)).map_err(|error| error.to_string())?;
        Ok((Source::Folder(folder), weights))
    }

    /// Reads four times as much each time, until there is enough.
    fn start_of(&self, name: &str, is_enough: impl Fn(&WeightFile) -> bool) -> Result<WeightFile, String> {
        let (size, mut start) = (self.size(name)?, Vec::new());
        loop {
            let range = start.len() as u64..(4 * start.len() as u64).clamp(FIRST_READ, LONGEST_HEADER).min(size);
            let (file, part) = (name.to_owned(), range.clone());
            let bytes = self
                .ask(move |repo| repo.download_file_to_bytes().filename(file).range(part).send())
                .map_err(|error| explain(&error))?;
            if bytes.len() as u64 != range.end - range.start {
                return Err(format!("the hub does not serve parts of {name}; download the model by running it"));
            }
            start.extend(bytes);
            let file = WeightFile {
                bytes: HostBytes::copy_of(&start).map_err(|error| error.to_string())?,
                len: size as usize,
            };
            if is_enough(&file) || range.end == size.min(LONGEST_HEADER) {
                return Ok(file);
            }
        }
    }
}
