//! Kernels for any processor and any weight type, built on the scalar reference. They are the SIMD kernels' twins.

use hotseat_backend_api::DType;
use hotseat_backend_api::op::{Gating, RopePairs};
use hotseat_backend_api::tiling::{self, TILE_ROWS};

use super::{BlockProduct, KV_BLOCK, Kernels, Softmax, TileSums, lanes};
use crate::activations::{Block32, Block256, Format};

pub(super) struct Portable;

fn decode(format: Format, token: &[u32]) -> Vec<f32> {
    fn widen(quants: &[i8], scale: f32) -> impl Iterator<Item = f32> {
        quants.iter().map(move |&quant| f32::from(quant) * scale)
    }
    match format {
        Format::Float => bytemuck::cast_slice(token).to_vec(),
        Format::Blocks32 => {
            bytemuck::cast_slice(token).iter().flat_map(|b: &Block32| widen(&b.quants, b.scale)).collect()
        }
        Format::Blocks256 => {
            bytemuck::cast_slice(token).iter().flat_map(|b: &Block256| widen(&b.quants, b.scale)).collect()
        }
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        (0..8).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
    }
    lanes.iter().sum()
}

impl Kernels for Portable {
    fn encode(&self, format: Format, input: &[f32], out: &mut [u32]) {
        lanes::encode(format, input, out);
    }

    fn matmul(&self, dtype: DType, tiles: &[u8], tokens: &[&[u32]], out: &mut [TileSums]) {
        let tokens: Vec<_> = tokens.iter().map(|token| decode(Format::for_weights(dtype), token)).collect();
        let (cols, tile_count) = (tokens[0].len(), out.len() / tokens.len());
        let (mut stored, mut weights) = (vec![0; dtype.row_bytes(cols)], vec![0.0; cols]);
        for (at, tile) in tiles.chunks_exact(tiling::tile_bytes(dtype, cols)).enumerate() {
            for row in 0..TILE_ROWS {
                tiling::untile_row(dtype, tile, row, &mut stored);
                dtype.dequantize(&stored, &mut weights);
                for (token, out) in tokens.iter().zip(out.chunks_exact_mut(tile_count)) {
                    out[at][row] = dot(&weights, token);
                }
            }
        }
    }

    fn stream(&self, bytes: &[u8]) -> u8 {
        lanes::stream(bytes)
    }

    fn gate(&self, gating: Gating, gate: &mut [f32], up: &[f32]) {
        lanes::gate::<false>(gating, gate, up);
    }

    fn convolve(&self, inputs: &[&[f32]], weight: &[f32], out: &mut [f32]) {
        lanes::convolve::<false>(inputs, weight, out);
    }

    fn scale_row(&self, row: &mut [f32], factor: f32) {
        lanes::scale(row, factor);
    }

    fn add_scaled(&self, sum: &mut [f32], scale: f32, term: &[f32]) {
        lanes::add_scaled(sum, scale, term);
    }

    fn rotate(&self, head: &[f32], rotation: &[f32], pairs: RopePairs, scale: f32, out: &mut [f32]) {
        lanes::rotate(head, rotation, pairs, scale, out);
    }

    fn widen(&self, quants: &[i8], scales: &[f32], by_column: bool, out: &mut [f32]) {
        lanes::widen(quants, scales, by_column, out);
    }

    fn block_product(&self, product: &BlockProduct, sums: &mut [f32]) {
        if !product.accumulate {
            sums.fill(0.0);
        }
        let mut row = vec![0.0; product.width];
        for (k, stored) in product.block.chunks_exact(product.dtype.row_bytes(product.width)).enumerate() {
            product.dtype.dequantize(stored, &mut row);
            for (sums, factors) in
                sums.chunks_exact_mut(product.width).zip(product.factors.chunks(product.factor_stride))
            {
                lanes::add_scaled(sums, factors[k], &row);
            }
        }
    }

    fn softmax_step(&self, scores: &mut [[f32; KV_BLOCK]], running: &mut [Softmax], sums: &mut [f32]) {
        lanes::softmax_step::<false>(scores, running, sums);
    }
}
