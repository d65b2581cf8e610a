//! What a pass does with each of its visits: `down(activation(gate(x), up(x)))`.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::{BufferId, DType, Result, View};

use super::Call;
use crate::gpu::Storage;
use crate::ops::gate::GateViews;
use crate::ops::product::Shape;
use crate::ops::rounded::{Operand, Role};
use crate::ops::{Bound, Executor};

const WORD_BYTES: usize = size_of::<u32>();

// An expert's matrices, as `ExpertShape` orders them.
const GATE: usize = 0;
const UP: usize = 1;
const DOWN: usize = 2;

/// `Slots` of slots.wgsl: where a matrix is in the piece of the pool that is bound.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(super) struct Slots {
    first: u32,
    count: u32,
    slot_words: u32,
    /// The words from the start of a slot to the matrix.
    matrix_start: u32,
    /// The words from the matrix to its biases, or 0 if it has none.
    bias_distance: u32,
    /// The words from the matrix to its factor, or 0 if it has none.
    factor_distance: u32,
    /// Where gate and up are taken as one matrix, the rows from this one on have the next factor.
    own_rows: u32,
}

/// What a product's input has a row for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InputRows {
    Tokens,
    Visits,
}

/// A product of a pass's visits with one of their experts' matrices, as far as one piece of the pool has those.
pub(super) struct Multiplication<'a> {
    pub(super) dtype: DType,
    pub(super) shape: Shape,
    pub(super) slots: Slots,
    pub(super) input_rows: InputRows,
    pub(super) piece: &'a wgpu::Buffer,
    pub(super) input: &'a wgpu::Buffer,
    pub(super) codebooks: &'a wgpu::Buffer,
    pub(super) output: Bound<'a>,
}

/// A pass's visits, as the source of a product's jobs. A job is what one workgroup multiplies by some rows of a matrix:
/// a batch, or else a single visit.
pub(super) trait Jobs {
    /// The tokens that its rows are counted in.
    fn tokens(&self) -> Range<usize>;

    /// Whether a visit may be to one of these slots.
    fn reads_any_of(&self, slots: &Range<usize>) -> bool;

    fn launch(&self, executor: &mut Executor, multiplication: &Multiplication) -> Result<()>;
}

#[derive(Default)]
pub(super) struct NetworkScratch {
    /// Each visit's gates and ups. Once those are joined, its result takes their place.
    gate_up_or_results: Option<Storage>,
    /// Each visit's gates and ups, joined by the activation.
    gated: Option<Storage>,
}

/// The experts of an operation, and a row of scratch memory for each visit of one pass.
pub(super) struct Network<'a> {
    call: Call<'a>,
    gate_up: Bound<'a>,
    gated: Bound<'a>,
    results: Bound<'a>,
}

impl<'a> Network<'a> {
    pub(super) fn new(
        executor: &mut Executor,
        scratch: &'a mut NetworkScratch,
        call: Call<'a>,
        visits: usize,
    ) -> Result<Self> {
        let shape = call.op.shape;
        let shared_width = shape.hidden.max(2 * shape.width);
        let gate_up_or_results = executor.scratch(&mut scratch.gate_up_or_results, visits * shared_width)?;
        let gated = executor.scratch(&mut scratch.gated, visits * shape.width)?;
        let of_visits = |buffer, width| Bound { buffer, view: View::new(BufferId(0), visits, width) };
        Ok(Self {
            call,
            gate_up: of_visits(gate_up_or_results, 2 * shape.width),
            gated: of_visits(gated, shape.width),
            results: of_visits(gate_up_or_results, shape.hidden),
        })
    }

    /// Makes room for the rounded copies that its products read.
    pub(super) fn reserve_rounded(&self, executor: &mut Executor) -> Result<()> {
        if self.reads_rounded(executor, GATE) || self.reads_rounded(executor, UP) {
            let input = self.call.op.input;
            executor.reserve_rounded(Role::BlockInput, input.rows, input.width)?;
        }
        if self.reads_rounded(executor, DOWN) {
            executor.reserve_rounded(Role::Inner, self.gated.view.rows, self.gated.view.width)?;
        }
        Ok(())
    }

    /// Returns the buffer that then holds each visit's result, in rows without gaps.
    pub(super) fn run(&self, executor: &mut Executor, jobs: &impl Jobs) -> Result<&'a wgpu::Buffer> {
        let shape = self.call.op.shape;
        let gates = self.gate_up.with(self.gate_up.view.slice_columns(0..shape.width));
        let ups = self.gate_up.with(self.gate_up.view.slice_columns(shape.width..2 * shape.width));
        if shape.dtypes[GATE] == shape.dtypes[UP] {
            // Up follows gate in a slot, as do its biases and its factor, so the two are one matrix of twice the rows.
            self.multiply(executor, jobs, GATE, self.gate_up)?;
        } else {
            self.multiply(executor, jobs, GATE, gates)?;
            self.multiply(executor, jobs, UP, ups)?;
        }
        let role = self.reads_rounded(executor, DOWN).then_some(Role::Inner);
        executor.gate(shape.activation, GateViews { gate: gates, up: ups, overall: None, output: self.gated }, role)?;
        self.multiply(executor, jobs, DOWN, self.results)?;
        Ok(self.results.buffer)
    }

    fn reads_rounded(&self, executor: &Executor, matrix: usize) -> bool {
        executor.recorder.gpu.features.packs(self.call.op.shape.dtypes[matrix])
    }

    /// Multiplies by each visit's matrix that starts at `GATE`, `UP` or `DOWN`.
    ///
    /// A pool that is larger than one binding is in pieces. Each is given all visits, and skips those of other pieces.
    fn multiply(&self, executor: &mut Executor, jobs: &impl Jobs, matrix: usize, output: Bound) -> Result<()> {
        let dtype = self.call.op.shape.dtypes[matrix];
        let input = self.input_of(executor, jobs, matrix)?;
        let codebooks = executor.codebooks.clone();
        for (slots, piece) in &self.call.pool.pieces {
            if !jobs.reads_any_of(slots) {
                continue;
            }
            let multiplication = Multiplication {
                dtype,
                shape: Shape::new(dtype, &input, output.view),
                slots: self.slots(slots, matrix),
                input_rows: if matrix == DOWN { InputRows::Visits } else { InputRows::Tokens },
                piece,
                input: &input.buffer,
                codebooks: &codebooks,
                output,
            };
            executor.recorder.make_room(output.view.floats() * input.view.width)?;
            jobs.launch(executor, &multiplication)?;
        }
        Ok(())
    }

    fn input_of(&self, executor: &mut Executor, jobs: &impl Jobs, matrix: usize) -> Result<Operand> {
        let dtype = self.call.op.shape.dtypes[matrix];
        if matrix == DOWN {
            return executor.operand(dtype, self.gated, Role::Inner);
        }
        // If any token must be rounded, all are, and the later passes and the layer's other experts find the copy.
        Ok(executor.operand(dtype, self.call.views.input, Role::BlockInput)?.slice_rows(jobs.tokens()))
    }

    fn slots(&self, slots: &Range<usize>, matrix: usize) -> Slots {
        let shape = self.call.op.shape;
        let matrix_start = shape.parts()[matrix].start / WORD_BYTES;
        // All biases and factors follow the last matrix.
        let weights_end = shape.parts()[DOWN].end / WORD_BYTES;
        let bias_distance = shape.biases().map_or(0, |biases| weights_end + biases[matrix].start - matrix_start);
        let factor_distance = shape.scales().map_or(0, |factors| weights_end + factors + matrix - matrix_start);
        let (own_rows, _) = shape.dims()[matrix];
        Slots {
            first: slots.start as u32,
            count: slots.len() as u32,
            slot_words: (self.call.pool.slot_bytes / WORD_BYTES) as u32,
            matrix_start: matrix_start as u32,
            bias_distance: bias_distance as u32,
            factor_distance: factor_distance as u32,
            own_rows: own_rows as u32,
        }
    }
}
