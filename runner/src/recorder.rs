//! Writing what an engine does as a trace.

use std::io::Write;

use hotseat_cache_policies::ModelShape;
use hotseat_cache_policies::trace::{self, Control, Header, Writer};

use crate::network::Phase;
use crate::routing::Routing;
use crate::{Engine, Error, Result};

#[derive(Default)]
pub(crate) struct Recorder {
    writer: Option<Writer>,
    request: u32,
    request_has_steps: bool,
}

impl Recorder {
    pub(crate) fn is_on(&self) -> bool {
        self.writer.is_some()
    }

    pub(crate) fn end_request(&mut self) {
        self.request += u32::from(std::mem::take(&mut self.request_has_steps));
    }

    pub(crate) fn step(&mut self, phase: Phase, tokens: usize, ids: &[u32], routing: &Routing) -> Result<()> {
        let Some(writer) = &mut self.writer else { return Ok(()) };
        let phase = if phase == Phase::Decode { trace::Phase::Decode } else { trace::Phase::Prefill };
        self.request_has_steps = true;
        writer.step(self.request, phase, tokens, ids, routing).map_err(Error::Trace)
    }

    pub(crate) fn control(&mut self, control: &Control) -> Result<()> {
        self.writer.as_mut().map_or(Ok(()), |writer| writer.control(control).map_err(Error::Trace))
    }
}

impl Engine {
    /// Records every step from now on, a line at a time. A new request begins at each [`truncate`](Self::truncate).
    ///
    /// A replay starts with an empty cache, so it matches count for count if recording starts before the first token.
    pub fn record(&mut self, out: impl Write + Send + 'static) -> Result<()> {
        let (plan, mut header) = (self.plan(), self.unplaced_header());
        if plan.cache().slots() > 0 {
            (header.shape, header.allowance, header.on_miss) =
                (plan.cache().shape().clone(), self.allowance(), plan.on_miss());
            (header.policy, header.profile) =
                (Some(self.policy().to_string()), self.policy().profile().map(Into::into));
        }
        self.recorder =
            Recorder { writer: Some(Writer::new(out, &header).map_err(Error::Trace)?), ..Recorder::default() };
        Ok(())
    }

    /// Without a cache, placement says nothing of which layers a replay should take.
    pub(crate) fn unplaced_header(&self) -> Header {
        let shape = self.plan().cache().shape();
        Header::new(self.plan().model(), ModelShape::new(shape.experts, shape.top_k, shape.expert_bytes.clone()))
    }
}
