//! The graphs that recordings have become.
//!
//! Making a graph takes longer than launching its kernels one by one, so graphs are kept. A layer records the same
//! kernels on the same memory for every token. It thus finds its own graph again, and only the nodes that know the
//! token's position need an update.
//!
//! A short prompt's recordings may never come again. So a recording is only remembered the first time, and becomes a
//! graph the second.

use std::collections::VecDeque;

use candle_core::Result;

use crate::driver::{Driver, Node, Read};
use crate::recording::Recording;

/// Enough for every layer of the deepest models, with each length of draft. Beyond it the one that has been idle longest goes.
const MOST_GRAPHS: usize = 2048;

pub(crate) struct Graph<D: Driver> {
    /// `None` while the recording has been seen only once.
    pub(crate) handle: Option<D::Graph>,
    /// What its nodes are now.
    pub(crate) recording: Recording<D>,
}

/// Those that are not in use, from the one that has been idle longest. That is the one which a token asks for next.
pub(crate) struct Graphs<D: Driver> {
    idle: VecDeque<Graph<D>>,
    /// An empty recording, whose lists have grown already.
    spare: Recording<D>,
}

impl<D: Driver> Default for Graphs<D> {
    fn default() -> Self {
        Self { idle: VecDeque::new(), spare: Recording::default() }
    }
}

impl<D: Driver> Graphs<D> {
    pub(crate) fn empty_recording(&mut self) -> Recording<D> {
        std::mem::take(&mut self.spare)
    }

    /// Takes a recording that has served, to use its lists again.
    pub(crate) fn recycle(&mut self, mut recording: Recording<D>) {
        recording.clear();
        self.spare = recording;
    }

    /// A graph that does what a recording does, or `None` if the recording is new. Either way
    /// [`put_back`](Self::put_back) keeps it for the next time.
    pub(crate) fn take(&mut self, driver: &D, recording: &Recording<D>) -> Result<Option<D::Graph>> {
        let Some(graph) = self.find(recording).and_then(|index| self.idle.remove(index)) else { return Ok(None) };
        let Some(mut handle) = graph.handle else {
            self.recycle(graph.recording);
            return driver.new_graph(&Vec::from_iter(recording.nodes())).map(Some);
        };
        for (index, nodes) in graph.recording.nodes().zip(recording.nodes()).enumerate() {
            if let (Node::Launch(old), Node::Launch(new)) = nodes
                && old != new
            {
                driver.update_graph(&mut handle, index, new)?;
            }
        }
        self.recycle(graph.recording);
        Ok(Some(handle))
    }

    fn find(&self, recording: &Recording<D>) -> Option<usize> {
        let is_alike = |known: &Recording<D>| known.has_addresses_of(recording) && known.has_structure_of(recording);
        self.idle.iter().position(|graph| is_alike(&graph.recording))
    }

    pub(crate) fn put_back(&mut self, mut graph: Graph<D>) {
        graph.recording.release_tensors();
        if self.idle.len() == MOST_GRAPHS {
            self.idle.pop_front();
        }
        self.idle.push_back(graph);
    }

    /// Drops the graphs that have a read of which this is true. A read keeps its buffers and its landing alive.
    pub(crate) fn forget_reads(&mut self, is_stale: impl Fn(&Read<D>) -> bool) {
        self.idle.retain(|graph| !graph.recording.read().is_some_and(&is_stale));
    }
}
