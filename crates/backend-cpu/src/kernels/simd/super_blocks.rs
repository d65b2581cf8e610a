//! Weights in super-blocks of 256: `weight = d × scale × quant − dmin × minimum`.
//!
//! A type says how to unpack itself. A group of 32 weights of each row is unpacked once, into eight registers, and
//! every token of the panel passes by it.

use bytemuck::Zeroable;

use super::{Block, Product, Simd};
use crate::activations::Block256;
use crate::kernels::{PANEL, TileSums};

/// Scales and minimums have one byte each in a row's lane, four to a vector.
pub(super) struct Header<S: Simd> {
    d: S::Floats,
    dmin: S::Floats,
    scales: [S::Ints; 4],
    minimums: [S::Ints; 4],
}

pub(super) trait SuperBlock {
    /// The size of one block of a tile.
    const BYTES: usize;
    /// Weights that share a scale and a minimum: 16 or 32.
    const SPAN: usize;
    const LARGEST_QUANT: u8;

    fn header<S: Simd>(simd: S, block: Block) -> Header<S>;

    /// The `at`th four quants of a group, as unsigned bytes.
    fn quants<S: Simd>(simd: S, block: Block, group: usize, at: usize) -> S::Ints;
}

pub(super) struct Q4K;
pub(super) struct Q5K;
pub(super) struct Q6K;

/// Eight 6-bit values: four in the low bits of one word, and four from its top bits and one nibble of another.
#[inline(always)]
fn six_bit_values<S: Simd>(simd: S, first_four: S::Ints, nibbles: S::Ints, nibble: usize) -> [S::Ints; 4] {
    let last_four = simd.or(simd.field(nibbles, 4 * nibble, 4, 0), simd.field(first_four, 6, 2, 4));
    [simd.field(first_four, 0, 6, 0), last_four, last_four, last_four]
}

impl SuperBlock for Q4K {
    const BYTES: usize = 8 * 144;
    const SPAN: usize = 32;
    const LARGEST_QUANT: u8 = 15;

    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        let ([d, dmin], nibbles) = (simd.half_pairs(simd.word(block, 0)), simd.word(block, 3));
        let scales = six_bit_values(simd, simd.word(block, 1), nibbles, 0);
        Header { d, dmin, scales, minimums: six_bit_values(simd, simd.word(block, 2), nibbles, 1) }
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize, at: usize) -> S::Ints {
        simd.field(simd.word(block, 4 + group / 2 * 8 + at), group % 2 * 4, 4, 0)
    }
}

impl SuperBlock for Q5K {
    const BYTES: usize = 8 * 176;
    const SPAN: usize = 32;
    const LARGEST_QUANT: u8 = 31;

    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        Q4K::header(simd, block)
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize, at: usize) -> S::Ints {
        let low = simd.field(simd.word(block, 12 + group / 2 * 8 + at), group % 2 * 4, 4, 0);
        simd.or(low, simd.field(simd.word(block, 4 + at), group, 1, 4))
    }
}

impl SuperBlock for Q6K {
    const BYTES: usize = 8 * 210;
    const SPAN: usize = 16;
    const LARGEST_QUANT: u8 = 63;

    /// The offset of 32 is a minimum equal to the scale, with `dmin = 32 d`.
    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        let d = simd.halves_at(block, 8 * 208);
        let scales = [simd.word(block, 48), simd.word(block, 49), simd.word(block, 50), simd.word(block, 51)];
        Header { d, dmin: simd.mul(d, simd.splat_float(32.0)), scales, minimums: scales }
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize, at: usize) -> S::Ints {
        let (half, quarter) = (group / 4, group % 4);
        let low = simd.field(simd.word(block, half * 16 + quarter % 2 * 8 + at), quarter / 2 * 4, 4, 0);
        simd.or(low, simd.field(simd.word(block, 32 + half * 8 + at), 2 * quarter, 2, 4))
    }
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
    product.prefetch(simd, block, GROUP * W::BYTES / 8..(GROUP + 1) * W::BYTES / 8);
    let mut quants = [S::Ints::zeroed(); 8];
    for (at, quants) in quants.iter_mut().enumerate() {
        *quants = W::quants(simd, block, GROUP, at);
    }
    let [first, last] = [GROUP * 32 / W::SPAN, (GROUP * 32 + 16) / W::SPAN];
    let scales = [simd.scale(header.scales[first / 4], first % 4), simd.scale(header.scales[last / 4], last % 4)];
    for (token, sum) in tokens.iter().zip(sums) {
        let mut total = if GROUP == 0 { S::Ints::zeroed() } else { *sum };
        for (span, &scale) in scales[..32 / W::SPAN].iter().enumerate() {
            let (quants, activations) = (&quants[4 * span..][..W::SPAN / 4], &token.quants[32 * GROUP + 16 * span..]);
            total = simd.dot_scaled(total, quants, W::LARGEST_QUANT, activations, scale);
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
        let product = simd.mul_add(minus_dmin, simd.to_floats(offset), simd.mul(header.d, simd.to_floats(sum)));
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
                product.block::<S>(pass, index, W::BYTES),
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
