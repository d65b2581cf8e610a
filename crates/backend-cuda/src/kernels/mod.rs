//! Kernels of our own: how each is assembled from its files, and the launches of the small ones.

mod attention;
mod product;

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use hotseat_backend_api::op::{KvCache, RmsNorm, Route};
use hotseat_backend_api::{BufferId, DType, View};

use crate::driver::Driver;
use crate::strict::Bound;

/// Blocks that a grid may have in its second dimension.
pub(crate) const MOST_ROWS: usize = 65_535;
/// The router's logits must fit in shared memory.
pub(crate) const MOST_EXPERTS: usize = 2048;
const THREADS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    Store,
    Gate,
    RmsNorm,
    Route,
    Quantise,
    /// For one token at a time, or batched.
    Product {
        dtype: DType,
        batched: bool,
    },
    GroupByExpert,
    Combine,
    /// Each with a context of 0.
    StoreKv(KvCache),
    Attend {
        shape: KvCache,
        rows: usize,
    },
    MergeSplits(KvCache),
}

macro_rules! sources {
    ($($name:literal),+) => { concat!(include_str!("cuda/common.cuh"), $(include_str!(concat!("cuda/", $name))),+) };
}

#[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code))]
impl Kernel {
    pub(crate) fn threads(self) -> u32 {
        if matches!(self, Self::StoreKv(_) | Self::Attend { .. } | Self::MergeSplits(_)) { 64 } else { THREADS as u32 }
    }

    /// One translation unit, whose entry point is called `kernel`.
    pub(crate) fn source(self) -> String {
        let heads = |shape: KvCache, rest: &str| {
            let KvCache { heads, kv_heads, head_dim, key_type, value_type, .. } = shape;
            let sizes = format!("constexpr unsigned HEADS = {heads}, KV_HEADS = {kv_heads}, DIM = {head_dim};");
            format!("{sizes}\n#define KEY_TYPE {key_type}\n#define VALUE_TYPE {value_type}\n{rest}")
        };
        let body = match self {
            Self::Store => sources!("store.cu").into(),
            Self::Gate => sources!("gate.cu").into(),
            Self::RmsNorm => sources!("rms_norm.cu").into(),
            Self::Route => format!("constexpr unsigned MOST_EXPERTS = {MOST_EXPERTS};\n{}", sources!("route.cu")),
            Self::Quantise => sources!("weights.cuh", "quantise.cu").into(),
            Self::Product { dtype, batched } => {
                format!(
                    "#define WEIGHT_TYPE {dtype}\n#define BATCHED {}\n{}",
                    u8::from(batched),
                    sources!("weights.cuh", "routing.cuh", "product.cu")
                )
            }
            Self::GroupByExpert => sources!("routing.cuh", "group_by_expert.cu").into(),
            Self::Combine => sources!("routing.cuh", "combine.cu").into(),
            Self::StoreKv(shape) => heads(shape, sources!("heads.cuh", "store_kv.cu")),
            Self::Attend { shape, rows } => {
                format!("constexpr unsigned ROWS = {rows};\n{}", heads(shape, sources!("heads.cuh", "attend.cu")))
            }
            Self::MergeSplits(shape) => heads(shape, sources!("heads.cuh", "merge_splits.cu")),
        };
        format!("constexpr unsigned THREADS = {};\n{body}", self.threads())
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Argument<'a> {
    /// The address of an element of a contiguous tensor.
    Tensor(&'a Tensor, usize),
    Null,
    Size(usize),
    Float(f32),
}

impl Argument<'_> {
    /// Its value in the low bytes of a word, given a way to find where a tensor's storage starts.
    #[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code))]
    pub(crate) fn encode(self, storage: impl Fn(&Tensor) -> Result<u64>) -> Result<u64> {
        Ok(match self {
            Self::Tensor(tensor, at) if tensor.is_contiguous() => {
                storage(tensor)? + ((tensor.layout().start_offset() + at) * tensor.dtype().size_in_bytes()) as u64
            }
            Self::Size(size) if u32::try_from(size).is_ok() => size as u64,
            Self::Float(value) => value.to_bits().into(),
            Self::Null => 0,
            _ => bail!("a kernel takes contiguous tensors, and sizes of 32 bits"),
        })
    }
}

use Argument::{Float, Size};

fn start(tensor: &Tensor) -> Argument<'_> {
    Argument::Tensor(tensor, 0)
}

fn start_or_null(tensor: Option<&Tensor>) -> Argument<'_> {
    tensor.map_or(Argument::Null, start)
}

/// A view's first element, and its stride.
fn rows(bound: Bound) -> [Argument; 2] {
    [Argument::Tensor(bound.buffer, bound.view.offset), Size(bound.view.stride)]
}

/// A contiguous matrix as a view, for kernels alone.
pub(crate) fn whole(matrix: &Tensor) -> Result<Bound<'_>> {
    matrix.dims2().map(|(rows, width)| Bound { buffer: matrix, view: View::new(BufferId(0), rows, width) })
}

pub(crate) struct Launcher<D> {
    pub(crate) driver: Arc<D>,
}

impl<D: Driver> Launcher<D> {
    pub(crate) fn new(driver: Arc<D>) -> Self {
        Self { driver }
    }

    fn launch(&self, kernel: Kernel, blocks: [usize; 3], arguments: &[&[Argument]]) -> Result<()> {
        self.driver.launch(kernel, blocks, &arguments.concat())
    }

    /// Memory for a kernel to fill, from the stream-ordered pool.
    #[expect(unsafe_code)]
    fn scratch(&self, rows: usize, width: usize) -> Result<Tensor> {
        if self.driver.device().is_cpu() {
            return Tensor::full(f32::NAN, (rows, width), self.driver.device())?.contiguous();
        }
        // SAFETY: device memory, of which no result depends on a part that no kernel has written. The tests show that,
        // by starting with NaNs.
        unsafe { Tensor::empty((rows, width), candle_core::DType::F32, self.driver.device()) }
    }

    /// `output = scale × input`, or `+=`.
    pub(crate) fn store(&self, input: Bound, scale: f32, accumulate: bool, output: Bound) -> Result<()> {
        let own = [Size(output.view.width), Float(scale), Size(accumulate.into())];
        self.launch(Kernel::Store, each_element(output), &[&rows(input), &rows(output), &own])
    }

    pub(crate) fn gate(&self, input: Bound, output: Bound) -> Result<()> {
        self.launch(Kernel::Gate, each_element(output), &[&rows(input), &rows(output), &[Size(output.view.width)]])
    }

    pub(crate) fn rms_norm(&self, op: &RmsNorm, [input, weight, output]: [Bound; 3]) -> Result<()> {
        let own = [rows(weight)[0], Size(op.span), Float(op.epsilon)];
        self.launch(
            Kernel::RmsNorm,
            [op.output.width / op.span, op.output.rows, 1],
            &[&rows(input), &rows(output), &own],
        )
    }

    pub(crate) fn route(&self, op: &Route, logits: Bound, routing: Bound) -> Result<()> {
        let own = [op.logits.width, op.routing.width / 2, op.normalise.into()].map(Size);
        self.launch(Kernel::Route, [op.routing.rows, 1, 1], &[&rows(logits), &rows(routing), &own])
    }
}

fn each_element(output: Bound) -> [usize; 3] {
    [output.view.width.div_ceil(THREADS), output.view.rows, 1]
}
