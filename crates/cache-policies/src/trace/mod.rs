//! Recorded routing: reading it in any of three formats, writing it, and making it up.

mod csv;
mod jsonl;
mod mct;
mod synthetic;
mod write;

use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

pub use write::{Choices, Writer};

use crate::{Allowance, Error, ModelShape, OnMiss};

const VERSION: u64 = 1;
const MOST_LAYERS: usize = 4096;
const MOST_EXPERTS: usize = u16::MAX as usize;
const MOST_KEYS: usize = 1 << 22;
const MOST_EXPERT_BYTES: u64 = 1 << 36;
/// Weights are kept to four decimals.
const WEIGHT_UNIT: f32 = 1e4;

/// A weight as a trace keeps it. A live run shows its policy the same, so that a replay decides alike.
pub fn round_weight(weight: f32) -> f32 {
    f32::from(encode_weight(weight)) / WEIGHT_UNIT
}

fn encode_weight(weight: f32) -> u16 {
    (weight * WEIGHT_UNIT + 0.5) as u16
}

/// Whether a token belonged to a prompt or to a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// A policy may learn from it, but admits nothing.
    Prefill,
    /// Each of its layers is an event.
    Decode,
}

/// What a trace says of the run as a whole.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Header {
    /// The model's name.
    pub model: String,
    /// Its shape. Where a trace gives no sizes, every expert counts as one byte.
    pub shape: ModelShape,
    /// The run's cache policy, if it had a cache.
    pub policy: Option<String>,
    /// The profile that the policy was given.
    pub profile: Option<Arc<[u64]>>,
    /// The ration that the run started with.
    pub allowance: Allowance,
    /// Who computed its misses.
    pub on_miss: OnMiss,
}

impl Header {
    /// The header of a run without a cache.
    pub fn new(model: impl Into<String>, shape: ModelShape) -> Self {
        Self {
            model: model.into(),
            shape,
            policy: None,
            profile: None,
            allowance: Allowance::Unlimited,
            on_miss: OnMiss::Cpu,
        }
    }

    /// Whether the experts' sizes are known.
    pub fn has_sizes(&self) -> bool {
        self.shape.expert_bytes.iter().any(|&bytes| bytes > 1)
    }
}

/// Something that was done to the cache between two tokens.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Control {
    /// The ration changed.
    Allowance(Allowance),
    /// The policy was swapped for this one.
    Policy(String),
    /// The cache was emptied, and its policy started afresh.
    Reset,
}

#[derive(Clone, Copy, Debug)]
struct Head {
    start: usize,
    request: u32,
    token: Option<u32>,
    phase: Phase,
}

/// A trace in memory, at two bytes for each access and two more for its weight.
#[derive(Clone, Debug)]
pub struct Trace {
    header: Header,
    heads: Vec<Head>,
    /// The number of experts in each layer of each row.
    lengths: Vec<u16>,
    experts: Vec<u16>,
    /// Parallel to `experts`, or shorter if any row had none.
    weights: Vec<u16>,
    /// Each with the number of rows before it.
    controls: Vec<(usize, Control)>,
    warnings: Vec<String>,
}

/// One prompt token, or one decode step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Row<'a> {
    /// The request that it belongs to.
    pub request: u32,
    /// Its phase.
    pub phase: Phase,
    /// The token's id, where it is known.
    pub token: Option<u32>,
    trace: &'a Trace,
    start: usize,
    lengths: &'a [u16],
}

impl<'a> Row<'a> {
    /// Each layer's experts, by descending weight.
    pub fn experts(self) -> impl Iterator<Item = &'a [u16]> {
        self.places().map(|place| &self.trace.experts[place])
    }

    /// The weights of those experts, or none if the trace lacks them.
    pub fn weights(self) -> impl Iterator<Item = impl Iterator<Item = f32>> {
        self.places().map(|place| self.trace.weights_at(place))
    }

    /// Where each layer's accesses stand among all of the trace's.
    pub(crate) fn places(self) -> impl Iterator<Item = Range<usize>> {
        self.lengths.iter().scan(self.start, |end, &len| Some(std::mem::replace(end, *end + usize::from(len))..*end))
    }
}

impl Trace {
    /// Reads Hotseat's JSON Lines, CSV or llama.cpp's `MCT1`, any of them gzipped, telling them apart by content.
    pub fn read(source: impl Read) -> Result<Self, Error> {
        let (magic, source) = peek(source)?;
        if !magic.starts_with(&[0x1f, 0x8b]) {
            return Self::read_plain(source);
        }
        let mut unzipped = UntilCut { inner: flate2::read::MultiGzDecoder::new(source), cut: false };
        let mut trace = Self::read_plain(&mut unzipped)?;
        if unzipped.cut && trace.warnings.is_empty() {
            trace.warnings.push("the gzip stream is cut off; what comes before the cut is used".into());
        }
        Ok(trace)
    }

    fn read_plain(source: impl Read) -> Result<Self, Error> {
        let (magic, source) = peek(source)?;
        let trace = if magic.starts_with(b"MCT") {
            mct::read(BufReader::new(source))?
        } else {
            let text =
                encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
            let mut lines =
                Lines { source: BufReader::with_capacity(1 << 16, text), line: Vec::new(), number: 0, ended: false };
            if !lines.advance()? {
                return Err(Error::Trace("the file is empty".into()));
            }
            if lines.text().starts_with(b"{") { jsonl::read(lines)? } else { csv::read(lines)? }
        };
        if !trace.rows().any(|row| row.phase == Phase::Decode && row.lengths.iter().any(|&len| len > 0)) {
            return Err(Error::Trace(
                "it has no decode step, and only those are counted; record a longer reply".into(),
            ));
        }
        Ok(trace)
    }

    /// What it says of the run as a whole.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// What was wrong with the file, but did not keep the rest from being used.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether every access has a router weight.
    pub fn has_weights(&self) -> bool {
        self.weights.len() == self.experts.len()
    }

    /// The number of decode steps.
    pub fn steps(&self) -> usize {
        self.heads.iter().filter(|head| head.phase == Phase::Decode).count()
    }

    /// The rows, in the order in which they ran.
    pub fn rows(&self) -> impl DoubleEndedIterator<Item = Row<'_>> + ExactSizeIterator + Clone {
        (0..self.heads.len()).map(|index| self.row(index))
    }

    /// One of the [`rows`](Self::rows).
    pub fn row(&self, index: usize) -> Row<'_> {
        let (Head { start, request, token, phase }, layers) = (self.heads[index], self.header.shape.layers());
        Row { request, phase, token, trace: self, start, lengths: &self.lengths[index * layers..][..layers] }
    }

    /// Each expert's uses in decode steps, layer by layer.
    pub fn profile(&self) -> Arc<[u64]> {
        let experts = self.header.shape.experts;
        let mut uses = vec![0; self.header.shape.layers() * experts];
        for row in self.rows().filter(|row| row.phase == Phase::Decode) {
            for (chosen, uses) in row.experts().zip(uses.chunks_mut(experts)) {
                chosen.iter().for_each(|&expert| uses[usize::from(expert)] += 1);
            }
        }
        uses.into()
    }

    pub(crate) fn controls(&self) -> &[(usize, Control)] {
        &self.controls
    }

    /// Every row's experts, one after another.
    pub(crate) fn accesses(&self) -> &[u16] {
        &self.experts
    }

    pub(crate) fn weights_at(&self, place: Range<usize>) -> impl Iterator<Item = f32> {
        let weights = if self.has_weights() { &self.weights[place] } else { &[] };
        weights.iter().map(|&weight| f32::from(weight) / WEIGHT_UNIT)
    }
}

/// Fills a trace row by row, checking what every format must obey.
struct Builder {
    trace: Trace,
    /// For each expert, the number of the last event that listed it.
    listed: Vec<usize>,
}

impl Builder {
    fn new(header: Header) -> Result<Self, String> {
        let ModelShape { experts, top_k, ref expert_bytes, .. } = header.shape;
        check_size(expert_bytes.len(), experts)?;
        if !(1..=experts).contains(&top_k) {
            return Err(format!("a token cannot use {top_k} of {experts} experts"));
        }
        if let Some(bytes) = expert_bytes.iter().find(|&&bytes| bytes > MOST_EXPERT_BYTES) {
            return Err(format!("an expert cannot be {bytes} bytes"));
        }
        let (heads, lengths, weights, controls, warnings) = Default::default();
        Ok(Self {
            listed: vec![0; experts],
            trace: Trace { header, heads, lengths, experts: Vec::new(), weights, controls, warnings },
        })
    }

    fn begin_row(&mut self, request: u32, phase: Phase, token: Option<u32>) {
        self.trace.heads.push(Head { start: self.trace.experts.len(), request, token, phase });
    }

    /// Adds the row's next layer. If several tokens are `merged` into one event, an expert counts once.
    #[inline]
    fn push_layer(&mut self, experts: &[u32], weights: &[u16], merged: bool) -> Result<(), String> {
        let Trace { header, heads, lengths, experts: kept, weights: kept_weights, .. } = &mut self.trace;
        let (event, before) = (lengths.len() + 1, kept.len());
        let (layer, weighted) =
            (lengths.len() - (heads.len() - 1) * header.shape.layers(), kept_weights.len() == before);
        if header.shape.expert_bytes[layer] == 0 && !experts.is_empty() {
            return Err(format!("layer {layer} uses experts, but its expert_bytes is 0"));
        }
        let (mut repeats, listed) = (false, &mut self.listed[..]);
        for &expert in experts {
            let Some(listed) = listed.get_mut(expert as usize) else {
                let last = header.shape.experts - 1;
                return Err(format!("expert {expert} of layer {layer} is out of range: ids run from 0 to {last}"));
            };
            repeats |= std::mem::replace(listed, event) == event;
        }
        let weights = if weighted { weights } else { &[] };
        if !repeats {
            kept.extend(experts.iter().map(|&expert| expert as u16));
            kept_weights.extend(weights);
        }
        for (nth, &expert) in experts.iter().enumerate().take_while(|_| repeats) {
            if std::mem::take(&mut listed[expert as usize]) == event {
                kept.push(expert as u16);
                kept_weights.extend(weights.get(nth));
            } else if !merged {
                return Err(format!("layer {layer} lists expert {expert} twice for one token"));
            }
        }
        lengths.push((kept.len() - before) as u16);
        Ok(())
    }

    /// Forgets every row from the `rows`th on.
    fn truncate(&mut self, rows: usize) {
        let trace = &mut self.trace;
        let accesses = trace.heads.get(rows).map_or(trace.experts.len(), |head| head.start);
        trace.heads.truncate(rows);
        trace.lengths.truncate(rows * trace.header.shape.layers());
        trace.experts.truncate(accesses);
        trace.weights.truncate(accesses);
    }
}

fn check_size(layers: usize, experts: usize) -> Result<(), String> {
    if (1..=MOST_LAYERS).contains(&layers) && (1..=MOST_EXPERTS).contains(&experts) && layers * experts <= MOST_KEYS {
        return Ok(());
    }
    Err(format!(
        "{layers} layers of {experts} experts are beyond the limits: 1 to {MOST_LAYERS} layers, 1 to {MOST_EXPERTS} experts, {MOST_KEYS} in all"
    ))
}

/// The first few bytes, and a reader that still has them.
fn peek<R: Read>(mut source: R) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut start = Vec::new();
    source.by_ref().take(4).read_to_end(&mut start)?;
    Ok((start.clone(), io::Cursor::new(start).chain(source)))
}

/// Takes a cut in a compressed stream as its end.
struct UntilCut<R> {
    inner: R,
    cut: bool,
}

impl<R: Read> Read for UntilCut<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.inner.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.cut = true;
                Ok(0)
            }
            read => read,
        }
    }
}

/// The lines of a text that are not blank, with their numbers.
struct Lines<R> {
    source: R,
    line: Vec<u8>,
    number: u64,
    /// Whether the line has its line break.
    ended: bool,
}

impl<R: BufRead> Lines<R> {
    fn advance(&mut self) -> Result<bool, Error> {
        /// Above a prompt of 32,768 tokens of the largest model.
        const LONGEST: usize = 1 << 29;
        loop {
            self.line.clear();
            self.number += 1;
            self.ended = false;
            let mut after_return = false;
            while !self.ended || after_return {
                let buffer = self.source.fill_buf()?;
                if std::mem::take(&mut after_return) {
                    let line_feed = buffer.starts_with(b"\n");
                    self.source.consume(line_feed.into());
                    continue;
                }
                if buffer.is_empty() {
                    return Ok(!self.text().is_empty());
                }
                let end = memchr::memchr2(b'\n', b'\r', buffer);
                self.line.extend_from_slice(&buffer[..end.unwrap_or(buffer.len())]);
                (self.ended, after_return) = (end.is_some(), end.is_some_and(|end| buffer[end] == b'\r'));
                let used = end.map_or(buffer.len(), |end| end + 1);
                self.source.consume(used);
                if self.line.len() > LONGEST {
                    return Err(self.damaged(format!("it is longer than {} MiB", LONGEST >> 20)));
                }
            }
            if !self.text().is_empty() {
                return Ok(true);
            }
        }
    }

    fn text(&self) -> &[u8] {
        self.line.trim_ascii()
    }

    fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        Error::Trace(format!("line {}: {problem}", self.number))
    }

    fn cut_off(&self) -> String {
        format!("line {}, the last, is cut off and is left out", self.number)
    }
}
