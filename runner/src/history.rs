//! What a policy has learnt, kept as what it learnt it from: the routing of the latest decode steps.
//!
//! So it serves any policy and any size of cache, and is stored as a trace.

use std::io::Write;

use hotseat_cache_policies::trace::{self, Control, Trace, Writer};
use hotseat_cache_policies::{Allowance, ModelShape};

use crate::network::Phase;
use crate::routing::{Routing, is_whole};
use crate::{Engine, Error, Result};

/// Enough for the policies to settle, and a second or two to replay.
const STEPS: usize = 8192;

/// A ring of steps.
pub(crate) struct History {
    routing: Routing,
    ids: Vec<Option<u32>>,
    seen: usize,
}

impl History {
    pub(crate) fn push(&mut self, id: Option<u32>, routing: &Routing) {
        self.routing.copy_token(self.seen % STEPS, routing, 0);
        self.ids[self.seen % STEPS] = id;
        self.seen += 1;
    }
}

impl Engine {
    /// From now on keeps what [`save_cache_state`](Self::save_cache_state) needs. Given a state that was saved
    /// before, it first shows that to the policy and fills the cache, and returns the number of steps in it. Those are
    /// not counted, but a recording has them, so that it replays as it ran.
    pub fn keep_cache_state(&mut self, saved: Option<&Trace>) -> Result<usize> {
        let shape = self.plan().cache().shape().clone();
        let sizes = |shape: &ModelShape| {
            format!("{} layers with top {} of {} experts", shape.layers(), shape.top_k, shape.experts)
        };
        if let Some(theirs) = saved.map(|saved| sizes(&saved.header().shape)).filter(|theirs| *theirs != sizes(&shape))
        {
            return Err(Error::Options(format!(
                "the cache state is of {theirs}, and the model has {}; name another file",
                sizes(&shape)
            )));
        }
        let mut history = History { routing: Routing::new(STEPS, shape.clone()), ids: vec![None; STEPS], seen: 0 };
        let (allowance, mut step) = (self.allowance(), Routing::new(1, shape.clone()));
        if let Some(saved) = saved {
            self.set_allowance(Allowance::Unlimited)?;
            for row in saved.rows().filter(|row| row.phase == trace::Phase::Decode && is_whole(row, &shape)) {
                step.copy_row(0, row);
                let caches = self.shadows.under(Allowance::Unlimited).chain([&mut self.offload.cache]);
                self.poison.guard(|| {
                    caches.for_each(|cache| step.show_decode(cache, row.token));
                    Ok(())
                })?;
                self.recorder.step(Phase::Decode, 1, row.token.as_slice(), &step)?;
                history.push(row.token, &step);
            }
            self.set_allowance(allowance)?;
            self.shadows.clear_counts();
            self.offload.fill_slots()?;
        }
        Ok(self.history.insert(history).seen)
    }

    fn set_allowance(&mut self, allowance: Allowance) -> Result<()> {
        self.offload.cache.set_allowance(allowance);
        self.recorder.control(&Control::Allowance(allowance))
    }

    /// Writes the latest 8,192 decode steps as a trace, and tells whether there were any.
    pub fn save_cache_state(&self, out: impl Write + Send + 'static) -> Result<bool> {
        let shape = self.plan().cache().shape();
        let Some(history) = self.history.as_ref().filter(|history| history.seen > 0 && shape.experts > 0) else {
            return Ok(false);
        };
        let mut writer = Writer::new(out, &self.unplaced_header()).map_err(Error::Trace)?;
        let mut step = Routing::new(1, shape.clone());
        for at in (history.seen.saturating_sub(STEPS)..history.seen).map(|nth| nth % STEPS) {
            step.copy_token(0, &history.routing, at);
            writer.step(0, trace::Phase::Decode, 1, history.ids[at].as_slice(), &step).map_err(Error::Trace)?;
        }
        Ok(true)
    }
}
