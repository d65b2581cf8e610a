//! Lossless reorderings, for the two layouts of gpt-oss's experts in safetensors.

use hotseat_backend_api::{DType, HostBytes, HostMemory};
use rayon::prelude::*;

use crate::Result;

/// The bytes that hold one MXFP4 block's 32 weights.
pub(crate) const NIBBLE_BYTES: usize = 16;

/// Transposes each of a stack of float matrices.
pub(crate) fn transpose(bytes: &HostBytes, dtype: DType, [rows, cols]: [usize; 2]) -> Result<HostBytes> {
    let size = dtype.block_bytes() / dtype.block_weights();
    let mut memory = HostMemory::for_weights(bytes.len())?;
    memory.par_chunks_mut(rows * size).enumerate().for_each(|(line, out)| {
        let column = &bytes[(line / cols * rows * cols + line % cols) * size..];
        out.chunks_exact_mut(size)
            .zip(column.chunks(cols * size))
            .for_each(|(out, row)| out.copy_from_slice(&row[..size]));
    });
    bytes.release();
    Ok(memory.freeze()?)
}

/// GGUF's block is the exponent, and then bytes that each hold weights `i` and `i + 16`.
pub(crate) fn join_mxfp4(nibbles: &HostBytes, exponents: &HostBytes) -> Result<HostBytes> {
    let mut memory = HostMemory::for_weights(nibbles.len() + exponents.len())?;
    let blocks = memory.par_chunks_mut(1 + NIBBLE_BYTES).zip(nibbles.par_chunks(NIBBLE_BYTES)).zip(&exponents[..]);
    blocks.with_min_len(1 << 12).for_each(|((out, pairs), &exponent)| {
        let weight = |at: usize| pairs[at / 2] >> (at % 2 * 4) & 15;
        out[0] = exponent;
        out[1..].iter_mut().enumerate().for_each(|(at, out)| *out = weight(at) | weight(at + NIBBLE_BYTES) << 4);
    });
    nibbles.release();
    Ok(memory.freeze()?)
}
