//! The key of each pool of tokens.

use hotseat_backend_api::op::{LONGEST_INDEX_KEY, PoolKeys, Pooling, RopePairs};
use hotseat_backend_api::{DeviceInfo, Result};

use crate::buffers::Buffers;
use crate::kernels::Kernels;
use crate::ops::Executor;
use crate::ops::rowwise::{faded, rms_norm};
use crate::pool::{Grid, GridMut};

/// Writes the keys of the pools that are completed, and then keeps the inputs of the unfinished one.
pub(crate) fn pool_keys(executor: &mut Executor, buffers: &Buffers, device: &DeviceInfo, op: &PoolKeys) -> Result<()> {
    let (rotation_or_biases, is_gated) = match op.pooling {
        Pooling::Mean { rotation } => (rotation, false),
        Pooling::Gated { biases } => (biases, true),
        other => return Err(device.unsupported(format!("{other:?}"))),
    };
    let inputs = [op.input, op.norm, rotation_or_biases].map(|view| buffers.rows(view));
    let [input, norm, rotation_or_biases] = inputs.each_ref().map(|rows| rows.grid());
    let state = &mut buffers.write(op.state)[op.state.row(0)];

    let completed = op.completed();
    if !completed.is_empty() {
        let earlier = Grid::dense(&*state, op.pool(), input.width);
        let pools = Pools { kernels: executor.kernels, op, input, earlier, norm: norm.row(0) };
        let keys = op.keys.slice_rows(completed.clone());
        executor.for_each_row(GridMut::of(&mut buffers.write(keys), keys), |row, key| {
            if is_gated {
                pools.gated_key(completed.start + row, rotation_or_biases.row(0), key);
            } else {
                pools.mean_key(completed.start + row, rotation_or_biases, key);
            }
        })?;
    }

    for position in op.position.max(completed.end * op.pool())..op.position + input.rows {
        state[position % op.pool() * input.width..][..input.width].copy_from_slice(input.row(position - op.position));
    }
    Ok(())
}

/// The inputs of the pools that one operation completes.
struct Pools<'a> {
    kernels: &'a dyn Kernels,
    op: &'a PoolKeys,
    input: Grid<'a, f32>,
    /// A row for each token of a pool. The first pool's tokens that came before the operation are there.
    earlier: Grid<'a, f32>,
    norm: &'a [f32],
}

impl Pools<'_> {
    /// The input of a pool's `place`th token.
    fn input(&self, pool: usize, place: usize) -> &[f32] {
        match (pool * self.earlier.rows + place).checked_sub(self.op.position) {
            Some(token) => self.input.row(token),
            None => self.earlier.row(place),
        }
    }

    fn mean_key(&self, pool: usize, rotation: Grid<f32>, key: &mut [f32]) {
        let tokens = self.earlier.rows;
        let mean = &mut [0.0; LONGEST_INDEX_KEY][..key.len()];
        for place in 0..tokens {
            self.kernels.add_scaled(mean, (tokens as f32).recip(), self.input(pool, place));
        }
        rms_norm(mean, self.norm, key.len(), self.op.epsilon);
        let last_token = (pool + 1) * tokens - 1 - self.op.position;
        self.kernels.rotate(mean, rotation.row(last_token), RopePairs::Halves, 1.0, key);
    }

    fn gated_key(&self, pool: usize, biases: &[f32], key: &mut [f32]) {
        let tokens = self.earlier.rows;
        let dim = key.len();
        let gates_of = |place: usize| {
            self.input(pool, place)[dim..].iter().zip(&biases[place * dim..]).map(|(gate, bias)| gate + bias)
        };
        let mut largest = [f32::MIN; LONGEST_INDEX_KEY];
        for place in 0..tokens {
            for (largest, gate) in largest.iter_mut().zip(gates_of(place)) {
                *largest = largest.max(gate);
            }
        }

        let mut totals = [0.0; LONGEST_INDEX_KEY];
        let normed = &mut [0.0; LONGEST_INDEX_KEY][..dim];
        key.fill(0.0);
        for place in 0..tokens {
            self.layer_norm(&self.input(pool, place)[..dim], normed);
            for (at, gate) in gates_of(place).enumerate() {
                let weight = faded(gate - largest[at]);
                totals[at] += weight;
                key[at] += weight * normed[at];
            }
        }
        for (sum, total) in key.iter_mut().zip(totals) {
            *sum /= total;
        }
    }

    fn layer_norm(&self, raw: &[f32], out: &mut [f32]) {
        let (factors, biases) = self.norm.split_at(raw.len());
        let mean = raw.iter().sum::<f32>() / raw.len() as f32;
        for (out, value) in out.iter_mut().zip(raw) {
            *out = value - mean;
        }
        rms_norm(out, factors, raw.len(), self.op.epsilon);
        self.kernels.add_scaled(out, 1.0, biases);
    }
}
