//! Reading a matrix that its file has in another order than rows. It passes through a thread's scratch, a few MiB at a time.

use std::ops::Range;

use hotseat_backend_api::HostMemory;
use hotseat_checkpoint::location::{NIBBLE_BYTES, join_mxfp4_blocks};

use super::part::{OpenOrder, OpenTensor, Part};
use crate::Result;

/// The most that is read into scratch at once. That is large for a disk, and little beside an expert of floats.
const STAGED_BYTES: usize = if cfg!(test) { 1000 } else { 4 << 20 };

/// The columns that are transposed together, so that each line of the CPU's cache that is written is written whole.
const COLUMNS_AT_ONCE: usize = 32;

/// A reader thread's own memory. It takes none until it is needed.
#[derive(Default)]
pub(crate) struct Scratch {
    weights: Stage,
    exponents: Stage,
}

/// An aligned buffer that grows to the largest read so far.
#[derive(Default)]
struct Stage(Option<HostMemory>);

impl Stage {
    /// Reads some of a tensor's lines, which are its rows or its columns as the file has them.
    fn read(&mut self, tensor: &OpenTensor, lines: Range<usize>, line_bytes: usize) -> Result<&[u8]> {
        let alignment = tensor.file.alignment();
        let start = tensor.offset + lines.start as u64 * line_bytes as u64;
        let len = lines.len() * line_bytes;
        let padding = (start % alignment as u64) as usize;
        let buffer_bytes = (padding + len).next_multiple_of(alignment);
        let memory = match self.0.take() {
            Some(memory) if memory.len() >= buffer_bytes => memory,
            _ => HostMemory::for_weights(buffer_bytes)?,
        };
        let buffer = &mut self.0.insert(memory)[..buffer_bytes];
        let result = tensor.file.read(start - padding as u64..start + len as u64, buffer);
        result.map_err(|failed| tensor.file.error(&tensor.name, failed.fault))?;
        Ok(&buffer[padding..][..len])
    }
}

/// Cuts `count` lines into batches of nearly equal size, each of which fits the scratch or is a single line.
fn batches(count: usize, line_bytes: usize) -> impl Iterator<Item = Range<usize>> {
    let most_lines = (STAGED_BYTES / line_bytes).max(1);
    let lines = count.div_ceil(count.div_ceil(most_lines));
    (0..count).step_by(lines).map(move |first| first..count.min(first + lines))
}

/// Where the `stored`th row of an expert's matrix in the file belongs in `out`.
fn row_in<'a>(out: &'a mut [u8], part: &Part, stored: usize) -> &'a mut [u8] {
    let row = if part.is_interleaved { stored / 2 + stored % 2 * (part.rows / 2) } else { stored };
    let row_bytes = out.len() / part.rows;
    &mut out[row * row_bytes..][..row_bytes]
}

/// Fills `out`, which has just the size of one expert's matrix, with its rows.
pub(super) fn read(part: &Part, expert: usize, out: &mut [u8], scratch: &mut Scratch) -> Result<()> {
    let (holder, experts_before) = part.holder_of(expert);
    let in_tensor = |lines: &Range<usize>, lines_per_expert: usize| {
        let lines_before = experts_before * lines_per_expert;
        lines_before + lines.start..lines_before + lines.end
    };
    match &holder.order {
        OpenOrder::Rows => {
            let row_bytes = part.row_bytes();
            for rows in batches(part.rows, row_bytes) {
                let staged = scratch.weights.read(&holder.weights, in_tensor(&rows, part.rows), row_bytes)?;
                for (row, bytes) in rows.zip(staged.chunks_exact(row_bytes)) {
                    row_in(out, part, row).copy_from_slice(bytes);
                }
            }
        }
        OpenOrder::Nibbles { exponents } => {
            let blocks = part.cols / part.dtype.block_weights();
            let nibble_bytes = blocks * NIBBLE_BYTES;
            let exponents = scratch.exponents.read(exponents, in_tensor(&(0..part.rows), part.rows), blocks)?;
            for rows in batches(part.rows, nibble_bytes) {
                let staged = scratch.weights.read(&holder.weights, in_tensor(&rows, part.rows), nibble_bytes)?;
                for (row, nibbles) in rows.zip(staged.chunks_exact(nibble_bytes)) {
                    join_mxfp4_blocks(nibbles, &exponents[row * blocks..][..blocks], row_in(out, part, row));
                }
            }
        }
        OpenOrder::Transposed => {
            let float_bytes = part.row_bytes() / part.cols;
            let column_bytes = part.rows * float_bytes;
            for columns in batches(part.cols, column_bytes) {
                let staged = scratch.weights.read(&holder.weights, in_tensor(&columns, part.cols), column_bytes)?;
                match float_bytes {
                    2 => write_columns::<2>(staged, columns.start, part, out),
                    _ => write_columns::<4>(staged, columns.start, part, out),
                }
            }
        }
    }
    Ok(())
}

/// Writes whole columns of floats of `SIZE` bytes, of which the first is the matrix's column `first`, into its rows.
fn write_columns<const SIZE: usize>(columns: &[u8], first: usize, part: &Part, out: &mut [u8]) {
    let (floats, _) = columns.as_chunks::<SIZE>();
    for (index, group) in floats.chunks(COLUMNS_AT_ONCE * part.rows).enumerate() {
        let first_of_group = first + index * COLUMNS_AT_ONCE;
        let columns_in_group = group.len() / part.rows;
        for row in 0..part.rows {
            let (out_row, _) = row_in(out, part, row).as_chunks_mut::<SIZE>();
            for (column, float) in out_row[first_of_group..][..columns_in_group].iter_mut().enumerate() {
                *float = group[column * part.rows + row];
            }
        }
    }
}
