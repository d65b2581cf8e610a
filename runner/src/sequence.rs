//! The tokens so far, and the ways back among them.
//!
//! A KV cache can be cut anywhere. A recurrent state cannot, so it goes back to the latest snapshot, or to the start.

use std::collections::VecDeque;

use crate::Result;
use crate::network::Network;

/// Enough for a shared system prompt, and the two ends of the last prompt. Each takes tens of MiB of RAM.
const MOST_SNAPSHOTS: usize = 4;

struct Snapshot {
    len: usize,
    states: Vec<Vec<f32>>,
}

#[derive(Default)]
pub(crate) struct Sequence {
    pub(crate) tokens: Vec<u32>,
    /// Of prefixes of `tokens`, the least recently used first.
    snapshots: VecDeque<Snapshot>,
    /// The tokens that the recurrent states have seen; unknown while a batch runs, and if it fails.
    absorbed: Option<usize>,
}

impl Sequence {
    pub(crate) fn truncate(&mut self, len: usize, network: &Network) -> usize {
        let mut len = len.min(self.tokens.len());
        if network.is_recurrent() && self.absorbed != Some(len) {
            self.snapshots.retain(|snapshot| snapshot.len <= len);
            let latest = (0..self.snapshots.len()).max_by_key(|&at| self.snapshots[at].len);
            let latest = latest.and_then(|at| self.snapshots.remove(at));
            (len, self.absorbed) = (latest.as_ref().map_or(0, |snapshot| snapshot.len), None);
            self.snapshots.extend(latest);
        }
        self.tokens.truncate(len);
        len
    }

    pub(crate) fn snapshot(&mut self, network: &mut Network) -> Result<()> {
        let len = self.tokens.len();
        if network.is_recurrent()
            && self.absorbed == Some(len)
            && self.snapshots.iter().all(|snapshot| snapshot.len != len)
        {
            // The shortest stays, since it is the one that another conversation may share.
            let shortest = self.snapshots.iter().map(|snapshot| snapshot.len).min();
            if let Some(oldest) = self
                .snapshots
                .iter()
                .position(|snapshot| Some(snapshot.len) != shortest)
                .filter(|_| self.snapshots.len() == MOST_SNAPSHOTS)
            {
                self.snapshots.remove(oldest);
            }
            self.snapshots.push_back(Snapshot { len, states: network.save_states()? });
        }
        Ok(())
    }

    /// Brings the states to the end of the tokens, for a batch that is to follow.
    pub(crate) fn begin_batch(&mut self, network: &mut Network) -> Result<()> {
        let len = self.tokens.len();
        if self.absorbed.take() == Some(len) || len == 0 || !network.is_recurrent() {
            return Ok(());
        }
        let snapshot = self.snapshots.iter().find(|snapshot| snapshot.len == len).ok_or(crate::Error::StateLost)?;
        network.restore_states(&snapshot.states)
    }

    pub(crate) fn end_batch(&mut self, tokens: &[u32]) {
        self.tokens.extend(tokens);
        self.absorbed = Some(self.tokens.len());
    }
}
