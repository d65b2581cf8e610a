//! A KV cache's two buffers on the device, and how they are saved to the host and restored.
//!
//! `shaders/heads.wgsl` gives the layout: values are `[head][slot][word]`, and keys either the same or
//! `[head][block][word][slot]`, in blocks of [`BLOCK`] slots. The saved positions start with a block. So a head has a
//! run of values, a run of keys, and if those are in blocks the start of each row of one last block. A run that goes
//! round the end of a ring is two spans of memory. The saved form is in the order of positions, and has no gaps:
//!
//! ```text
//! | each head's run of keys | each head's values | each head's last block, each row cut to its used words |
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

const _: () = assert!(KvCache::RING_BLOCK.is_multiple_of(BLOCK));

/// Whether each key lies in one piece, as values do, and is not interleaved with the others of its block.
pub(crate) fn has_whole_keys(shape: &KvCache) -> bool {
    shape.sparse || shape.values_in_keys
}

pub(crate) struct KvMemory {
    pub(crate) shape: KvCache,
    pub(crate) keys: Storage,
    /// If values lie in the keys, it is only a word for the kernel that stores to bind.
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
            let bytes = shape.slots().div_ceil(BLOCK).saturating_mul(BLOCK * shape.kv_heads * position_bytes);
            gpu.storage(bytes.max(WORD_BYTES), "use a shorter context (-c)")
        };
        let [key_bytes, value_bytes] = shape.head_bytes();
        Ok(Self { shape, keys: allocate(key_bytes)?, values: allocate(value_bytes)? })
    }

    /// The blocks that each head has room for.
    pub(crate) fn capacity_blocks(&self) -> usize {
        self.shape.slots().div_ceil(BLOCK)
    }

    /// The buffer that values are read from.
    pub(crate) fn value_source(&self) -> &wgpu::Buffer {
        if self.shape.values_in_keys { &self.keys } else { &self.values }
    }

    /// Waits for the device, and returns a sequence of `tokens` in the saved form.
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

    /// Queues writes that make a sequence of `tokens` what [`save`](Self::save) found.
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

    /// The positions of a last block of interleaved keys that `tokens` fill in part, or none if there is no such block.
    fn last_block(&self, tokens: usize) -> Range<usize> {
        if has_whole_keys(&self.shape) {
            tokens..tokens
        } else {
            tokens / BLOCK * BLOCK..tokens.next_multiple_of(BLOCK)
        }
    }

    /// What the saved positions fill without gaps: each head's keys before its last block, then each head's values.
    fn gapless_spans(&self, tokens: usize) -> Vec<Span<'_>> {
        let [key_bytes, value_bytes] = self.shape.head_bytes();
        let saved = self.shape.saved_positions(tokens);
        let mut spans = self.in_each_head(&self.keys, key_bytes, saved.start..self.last_block(tokens).start);
        spans.extend(self.in_each_head(&self.values, value_bytes, saved));
        spans
    }

    fn last_blocks(&self, tokens: usize) -> Vec<Span<'_>> {
        let [key_bytes, _] = self.shape.head_bytes();
        self.in_each_head(&self.keys, key_bytes, self.last_block(tokens))
    }

    /// Where each head has some positions, each of `position_bytes`. Interleaved keys must be whole blocks.
    fn in_each_head<'a>(&self, buffer: &'a Storage, position_bytes: usize, positions: Range<usize>) -> Vec<Span<'a>> {
        let capacity = self.capacity_blocks() * BLOCK;
        let first_slot = positions.start % capacity;
        let before_wrap = positions.len().min(capacity - first_slot);
        let mut spans = Vec::new();
        for head in 0..self.shape.kv_heads {
            for slots in [first_slot..first_slot + before_wrap, 0..positions.len() - before_wrap] {
                let start = (head * capacity + slots.start) * position_bytes;
                spans.push(Span { buffer, bytes: start..start + slots.len() * position_bytes });
            }
        }
        spans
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
