//! What a device needs to try a draft on recurrent states without changing them.

use hotseat_backend_api::Error::Unsupported;
use hotseat_backend_api::op::Gather;
use hotseat_backend_api::{Backend, BufferId, Op, View};

use super::Device;
use crate::Result;
use crate::buffers::TrialSizes;

pub(super) struct TrialBuffers {
    /// Room for copies of any one layer's states. The layers use it in turn, and so do a step's trials.
    states: Vec<BufferId>,
    /// The numbers 0, 1, 2 and so on, by which gathering rows is a plain copy.
    row_numbers: View,
}

impl TrialBuffers {
    pub(super) fn new(backend: &mut dyn Backend, sizes: &TrialSizes) -> Result<Self> {
        let states = sizes.states.iter().map(|&floats| backend.create_buffer(floats)).collect::<Result<_, _>>()?;
        let row_numbers = View::new(backend.create_buffer(sizes.rows)?, 1, sizes.rows);
        let numbers: Vec<f32> = (0..sizes.rows).map(|row| row as f32).collect();
        backend.write(row_numbers, &numbers)?;
        Ok(Self { states, row_numbers })
    }
}

/// Whether a back end has the operation that trials copy with. It is tried on one float, since a back end that is older
/// than the operation may claim to support everything.
pub(crate) fn can_copy(backend: &mut dyn Backend) -> Result<bool> {
    let zero = View::new(backend.create_buffer(1)?, 1, 1);
    let output = View::new(backend.create_buffer(1)?, 1, 1);
    backend.write(zero, &[0.0])?;
    let gather = Op::Gather(Gather::new(zero, zero, output));
    if !backend.supports(&gather) {
        return Ok(false);
    }
    match backend.enqueue(&gather) {
        Err(Unsupported { .. }) => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

impl Device {
    fn trial_buffers(&self) -> &TrialBuffers {
        self.trial.as_ref().expect("a plan with drafts on recurrent states has buffers for them")
    }

    /// Where a trial has its copy of a layer's nth state.
    pub(crate) fn copy_of_state(&self, nth: usize, state: View) -> View {
        View::new(self.trial_buffers().states[nth], 1, state.width)
    }

    /// Queues a copy of a state, or of a trial's rows.
    pub(crate) fn copy(&mut self, from: View, to: View) -> Result<()> {
        let row_numbers = self.trial_buffers().row_numbers.slice_columns(0..from.rows);
        self.run(Op::Gather(Gather::new(from, row_numbers, to)))
    }
}
