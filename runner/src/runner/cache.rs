//! Steering and watching a runner's expert cache: its policy, traces of it, and its state from one run to the next.

use std::io::Write;

use hotseat_cache_policies::trace::{Control, Header, RamSetup, Trace, Verdict};
use hotseat_cache_policies::{Allowance, Counts, ModelShape, PolicyChoice};

use super::Runner;
use crate::observers::History;
use crate::poison::{Poison, contain};
use crate::routing::{Routing, is_whole};
use crate::{Error, Result, Stats};

impl Runner {
    /// The cache policy in force.
    pub fn policy(&self) -> &PolicyChoice {
        &self.policy
    }

    /// The RAM cache's policy, if the host's experts stay on disk.
    pub fn ram_policy(&self) -> Option<&PolicyChoice> {
        self.executor.offload.ram.as_ref().map(|ram| ram.policy())
    }

    /// Swaps the cache policy between two steps. The cache keeps its contents, and on an error its old policy.
    ///
    /// A policy that needs a signal is refused unless the run computes it: see [`Options::signals`](crate::Options::signals).
    pub fn set_policy(&mut self, policy: &PolicyChoice) -> Result<()> {
        self.plan.signals().check(policy)?;
        self.executor.offload.vram.set_policy(policy)?;
        self.policy = policy.clone();
        self.observers.recorder.control(&Control::Policy(policy.to_string()))
    }

    /// Empties the expert cache and any RAM cache, and makes their policies forget what they have learnt. A forced
    /// routing starts again.
    pub fn reset_cache(&mut self) -> Result<()> {
        contain(|| {
            self.executor.offload.vram.cache.reset(&self.policy)?;
            if let Some(ram) = &mut self.executor.offload.ram {
                ram.reset()?;
            }
            self.observers.shadows.reset()
        })?;
        self.poison = Poison::default();
        if let Some(forced) = &mut self.forced {
            forced.rewind();
        }
        self.observers.recorder.control(&Control::Reset)
    }

    /// The limit on background uploads.
    pub fn allowance(&self) -> Allowance {
        self.executor.offload.vram.cache.allowance()
    }

    fn set_allowance(&mut self, allowance: Allowance) -> Result<()> {
        self.executor.offload.vram.cache.set_allowance(allowance);
        self.observers.recorder.control(&Control::Allowance(allowance))
    }

    /// The experts that the policy holds, as layer and expert.
    pub fn resident(&self) -> impl Iterator<Item = (usize, usize)> {
        self.executor.offload.vram.resident().map(|id| (id.layer, id.expert))
    }

    /// What the cache has counted under all its policies so far, in the way that a shadow counts: an expert that the
    /// policy holds is a hit even if its upload is late. The steps of a saved state are included.
    pub fn cache_counts(&self) -> Counts {
        self.executor.offload.vram.cache.counts()
    }

    /// What each of [`Options::shadows`](crate::Options::shadows) would have counted in decoding.
    pub fn shadows(&self) -> impl Iterator<Item = (&PolicyChoice, Counts)> {
        self.observers.shadows.counts()
    }

    /// Records every step from now on, a line at a time. Each sequence is a request, and becomes a new one at each
    /// [`truncate`](crate::Sequence::truncate).
    ///
    /// A replay starts with an empty cache, so it matches count for count if recording starts before the first token.
    pub fn record(&mut self, out: impl Write + Send + 'static) -> Result<()> {
        let mut header = self.header_without_cache();
        if self.plan.cache().slots() > 0 {
            header.shape = self.plan.cache().shape().clone();
            header.allowance = self.allowance();
            header.pacing = self.executor.offload.vram.cache.pacing();
            header.on_miss = self.plan.on_miss();
            header.policy = Some(self.policy.to_string());
            header.profile = self.policy.profile().map(Into::into);
        }
        if let Some(ram) = &self.executor.offload.ram {
            header.ram = Some(RamSetup::new(ram.cache().slots().geometry(), ram.policy()));
        }
        header.may_interleave = true;
        self.observers.recorder.start(out, &header)
    }

    /// It lets a replay cache every layer, since without a cache the placement says nothing of which it should.
    fn header_without_cache(&self) -> Header {
        let shape = self.plan.cache().shape();
        Header::new(self.plan.model(), ModelShape::new(shape.experts, shape.top_k, shape.expert_bytes.clone()))
    }

    /// From now on keeps what [`save_cache_state`](Self::save_cache_state) needs. Given a state that was saved
    /// before, it first shows that to the policy and fills the cache, and returns the number of steps in it. Those are
    /// not counted, but a recording has them, so that it replays as it ran.
    pub fn keep_cache_state(&mut self, saved: Option<&Trace>) -> Result<usize> {
        if let Some(saved) = saved {
            check_same_model(&saved.header().shape, self.plan.cache().shape())?;
        }
        self.observers.history = Some(History::default());
        let Some(saved) = saved else { return Ok(0) };

        // Nothing is uploaded until the end, so the policy may admit as much as it likes.
        let allowance = self.allowance();
        let steps = self.set_allowance(Allowance::Unlimited).and_then(|()| self.show_saved_steps(saved));

        // Even if that failed part of the way, the policy holds experts, and their slots must not stay empty.
        let restored = self.set_allowance(allowance);
        self.observers.shadows.clear_counts();
        self.fill_caches()?;
        let steps = steps?;
        restored?;
        Ok(steps)
    }

    /// Moves in all that the policies hold.
    fn fill_caches(&mut self) -> Result<()> {
        let offload = &mut self.executor.offload;
        // RAM first, so that an expert that both hold is read once.
        let ram_filled = offload.ram.as_mut().map_or(Ok(()), |ram| ram.fill(&self.interrupt));
        offload.vram.fill_slots()?;
        if let Some(ram) = &offload.ram {
            // These reads belong to no step.
            ram.disk().count(&mut Stats::default(), true);
        }
        ram_filled
    }

    /// Shows a trace's decode steps to the cache and the observers as one request without signals, and returns their number.
    fn show_saved_steps(&mut self, saved: &Trace) -> Result<usize> {
        let shape = self.executor.routing.shape();
        let offload = &mut self.executor.offload;
        let mut request = None;
        let mut shown = 0;
        for step in saved.decode_steps() {
            let rows: Vec<_> = step.map(|index| saved.row(index)).collect();
            if !rows.iter().all(|row| is_whole(row, shape)) {
                continue;
            }
            let mut routing = Routing::new(rows.len(), shape.clone());
            for (index, &row) in rows.iter().enumerate() {
                routing.set_from_trace(index, row);
            }
            let tokens = routing.of_rows(&(0..rows.len()));
            let ids: Vec<Option<u32>> = rows.iter().map(|row| row.token).collect();
            let verdicts: Vec<Verdict> = rows.iter().map(|row| row.verdict).collect();

            let requests = vec![self.observers.requests.number(&mut request); rows.len()];
            self.poison.guard(|| {
                offload.show_saved_step(&tokens, &requests, &ids, &verdicts);
                self.observers.show_decode_step(&tokens, &requests, &ids, &verdicts, &offload.vram.cache);
                Ok(())
            })?;
            let requests = vec![self.observers.recorder.number(&mut request); rows.len()];
            self.observers.recorder.decode_step(&requests, &ids, &verdicts, &tokens)?;
            shown += 1;
        }
        Ok(shown)
    }

    /// Writes the decode steps of the latest 8,192 tokens as a trace, and tells whether there were any.
    pub fn save_cache_state(&self, out: impl Write + Send + 'static) -> Result<bool> {
        let has_experts = self.plan.cache().shape().experts > 0;
        match &self.observers.history {
            Some(history) if has_experts && !history.is_empty() => {
                history.write(out, &self.header_without_cache()).map_err(Error::Trace)?;
                Ok(true)
            }
            _ => Ok(false),
        }
    }
}

fn check_same_model(saved: &ModelShape, loaded: &ModelShape) -> Result<()> {
    let describe =
        |shape: &ModelShape| format!("{} layers with top {} of {} experts", shape.layers(), shape.top_k, shape.experts);
    let saved = describe(saved);
    let loaded = describe(loaded);
    if saved == loaded {
        return Ok(());
    }
    Err(Error::Options(format!("the cache state is of {saved}, and the model has {loaded}; name another file")))
}
