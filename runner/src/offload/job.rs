//! One layer's routed experts in one step, and the operations that compute them.

use std::ops::Range;

use hotseat_backend_api::op::Experts;
use hotseat_backend_api::{ExpertShape, Op, PoolId, View};

use super::assign::InSlot;
use crate::Result;
use crate::device::Device;
use crate::model::Scratch;
use crate::plan::{HOST, Place};
use crate::tier::Feed;

/// Where all of a layer's experts are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Home {
    /// On the device where they live, expert i in slot i.
    Pool(PoolId),
    /// In their files. The host computes them, from the RAM cache or as they are read.
    Disk,
}

impl Home {
    /// What an operation names as its pool. One that is fed from disk never looks at that.
    pub(super) fn pool(self) -> PoolId {
        match self {
            Self::Pool(pool) => pool,
            Self::Disk => PoolId(usize::MAX),
        }
    }
}

pub(crate) struct Job {
    pub(crate) layer: usize,
    pub(crate) place: Place,
    /// The step's rows that pass through the experts.
    pub(crate) rows: Range<usize>,
    /// Those of them that are being decoded. The rest belong to prompts.
    pub(crate) decoded: Range<usize>,
    /// How many rows have signals to be read with their routing, in a run that computes any.
    pub(crate) tokens_with_signals: usize,
    /// Whether the step serves only to compile kernels, so that its result does not matter.
    pub(crate) is_warm_up: bool,
    /// Where the experts' input is, on the layer's device. The host keeps its copy in the same place.
    pub(crate) input: Scratch,
    pub(crate) shape: ExpertShape,
    pub(crate) home: Home,
    /// The number of experts in the layer.
    pub(crate) experts: usize,
    /// A factor on their sum.
    pub(crate) scale: f32,
}

impl Job {
    /// Whether the layer is on a GPU while its experts live in RAM, so that GPU and CPU share them.
    pub(crate) fn is_offloaded(&self) -> bool {
        self.place.device != HOST && self.place.experts == HOST
    }

    pub(super) fn is_on_disk(&self) -> bool {
        self.home == Home::Disk
    }

    pub(super) fn prompt_tokens(&self) -> usize {
        self.rows.len() - self.decoded.len()
    }

    pub(super) fn input(&self, device: &Device) -> View {
        device.scratch(self.input, &self.rows)
    }

    pub(super) fn routing(&self, device: &Device) -> View {
        device.routing(self.layer, &self.rows)
    }

    pub(super) fn operation(&self, device: &Device, pool: PoolId, output: View) -> Experts<'static> {
        Experts::new(pool, self.shape, self.input(device), self.routing(device), output, self.scale)
    }

    /// The operation that adds the experts of some of the rows to the residual stream.
    fn operation_on_residual(&self, device: &Device, pool: PoolId, rows: &Range<usize>) -> Experts<'static> {
        let input = device.scratch(self.input, rows);
        Experts::new(pool, self.shape, input, device.routing(self.layer, rows), device.residual(rows), self.scale)
    }

    /// The table by which a back end finds experts: the slot of each, or `None` if it is not to compute that one.
    pub(super) fn slot_table(&self, placed: impl IntoIterator<Item = InSlot>) -> Vec<Option<u32>> {
        let mut table = vec![None; self.experts];
        for InSlot { expert, slot } in placed {
            table[usize::from(expert)] = Some(slot as u32);
        }
        table
    }

    /// Adds all the experts to the residual stream, on a device that holds both the layer and its experts.
    pub(super) fn run_at_home(&self, device: &mut Device) -> Result<()> {
        for rows in device.row_groups(&self.rows, &self.decoded) {
            device.run(Op::Experts(self.operation_on_residual(device, self.home.pool(), &rows)))?;
        }
        Ok(())
    }

    /// The same on the host, for experts that are on disk.
    pub(super) fn run_fed(&self, host: &mut Device, feed: Feed) -> Result<()> {
        host.run_fed(&self.operation_on_residual(host, self.home.pool(), &self.rows), feed)
    }

    /// Starts a GPU on adding some experts to the residual stream. `chosen` has each token's experts.
    pub(super) fn run_from_slots(
        &self,
        gpu: &mut Device,
        pool: PoolId,
        experts: &[InSlot],
        chosen: &[u16],
    ) -> Result<()> {
        let table = self.slot_table(experts.iter().copied());
        let top_k = chosen.len() / self.rows.len();
        for rows in gpu.row_groups(&self.rows, &self.decoded) {
            let chosen = &chosen[(rows.start - self.rows.start) * top_k..][..rows.len() * top_k];
            if chosen.iter().any(|&expert| table[usize::from(expert)].is_some()) {
                gpu.run(Op::Experts(self.operation_on_residual(gpu, pool, &rows).in_slots(&table).knowing(chosen)))?;
            }
        }
        gpu.submit()
    }
}
