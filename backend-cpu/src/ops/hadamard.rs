//! The Walsh–Hadamard transform, with the rope that comes before it.

use hotseat_backend_api::Result;
use hotseat_backend_api::op::Hadamard;

use super::Executor;
use crate::buffers::Buffers;
use crate::pool::GridMut;

pub(crate) fn transform(executor: &mut Executor, buffers: &Buffers, op: &Hadamard, output: GridMut<f32>) -> Result<()> {
    let kernels = executor.kernels;
    let input = buffers.rows(op.input);
    let input = input.grid();
    let rotation = op.rope.map(|rope| buffers.rows(rope.rotation));
    let rope = op.rope.zip(rotation.as_ref().map(|rotation| rotation.grid()));
    executor.for_each_row(output, |row, out| {
        out.copy_from_slice(input.row(row));
        if let Some((rope, rotation)) = rope {
            let heads = rope.first_column..rope.end_column();
            let unrotated = input.row(row)[heads.clone()].chunks_exact(rope.head_dim);
            for (head, out) in unrotated.zip(out[heads].chunks_exact_mut(rope.head_dim)) {
                kernels.rotate(head, rotation.row(row), rope.pairs, 1.0, out);
            }
        }
        for span in out.as_chunks_mut().0 {
            *span = transformed(*span);
        }
    })
}

/// Each of five rounds adds and subtracts the two halves and interleaves the results. The rounds are all alike, so the
/// compiler vectorises them.
fn transformed(mut span: [f32; Hadamard::SPAN]) -> [f32; Hadamard::SPAN] {
    const HALF: usize = Hadamard::SPAN / 2;
    for _ in 0..Hadamard::SPAN.ilog2() {
        let before = span;
        for at in 0..HALF {
            span[2 * at] = before[at] + before[at + HALF];
            span[2 * at + 1] = before[at] - before[at + HALF];
        }
    }
    let share = (Hadamard::SPAN as f32).sqrt().recip();
    span.map(|value| value * share)
}
