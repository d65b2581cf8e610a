//! The operations that read weights, and the copy that brings experts to the device.

use std::time::Instant;

use anyhow::Result;
use hotseat_backend_api::op::{Experts, Matmul};
use hotseat_backend_api::{DType, ExpertStore, Matrix, Op};

use super::{Case, Demand, HIDDEN, TOP_K};
use crate::Rig;

const EXPERT_WIDTH: usize = 512;
/// The tokens that each of 256 experts meets in a prompt of 4,096.
const TOKENS_AN_EXPERT: usize = 128;

/// The product with a dense matrix.
pub fn product(rig: &mut Rig, dtype: DType, tokens: usize) -> Result<Case> {
    let matrix = Matrix::random(dtype, rig.sizes.matrix_rows, HIDDEN, 0)?.to_tiled()?;
    let input = rig.activations(tokens, HIDDEN)?;
    let output = rig.zeros(tokens, matrix.rows())?;
    let bytes = matrix.tiled_bytes();
    let demand = Demand { tokens, held_bytes: bytes, moved_bytes: bytes, flops: 2 * tokens * matrix.rows() * HIDDEN };
    Case::heavy(rig, demand, |rig| {
        // An operation borrows its list of matrices. Leaking those few bytes lets a case own its operations.
        let weights = vec![rig.backend.load_matrix(&matrix)?].leak();
        Ok(Op::Matmul(Matmul::new(input, weights, output)))
    })
}

/// The experts that so many tokens share between them.
pub fn expert_count(tokens: usize) -> usize {
    (tokens * TOP_K / TOKENS_AN_EXPERT).max(TOP_K)
}

fn random_experts(dtype: DType, count: usize) -> Result<ExpertStore> {
    let up = Matrix::random(dtype, EXPERT_WIDTH, HIDDEN, 0)?;
    let down = Matrix::random(dtype, HIDDEN, EXPERT_WIDTH, 1)?;
    Ok(ExpertStore::new(vec![[up.clone(), up, down]; count])?.to_tiled()?)
}

/// A layer's experts, all on the device, with tokens that take them in turn.
pub fn experts(rig: &mut Rig, dtype: DType, tokens: usize) -> Result<Case> {
    let store = random_experts(dtype, expert_count(tokens))?;
    let mut routing = Vec::new();
    for token in 0..tokens {
        routing.extend((0..TOP_K).map(|nth| ((token * TOP_K + nth) % store.experts()) as f32));
        routing.extend([1.0 / TOP_K as f32; TOP_K]);
    }
    let routing = rig.holding(tokens, &routing)?;
    let input = rig.activations(tokens, HIDDEN)?;
    let output = rig.zeros(tokens, HIDDEN)?;

    let bytes = TOP_K * store.shape().bytes();
    let weights_each = 3 * EXPERT_WIDTH * HIDDEN;
    let demand = Demand { tokens, held_bytes: bytes, moved_bytes: bytes, flops: 2 * tokens * TOP_K * weights_each };
    Case::heavy(rig, demand, |rig| {
        let pool = rig.backend.load_experts(&store)?;
        Ok(Op::Experts(Experts::new(pool, store.shape(), input, routing, output, 1.0)))
    })
}

/// What one expert's way over the link takes.
pub struct Upload {
    /// The expert's size.
    pub bytes: usize,
    /// From the call to the end of the wait for it.
    pub seconds: f64,
}

/// Times `Q4_K` experts that go one at a time, as a cache's do. There is no time if the back end has no cache.
pub fn upload(rig: &mut Rig) -> Result<Option<Upload>> {
    let store = random_experts(DType::Q4_K, TOP_K)?;
    let bytes = store.shape().bytes();
    rig.backend.prepare_uploads(&[&store]);
    let mut writer = match rig.backend.create_slots(TOP_K, bytes) {
        Err(hotseat_backend_api::Error::Unsupported { .. }) => return Ok(None),
        slots => slots?.1,
    };
    let seconds = rig.seconds_a_run(|_, uploads| {
        let start = Instant::now();
        for expert in (0..TOP_K).cycle().take(uploads) {
            writer.write(expert, 0, store.slot_bytes(expert, &mut Vec::new()))?;
            writer.finish()?;
        }
        Ok(start.elapsed())
    })?;
    Ok(Some(Upload { bytes, seconds }))
}
