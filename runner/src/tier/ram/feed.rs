//! Handing one layer's experts to whoever computes or uploads them, as they arrive.
//!
//! A feed asks for only a few reads at a time, and for the next when one has been used. That is what bounds the memory
//! of experts that no cache keeps.

use std::sync::Arc;

use hotseat_backend_api::{Delivery, ExpertFeed};

use super::OnDisk;
use super::reading::Reading;
use crate::{Error, Result};

/// An expert that a layer needs, or a run of them. It stays in RAM for as long as this lives.
pub(crate) struct Wanted {
    reading: Arc<Reading>,
    /// Whether the feed has asked for it to be read.
    is_asked_for: bool,
}

impl Wanted {
    pub(super) fn new(reading: Arc<Reading>) -> Self {
        Self { reading, is_asked_for: false }
    }

    /// Its expert, or the first of its run.
    fn expert(&self) -> u16 {
        self.reading.experts().start as u16
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// Those in RAM at once, and then each as it lands.
    AsTheyArrive,
    /// By ascending expert, which is the file's order.
    Ascending {
        /// Whether it has the buffers for runs to itself. The CPU's feed and a GPU's share them.
        is_alone: bool,
    },
}

pub(crate) struct Feed {
    disk: OnDisk,
    layer: usize,
    order: Order,
    /// What has not been delivered, by ascending expert.
    wanted: Vec<Wanted>,
    /// What has ended the deliveries early.
    failure: Option<Error>,
}

impl Feed {
    /// The first reads begin at once.
    pub(crate) fn new(disk: &OnDisk, layer: usize, mut wanted: Vec<Wanted>, order: Order) -> Self {
        wanted.sort_by_key(Wanted::expert);
        let mut feed = Self { disk: disk.clone(), layer, order, wanted, failure: None };
        feed.ask_for_more();
        feed
    }

    fn ask_for_more(&mut self) {
        let open = self.wanted.iter().filter(|wanted| wanted.is_asked_for).count();
        let absent = self.wanted.iter_mut().filter(|wanted| !wanted.is_asked_for && !wanted.reading.has_ended());
        let mut asked = Vec::new();
        for wanted in absent.take(self.disk.window(self.order) - open) {
            wanted.is_asked_for = true;
            asked.push(&wanted.reading);
        }
        if !asked.is_empty() {
            self.disk.readers().need(asked);
        }
    }

    /// Returns nothing when all have been delivered. The delivery before must have been dropped.
    pub(crate) fn wait_for_more(&mut self) -> Result<Option<Delivery>> {
        if self.wanted.is_empty() {
            return Ok(None);
        }
        self.ask_for_more();
        self.disk.wait_in_step(|| !self.would_wait());
        let has_ended = |wanted: &Wanted| wanted.reading.has_ended();
        let arrived: Vec<Wanted> = match self.order {
            Order::AsTheyArrive => self.wanted.extract_if(.., |wanted| has_ended(wanted)).collect(),
            Order::Ascending { .. } => {
                // A delivery ends with the first that had to be read, so that its buffer is soon free for the next.
                let ready = self.wanted.iter().take_while(|wanted| has_ended(wanted)).count();
                let first_read = self.wanted[..ready].iter().position(|wanted| wanted.is_asked_for);
                self.wanted.drain(..first_read.map_or(ready, |at| at + 1)).collect()
            }
        };

        let mut ids = Vec::new();
        let mut matrices = Vec::new();
        for Wanted { reading, .. } in &arrived {
            ids.extend(reading.experts().map(|expert| expert as u16));
            matrices.extend_from_slice(reading.matrices()?);
        }
        let store = self.disk.files(self.layer).store(&ids, matrices)?;
        Ok(Some(Delivery::new(ids, store)))
    }

    /// The error of a read, if one has ended the deliveries. What was computed from the others is then no answer.
    pub(crate) fn finish(self) -> Result<()> {
        self.failure.map_or(Ok(()), Err)
    }
}

impl ExpertFeed for Feed {
    fn is_ascending(&self) -> bool {
        self.order != Order::AsTheyArrive
    }

    fn would_wait(&self) -> bool {
        let may_come_next = if self.is_ascending() { 1 } else { self.wanted.len() };
        !self.wanted.is_empty() && !self.wanted[..may_come_next].iter().any(|wanted| wanted.reading.has_ended())
    }

    fn next_delivery(&mut self) -> Option<Delivery> {
        self.wait_for_more().unwrap_or_else(|error| {
            self.failure = Some(error);
            self.wanted.clear();
            None
        })
    }
}
