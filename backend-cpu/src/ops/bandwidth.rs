//! How fast the pool's threads can read memory. The weights serve as the buffer, so this takes no memory of its own.

use std::time::Instant;

use hotseat_backend_api::{ExpertStore, Result};

use super::Executor;

const LEAST_BYTES: usize = 256 << 20;
const MOST_BYTES: usize = 1 << 30;

pub(crate) fn measure(executor: &mut Executor, stores: &[ExpertStore]) -> Result<Option<f64>> {
    let matrices = stores.iter().flat_map(|store| (0..store.experts()).flat_map(|expert| store.matrices(expert)));
    let (kernels, mut total) = (executor.kernels, 0);
    let parts: Vec<&[u8]> = matrices
        .map_while(|matrix| (total < MOST_BYTES).then(|| &matrix.bytes()[..]).inspect(|bytes| total += bytes.len()))
        .collect();
    if total < LEAST_BYTES {
        return Ok(None);
    }
    let start = Instant::now();
    executor.pool.run(parts.len(), &|part, _| _ = std::hint::black_box(kernels.stream(parts[part])))?;
    Ok(Some(total as f64 / start.elapsed().as_secs_f64()))
}
