//! Running a long prompt's micro-batches on several devices at once, each device a batch behind the one before it.

use std::collections::{BTreeSet, VecDeque};

use super::{Batch, Network};
use crate::Result;
use crate::executor::Executor;

impl Network {
    /// Queues batches whose logits nobody wants, and returns how many there were. `when_through` is called as each has
    /// been queued to the end, while its needed rows are still on the output's device.
    pub(crate) fn pipeline<'a>(
        &self,
        batches: impl Iterator<Item = Batch<'a>>,
        executor: &mut Executor,
        mut when_through: impl FnMut(&Batch, &mut Executor) -> Result<()>,
    ) -> Result<usize> {
        let mut batches = batches.fuse();
        let mut done = 0;
        let head_is_apart =
            self.has_prediction_head() && self.stages[self.stages.len() - 1].device != self.output.device;
        if self.has_device_with_two_stages() || head_is_apart {
            // A device has one set of buffers, so only one batch may be under way.
            for batch in batches {
                self.forward(&batch, executor)?;
                when_through(&batch, executor)?;
                done += 1;
            }
            return Ok(done);
        }

        // The batch that each stage is to run next. In each turn every batch moves on by one stage.
        let mut in_stage: VecDeque<Option<Batch>> = self.stages.iter().map(|_| None).collect();
        loop {
            if let Some(Some(through_last_stage)) = in_stage.pop_back() {
                when_through(&through_last_stage, executor)?;
                done += 1;
            }
            in_stage.push_front(batches.next());
            if in_stage.iter().all(Option::is_none) {
                return Ok(done);
            }
            // The last first, so that each stage has taken its input from the one before when that one starts anew.
            for (stage, batch) in self.stages.iter().zip(&in_stage).rev() {
                if let Some(batch) = batch {
                    self.run_stage(stage, batch, executor)?;
                    // Needed rows are read only in the next turn, and the device should not idle until then.
                    if !batch.needed_rows.is_empty() {
                        executor.devices[stage.device].submit()?;
                    }
                }
            }
        }
    }

    fn has_device_with_two_stages(&self) -> bool {
        let devices: BTreeSet<usize> = self.stages.iter().map(|stage| stage.device).collect();
        devices.len() < self.stages.len()
    }
}
