//! Each operation, set up on a device for some tokens. The shapes are Qwen3.5-35B-A3B's, wherever it has the operation.

pub mod fused;
pub mod mixers;
pub mod rowwise;
pub(crate) mod streams;
pub mod weights;

use anyhow::Result;
use hotseat_backend_api::Op;

use crate::Rig;

/// The width of the residual stream.
pub const HIDDEN: usize = 2048;
/// The experts that a token uses in a layer.
pub const TOP_K: usize = 8;
/// Of every norm.
const EPSILON: f32 = 1e-6;

/// A kernel that is ready to be timed.
pub struct Case {
    /// Operations that all do the same work, on data of their own. They are run in turn.
    pub ops: Vec<Op<'static>>,
    /// What each does, unless it is so little that the time is a launch's.
    pub work: Option<Work>,
}

/// What bounds an operation's speed.
#[derive(Clone, Copy)]
pub enum Work {
    /// The bytes that it has to read or write.
    Bytes(usize),
    /// Its arithmetic, in which a multiply-add counts as two, also in integers.
    Flops(usize),
}

impl Case {
    /// One operation on activations alone, which are as likely to be in the card's caches as they are in a model.
    fn light(op: Op<'static>) -> Self {
        Self { ops: vec![op], work: None }
    }

    /// An operation on weights or on a state. One token does little but read them, so there are enough copies to defeat
    /// the card's caches. A batch is bound by its arithmetic, and one copy serves.
    fn heavy(rig: &mut Rig, demand: Demand, mut make: impl FnMut(&mut Rig) -> Result<Op<'static>>) -> Result<Self> {
        if demand.tokens == 1 {
            Ok(Self { ops: rig.copies(demand.held_bytes, make)?, work: Some(Work::Bytes(demand.moved_bytes)) })
        } else {
            Ok(Self { ops: vec![make(rig)?], work: Some(Work::Flops(demand.flops)) })
        }
    }

    /// The work that is done in a second, or for a light case its runs. There is none if the back end declines it.
    pub fn rate(&self, rig: &mut Rig) -> Result<Option<f64>> {
        let amount = match self.work {
            Some(Work::Bytes(amount) | Work::Flops(amount)) => amount,
            None => 1,
        };
        rig.rate(&self.ops, amount)
    }
}

/// What an operation on weights or on a state asks of a device.
struct Demand {
    tokens: usize,
    /// The size of the weights or the state.
    held_bytes: usize,
    /// What one token reads and writes of them.
    moved_bytes: usize,
    /// The arithmetic for all the tokens.
    flops: usize,
}
