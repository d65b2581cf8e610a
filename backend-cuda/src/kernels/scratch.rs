//! Memory in which one operation's kernels hand their results on to each other.

use std::cell::RefCell;

use candle_core::{DType, Device, Result, Tensor};

/// Areas start at multiples of this many floats, which is a line of the GPU's cache.
const ALIGNMENT: usize = 32;

/// One allocation, which grows to what the largest operation needs and is then kept. Operations run one after another,
/// so each may use all of it.
pub(super) struct Scratch {
    device: Device,
    memory: RefCell<Option<Tensor>>,
}

impl Scratch {
    pub(super) fn new(device: Device) -> Self {
        Self { device, memory: RefCell::default() }
    }

    /// Areas of so many floats each, which may hold anything. They overlap those of the call before.
    pub(super) fn areas<const N: usize>(&self, floats: [usize; N]) -> Result<[Tensor; N]> {
        let lengths = floats.map(|floats| floats.max(1).next_multiple_of(ALIGNMENT));
        let memory = self.at_least(lengths.iter().sum())?;
        let mut areas = std::array::from_fn(|_| memory.clone());
        let mut start = 0;
        for (area, length) in areas.iter_mut().zip(lengths) {
            *area = memory.narrow(0, start, length)?;
            start += length;
        }
        Ok(areas)
    }

    fn at_least(&self, floats: usize) -> Result<Tensor> {
        if self.device.is_cpu() {
            // In the tests, a kernel that reads what none has written then gives NaNs.
            return Tensor::from_vec(vec![f32::NAN; floats], floats, &self.device);
        }
        let mut memory = self.memory.borrow_mut();
        if let Some(memory) = memory.as_ref().filter(|memory| memory.elem_count() >= floats) {
            return Ok(memory.clone());
        }
        // The old memory goes first, so that the two are never held together.
        *memory = None;
        Ok(memory.insert(Tensor::zeros(floats, DType::F32, &self.device)?).clone())
    }
}
