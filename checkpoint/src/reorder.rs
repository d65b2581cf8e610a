//! Lossless reorderings, for the two layouts of gpt-oss's experts in safetensors.

use hotseat_backend_api::{DType, HostBytes, HostMemory};
use rayon::prelude::*;

use crate::Result;

/// The bytes that hold one MXFP4 block's 32 weights.
pub const NIBBLE_BYTES: usize = 16;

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

/// Makes GGUF's MXFP4 blocks of a whole tensor.
pub(crate) fn join_mxfp4(nibbles: &HostBytes, exponents: &HostBytes) -> Result<HostBytes> {
    const BLOCKS_PER_TASK: usize = 1 << 12;
    let mut memory = HostMemory::for_weights(nibbles.len() + exponents.len())?;
    memory
        .par_chunks_mut(BLOCKS_PER_TASK * (1 + NIBBLE_BYTES))
        .zip(nibbles.par_chunks(BLOCKS_PER_TASK * NIBBLE_BYTES))
        .zip(exponents.par_chunks(BLOCKS_PER_TASK))
        .for_each(|((out, nibbles), exponents)| join_mxfp4_blocks(nibbles, exponents, out));
    nibbles.release();
    Ok(memory.freeze()?)
}

/// Fills `out` with GGUF's MXFP4 blocks. Such a block is its exponent, and then bytes that each hold weights `i` and
/// `i + 16`. In `nibbles` each byte holds weights `2i` and `2i + 1`. In both, the first weight is the low half.
pub fn join_mxfp4_blocks(nibbles: &[u8], exponents: &[u8], out: &mut [u8]) {
    const HALF: usize = NIBBLE_BYTES / 2;
    let (blocks, _) = out.as_chunks_mut::<{ 1 + NIBBLE_BYTES }>();
    let (nibbles, _) = nibbles.as_chunks::<NIBBLE_BYTES>();
    for ((block, pairs), &exponent) in blocks.iter_mut().zip(nibbles).zip(exponents) {
        block[0] = exponent;
        for at in 0..HALF {
            let early = pairs[at];
            let late = pairs[HALF + at];
            block[1 + 2 * at] = early & 0x0f | late << 4;
            block[2 + 2 * at] = early >> 4 | late & 0xf0;
        }
    }
}
