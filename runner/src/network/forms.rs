//! Turning weights as a file stores them into what the plan wants held.

use hotseat_backend_api::wide::WideForm;
use hotseat_backend_api::{ExpertStore, HostBytes, Layout, Matrix, Result};

use crate::plan::Held;

fn has_wide_form(matrix: &Matrix) -> bool {
    WideForm::of(matrix.dtype()).is_some()
}

/// Whether a matrix is copied into tiles, and so may be stacked with its neighbours on the way.
pub(super) fn is_tiled(matrix: &Matrix, held: Held) -> bool {
    match held {
        Held::Mapped => false,
        Held::Wide => !has_wide_form(matrix),
        Held::Tiled | Held::WideAndTiled => true,
    }
}

/// Makes one matrix of several that stack. Unless they are tiled, there is only one.
pub(super) fn matrix(stack: &[Matrix], held: Held) -> Result<Matrix> {
    let narrow = if is_tiled(&stack[0], held) { Matrix::stack_tiled(stack)? } else { stack[0].clone() };
    match held {
        Held::Mapped | Held::Tiled => Ok(narrow),
        Held::Wide | Held::WideAndTiled => narrow.widened(),
    }
}

pub(super) fn experts(as_stored: ExpertStore, held: Held) -> Result<ExpertStore> {
    match held {
        Held::Mapped => Ok(as_stored),
        Held::Tiled => as_stored.to_tiled(),
        Held::Wide => tile_all_but_codebook_matrices(&as_stored)?.widened(),
        Held::WideAndTiled => as_stored.to_tiled()?.widened(),
    }
}

/// The memory of a matrix that is ever read. The narrow bytes of one that is held only wide are not.
pub(super) fn bytes_in_use(matrix: &Matrix, held: Held) -> impl Iterator<Item = &HostBytes> {
    let reads_narrow = held != Held::Wide || matrix.wide().is_none();
    reads_narrow.then(|| matrix.bytes()).into_iter().chain(matrix.wide())
}

/// Files often give an expert's `down` more bits than its gate and up, in a type that has no wide form.
fn tile_all_but_codebook_matrices(store: &ExpertStore) -> Result<ExpertStore> {
    let mut experts: Vec<[Matrix; 3]> = (0..store.experts()).map(|expert| store.matrices(expert).clone()).collect();
    for (part, first) in store.matrices(0).iter().enumerate() {
        if has_wide_form(first) {
            continue;
        }
        // One allocation for all experts, so that it gets huge pages.
        let alike: Vec<Matrix> = experts.iter().map(|expert| expert[part].clone()).collect();
        let stacked = Matrix::stack_tiled(&alike)?;
        let size = first.tiled_bytes();
        for (index, expert) in experts.iter_mut().enumerate() {
            let bytes = stacked.bytes().slice(index * size..(index + 1) * size).expect("the stack has every expert");
            expert[part] = Matrix::new(first.dtype(), first.rows(), first.cols(), Layout::Tiled, bytes)?;
        }
    }
    let mut tiled = ExpertStore::new(experts)?.with_activation(store.shape().activation);
    if store.shape().scaled {
        tiled = tiled.with_scales((0..store.experts()).map(|expert| store.scales(expert)).collect())?;
    }
    if !store.shape().biased {
        return Ok(tiled);
    }
    tiled.with_biases((0..store.experts()).flat_map(|expert| store.biases(expert)).copied().collect())
}

#[cfg(test)]
mod tests {
    use hotseat_backend_api::DType;
    use hotseat_backend_api::op::Activation;

    use super::*;

    #[test]
    fn experts_held_wide_have_one_copy_of_each_matrix_and_keep_their_biases_and_scales() {
        let dtypes = [DType::IQ2_XS, DType::IQ1_M, DType::Q5_K];
        let expert = |seed| dtypes.map(|dtype| Matrix::random(dtype, 256, 256, seed).unwrap());
        let stored = ExpertStore::new((0..3).map(expert).collect()).unwrap().with_activation(Activation::Sigmoid);
        let stored = stored.with_biases((0..3 * 3 * 256).map(|at| at as f32).collect()).unwrap();
        let stored = stored.with_scales(vec![[1.0, 2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]]).unwrap();
        let held = experts(stored.clone(), Held::Wide).unwrap();
        assert_eq!(held.shape(), stored.shape());
        for expert in 0..3 {
            let [gate, up, down] = held.matrices(expert);
            assert_eq!([gate.layout(), up.layout(), down.layout()], [Layout::Rows, Layout::Rows, Layout::Tiled]);
            let sizes = held.matrices(expert).iter().flat_map(|matrix| bytes_in_use(matrix, Held::Wide));
            // Wide blocks of IQ2_XS and IQ1_M, and Q5_K's own.
            assert_eq!(sizes.map(|bytes| bytes.len()).collect::<Vec<_>>(), [256 * 106, 256 * 78, 256 * 176]);
            assert!(held.slot_bytes(expert, &mut Vec::new()) == stored.slot_bytes(expert, &mut Vec::new()));
        }
    }
}
