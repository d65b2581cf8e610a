//! Random weights, for tests and for timing without a download.

use half::{bf16, f16};
use rand::{Rng, RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::codebook::nvfp4_scale;
use crate::{DType, HostMemory, Layout, Matrix, Result};

impl Matrix {
    /// Seeded weights in the file's layout, with a mean near zero and rows of about unit length.
    pub fn random(dtype: DType, rows: usize, cols: usize, seed: u64) -> Result<Self> {
        const BLOCKS_PER_TASK: usize = 4096;
        let deviation = (cols as f32).sqrt().recip();
        let mut memory = HostMemory::for_weights(rows.saturating_mul(dtype.row_bytes(cols)))?;
        memory.par_chunks_mut(BLOCKS_PER_TASK * dtype.block_bytes()).enumerate().for_each(|(task, blocks)| {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            rng.set_stream(task as u64);
            blocks.chunks_exact_mut(dtype.block_bytes()).for_each(|block| fill(dtype, deviation, &mut rng, block));
        });
        Self::new(dtype, rows, cols, Layout::Rows, memory.freeze()?)
    }
}

/// Any bits are valid quants, so only the scales need care: each is divided by its format's own spread.
fn fill(dtype: DType, deviation: f32, rng: &mut ChaCha8Rng, block: &mut [u8]) {
    rng.fill_bytes(block);
    let scale = deviation * rng.random_range(0.5..1.5);
    let mut weight = || deviation * rng.random_range(-1.73..1.73);
    let mut set = |at: usize, value: f32| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    let mut set_both = |at: usize, spread: f32, mean_quant: f32| {
        set(at, scale / spread);
        set(at + 2, scale / spread * mean_quant);
    };
    match dtype {
        DType::F32 => block.as_chunks_mut().0.fill_with(|| weight().to_le_bytes()),
        DType::F16 => block.as_chunks_mut().0.fill_with(|| f16::from_f32(weight()).to_le_bytes()),
        DType::BF16 => block.as_chunks_mut().0.fill_with(|| bf16::from_f32(weight()).to_le_bytes()),
        DType::Q8_0 => set(0, scale / 74.0),
        DType::Q4_0 => set(0, scale.copysign(weight()) / 4.6),
        DType::Q5_0 => set(0, scale.copysign(weight()) / 9.2),
        DType::Q4_1 => set_both(0, 4.6, -7.5),
        DType::Q5_1 => set_both(0, 9.2, -15.5),
        DType::Q2_K => set_both(80, 14.0, 1.5),
        DType::Q4_K => set_both(0, 260.0, 7.5),
        DType::Q5_K => set_both(0, 530.0, 15.5),
        DType::Q3_K => set(108, scale / 43.0),
        DType::Q6_K => set(208, scale / 1370.0),
        DType::IQ4_NL => set(0, scale.copysign(weight()) / 67.0),
        DType::IQ4_XS => set(0, scale / 1240.0),
        DType::IQ3_S => set(0, scale / 143.0),
        DType::IQ3_XXS => set(0, scale / 145.0),
        DType::IQ2_S | DType::IQ2_XS | DType::IQ2_XXS => set(0, scale / 57.0),
        DType::IQ1_S => set(0, scale / 7.5),
        DType::IQ1_M => {
            let half = f16::from_f32(scale / 7.5).to_bits();
            (0..4).for_each(|at| block[49 + 2 * at] = block[49 + 2 * at] & 15 | ((half >> (4 * at)) as u8) << 4);
        }
        DType::MXFP4 => block[0] = ((scale / 5.9).log2().round() + 128.0) as u8,
        DType::Q2_0 => set(0, scale.copysign(weight()) / 1.22),
        DType::NVFP4 => {
            // The four scales differ, so that a kernel which mixes them up is found out.
            for (code, share) in block.iter_mut().zip([0.7, 1.2, 0.9, 1.1]) {
                *code = least_nvfp4_scale_from(share * scale / 6.2);
            }
        }
    }
}

/// The code of the least scale that is no smaller than `wanted`.
fn least_nvfp4_scale_from(wanted: f32) -> u8 {
    const LARGEST: u8 = 0x7e;
    (1..LARGEST).find(|&code| nvfp4_scale(code) >= wanted).unwrap_or(LARGEST)
}
