//! llama-perplexity's base file: a text's tokens, and what one run predicted at each counted position.
//!
//! The format is that of `perplexity` and `log_softmax` in llama.cpp's `tools/perplexity/perplexity.cpp`. It has no
//! version. All numbers are little-endian.
//!
//! ```text
//! "_logits_" | window length: u32 | vocabulary: u32 | windows: u32 | every window's ids: u32... | rows...
//!
//! a row:  step: f32 | floor: f32 | a u16 level for each token, and one of padding if their number is odd
//! ```
//!
//! There is a row for each counted position. A token's log-probability is the floor plus its level times the step.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow};

use super::logits::Prediction;
use super::windows::Windows;
use crate::files::Output;

const MAGIC: &[u8; 8] = b"_logits_";
const HEADER_BYTES: usize = MAGIC.len() + 3 * size_of::<u32>();
/// A row's step and floor.
const ROW_HEAD_BYTES: usize = 2 * size_of::<f32>();
/// How far below the likeliest token a row reaches, in nats. Any token that is less likely is stored as that likely.
const DEPTH: f32 = 16.0;
/// No model has a longer context or a larger vocabulary.
const LARGEST_SIZE: usize = 1 << 24;

/// The numbers that follow the magic.
#[derive(Clone, Copy)]
struct Header {
    window_length: usize,
    vocabulary: usize,
    windows: usize,
}

impl Header {
    fn row_bytes(self) -> usize {
        ROW_HEAD_BYTES + self.vocabulary.next_multiple_of(2) * size_of::<u16>()
    }

    /// Where the first row starts.
    fn rows_start(self) -> u64 {
        HEADER_BYTES as u64 + self.windows as u64 * (self.window_length * size_of::<u32>()) as u64
    }

    /// The size of one window's rows.
    fn window_bytes(self) -> u64 {
        Windows::counted_in(self.window_length) as u64 * self.row_bytes() as u64
    }

    fn total_bytes(self) -> u64 {
        self.window_bytes().saturating_mul(self.windows as u64).saturating_add(self.rows_start())
    }
}

/// One position's log-probabilities, as they are stored.
pub(super) struct Row {
    step: f32,
    floor: f32,
    /// Each token's level, without the padding.
    levels: Vec<[u8; 2]>,
}

impl Row {
    /// It rounds as llama-perplexity does, so equal logits give equal bytes.
    pub(super) fn of(prediction: &Prediction) -> Self {
        let &Prediction { logits, largest, log_sum } = prediction;
        let lowest = logits.iter().copied().fold(largest, f32::min).max(largest - DEPTH);
        let step = (largest - lowest) / f32::from(u16::MAX);
        let levels_per_nat = if step > 0.0 { step.recip() } else { 0.0 };
        // The cast takes a logit below the lowest to level 0.
        let level = |logit: &f32| (((logit - lowest) * levels_per_nat).round_ties_even() as u16).to_le_bytes();
        Self { step, floor: lowest - largest - log_sum as f32, levels: logits.iter().map(level).collect() }
    }

    pub(super) fn log_probability(&self, token: usize) -> f32 {
        self.floor + self.step * f32::from(u16::from_le_bytes(self.levels[token]))
    }

    /// The likeliest token; of several, the first.
    pub(super) fn top(&self) -> usize {
        let levels = || self.levels.iter().map(|&level| u16::from_le_bytes(level));
        let highest = levels().max();
        levels().position(|level| Some(level) == highest).unwrap_or(0)
    }
}

/// A base that is being written. It takes its name only when it is [finished](Self::finish).
pub(super) struct BaseWriter {
    file: Output,
    header: Header,
}

impl BaseWriter {
    /// Writes all that comes before the rows.
    pub(super) fn start(mut file: Output, windows: &Windows, vocabulary: usize) -> Result<Self> {
        let header = Header { window_length: windows.length(), vocabulary, windows: windows.count() };
        file.write(MAGIC)?;
        for size in [header.window_length, header.vocabulary, header.windows] {
            file.write(&u32::try_from(size)?.to_le_bytes())?;
        }
        for id in windows.ids() {
            file.write(&id.to_le_bytes())?;
        }
        Ok(Self { file, header })
    }

    /// The size of the finished file.
    pub(super) fn total_bytes(&self) -> u64 {
        self.header.total_bytes()
    }

    pub(super) fn write_row(&mut self, row: &Row) -> Result<()> {
        self.file.write(&row.step.to_le_bytes())?;
        self.file.write(&row.floor.to_le_bytes())?;
        self.file.write(row.levels.as_flattened())?;
        if row.levels.len() % 2 == 1 {
            self.file.write(&0u16.to_le_bytes())?;
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.file.finish()
    }
}

/// A base that is read once, from start to end, so it may be a pipe.
pub(super) struct BaseReader {
    path: PathBuf,
    file: BufReader<File>,
    header: Header,
    /// How many of its first windows are used.
    used_windows: usize,
}

impl BaseReader {
    /// Reads the header, and checks that the file is long enough for the windows that will be used.
    pub(super) fn open(path: &Path, most_windows: usize) -> Result<Self> {
        let cannot_read = || format!("cannot read {}", path.display());
        let mut file = BufReader::new(File::open(path).with_context(cannot_read)?);
        let mut start = Vec::new();
        file.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut start).with_context(cannot_read)?;
        let header = parse_header(&start).map_err(|problem| refusal(path, &problem))?;

        let base = Self { path: path.into(), file, header, used_windows: header.windows.min(most_windows) };
        let metadata = base.file.get_ref().metadata().with_context(cannot_read)?;
        if metadata.is_file() {
            base.check_size(metadata.len())?;
        }
        Ok(base)
    }

    fn check_size(&self, bytes: u64) -> Result<()> {
        let header = self.header;
        let expected = header.total_bytes();
        if bytes > expected {
            let problem = format!("it is damaged: it has {bytes} bytes, and its header describes {expected}");
            return Err(refusal(&self.path, &problem));
        }
        // llama-perplexity writes in place, so a run that was stopped leaves its first windows.
        let whole_windows = bytes.saturating_sub(header.rows_start()) / header.window_bytes();
        if whole_windows >= self.used_windows as u64 {
            return Ok(());
        }
        let mut problem = format!("it is cut off: it has {bytes} bytes, and its header describes {expected}");
        if whole_windows > 0 {
            problem += &format!("; --chunks {whole_windows} takes the windows that are whole");
        }
        Err(refusal(&self.path, &problem))
    }

    /// Reads the ids, which come before the first row, and returns the windows that are used.
    pub(super) fn read_windows(&mut self) -> Result<Windows> {
        let Header { window_length, vocabulary, windows } = self.header;
        let mut ids = Vec::new();
        let mut window = vec![[0; size_of::<u32>()]; window_length];
        for index in 0..windows {
            self.read(window.as_flattened_mut())?;
            if index < self.used_windows {
                ids.extend(window.iter().map(|&id| u32::from_le_bytes(id)));
            }
        }
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(refusal(
                &self.path,
                &format!("it is damaged: token {id} is beyond its vocabulary of {vocabulary}"),
            ));
        }
        Windows::cut(ids, window_length)
    }

    pub(super) fn check_vocabulary(&self, of_model: usize) -> Result<()> {
        let of_base = self.header.vocabulary;
        if of_base == of_model {
            return Ok(());
        }
        let problem =
            format!("it is another model's: its vocabulary has {of_base} tokens, and this model's {of_model}");
        Err(refusal(&self.path, &problem))
    }

    pub(super) fn read_row(&mut self) -> Result<Row> {
        let mut head = [[0; size_of::<f32>()]; 2];
        self.read(head.as_flattened_mut())?;
        let [step, floor] = head.map(f32::from_le_bytes);
        let mut levels = vec![[0; size_of::<u16>()]; self.header.vocabulary.next_multiple_of(2)];
        self.read(levels.as_flattened_mut())?;
        levels.truncate(self.header.vocabulary);
        Ok(Row { step, floor, levels })
    }

    /// The error for a row that holds no distribution. `index` counts the file's rows from 0.
    pub(super) fn damaged_row(&self, index: usize) -> Error {
        let window = index / Windows::counted_in(self.header.window_length) + 1;
        refusal(&self.path, &format!("it is damaged: a token's probabilities in window {window} do not add up to 1"))
    }

    fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        match self.file.read_exact(bytes) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(refusal(&self.path, "it is cut off")),
            outcome => outcome.with_context(|| format!("cannot read {}", self.path.display())),
        }
    }
}

fn parse_header(bytes: &[u8]) -> Result<Header, String> {
    let Some(sizes) = bytes.strip_prefix(MAGIC) else {
        return Err("it is not a base file, which starts with `_logits_`".into());
    };
    let &[window_length, vocabulary, windows] = sizes.as_chunks().0 else {
        return Err("it is cut off within its header".into());
    };
    let size = |bytes| u32::from_le_bytes(bytes) as usize;
    let header = Header { window_length: size(window_length), vocabulary: size(vocabulary), windows: size(windows) };
    let is_sound = (Windows::SHORTEST..=LARGEST_SIZE).contains(&header.window_length)
        && (1..=LARGEST_SIZE).contains(&header.vocabulary)
        && header.windows > 0;
    if !is_sound {
        return Err(format!(
            "it is damaged: its header claims {} windows of {} tokens, and a vocabulary of {}",
            header.windows, header.window_length, header.vocabulary
        ));
    }
    Ok(header)
}

fn refusal(path: &Path, problem: &str) -> Error {
    anyhow!(
        "{}: {problem}. To write a base, give -f TEXT and --kl-divergence-base without --kl-divergence",
        path.display()
    )
}
