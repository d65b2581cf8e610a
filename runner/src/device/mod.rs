//! An open device, with the buffers that a step's activations pass through.

mod signals;
mod trial;
mod waits;

use std::ops::Range;
use std::time::Instant;

use hotseat_backend_api::op::Experts;
use hotseat_backend_api::{Backend, BufferId, DeviceKind, Error, Matrix, MatrixId, Op, View};
use signals::SignalBuffers;
use trial::TrialBuffers;
pub(crate) use trial::can_copy;

use crate::buffers::BufferSizes;
use crate::groups::groups;
use crate::model::Scratch;
use crate::tier::{Feed, Link};
use crate::timeline::Track;
use crate::{Result, Timeline};

/// Its views have a row for each token of a step, and the methods that give them take the `rows` that are wanted.
pub(crate) struct Device {
    pub(crate) backend: Box<dyn Backend>,
    residual: View,
    host_sum: View,
    carried: Vec<View>,
    ngram_rows: Option<View>,
    scratch: Vec<BufferId>,
    rotations: Vec<View>,
    /// Every layer has rows of its own, so that a whole step's routing can be read back at its end. Those of
    /// one layer more are spare.
    routing: View,
    logits: View,
    trial: Option<TrialBuffers>,
    signals: Option<SignalBuffers>,
    /// A simulated link whose uploads hold this device's queue up.
    pub(crate) link: Option<Link>,
    /// What a read has brought that is not yet finished, if the back end reads only all at once.
    already_read: Vec<f32>,
    /// When the wait for the current read began, if the model's thread has found other work for that time.
    waiting_since: Option<Instant>,
    timeline: Timeline,
}

impl Device {
    pub(crate) fn new(mut backend: Box<dyn Backend>, sizes: &BufferSizes, timeline: Timeline) -> Result<Self> {
        let mut create = |rows: usize, width: usize| -> Result<View> {
            // A dense model has no routing, and a back end need not make an empty buffer.
            let buffer = backend.create_buffer((rows * width).max(1))?;
            Ok(View::new(buffer, rows, width))
        };
        let rows = sizes.micro_batch;
        let residual = create(rows, sizes.hidden)?;
        let host_sum = create(rows, sizes.hidden)?;
        let carried = sizes.carried.iter().map(|&width| create(rows, width)).collect::<Result<_>>()?;
        let ngram_rows = (sizes.ngram_rows > 0).then(|| create(rows, sizes.ngram_rows)).transpose()?;
        let scratch = sizes.scratch.iter().map(|&width| Ok(create(rows, width)?.buffer)).collect::<Result<_>>()?;
        let rotations = sizes.rotations.iter().map(|&width| create(rows, width)).collect::<Result<_>>()?;
        let routing = create((sizes.layers + 1) * rows, sizes.routing_width())?;
        let logits = create(sizes.logit_rows, sizes.vocabulary)?;
        let trial = sizes.trial.as_ref().map(|sizes| TrialBuffers::new(&mut *backend, sizes)).transpose()?;
        let signals =
            sizes.signals.as_ref().map(|layout| SignalBuffers::new(&mut *backend, sizes, layout)).transpose()?;
        Ok(Self {
            backend,
            residual,
            host_sum,
            carried,
            ngram_rows,
            scratch,
            rotations,
            routing,
            logits,
            trial,
            signals,
            link: None,
            already_read: Vec::new(),
            waiting_since: None,
            timeline,
        })
    }

    pub(crate) fn residual(&self, rows: &Range<usize>) -> View {
        self.residual.slice_rows(rows.clone())
    }

    /// What the host's experts add to the residual stream of a layer that is on a GPU.
    pub(crate) fn host_sum(&self, rows: &Range<usize>) -> View {
        self.host_sum.slice_rows(rows.clone())
    }

    /// Whether the model keeps its streams apart from [`residual`](Self::residual).
    pub(crate) fn carries(&self) -> bool {
        !self.carried.is_empty()
    }

    pub(crate) fn carried(&self, index: usize, rows: &Range<usize>) -> View {
        self.carried[index].slice_rows(rows.clone())
    }

    /// All that passes from one layer to the next.
    pub(crate) fn between_layers(&self, rows: &Range<usize>) -> Vec<View> {
        [self.residual].iter().chain(&self.carried).map(|view| view.slice_rows(rows.clone())).collect()
    }

    pub(crate) fn ngram_rows(&self, rows: &Range<usize>) -> View {
        self.ngram_rows.expect("a model that reads n-gram rows has a buffer for them").slice_rows(rows.clone())
    }

    pub(crate) fn scratch(&self, piece: Scratch, rows: &Range<usize>) -> View {
        let padded = View::new(self.scratch[piece.buffer], self.residual.rows, piece.stride());
        padded.slice_columns(0..piece.width).slice_rows(rows.clone())
    }

    /// The cosines and sines of one of the model's ropes.
    pub(crate) fn rotation(&self, rope: usize, rows: &Range<usize>) -> View {
        self.rotations[rope].slice_rows(rows.clone())
    }

    pub(crate) fn routing(&self, layer: usize, rows: &Range<usize>) -> View {
        let first = layer * self.residual.rows;
        self.routing.slice_rows(first + rows.start..first + rows.end)
    }

    /// Where a router writes whose choice is overruled. The prediction head, as the layer after the last, has these rows too.
    pub(crate) fn spare_routing(&self, rows: &Range<usize>) -> View {
        let spare_layer = self.routing.rows / self.residual.rows - 1;
        self.routing(spare_layer, rows)
    }

    /// One row with room for the numbers of `count` of a step's rows. It lies in the spare routing, so it lasts until
    /// the next router runs.
    pub(crate) fn row_numbers(&self, count: usize) -> View {
        let start = self.spare_routing(&(0..count)).offset;
        View::new(self.routing.buffer, 1, self.routing.floats()).slice_columns(start..start + count)
    }

    /// Room for the logits of this many tokens.
    pub(crate) fn logits(&self, tokens: usize) -> View {
        self.logits.slice_rows(0..tokens)
    }

    /// The parts of `rows` that get an operation each, where that treats each row by itself. The CPU gives a row the
    /// same result whatever is beside it, so it takes them all at once and reads each weight once.
    pub(crate) fn row_groups(&self, rows: &Range<usize>, decoded: &Range<usize>) -> Vec<Range<usize>> {
        if self.is_host() { vec![rows.clone()] } else { groups(rows, decoded) }
    }

    /// Queues an operation. The CPU computes it at once.
    pub(crate) fn run(&mut self, op: Op) -> Result<()> {
        if !self.is_host() {
            return Ok(self.backend.enqueue(&op)?);
        }
        let name = match op {
            Op::Experts(_) => "experts",
            Op::Attention(_) | Op::ChoosePools(_) | Op::SparseAttention(_) => "attention",
            Op::Matmul(_) => "matmul",
            _ => "other",
        };
        Ok(self.timeline.time(Track::Cpu, name, || self.backend.enqueue(&op))?)
    }

    /// Queues an operation that only saves time, and tells whether the back end has taken it.
    pub(crate) fn run_unless_declined(&mut self, op: Op) -> Result<bool> {
        if !self.backend.supports(&op) {
            return Ok(false);
        }
        match self.run(op) {
            // A back end that is older than the operation may claim to support everything.
            Err(crate::Error::Backend(Error::Unsupported { .. })) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Has the CPU's workers start on its experts, calls `meanwhile`, and then helps them.
    pub(crate) fn run_beside(&mut self, experts: Op, meanwhile: &mut dyn FnMut()) -> Result<()> {
        Ok(self.timeline.time(Track::Cpu, "experts", || self.backend.enqueue_beside(&experts, meanwhile))?)
    }

    /// Has the CPU compute experts as they arrive from disk.
    pub(crate) fn run_fed(&mut self, experts: &Experts, mut feed: Feed) -> Result<()> {
        self.timeline.time(Track::Cpu, "experts", || self.backend.enqueue_fed(experts, &mut feed))?;
        feed.finish()
    }

    fn is_host(&self) -> bool {
        self.backend.device().kind == DeviceKind::Cpu
    }

    pub(crate) fn write(&mut self, view: View, data: &[f32]) -> Result<()> {
        Ok(self.backend.write(view, data)?)
    }

    /// Starts what is queued, without waiting for it.
    pub(crate) fn submit(&mut self) -> Result<()> {
        Ok(self.backend.submit()?)
    }

    pub(crate) fn load_vector(&mut self, values: &[f32]) -> Result<View> {
        let view = View::new(self.backend.create_buffer(values.len())?, 1, values.len());
        self.write(view, values)?;
        Ok(view)
    }

    pub(crate) fn load_matrix(&mut self, matrix: &Matrix) -> Result<MatrixId> {
        Ok(self.backend.load_matrix(matrix)?)
    }
}
