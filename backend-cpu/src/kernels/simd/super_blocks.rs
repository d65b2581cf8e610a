//! Weights in super-blocks of 256: `weight = d × scale × quant − dmin × minimum`.
//!
//! A type says how to unpack itself. A group of 32 weights of each row is unpacked once, into eight registers, and
//! every token of the panel passes by it.

use bytemuck::Zeroable;
use hotseat_backend_api::DType;

use super::{Block, Product, Quants, Simd};
use crate::activations::Block256;
use crate::kernels::{PANEL, TileSums};

/// Scales and minimums have one signed byte each in a row's lane, four to a vector.
pub(super) struct Header<S: Simd> {
    pub(super) d: S::Floats,
    pub(super) dmin: S::Floats,
    pub(super) scales: [S::Ints; 4],
    pub(super) minimums: [S::Ints; 4],
}

impl<S: Simd> Header<S> {
    /// For a type whose quants are signed or offset. An offset is taken out as a minimum that equals the scale.
    #[inline(always)]
    pub(super) fn without_minimums(d: S::Floats, scales: [S::Ints; 4]) -> Self {
        Self { d, dmin: d, scales, minimums: scales }
    }
}

pub(super) trait SuperBlock {
    const DTYPE: DType;
    /// Weights that share a scale and a minimum: 16 or 32.
    const SPAN: usize;
    const QUANTS: Quants;

    fn header<S: Simd>(simd: S, block: Block) -> Header<S>;

    /// The 32 quants of a group.
    fn quants<S: Simd>(simd: S, block: Block, group: usize) -> [S::Ints; 8];
}

/// Adds one group's products to each token's integer sums.
#[inline(always)]
fn add_group<S: Simd, W: SuperBlock, const GROUP: usize>(
    simd: S,
    product: &Product<Block256>,
    block: Block,
    header: &Header<S>,
    tokens: &[&Block256],
    sums: &mut [S::Ints],
) {
    product.prefetch(simd, block, GROUP * W::DTYPE.block_bytes()..(GROUP + 1) * W::DTYPE.block_bytes());
    let quants = W::quants(simd, block, GROUP);
    let [first, last] = [GROUP * 32 / W::SPAN, (GROUP * 32 + 16) / W::SPAN];
    let scales = [simd.scale(header.scales[first / 4], first % 4), simd.scale(header.scales[last / 4], last % 4)];
    for (token, sum) in tokens.iter().zip(sums) {
        let mut total = if GROUP == 0 { S::Ints::zeroed() } else { *sum };
        for (span, &scale) in scales[..32 / W::SPAN].iter().enumerate() {
            let (quants, activations) = (&quants[4 * span..][..W::SPAN / 4], &token.quants[32 * GROUP + 16 * span..]);
            total = match W::QUANTS {
                Quants::Signed if S::SIGNED_DOT => simd.dot_signed(total, quants, activations, scale),
                Quants::Signed => simd.dot_scaled(total, quants, u8::MAX, activations, scale),
                Quants::Offset(offset) => simd.dot_scaled(total, quants, 2 * offset - 1, activations, scale),
                Quants::UpTo(largest) => simd.dot_scaled(total, quants, largest, activations, scale),
            };
        }
        *sum = total;
    }
}

/// Adds one block's products to each token's totals.
#[inline(always)]
fn add_block<S: Simd, W: SuperBlock>(
    simd: S,
    product: &Product<Block256>,
    block: Block,
    tokens: &[&Block256],
    sums: &mut [S::Ints],
    totals: &mut [S::Floats],
) {
    let header = W::header(simd, block);
    add_group::<S, W, 0>(simd, product, block, &header, tokens, sums);
    add_group::<S, W, 1>(simd, product, block, &header, tokens, sums);
    add_group::<S, W, 2>(simd, product, block, &header, tokens, sums);
    add_group::<S, W, 3>(simd, product, block, &header, tokens, sums);
    add_group::<S, W, 4>(simd, product, block, &header, tokens, sums);
    add_group::<S, W, 5>(simd, product, block, &header, tokens, sums);
    add_group::<S, W, 6>(simd, product, block, &header, tokens, sums);
    add_group::<S, W, 7>(simd, product, block, &header, tokens, sums);

    let (minus_dmin, mut minimums) = (simd.mul(header.dmin, simd.splat_float(-1.0)), [S::Ints::zeroed(); 8]);
    for (pair, minimums) in minimums[..128 / W::SPAN].iter_mut().enumerate() {
        *minimums = simd.byte_pair(header.minimums[pair / 2], pair % 2 * 2, pair % 2 * 2 + 1);
    }
    for ((token, &sum), total) in tokens.iter().zip(&*sums).zip(totals) {
        let span_sums = if W::SPAN == 16 { &token.sums_of_16[..] } else { &token.sums_of_32 };
        let mut offset = S::Ints::zeroed();
        for (&minimums, &pair) in minimums.iter().zip(span_sums.as_chunks().0) {
            offset = simd.dot_pair(offset, minimums, pair);
        }
        let sum = match W::QUANTS {
            Quants::Signed if !S::SIGNED_DOT => simd.sub(sum, simd.shift_left(offset, 7)),
            Quants::Offset(power) => simd.sub(sum, simd.shift_left(offset, power.ilog2() as usize)),
            _ => sum,
        };
        let mut product = simd.mul(header.d, simd.to_floats(sum));
        if matches!(W::QUANTS, Quants::UpTo(_)) {
            product = simd.mul_add(minus_dmin, simd.to_floats(offset), product);
        }
        *total = simd.mul_add(product, simd.splat_float(token.scale), *total);
    }
}

/// `N` bounds the number of tokens.
#[inline(always)]
fn multiply<S: Simd, W: SuperBlock, const N: usize>(simd: S, product: &Product<Block256>, out: &mut [TileSums]) {
    let len = if N == 1 { 1 } else { product.len.min(N) };
    let (mut tokens, mut sums) = ([&product.tokens[0][0]; N], [S::Ints::zeroed(); N]);
    for pass in 0..product.passes::<S>() {
        let mut totals = [S::Floats::zeroed(); N];
        for index in 0..product.blocks {
            for (token, blocks) in tokens[..len].iter_mut().zip(&product.tokens) {
                *token = &blocks[index];
            }
            add_block::<S, W>(
                simd,
                product,
                product.block::<S>(pass, index, 8 * W::DTYPE.block_bytes()),
                &tokens[..len],
                &mut sums,
                &mut totals,
            );
        }
        for (token, &total) in totals[..len].iter().enumerate() {
            product.store::<S>(pass, token, total, out);
        }
    }
}

pub(super) fn matmul<S: Simd, W: SuperBlock>(simd: S, tiles: &[u8], tokens: &[&[u32]], out: &mut [TileSums]) {
    let product = &Product::new(tiles, tokens, out);
    match product.len {
        1 => simd.run(
            #[inline(always)]
            || multiply::<S, W, 1>(simd, product, out),
        ),
        _ => simd.run(
            #[inline(always)]
            || multiply::<S, W, PANEL>(simd, product, out),
        ),
    }
}
