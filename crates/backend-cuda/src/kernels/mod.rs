//! Kernels of our own, and what their launches share.

mod attention;
mod product;
mod recurrent;
mod rowwise;
mod source;

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use hotseat_backend_api::{BufferId, View};

pub(crate) use self::attention::{heads_only, tile as attention_tile};
pub(crate) use self::product::Tiles;
pub(crate) use self::source::Kernel;
use crate::driver::Driver;
use crate::strict::Bound;

/// Blocks that a grid may have in its second dimension.
pub(crate) const MOST_ROWS: usize = 65_535;
/// The router's logits must fit in shared memory.
pub(crate) const MOST_EXPERTS: usize = 2048;
const THREADS: usize = 128;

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
}

fn each_element(output: Bound) -> [usize; 3] {
    [output.view.width.div_ceil(THREADS), output.view.rows, 1]
}
