//! Writing a trace step by step, so that an interrupted run leaves a usable one.

use std::io::{self, Write};

use super::jsonl::{ControlLine, HeaderLine};
use super::{Control, Header, Phase, encode_weight};

/// What the routers chose in one step.
pub trait Choices {
    /// A token's experts in a layer, by descending weight; none if the layer has none.
    fn experts(&self, token: usize, layer: usize) -> &[u16];
    /// Their weights.
    fn weights(&self, token: usize, layer: usize) -> &[f32];
}

/// Writes version 1 of Hotseat's format. Each line is flushed.
pub struct Writer {
    out: Box<dyn Write + Send>,
    layers: usize,
    line: Vec<u8>,
}

impl Writer {
    /// Writes the header.
    pub fn new(out: impl Write + Send + 'static, header: &Header) -> io::Result<Self> {
        let line = serde_json::to_vec(&HeaderLine::from(header))?;
        let mut writer = Self { out: Box::new(out), layers: header.shape.layers(), line };
        writer.end_line().map(|()| writer)
    }

    /// Writes a micro-batch or a decode step. `ids` has the tokens' ids, or is empty.
    pub fn step(
        &mut self,
        request: u32,
        phase: Phase,
        tokens: usize,
        ids: &[u32],
        choices: &impl Choices,
    ) -> io::Result<()> {
        let (line, layers) = (&mut self.line, self.layers);
        write!(
            line,
            r#"{{"request":{request},"phase":"{}""#,
            if phase == Phase::Prefill { "prefill" } else { "decode" }
        )?;
        if !ids.is_empty() {
            line.extend(br#","tokens":"#);
            list(line, ids, |line, &id| integer(line, id));
        }
        line.extend(br#","experts":"#);
        list(line, 0..tokens, |line, token| {
            list(line, 0..layers, |line, layer| {
                list(line, choices.experts(token, layer), |line, &id| integer(line, id.into()))
            });
        });
        line.extend(br#","weights":"#);
        list(line, 0..tokens, |line, token| {
            list(line, 0..layers, |line, layer| list(line, choices.weights(token, layer), weight))
        });
        line.push(b'}');
        self.end_line()
    }

    /// Records something that was done to the cache.
    pub fn control(&mut self, control: &Control) -> io::Result<()> {
        serde_json::to_writer(&mut self.line, &ControlLine::from(control))?;
        self.end_line()
    }

    fn end_line(&mut self) -> io::Result<()> {
        self.line.push(b'\n');
        let written = self.out.write_all(&self.line).and_then(|()| self.out.flush());
        self.line.clear();
        written
    }
}

fn list<T>(line: &mut Vec<u8>, items: impl IntoIterator<Item = T>, each: impl Fn(&mut Vec<u8>, T)) {
    line.push(b'[');
    for item in items {
        each(line, item);
        line.push(b',');
    }
    line.pop_if(|last| *last == b',');
    line.push(b']');
}

fn integer(line: &mut Vec<u8>, value: u32) {
    if value >= 10 {
        integer(line, value / 10);
    }
    line.push(b'0' + (value % 10) as u8);
}

fn weight(line: &mut Vec<u8>, weight: &f32) {
    let digit = |unit: u16| b'0' + (encode_weight(*weight) / unit % 10) as u8;
    line.extend([digit(10_000), b'.', digit(1000), digit(100), digit(10), digit(1)]);
}
