//! Kernels that are written once, over the few operations that each instruction set provides in its own way.
//!
//! In the tiled layout a vector holds the same four bytes of eight rows. Four activations are broadcast against it, so
//! each 32-bit lane accumulates one row, and nothing is summed across lanes.
//!
//! Everything here must be inlined into [`Simd::run`] to be compiled with the instruction set's features. That is why
//! loops are plain `for`s: a closure or an iterator adaptor that stays a call would not be.

mod attention;
mod coded;
mod dots;
mod eight_rows;
mod float;
mod k_quants;
mod long_blocks;
mod product;
mod small_blocks;
mod super_blocks;
mod table;

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::DType;
use hotseat_backend_api::codebook::Codebook;
use hotseat_backend_api::op::{Gating, RopePairs};

use super::{
    BlockProduct, ChannelDecay, Dots, Form, Format, KV_BLOCK, Kernels, PANEL, Softmax, TileSums, Weights, lanes,
    portable::Portable,
};
pub(super) use eight_rows::EightRows;
use product::{LEAD, Product};
pub(super) use table::{IndexPair, Pairing, Table};

/// What a type's quants are.
enum Quants {
    /// As [`for_dot`] leaves them.
    Signed,
    /// Unsigned, and this power of two too large.
    Offset(u8),
    /// Unsigned up to this, and added to a minimum.
    UpTo(u8),
}

/// `std::array::from_fn` without a closure.
macro_rules! array {
    ($len:expr, $at:ident => $element:expr) => {{
        let mut array = [bytemuck::Zeroable::zeroed(); $len];
        for ($at, element) in array.iter_mut().enumerate() {
            *element = $element;
        }
        array
    }};
}
pub(super) use array;

/// An array with an element for each of some numbers, written out. Where a shift depends on the number, the compiler
/// may find a loop's body too long to unroll, and then works every shift out at run time.
macro_rules! unrolled {
    ([$($number:literal),*], $at:ident => $element:expr) => {
        [$({
            let $at: usize = $number;
            $element
        }),*]
    };
}
use unrolled;

/// Compiles a call, inlined, with an instruction set's features.
macro_rules! run {
    ($simd:expr, $kernel:expr) => {
        $simd.run(
            #[inline(always)]
            || $kernel,
        )
    };
}
use run;

/// Where some consecutive bits are: in each lane of `word`, from bit `from` on.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct BitRun<Ints> {
    word: Ints,
    from: usize,
}

/// The same stretch of the tiles that a vector spans. An instruction set that spans one ignores the second.
pub(super) type Block<'a> = [&'a [u8]; 2];

/// An instruction set. A value of the type is proof that the processor has it.
pub(super) trait Simd: Copy + Sync {
    /// Tiles side by side in a vector: 1 or 2.
    const TILES: usize;
    /// Vector registers.
    const REGISTERS: usize;
    /// Whether [`dot_signed`](Self::dot_signed) exists. Otherwise signed quants are offset to be unsigned.
    const SIGNED_DOT: bool;

    /// A 32-bit lane for each row.
    type Ints: Pod;
    type Floats: Pod;

    /// Runs `kernel`, inlined into a function that is compiled with the features.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// For attention heads that do not fill whole vectors.
    fn narrower(self) -> &'static dyn Kernels {
        &Portable
    }

    /// Each row's four bytes, from the 32 at `offset`.
    fn word_at(self, block: Block, offset: usize) -> Self::Ints;
    /// Each row's half, from the 16 bytes at `offset`.
    fn halves_at(self, block: Block, offset: usize) -> Self::Floats;
    /// Each row's byte, from the 8 at `offset`.
    fn bytes_at(self, block: Block, offset: usize) -> Self::Ints;
    /// A vector's worth of consecutive halves.
    fn load_halves(self, bytes: &[u8]) -> Self::Floats;
    /// The low and the high half of each lane.
    fn half_pairs(self, word: Self::Ints) -> [Self::Floats; 2];
    /// Writes the four words at `offset` of each of eight rows as a tile has them, which takes 128 bytes.
    fn transpose(self, rows: EightRows, offset: usize, out: &mut [u8]);
    /// Writes the half at `offset` of each of eight rows, in one store, so that one load can have them back at once.
    fn transpose_halves(self, rows: EightRows, offset: usize, out: &mut [u8]);
    /// Asks for a cache line. The address need not be valid.
    fn prefetch(self, address: *const u8);

    /// The same value, which the compiler must have computed by here. Left free, it may put off the additions of several
    /// tokens' sums, and run out of registers.
    #[inline(always)]
    fn settled(self, sum: Self::Ints) -> Self::Ints {
        sum
    }

    fn splat(self, word: u32) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sub(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// With the sign.
    fn shift_right(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// Every byte, which is below 16, looked up in a table.
    fn levels(self, table: [u8; 16], indices: Self::Ints) -> Self::Ints;
    /// The same for the low nibble of every byte, whose top bit must be clear.
    #[inline(always)]
    fn levels_of_low_nibbles(self, table: [u8; 16], bytes: Self::Ints) -> Self::Ints {
        self.levels(table, self.field(bytes, 0, 4, 0))
    }
    /// Both halves of each lane times a factor, wrapping.
    fn mul_halves(self, pairs: Self::Ints, factor: u16) -> Self::Ints;
    /// Two of each lane's four bytes, each alone in a half.
    fn unsigned_byte_pair(self, word: Self::Ints, low: usize, high: usize) -> Self::Ints;
    /// Both halves of each lane, looked up in a table.
    fn entries<const N: usize>(self, table: &Table<N>, pairs: &IndexPair<Self::Ints>) -> Self::Ints;
    /// The entries of each row's four bytes, from the 32 at `offset`, two to a word.
    #[inline(always)]
    fn entries_of_bytes(self, table: &Table<256>, block: Block, offset: usize, pairing: Pairing) -> [Self::Ints; 2] {
        let bytes = self.word_at(block, offset);
        array!(2, word => {
            let [low, high] = pairing.pairs()[word];
            self.entries(table, &IndexPair::new(self, self.unsigned_byte_pair(bytes, low, high)))
        })
    }
    /// The four bits from bit `from` on, one to a byte, at its bit `to`.
    fn spread(self, word: Self::Ints, from: usize, to: usize) -> Self::Ints;
    /// Two of each lane's four bytes, sign-extended into its halves.
    fn byte_pair(self, word: Self::Ints, low: usize, high: usize) -> Self::Ints;
    /// One of each lane's four bytes, signed, as [`dot_scaled`](Self::dot_scaled) wants it.
    fn scale(self, word: Self::Ints, byte: usize) -> Self::Ints;
    /// The same for a byte that is not negative.
    #[inline(always)]
    fn unsigned_scale(self, word: Self::Ints, byte: usize) -> Self::Ints {
        self.bits(word, 8 * byte, 8, 0)
    }

    /// `sum + Σ quants × activations`, for unsigned quants up to `largest`.
    fn dot(self, sum: Self::Ints, quants: &[Self::Ints], largest: u8, activations: &[i8]) -> Self::Ints;
    /// `sum + scale × Σ quants × activations`, likewise.
    fn dot_scaled(
        self,
        sum: Self::Ints,
        quants: &[Self::Ints],
        largest: u8,
        activations: &[i8],
        scale: Self::Ints,
    ) -> Self::Ints;
    /// The same for signed quants.
    fn dot_signed(self, sum: Self::Ints, quants: &[Self::Ints], activations: &[i8], scale: Self::Ints) -> Self::Ints;
    /// `sum +` each lane's two 16-bit halves times the two factors.
    fn dot_pair(self, sum: Self::Ints, pairs: Self::Ints, factors: [i16; 2]) -> Self::Ints;

    fn to_floats(self, ints: Self::Ints) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a × b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The sum of each vector's lanes, taken in the same order for all four.
    fn totals(self, vectors: [Self::Floats; 4]) -> [f32; 4];

    #[inline(always)]
    fn splat_float(self, value: f32) -> Self::Floats {
        bytemuck::cast(self.splat(value.to_bits()))
    }

    /// The `index`th word of all rows.
    #[inline(always)]
    fn word(self, block: Block, index: usize) -> Self::Ints {
        self.word_at(block, 32 * index)
    }

    /// The `index`th word of all rows, in a block that starts with a lone half.
    #[inline(always)]
    fn word_after_half(self, block: Block, index: usize) -> Self::Ints {
        self.word_at(block, offset_after_half(index))
    }

    #[inline(always)]
    fn moved(self, word: Self::Ints, from: usize, to: usize) -> Self::Ints {
        if from >= to { self.shift_right(word, from - to) } else { self.shift_left(word, to - from) }
    }

    /// The `count` bits from bit `from` on, moved to bit `to`.
    #[inline(always)]
    fn bits(self, word: Self::Ints, from: usize, count: usize, to: usize) -> Self::Ints {
        self.and(self.moved(word, from, to), self.splat(((1 << count) - 1) << to))
    }

    /// The same in every byte.
    #[inline(always)]
    fn field(self, word: Self::Ints, from: usize, count: usize, to: usize) -> Self::Ints {
        self.and(self.moved(word, from, to), self.splat(0x0101_0101 * (((1 << count) - 1) << to)))
    }

    /// The four nibbles of a word's low (0) or high (1) half, one to a byte.
    #[inline(always)]
    fn nibbles_as_bytes(self, word: Self::Ints, half: usize) -> Self::Ints {
        let bytes = self.unsigned_byte_pair(word, 2 * half, 2 * half + 1);
        self.field(self.or(bytes, self.shift_left(bytes, 4)), 0, 4, 0)
    }

    /// Four runs of `count` bits, one to a byte.
    #[inline(always)]
    fn pack(self, runs: [BitRun<Self::Ints>; 4], count: usize) -> Self::Ints {
        let bytes = unrolled!([0, 1, 2, 3], at => self.bits(runs[at].word, runs[at].from, count, 8 * at));
        self.or(self.or(bytes[0], bytes[1]), self.or(bytes[2], bytes[3]))
    }
}

/// Where the `index`th word of all rows starts, in a block that starts with a lone half.
#[inline(always)]
const fn offset_after_half(index: usize) -> usize {
    16 + 32 * index
}

/// Signed quants, offset by 128 where the instruction set needs them unsigned.
const fn for_dot<S: Simd>(mut levels: [i8; 16]) -> [u8; 16] {
    let mut at = 0;
    while at < 16 && !S::SIGNED_DOT {
        (levels[at], at) = (levels[at] ^ i8::MIN, at + 1);
    }
    bytemuck::must_cast(levels)
}

/// The `index`th four activations, as one word.
#[inline(always)]
pub(super) fn four(activations: &[i8], index: usize) -> u32 {
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&activations[4 * index..][..4]))
}

impl<S: Simd> Kernels for S {
    fn encode(&self, format: Format, input: &[f32], out: &mut [u32]) {
        run!(self, lanes::encode(format, input, out));
    }

    fn matmul(&self, weights: Weights, tokens: &[&[u32]], out: &mut [TileSums]) {
        let wide = weights.form == Form::Wide;
        let kernel = match weights.dtype {
            DType::IQ3_S if wide => super_blocks::matmul::<S, coded::Wide<coded::Iq3S>>,
            DType::IQ3_XXS if wide => super_blocks::matmul::<S, coded::Wide<coded::Iq3Xxs>>,
            // These two differ only in their codebooks, which their wide blocks no longer need.
            DType::IQ2_S | DType::IQ2_XS if wide => super_blocks::matmul::<S, coded::Wide<coded::Iq2S>>,
            DType::IQ2_XXS if wide => super_blocks::matmul::<S, coded::Wide<coded::Iq2Xxs>>,
            DType::IQ1_M if wide => super_blocks::matmul::<S, coded::Wide<coded::Iq1M>>,
            DType::IQ1_S if wide => super_blocks::matmul::<S, coded::Wide<coded::Iq1S>>,
            DType::F32 => float::matmul::<S, float::F32>,
            DType::F16 => float::matmul::<S, float::F16>,
            DType::BF16 => float::matmul::<S, float::Bf16>,
            DType::Q8_0 => small_blocks::matmul::<S, small_blocks::Q8_0>,
            DType::Q4_0 => small_blocks::matmul::<S, small_blocks::Q4_0>,
            DType::Q4_1 => small_blocks::matmul::<S, small_blocks::Q4_1>,
            DType::Q5_0 => small_blocks::matmul::<S, small_blocks::Q5_0>,
            DType::Q5_1 => small_blocks::matmul::<S, small_blocks::Q5_1>,
            DType::IQ4_NL => small_blocks::matmul::<S, small_blocks::Iq4Nl>,
            DType::MXFP4 => small_blocks::matmul::<S, small_blocks::Mxfp4>,
            DType::Q2_0 => long_blocks::matmul::<S, long_blocks::Q2_0>,
            DType::NVFP4 => long_blocks::matmul::<S, long_blocks::Nvfp4>,
            DType::Q2_K => super_blocks::matmul::<S, k_quants::Q2K>,
            DType::Q3_K => super_blocks::matmul::<S, k_quants::Q3K>,
            DType::Q4_K => super_blocks::matmul::<S, k_quants::Q4K>,
            DType::Q5_K => super_blocks::matmul::<S, k_quants::Q5K>,
            DType::Q6_K => super_blocks::matmul::<S, k_quants::Q6K>,
            DType::IQ4_XS => super_blocks::matmul::<S, k_quants::Iq4Xs>,
            DType::IQ3_S => super_blocks::matmul::<S, coded::Iq3S>,
            DType::IQ3_XXS => super_blocks::matmul::<S, coded::Iq3Xxs>,
            DType::IQ2_S => super_blocks::matmul::<S, coded::Iq2S>,
            DType::IQ2_XS => super_blocks::matmul::<S, coded::Iq2Xs>,
            DType::IQ2_XXS => super_blocks::matmul::<S, coded::Iq2Xxs>,
            DType::IQ1_M => super_blocks::matmul::<S, coded::Iq1M>,
            DType::IQ1_S => super_blocks::matmul::<S, coded::Iq1S>,
            _ => return Portable.matmul(weights, tokens, out),
        };
        // Half a panel's activations nearly fit in the L1 cache. A whole one pays only where unpacking costs the most.
        let looks_up = !wide && Codebook::of(weights.dtype).is_some();
        let takes_whole = looks_up || weights.form == Form::Rows || tokens.len() <= PANEL / 2;
        let at_once = if takes_whole { tokens.len() } else { tokens.len().div_ceil(2) };
        let tiles = out.len() / tokens.len();
        for (tokens, out) in tokens.chunks(at_once).zip(out.chunks_mut(at_once * tiles)) {
            kernel(*self, weights, tokens, out);
        }
    }

    fn stream(&self, bytes: &[u8]) -> u8 {
        const STREAMS: usize = 4;
        self.run(
            #[inline(always)]
            || {
                let (len, mut sum) = (bytes.len() / STREAMS / 64 * 64, self.splat(0));
                for line in (0..len).step_by(64) {
                    for stream in 0..STREAMS {
                        let line = &bytes[stream * len + line..][..64];
                        self.prefetch(line.as_ptr().wrapping_add(LEAD));
                        sum = self.xor(sum, bytemuck::pod_read_unaligned(&line[..size_of::<S::Ints>()]));
                    }
                }
                lanes::stream(bytemuck::bytes_of(&sum))
            },
        )
    }

    fn gate(&self, gating: Gating, gate: &mut [f32], up: &[f32]) {
        run!(self, lanes::gate::<true>(gating, gate, up));
    }

    fn add_gated(&self, sum: &mut [f32], scale: f32, gates: &[f32], term: &[f32]) {
        run!(self, lanes::add_gated::<true>(sum, scale, gates, term));
    }

    fn soft_cap(&self, values: &mut [f32], cap: f32) {
        run!(self, lanes::soft_cap::<true>(values, cap));
    }

    fn convolve<'a>(&self, input_of: &dyn Fn(usize) -> &'a [f32], weight: &[f32], out: &mut [f32]) {
        run!(self, lanes::convolve::<true>(input_of, weight, out));
    }

    fn scale_row(&self, row: &mut [f32], factor: f32) {
        run!(self, lanes::scale(row, factor));
    }

    fn add_scaled(&self, sum: &mut [f32], scale: f32, term: &[f32]) {
        run!(self, lanes::add_scaled(sum, scale, term));
    }

    fn fade_and_add_outer(&self, matrix: &mut [f32], kept: f32, column: &[f32], row: &[f32]) {
        run!(self, lanes::fade_and_add_outer::<true>(matrix, kept, column, row));
    }

    fn fade_rows_and_add_outer(&self, matrix: &mut [f32], kept: &[f32], column: &[f32], row: &[f32]) {
        run!(self, lanes::fade_rows_and_add_outer::<true>(matrix, kept, column, row));
    }

    fn channels_kept(&self, decay: &ChannelDecay, kept: &mut [f32]) {
        run!(self, lanes::channels_kept::<true>(decay, kept));
    }

    fn rotate(&self, head: &[f32], rotation: &[f32], pairs: RopePairs, scale: f32, out: &mut [f32]) {
        run!(self, lanes::rotate(head, rotation, pairs, scale, out));
    }

    fn widen(&self, quants: &[i8], scales: &[f32], by_column: bool, out: &mut [f32]) {
        run!(self, lanes::widen(quants, scales, by_column, out));
    }

    fn widen_nibbles(&self, quants: &[u8], scales: &[f32], by_column: bool, out: &mut [f32]) {
        run!(self, lanes::widen_nibbles(quants, scales, by_column, out));
    }

    fn block_product(&self, product: &BlockProduct, sums: &mut [f32]) {
        match product.dtype {
            _ if !product.width.is_multiple_of(8 * S::TILES) => self.narrower().block_product(product, sums),
            DType::F16 => attention::block_product::<S, 2>(*self, product, sums),
            _ => attention::block_product::<S, 4>(*self, product, sums),
        }
    }

    fn dots(&self, dots: &Dots, scores: &mut [[f32; KV_BLOCK]]) {
        match dots.dtype {
            _ if !dots.width.is_multiple_of(8 * S::TILES) => self.narrower().dots(dots, scores),
            DType::F16 => dots::dots::<S, 2>(*self, dots, scores),
            _ => dots::dots::<S, 4>(*self, dots, scores),
        }
    }

    fn rank(&self, matches: &[[f32; KV_BLOCK]], weights: Option<&[f32]>, ranks: &mut [i32; KV_BLOCK]) {
        run!(self, lanes::rank::<true>(matches, weights, ranks));
    }

    fn softmax_step(&self, scores: &mut [[f32; KV_BLOCK]], running: &mut [Softmax], sums: &mut [f32]) {
        run!(self, lanes::softmax_step::<true>(scores, running, sums));
    }
}
