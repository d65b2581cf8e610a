//! Kernels for any processor and any weight type, built on the scalar reference. They are the SIMD kernels' twins.

use hotseat_backend_api::op::{Gating, RopePairs};
use hotseat_backend_api::tiling::{self, TILE_ROWS};
use hotseat_backend_api::wide::WideForm;

use super::format::{Block16, Block32, Block256, Format, Order};
use super::{BlockProduct, ChannelDecay, Dots, Form, KV_BLOCK, Kernels, Softmax, TileSums, Weights, lanes};

pub(super) struct Portable;

fn decode(format: Format, token: &[u32]) -> Vec<f32> {
    match format {
        Format::Float => bytemuck::cast_slice(token).to_vec(),
        Format::Blocks16 => {
            let blocks: &[Block16] = bytemuck::cast_slice(token);
            blocks.iter().flat_map(|block| in_natural_order(&block.quants, block.scale, Format::NATURAL)).collect()
        }
        Format::Blocks32 => decode_32(token, Format::NATURAL),
        Format::ForCrumbs => decode_32(token, Format::CRUMBS),
        Format::Blocks256 => decode_256(token, Format::NATURAL),
        Format::ForEights => decode_256(token, Format::EIGHTS),
        Format::ForFours => decode_256(token, Format::FOURS),
    }
}

fn decode_32(token: &[u32], order: Order) -> Vec<f32> {
    let blocks: &[Block32] = bytemuck::cast_slice(token);
    blocks.iter().flat_map(|block| in_natural_order(&block.quants, block.scale, order)).collect()
}

fn decode_256(token: &[u32], order: Order) -> Vec<f32> {
    let blocks: &[Block256] = bytemuck::cast_slice(token);
    blocks.iter().flat_map(|block| in_natural_order(&block.quants, block.scale, order)).collect()
}

fn in_natural_order(quants: &[i8], scale: f32, order: Order) -> impl Iterator<Item = f32> {
    quants.chunks_exact(order.len()).flat_map(move |sixteen| {
        let mut natural = [0.0; 16];
        for (&quant, from) in sixteen.iter().zip(order) {
            natural[from] = f32::from(quant) * scale;
        }
        natural
    })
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

    fn matmul(&self, weights: Weights, tokens: &[&[u32]], out: &mut [TileSums]) {
        let Weights { dtype, form, bytes } = weights;
        let tokens: Vec<_> = tokens.iter().map(|token| decode(Format::for_weights(dtype), token)).collect();
        let cols = tokens[0].len();
        let tile_count = out.len() / tokens.len();
        let mut stored = vec![0; dtype.row_bytes(cols)];
        let mut values = vec![0.0; cols];
        for (at, tile) in bytes.chunks_exact(bytes.len() / tile_count).enumerate() {
            for row in 0..TILE_ROWS {
                match form {
                    Form::Tiled => {
                        tiling::untile_row(dtype, tile, row, &mut stored);
                        dtype.dequantize(&stored, &mut values);
                    }
                    Form::Rows => dtype.dequantize(&tile[row * stored.len()..][..stored.len()], &mut values),
                    Form::Wide => {
                        let wide = WideForm::of(dtype).expect("only a type with a wide form is held in one");
                        wide.dequantize_row(tile, row, &mut values);
                    }
                }
                for (token, out) in tokens.iter().zip(out.chunks_exact_mut(tile_count)) {
                    out[at][row] = dot(&values, token);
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

    fn add_gated(&self, sum: &mut [f32], scale: f32, gates: &[f32], term: &[f32]) {
        lanes::add_gated::<false>(sum, scale, gates, term);
    }

    fn soft_cap(&self, values: &mut [f32], cap: f32) {
        lanes::soft_cap::<false>(values, cap);
    }

    fn convolve<'a>(&self, input_of: &dyn Fn(usize) -> &'a [f32], weight: &[f32], out: &mut [f32]) {
        lanes::convolve::<false>(input_of, weight, out);
    }

    fn scale_row(&self, row: &mut [f32], factor: f32) {
        lanes::scale(row, factor);
    }

    fn add_scaled(&self, sum: &mut [f32], scale: f32, term: &[f32]) {
        lanes::add_scaled(sum, scale, term);
    }

    fn fade_and_add_outer(&self, matrix: &mut [f32], kept: f32, column: &[f32], row: &[f32]) {
        lanes::fade_and_add_outer::<false>(matrix, kept, column, row);
    }

    fn fade_rows_and_add_outer(&self, matrix: &mut [f32], kept: &[f32], column: &[f32], row: &[f32]) {
        lanes::fade_rows_and_add_outer::<false>(matrix, kept, column, row);
    }

    fn channels_kept(&self, decay: &ChannelDecay, kept: &mut [f32]) {
        lanes::channels_kept::<false>(decay, kept);
    }

    fn rotate(&self, head: &[f32], rotation: &[f32], pairs: RopePairs, scale: f32, out: &mut [f32]) {
        lanes::rotate(head, rotation, pairs, scale, out);
    }

    fn widen(&self, quants: &[i8], scales: &[f32], by_column: bool, out: &mut [f32]) {
        lanes::widen(quants, scales, by_column, out);
    }

    fn widen_nibbles(&self, quants: &[u8], scales: &[f32], by_column: bool, out: &mut [f32]) {
        lanes::widen_nibbles(quants, scales, by_column, out);
    }

    fn block_product(&self, product: &BlockProduct, sums: &mut [f32]) {
        if !product.accumulate {
            sums.fill(0.0);
        }
        let mut row = vec![0.0; product.width];
        for (k, stored) in product.block.chunks(product.dtype.row_bytes(product.block_stride)).enumerate() {
            product.dtype.dequantize(&stored[..product.dtype.row_bytes(product.width)], &mut row);
            for (sums, factors) in
                sums.chunks_exact_mut(product.width).zip(product.factors.chunks(product.factor_stride))
            {
                lanes::add_scaled(sums, factors[k], &row);
            }
        }
    }

    fn dots(&self, dots: &Dots, scores: &mut [[f32; KV_BLOCK]]) {
        let mut key = vec![0.0; dots.width];
        let element_bytes = dots.dtype.block_bytes() / dots.dtype.block_weights();
        for (at, stored) in dots.keys.chunks(dots.key_stride * element_bytes).take(dots.count).enumerate() {
            dots.dtype.dequantize(&stored[..dots.width * element_bytes], &mut key);
            for (scores, query) in scores.iter_mut().zip(dots.queries.chunks_exact(dots.width)) {
                scores[at] = dot(query, &key);
            }
        }
    }

    fn rank(&self, matches: &[[f32; KV_BLOCK]], weights: Option<&[f32]>, ranks: &mut [i32; KV_BLOCK]) {
        lanes::rank::<false>(matches, weights, ranks);
    }

    fn softmax_step(&self, scores: &mut [[f32; KV_BLOCK]], running: &mut [Softmax], sums: &mut [f32]) {
        lanes::softmax_step::<false>(scores, running, sums);
    }
}
