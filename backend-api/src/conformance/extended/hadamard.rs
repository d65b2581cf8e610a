//! The transform that comes before and after attention on a cache of four bits.

use crate::Op;
use crate::conformance::cases::{FLOAT, map_rows};
use crate::conformance::{Outcome, Rig, reference};
use crate::op::{Hadamard, HeadRope, RopePairs};

fn transformed(row: &[f32]) -> Vec<f32> {
    let share = (Hadamard::SPAN as f32).sqrt().recip();
    let signed = |shared: usize| if shared.count_ones().is_multiple_of(2) { share } else { -share };
    let matrix_row = |i: usize| (0..Hadamard::SPAN).map(|j| signed(i & j)).collect::<Vec<_>>();
    let of_span = |span| (0..Hadamard::SPAN).map(move |i| reference::dot(&matrix_row(i), span));
    row.chunks(Hadamard::SPAN).flat_map(of_span).collect()
}

pub(super) fn transform(rig: &mut Rig) -> Outcome {
    const FIRST_COLUMN: usize = 64;
    const HEADS: usize = 3;
    const HEAD_DIM: usize = 96;
    const WIDTH: usize = FIRST_COLUMN + HEADS * HEAD_DIM + 64;
    for (rows, rotated, pairs) in [
        (1, 96, Some(RopePairs::Halves)),
        (37, 40, Some(RopePairs::Adjacent)),
        (3, 24, Some(RopePairs::Halves)),
        (2, 2, None),
    ] {
        let (input, input_view) = rig.put_random(rows, WIDTH)?;
        let (rotations, rotation) = rig.put_random(rows, rotated)?;
        let (_, output) = rig.put_random(rows, WIDTH)?;
        let want = map_rows(&input, |at, row| {
            let mut row = row.to_vec();
            if let Some(pairs) = pairs {
                for head in row[FIRST_COLUMN..].chunks_mut(HEAD_DIM).take(HEADS) {
                    head.copy_from_slice(&reference::rope(head, &rotations[at], pairs));
                }
            }
            transformed(&row)
        });
        let rope = pairs.map(|pairs| HeadRope::new(rotation, pairs, FIRST_COLUMN, HEADS, HEAD_DIM));
        let case = format!("Hadamard's transform of {rows} rows, rope {pairs:?}");
        rig.offer(&case, Op::Hadamard(Hadamard::new(input_view, rope, output)))?;
        rig.compare(&case, output, &want, FLOAT)?;
    }
    Ok(())
}
