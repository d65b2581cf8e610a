//! A KV cache's two buffers on the device, and how they are saved to the host and restored.
//!
//! `shaders/heads.wgsl` gives the layout: keys are `[head][block][word][position]`, in blocks of [`BLOCK`] positions,
//! and values are `[head][position][word]`. So a head's first positions are one span of values, one span of whole
//! blocks of keys, and the start of each row of one last block. The saved form has no gaps:
//!
//! ```text
//! | each head's whole blocks of keys | each head's values | each head's last block, each row cut to its used words |
//! ```
//!
//! A last block crosses the link whole and is cut or padded on the host, since a copy for each row would be slow.

use std::ops::Range;

use hotseat_backend_api::Result;
use hotseat_backend_api::op::KvCache;

use crate::gpu::{Gpu, Storage};
use crate::readback::{Readback, Span};
use crate::recorder::Recorder;

/// Positions in a block of keys. It is `BLOCK` in the shaders too.
pub(crate) const BLOCK: usize = 64;
const WORD_BYTES: usize = size_of::<u32>();
/// A row of a block of keys has one word for each position.
const ROW_BYTES: usize = BLOCK * WORD_BYTES;

/// The longest key and value, in dimensions, for which the attention kernel is known to fit every GPU.
const LONGEST_KEY: usize = 576;
const LONGEST_VALUE: usize = 512;

pub(crate) struct KvMemory {
    pub(crate) shape: KvCache,
    pub(crate) keys: Storage,
    pub(crate) values: Storage,
}

impl KvMemory {
    pub(crate) fn new(gpu: &Gpu, shape: KvCache) -> Result<Self> {
        if shape.head_dim > LONGEST_KEY || shape.value_dim() > LONGEST_VALUE {
            return Err(gpu.info.unsupported(format!(
                "attention with keys longer than {LONGEST_KEY} or values longer than {LONGEST_VALUE}; use -dev cpu"
            )));
        }
        let allocate = |position_bytes: usize| {
            let bytes = shape.context.div_ceil(BLOCK).saturating_mul(BLOCK * shape.kv_heads * position_bytes);
            gpu.storage(bytes, "use a shorter context (-c)")
        };
        let [key_bytes, value_bytes] = shape.head_bytes();
        Ok(Self { shape, keys: allocate(key_bytes)?, values: allocate(value_bytes)? })
    }

    /// The blocks that each head has room for.
    pub(crate) fn capacity_blocks(&self) -> usize {
        self.shape.context.div_ceil(BLOCK)
    }

    /// Waits for the device, and returns the first `tokens` positions in the saved form.
    pub(crate) fn save(&self, recorder: &mut Recorder, readback: &Readback, tokens: usize) -> Result<Vec<u8>> {
        let mut saved = Vec::with_capacity(self.shape.saved_bytes(tokens)?);
        readback.download(recorder, &self.gapless_spans(tokens), &mut saved)?;

        let mut last_blocks = Vec::new();
        readback.download(recorder, &self.last_blocks(tokens), &mut last_blocks)?;
        for row in last_blocks.chunks_exact(ROW_BYTES) {
            saved.extend_from_slice(&row[..tokens % BLOCK * WORD_BYTES]);
        }
        Ok(saved)
    }

    /// Queues writes that make the first `tokens` positions what [`save`](Self::save) found.
    pub(crate) fn restore(&self, recorder: &mut Recorder, tokens: usize, saved: &[u8]) -> Result<()> {
        self.shape.check_saved(tokens, saved)?;
        let cut_rows = upload(recorder, &self.gapless_spans(tokens), saved)?;
        if cut_rows.is_empty() {
            return Ok(());
        }
        let mut last_blocks = Vec::new();
        for cut_row in cut_rows.chunks_exact(tokens % BLOCK * WORD_BYTES) {
            last_blocks.extend_from_slice(cut_row);
            last_blocks.resize(last_blocks.len().next_multiple_of(ROW_BYTES), 0);
        }
        upload(recorder, &self.last_blocks(tokens), &last_blocks)?;
        Ok(())
    }

    /// What the first `tokens` positions fill without gaps: each head's whole blocks of keys, then each head's values.
    fn gapless_spans(&self, tokens: usize) -> Vec<Span<'_>> {
        let [key_bytes, value_bytes] = self.shape.head_bytes();
        let mut spans = self.in_each_head(&self.keys, key_bytes, 0..tokens / BLOCK * BLOCK);
        spans.extend(self.in_each_head(&self.values, value_bytes, 0..tokens));
        spans
    }

    /// Each head's block of keys that `tokens` positions fill in part. The spans are empty if there is no such block.
    fn last_blocks(&self, tokens: usize) -> Vec<Span<'_>> {
        let [key_bytes, _] = self.shape.head_bytes();
        self.in_each_head(&self.keys, key_bytes, tokens / BLOCK * BLOCK..tokens.next_multiple_of(BLOCK))
    }

    /// Where each head has some positions, each of `position_bytes`. For keys, they must be whole blocks.
    fn in_each_head<'a>(&self, buffer: &'a Storage, position_bytes: usize, positions: Range<usize>) -> Vec<Span<'a>> {
        let span_of = |head: usize| {
            let start = (head * self.capacity_blocks() * BLOCK + positions.start) * position_bytes;
            Span { buffer, bytes: start..start + positions.len() * position_bytes }
        };
        (0..self.shape.kv_heads).map(span_of).collect()
    }
}

/// Queues writes that fill the spans, one after another, from the start of `bytes`. Returns the bytes that are left.
fn upload<'a>(recorder: &mut Recorder, spans: &[Span], mut bytes: &'a [u8]) -> Result<&'a [u8]> {
    for span in spans {
        let (own, rest) = bytes.split_at(span.bytes.len());
        recorder.write(span.buffer, span.bytes.start, own)?;
        bytes = rest;
    }
    Ok(bytes)
}
