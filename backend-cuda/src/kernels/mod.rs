//! Kernels of our own, and what their launches share.

mod attention;
mod experts;
mod indexer;
mod product;
mod recurrent;
mod rowwise;
mod scratch;
mod source;
mod streams;

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use hotseat_backend_api::op::{Activation, Gating};
use hotseat_backend_api::{BufferId, View};

pub(crate) use self::attention::{Blocking, Chosen, heads_only};
pub(crate) use self::indexer::MOST_POOLS;
pub(crate) use self::product::{Output, Tiles};
use self::scratch::Scratch;
pub(crate) use self::source::Kernel;
use crate::driver::Driver;
use crate::queue::Queue;
use crate::strict::Bound;

/// Blocks that a grid may have in its second dimension.
pub(crate) const MOST_ROWS: usize = 65_535;
/// The router's logits must fit in shared memory.
pub(crate) const MOST_EXPERTS: usize = 2048;
const WARP: usize = 32;
/// In a block, unless its kernel says otherwise.
const THREADS: usize = 128;
/// 32 MiB, in which the usual models' micro-batches of 4,096 tokens take one turn.
const MOST_CONVERTED_FLOATS: usize = 8 << 20;

/// What does the arithmetic of a batched product or of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cores {
    Plain,
    Tensor,
}

#[derive(Clone, Copy)]
pub(crate) enum Argument<'a> {
    /// The address of an element of a contiguous tensor.
    Tensor(&'a Tensor, usize),
    Null,
    Size(usize),
    Float(f32),
    /// One that is encoded already, as the emulator gets them.
    #[cfg(test)]
    Word(u64),
}

impl Argument<'_> {
    /// Its value in the low bytes of a word, given a way to find where a tensor's storage starts.
    pub(crate) fn encode(self, storage: impl Fn(&Tensor) -> Result<u64>) -> Result<u64> {
        Ok(match self {
            Self::Tensor(tensor, at) if tensor.is_contiguous() => {
                storage(tensor)? + ((tensor.layout().start_offset() + at) * tensor.dtype().size_in_bytes()) as u64
            }
            Self::Size(size) if u32::try_from(size).is_ok() => size as u64,
            Self::Float(value) => value.to_bits().into(),
            Self::Null => 0,
            #[cfg(test)]
            Self::Word(word) => word,
            _ => bail!("a kernel takes contiguous tensors, and sizes of 32 bits"),
        })
    }
}

fn start(tensor: &Tensor) -> Argument<'_> {
    Argument::Tensor(tensor, 0)
}

fn start_or_null(tensor: Option<&Tensor>) -> Argument<'_> {
    tensor.map_or(Argument::Null, start)
}

/// A view's first element.
fn first(bound: Bound) -> Argument {
    Argument::Tensor(bound.buffer, bound.view.offset)
}

/// A view's first element, and its stride.
fn rows(bound: Bound) -> [Argument; 2] {
    [first(bound), Argument::Size(bound.view.stride)]
}

fn rows_or_null(bound: Option<Bound>) -> [Argument; 2] {
    bound.map_or([Argument::Null, Argument::Size(0)], rows)
}

/// `GATING_PARAMETERS` of `gating.cuh`.
fn gating(activation: Activation) -> [Argument<'static>; 5] {
    use Argument::{Float, Size};
    let Gating { slope, limit, shift, cubic, times_gate, .. } = activation.into();
    [Float(slope), Float(limit), Float(shift), Float(cubic), Size(times_gate.into())]
}

/// The start of a contiguous tensor as rows without gaps, for kernels alone.
pub(crate) fn as_rows(tensor: &Tensor, rows: usize, width: usize) -> Bound<'_> {
    Bound { buffer: tensor, view: View::new(BufferId(0), rows, width), is_recorded: false }
}

pub(crate) struct Launcher<D: Driver> {
    /// Its copies are never recorded, so only operations on experts, which are not either, may make any.
    pub(crate) driver: Arc<D>,
    pub(crate) queue: Queue<D>,
    /// The floats that an operation may take for all its tokens' inputs in another form, or for their scores. It takes
    /// more tokens in turns.
    pub(crate) most_converted_floats: usize,
    scratch: Scratch,
    /// Kept from one operation on experts to the next, so that planning allocates nothing.
    known_plan: std::cell::RefCell<hotseat_backend_api::passes::KnownPlan>,
}

impl<D: Driver> Launcher<D> {
    pub(crate) fn new(driver: Arc<D>) -> Self {
        let scratch = Scratch::new(&*driver);
        Self {
            queue: Queue::new(Arc::clone(&driver)),
            driver,
            most_converted_floats: MOST_CONVERTED_FLOATS,
            scratch,
            known_plan: Default::default(),
        }
    }

    pub(crate) fn scratch_allocations(&self) -> u64 {
        self.scratch.allocations()
    }

    fn launch(&self, kernel: Kernel, blocks: [usize; 3], arguments: &[&[Argument]]) -> Result<()> {
        self.queue.launch(kernel, blocks, arguments)
    }
}

fn each_element(output: Bound) -> [usize; 3] {
    [output.view.width.div_ceil(THREADS), output.view.rows, 1]
}
