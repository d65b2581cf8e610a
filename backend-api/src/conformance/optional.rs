//! The operations that only save time. A back end that declines one passes its case.

use super::cases::{CLAMPED, FLOAT, INT8_TWICE, map_rows};
use super::{Outcome, Rig, Rows, reference};
use crate::op::{Activation, Add, AddNorm, Gate, GatedNorm, Gather, Matmul, RmsNorm, ScaledGate, ScatterAdd};
use crate::{DType, Matrix, MatrixId, Op, View};

const EPSILON: f32 = 0.01;

/// A matrix of quantised weights, for which a back end may round a light operation's result as it writes it.
pub(super) struct Reader {
    matrix: Matrix,
    ids: [MatrixId; 1],
}

impl Reader {
    /// Rows that are not whole blocks have none.
    pub(super) fn of_width(rig: &mut Rig, width: usize) -> Result<Option<Self>, super::Failure> {
        if !width.is_multiple_of(DType::Q8_0.block_weights()) {
            return Ok(None);
        }
        let matrix = Matrix::random(DType::Q8_0, 64, width, 0)?;
        Ok(Some(Self { ids: [rig.backend.load_matrix(&matrix)?], matrix }))
    }

    /// Requires the product with a view to be that with `rows`.
    pub(super) fn expect(&self, rig: &mut Rig, case: &str, input: View, rows: &Rows, output: View) -> Outcome {
        let want = map_rows(rows, |_, row| reference::matvec(&self.matrix, row));
        let op = Op::Matmul(Matmul::new(input, &self.ids, output));
        rig.expect(&format!("a product after {case}"), op, output, &want, INT8_TWICE)
    }
}

pub(super) fn fused(rig: &mut Rig) -> Outcome {
    for (rows, width, span) in [(1, 2048, 128), (3, 96, 96), (37, 1280, 320), (5, 200, 40), (2, 160, 40)] {
        let (input, input_view) = rig.put_random(rows, width)?;
        let (gates, gates_view) = rig.put_random(rows, width + 1)?;
        let (weight, weight_view) = rig.put_random(1, width)?;
        let (start, sum) = rig.put_random(rows, width)?;
        let (_, output) = rig.put_random(rows, width)?;
        let (_, product) = rig.put_random(rows, 64)?;
        let gate = gates_view.slice_columns(0..width);
        let reader = Reader::of_width(rig, width)?;
        let expect = |rig: &mut Rig, name: &str, op: Op, want: &Rows| -> Outcome {
            let case = format!("{name} of {rows} × {width}");
            rig.backend.enqueue(&op)?;
            if let Some(reader) = &reader {
                reader.expect(rig, &case, output, want, product)?;
            }
            rig.compare(&case, output, want, FLOAT)
        };

        let op = Op::AddNorm(AddNorm::new(input_view, sum, weight_view, EPSILON, output));
        if rig.backend.supports(&op) {
            let sums = map_rows(&start, |at, row| reference::add_scaled(row, 1.0, &input[at]));
            let want = map_rows(&sums, |_, row| reference::rms_norm(row, &weight[0], width, EPSILON));
            expect(rig, "add and norm", op, &want)?;
            rig.compare("the sum of add and norm", sum, &sums, FLOAT)?;
        }

        let norm = RmsNorm::new(input_view, weight_view, input_view, span, EPSILON);
        let op = Op::GatedNorm(GatedNorm::new(norm, gate, Activation::Silu, output));
        if rig.backend.supports(&op) {
            let want = map_rows(&input, |at, row| {
                let normed = reference::rms_norm(row, &weight[0], span, EPSILON);
                reference::gate(Activation::Silu, &gates[at][..width], &normed)
            });
            expect(rig, "gated norm", op, &want)?;
            rig.compare("the input of a gated norm", input_view, &input, 0.0)?;
        }

        let overall = gates_view.slice_columns(width..width + 1);
        let op = Op::ScaledGate(ScaledGate::new(gate, input_view, CLAMPED, overall, output));
        if rig.backend.supports(&op) {
            let want = map_rows(&input, |at, row| {
                let (gates, overall) = gates[at].split_at(width);
                reference::gate(Activation::Sigmoid, overall, &reference::gate(CLAMPED, gates, row))
            });
            expect(rig, "scaled gate", op, &want)?;
        }
    }
    Ok(())
}

/// A back end that keeps a rounded copy of a result must notice when the result changes.
pub(super) fn products_see_the_latest_input(rig: &mut Rig) -> Outcome {
    let (rows, width) = (2, 96);
    let Some(reader) = Reader::of_width(rig, width)? else { return Ok(()) };
    let (input, input_view) = rig.put_random(rows, width)?;
    let (weight, weight_view) = rig.put_random(1, width)?;
    let (_, result) = rig.put_random(rows, width)?;
    let (_, product) = rig.put_random(rows, 64)?;
    let (_, second_product) = rig.put_random(1, 64)?;

    let norm = Op::RmsNorm(RmsNorm::new(input_view, weight_view, result, width, EPSILON));
    let normed = map_rows(&input, |_, row| reference::rms_norm(row, &weight[0], width, EPSILON));
    rig.backend.enqueue(&norm)?;
    reader.expect(rig, "a norm", result, &normed, product)?;
    reader.expect(rig, "a norm, of its second row", result.slice_rows(1..2), &normed[1..].to_vec(), second_product)?;

    rig.backend.enqueue(&norm)?;
    rig.backend.enqueue(&Op::Add(Add::new(input_view, result)))?;
    let added = map_rows(&normed, |at, row| reference::add_scaled(row, 1.0, &input[at]));
    reader.expect(rig, "a norm and an addition", result, &added, product)?;

    rig.backend.enqueue(&Op::Gate(Gate::new(input_view, input_view, Activation::Silu, result)))?;
    let written = rig.random(rows, width);
    rig.backend.write(result, &written.concat())?;
    reader.expect(rig, "a gate and a write", result, &written, product)
}

pub(super) fn picked_rows(rig: &mut Rig) -> Outcome {
    for (rows, width, picked) in [(9, 200, vec![7, 0, 3]), (300, 36, (0..300).step_by(2).collect())] {
        let (all, all_view) = rig.put_random(rows, width)?;
        let (start, some) = rig.put_random(picked.len() + 1, width)?;
        // The last number names no row.
        let numbers = picked.iter().chain([&rows]).map(|&row| row as f32).collect();
        let numbers = rig.put(&[numbers])?;

        let op = Op::Gather(Gather::new(all_view, numbers, some));
        let mut gathered = start;
        if rig.backend.supports(&op) {
            for (row, &from) in gathered.iter_mut().zip(&picked) {
                row.clone_from(&all[from]);
            }
            rig.expect("gather", op, some, &gathered, 0.0)?;
        }

        let op = Op::ScatterAdd(ScatterAdd::new(some, numbers, all_view));
        if rig.backend.supports(&op) {
            let mut want = all;
            for (row, &to) in gathered.iter().zip(&picked) {
                want[to] = reference::add_scaled(&want[to], 1.0, row);
            }
            rig.expect("scatter and add", op, all_view, &want, FLOAT)?;
        }
    }
    Ok(())
}
