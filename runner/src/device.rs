//! An open device, with its buffers.

use std::ops::Range;

use hotseat_backend_api::{Backend, DeviceKind, Matrix, MatrixId, Op, View};

use crate::buffers::{BufferSizes, Stages};
use crate::offload::Link;
use crate::timeline::Track;
use crate::{Result, Timeline};

pub(crate) struct Device {
    pub(crate) backend: Box<dyn Backend>,
    stages: Stages<View>,
    /// Every layer has rows of its own, so that a whole step's routing can be read back at its end.
    routing: View,
    pub(crate) logits: View,
    /// A simulated link whose uploads hold this device's queue up.
    pub(crate) link: Option<Link>,
    timeline: Timeline,
}

impl Device {
    pub(crate) fn new(mut backend: Box<dyn Backend>, sizes: &BufferSizes, timeline: Timeline) -> Result<Self> {
        let mut failure = None;
        let mut buffer = |rows: usize, width: usize| {
            let id = backend.create_buffer((rows * width).max(1)).map_err(|error| _ = failure.get_or_insert(error));
            View::new(id.unwrap_or(hotseat_backend_api::BufferId(0)), rows, width)
        };
        let stages = sizes.widths.map(|width| buffer(sizes.micro_batch, width));
        let routing = buffer(sizes.layers * sizes.micro_batch, 2 * sizes.top_k);
        let logits = buffer(sizes.logit_rows, sizes.vocabulary);
        failure.map_or(Ok(Self { backend, stages, routing, logits, link: None, timeline }), |error| Err(error.into()))
    }

    /// The rows of some of a step's tokens.
    pub(crate) fn stages(&self, tokens: &Range<usize>) -> Stages<View> {
        self.stages.map(|view| view.slice_rows(tokens.clone()))
    }

    pub(crate) fn routing(&self, layer: usize, tokens: &Range<usize>) -> View {
        let first = layer * self.stages.residual.rows;
        self.routing.slice_rows(first + tokens.start..first + tokens.end)
    }

    pub(crate) fn run(&mut self, op: Op) -> Result<()> {
        if !self.is_host() {
            return Ok(self.backend.enqueue(&op)?);
        }
        let name = match op {
            Op::Experts(_) => "experts",
            Op::Attention(_) => "attention",
            Op::Matmul(_) => "matmul",
            _ => "other",
        };
        Ok(self.timeline.time(Track::Cpu, name, || self.backend.enqueue(&op))?)
    }

    fn is_host(&self) -> bool {
        self.backend.device().kind == DeviceKind::Cpu
    }

    pub(crate) fn write(&mut self, view: View, data: &[f32]) -> Result<()> {
        Ok(self.backend.write(view, data)?)
    }

    pub(crate) fn read(&mut self, views: &[View], out: &mut Vec<f32>) -> Result<()> {
        if self.is_host() {
            return Ok(self.backend.read(views, out)?);
        }
        if let Some(link) = &self.link {
            self.timeline.time(Track::Waits, "for the link", || link.wait_until_idle());
        }
        self.timeline.time(Track::Waits, "for the GPU", || self.backend.read(views, out))?;
        self.backend.take_spans().into_iter().for_each(|span| self.timeline.add(Track::Gpu, "kernels", span));
        Ok(())
    }

    pub(crate) fn load_vector(&mut self, values: &[f32]) -> Result<View> {
        let view = View::new(self.backend.create_buffer(values.len())?, 1, values.len());
        self.write(view, values).map(|()| view)
    }

    pub(crate) fn load_matrix(&mut self, matrix: &Matrix) -> Result<MatrixId> {
        Ok(self.backend.load_matrix(matrix)?)
    }
}
