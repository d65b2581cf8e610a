//! Products with weights. A few tokens each read the weights for themselves, and more are multiplied in batches.
//! Against quantised weights, activations are rounded to 8 bits either way.

use candle_core::{Result, Tensor};
use hotseat_backend_api::DType;
use hotseat_backend_api::op::Activation;
use hotseat_backend_api::tiling::{TILE_ROWS, tile_bytes};

use super::Argument::{self, Float, Null, Size};
use super::experts::Hits;
use super::{Cores, Kernel, Launcher, WARP, as_rows, gating, rows, start};
use crate::driver::Driver;
use crate::strict::Bound;

/// With no more tokens for a matrix, reading it once for each costs less than a mostly empty batch.
const MOST_UNBATCHED: usize = 4;
pub(super) const MATVEC_THREADS: usize = 256;
/// The weights or activations that share a scale.
const GROUP: usize = 32;
/// The floats that a group of rounded activations takes.
const ROUNDED_GROUP_FLOATS: usize = 12;
/// The groups that a warp reads of a tile at once.
const WARP_GROUPS: usize = WARP / TILE_ROWS;
/// The warps that every multiprocessor has room for at once, from Turing on.
const RESIDENT_WARPS: usize = 32;

/// What one block of a batched product multiplies.
#[derive(Clone, Copy)]
pub(super) struct BlockShape {
    /// Of the weights.
    pub(super) rows: usize,
    /// Rows of the input.
    pub(super) batch: usize,
}

impl BlockShape {
    pub(super) fn on(cores: Cores) -> Self {
        match cores {
            Cores::Plain => Self { rows: 64, batch: 32 },
            Cores::Tensor => Self { rows: 128, batch: 64 },
        }
    }
}

/// A dense matrix in the tiled layout.
pub(crate) struct Tiles {
    pub(crate) dtype: DType,
    pub(crate) heads: usize,
    pub(crate) cores: Cores,
    pub(crate) bytes: Tensor,
}

/// Where a product goes: `rows = scale × product`, or `+=` that.
#[derive(Clone, Copy)]
pub(crate) struct Output<'a> {
    pub(crate) rows: Bound<'a>,
    pub(crate) scale: f32,
    pub(crate) accumulate: bool,
}

impl<'a> Output<'a> {
    pub(super) fn plain(rows: Bound<'a>) -> Self {
        Self { rows, scale: 1.0, accumulate: false }
    }

    pub(super) fn arguments(self) -> [Argument<'a>; 4] {
        let [first, stride] = rows(self.rows);
        [first, stride, Float(self.scale), Size(self.accumulate.into())]
    }
}

/// A product's input, as floats.
#[derive(Clone, Copy)]
pub(super) enum Input<'a> {
    Plain(Bound<'a>),
    /// Each row has gates and then as many ups, which are joined as they are read.
    Gated(Bound<'a>, Activation),
}

impl<'a> Input<'a> {
    fn tokens(self) -> usize {
        let (Self::Plain(rows) | Self::Gated(rows, _)) = self;
        rows.view.rows
    }

    fn width(self) -> usize {
        match self {
            Self::Plain(rows) => rows.view.width,
            Self::Gated(rows, _) => rows.view.width / 2,
        }
    }

    /// `INPUT_PARAMETERS` of `activations.cuh`.
    fn arguments(self) -> Vec<Argument<'a>> {
        let (bound, up_offset, activation) = match self {
            Self::Plain(bound) => (bound, 0, Activation::Silu),
            Self::Gated(bound, activation) => (bound, self.width(), activation),
        };
        [&rows(bound)[..], &[Size(up_offset)], &gating(activation)].concat()
    }
}

/// Which rows of an input are rounded.
#[derive(Clone, Copy)]
pub(super) enum RoundedRows<'a> {
    All,
    /// As many as a word on the device says.
    First(Argument<'a>),
    /// Those of a list of `ListedToken`s. The rounded rows have no gaps between them.
    Listed {
        tokens: Argument<'a>,
        count: usize,
    },
}

/// The factor of one of an expert's matrices. If a product also has the next matrix's rows, its factor is the next.
#[derive(Clone, Copy)]
pub(super) struct Factors<'a> {
    pub(super) first: Argument<'a>,
    /// The rows that take the first.
    pub(super) first_rows: usize,
}

/// Matrices of one type and size that lie in slots: one for each expert, or one for each head of a dense matrix.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub(super) dtype: DType,
    /// Of the first slot.
    pub(super) weights: Argument<'a>,
    pub(super) biases: Argument<'a>,
    /// On the products of a scaled expert.
    pub(super) factors: Option<Factors<'a>>,
    pub(super) slot_bytes: usize,
    pub(super) heads: usize,
    /// Of one head.
    pub(super) cols: usize,
    pub(super) output: Output<'a>,
}

impl<'a> Product<'a> {
    /// Of one head.
    fn rows(self) -> usize {
        self.output.rows.view.width / self.heads
    }

    /// `PRODUCT_PARAMETERS` of `product.cuh`.
    fn arguments(self) -> Vec<Argument<'a>> {
        let sizes = [self.slot_bytes, tile_bytes(self.dtype, self.cols), self.rows(), self.cols].map(Size);
        let factors = self.factors.map_or([Null, Size(0)], |factors| [factors.first, Size(factors.first_rows)]);
        [&[self.weights, self.biases][..], &factors, &sizes, &self.output.arguments()].concat()
    }
}

/// `ROUTING_PARAMETERS` of `routing.cuh`.
pub(super) type Routing<'a> = [Argument<'a>; 5];
const UNROUTED: Routing = [Null, Size(0), Size(1), Null, Size(0)];

/// The batches of a product. A dense one has nulls, and takes its tokens in order.
#[derive(Clone, Copy)]
pub(super) struct Batches<'a> {
    /// How many there may be.
    pub(super) most: usize,
    /// Where the device has counted them, or null if there are `most`.
    pub(super) pass_size: Argument<'a>,
    pub(super) list: Argument<'a>,
    /// Each place's row of the input, if that is not its row of the output.
    pub(super) token_at_place: Argument<'a>,
}

/// The floats that a row of activations takes once it is rounded.
pub(super) fn rounded_width(width: usize) -> usize {
    width / GROUP * ROUNDED_GROUP_FLOATS
}

impl<D: Driver> Launcher<D> {
    pub(crate) fn dense(&self, tiles: &Tiles, input: Bound, output: Output) -> Result<()> {
        let Tiles { dtype, heads, cores, .. } = *tiles;
        let (tokens, width) = (input.view.rows, input.view.width);
        let slot_bytes = if heads > 1 { tiles.bytes.elem_count() / heads } else { 0 };
        let weights = start(&tiles.bytes);
        let product =
            Product { dtype, weights, biases: Null, factors: None, slot_bytes, heads, cols: width / heads, output };
        if tokens <= MOST_UNBATCHED {
            return self.matvec(product, UNROUTED, None, Input::Plain(input));
        }

        let in_order = |tokens: usize| {
            let most = tokens.div_ceil(BlockShape::on(cores).batch);
            Batches { most, pass_size: Null, list: Null, token_at_place: Null }
        };
        if dtype.is_float() {
            return self.matmul(product, cores, in_order(tokens), input);
        }
        let tokens_at_once = (self.most_converted_floats / rounded_width(width)).clamp(1, tokens);
        let [area] = self.scratch.areas([tokens_at_once * rounded_width(width)])?;
        for first in (0..tokens).step_by(tokens_at_once) {
            let turn = first..tokens.min(first + tokens_at_once);
            let rounded = self.round(Input::Plain(input.slice_rows(turn.clone())), RoundedRows::All, &area)?;
            let output = Output { rows: output.rows.slice_rows(turn.clone()), ..output };
            self.matmul(Product { output, ..product }, cores, in_order(turn.len()), rounded)?;
        }
        Ok(())
    }

    /// A product of a few tokens with `[row, column]` floats.
    pub(crate) fn float_matvec(&self, weights: &Tensor, input: Bound, output: Output) -> Result<()> {
        let blocks = [output.rows.view.width, input.view.rows, 1];
        let matrix = [start(weights), Size(input.view.width)];
        self.launch(Kernel::FloatMatvec, blocks, &[&matrix, &rows(input), &output.arguments()])
    }

    /// Works out each row of the output on its own, or only those of `hits`. Consecutive rows may share one of the input.
    pub(super) fn matvec(&self, product: Product, routing: Routing, hits: Option<Hits>, input: Input) -> Result<()> {
        let all_uses = product.output.rows.view.rows;
        let uses = hits.map_or(all_uses, Hits::count);
        let tiles = product.rows().div_ceil(TILE_ROWS);
        // Several warps share a tile for as long as the GPU has warps to spare, and each has something to read.
        let wanted_warps = self.driver.multiprocessors() * RESIDENT_WARPS;
        let is_worthwhile = |warps: &usize| {
            warps * tiles * uses * product.heads <= wanted_warps && warps * WARP_GROUPS * GROUP <= product.cols
        };
        let tile_warps = [8, 4, 2].into_iter().find(is_worthwhile).unwrap_or(1);
        let blocks = [tiles.div_ceil(MATVEC_THREADS / WARP / tile_warps), uses, product.heads];
        let own = [Size(all_uses / input.tokens()), Size(tile_warps)];
        let arguments = [&product.arguments()[..], &routing, &Hits::arguments(hits), &input.arguments(), &own];
        self.launch(Kernel::Matvec(product.dtype), blocks, &arguments)
    }

    /// Multiplies in batches. For quantised weights, `input` is what [`round`](Self::round) gave.
    pub(super) fn matmul(&self, product: Product, cores: Cores, batches: Batches, input: Bound) -> Result<()> {
        let blocks = [product.rows().div_ceil(BlockShape::on(cores).rows), batches.most, product.heads];
        let sizes = [input.view.width / product.heads, input.view.rows].map(Size);
        let Batches { pass_size, list, token_at_place, .. } = batches;
        self.launch(
            Kernel::Matmul { dtype: product.dtype, cores },
            blocks,
            &[&product.arguments(), &rows(input), &sizes, &[pass_size, list, token_at_place]],
        )
    }

    /// Rounds activations to 8 bits, into `area`.
    pub(super) fn round<'a>(&self, input: Input, which: RoundedRows, area: &'a Tensor) -> Result<Bound<'a>> {
        let selection = match which {
            RoundedRows::All => [Null, Null],
            RoundedRows::First(count) => [count, Null],
            RoundedRows::Listed { tokens, .. } => [Null, tokens],
        };
        let rows = if let RoundedRows::Listed { count, .. } = which { count } else { input.tokens() };
        let own = [start(area), Size(input.width() / GROUP)];
        self.launch(Kernel::Quantise, [rows, 1, 1], &[&input.arguments(), &own, &selection])?;
        Ok(as_rows(area, rows, rounded_width(input.width())))
    }
}
