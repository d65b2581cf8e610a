//! KV caches that take less memory, and attention over a part of a cache.

use rand::seq::index;

use crate::conformance::cases::attention_tolerance;
use crate::conformance::reference::{self, Token};
use crate::conformance::{Failure, Outcome, Rig, Rows};
use crate::op::{Attention, KvCache, RopePairs, SparseAttention, State};
use crate::{DType, Error, Op, StateId};

const PAIRS: RopePairs = RopePairs::Halves;
const CONTEXT: usize = 700;

fn cache(heads: usize, kv_heads: usize, head_dim: usize, [key_type, value_type]: [DType; 2]) -> KvCache {
    KvCache { key_type, value_type, ..KvCache::new(heads, kv_heads, head_dim, CONTEXT) }
}

fn latent(heads: usize, head_dim: usize, latent: usize, dtype: DType) -> KvCache {
    KvCache { latent: Some(latent), values_in_keys: true, ..cache(heads, 1, head_dim, [dtype; 2]) }
}

/// Sparse attention's pools, and how many of them a token sees.
#[derive(Clone, Copy)]
struct Sparsity {
    pool: usize,
    budget: usize,
}

/// One sequence, on the device and in the reference.
struct Walk {
    shape: KvCache,
    rotated: usize,
    state: StateId,
    history: Vec<Token>,
}

impl Walk {
    fn new(rig: &mut Rig, shape: KvCache, rotated: usize) -> Result<Self, Failure> {
        Ok(Self { shape, rotated, state: rig.backend.create_state(&State::KvCache(shape))?, history: Vec::new() })
    }

    /// Adds random tokens to the history, and returns the operation that does so on the device.
    fn extend(&mut self, rig: &mut Rig, tokens: usize) -> Result<Attention, Failure> {
        let shape = self.shape;
        let position = self.history.len();
        let (qkv, qkv_view) = rig.put_random(tokens, shape.qkv_width())?;
        let rotation = rig.random(tokens, self.rotated);
        let rotation_view = if self.rotated > 0 { rig.put(&rotation)? } else { qkv_view.slice_columns(0..0) };
        let (_, output) = rig.put_random(tokens, shape.heads * shape.value_dim())?;
        self.history.extend(qkv.iter().zip(&rotation).map(|(qkv, turn)| Token::new(&shape, qkv, turn, PAIRS)));
        let scale = 6.0 / (shape.head_dim as f32).sqrt();
        Ok(Attention::new(qkv_view, rotation_view, PAIRS, self.state, position, scale, output))
    }

    fn attend(&mut self, rig: &mut Rig, tokens: usize) -> Outcome {
        let op = self.extend(rig, tokens)?;
        let result = |own: usize| reference::attend(&self.shape, &self.history[..=own], op.scale, None);
        let want: Rows = (op.position..self.history.len()).map(result).collect();
        let case = format!("attention, {:?}, at {}", self.shape, op.position);
        rig.expect(&case, Op::Attention(op), op.output, &want, attention_tolerance(&self.shape))
    }

    fn attend_sparsely(&mut self, rig: &mut Rig, tokens: usize, Sparsity { pool, budget }: Sparsity) -> Outcome {
        let op = self.extend(rig, tokens)?;
        let mut chosen = Rows::new();
        let mut want = Rows::new();
        for own in op.position..self.history.len() {
            let complete = (own + 1) / pool;
            let mut pools = index::sample(&mut rig.rng, complete, budget).into_vec();
            pools.sort_unstable();
            let positions = pools.iter().flat_map(|at| at * pool..(at + 1) * pool).chain(complete * pool..=own);
            let seen: Vec<&Token> = positions.map(|position| &self.history[position]).collect();
            want.push(reference::attend_to(&self.shape, &self.history[own], &seen, op.scale, None));
            // A number beyond the last complete pool stands for that pool.
            chosen.push(pools.iter().map(|&at| if at + 1 == complete { 1e6 } else { at as f32 }).collect());
        }
        let case = format!("sparse attention, {:?}, at {}", self.shape, op.position);
        let sparse = SparseAttention::new(op, rig.put(&chosen)?, pool);
        rig.offer(&case, Op::SparseAttention(sparse))?;
        rig.compare(&case, op.output, &want, attention_tolerance(&self.shape))
    }

    /// Saves the cache, and goes on in a new one with a longer context, if the back end can save.
    fn move_house(&mut self, rig: &mut Rig) -> Outcome {
        let tokens = self.history.len();
        let saved = match rig.backend.read_state(self.state, tokens) {
            Err(Error::Unsupported { .. }) => return Ok(()),
            saved => saved?,
        };
        let most_bytes = self.shape.bytes() + KvCache::RING_BLOCK * self.shape.bytes() / self.shape.slots();
        if saved.len() > most_bytes {
            return Err(Failure::Mismatch(format!("{:?} was saved in {} bytes", self.shape, saved.len())));
        }
        self.state = rig.backend.create_state(&State::KvCache(KvCache { context: CONTEXT + 70, ..self.shape }))?;
        Ok(rig.backend.write_state(self.state, tokens, &saved)?)
    }

    fn go_back(&mut self, tokens: usize) {
        self.history.truncate(self.history.len() - tokens);
    }
}

pub(super) fn compact(rig: &mut Rig) -> Outcome {
    use DType::{F16, F32, Q4_0, Q8_0};
    const MOST_TOKENS: usize = 70;
    rig.require_extension("compact KV caches", |claimed| claimed.compact_kv)?;
    let in_ring =
        |window, shape| KvCache { window: Some(window), ring: Some(KvCache::ring_for(window, MOST_TOKENS)), ..shape };
    // The rings are gone round at least once.
    let long: &[usize] = &[1, 70, 70, 1, 50, 70, 3, 70];
    let short: &[usize] = &[1, 70, 3];
    for (shape, rotated, steps) in [
        (cache(4, 2, 96, [Q4_0, Q4_0]), 96, short),
        (cache(2, 1, 64, [Q8_0, Q4_0]), 0, short),
        (cache(2, 1, 32, [Q4_0, F16]), 16, short),
        (cache(4, 1, 512, [F16, F16]), 512, short),
        (latent(3, 576, 512, F16), 64, short),
        (latent(5, 64, 32, Q8_0), 32, short),
        (latent(5, 96, 64, Q4_0), 32, short),
        (latent(5, 96, 64, Q4_0), 0, short),
        (latent(2, 40, 32, F32), 8, short),
        (in_ring(5, cache(2, 1, 16, [F32, F32])), 16, long),
        (in_ring(58, cache(4, 2, 64, [F16, F16])), 64, long),
        (in_ring(150, cache(2, 2, 32, [Q8_0, Q4_0])), 16, long),
    ] {
        let mut walk = Walk::new(rig, shape, rotated)?;
        for &tokens in steps {
            walk.attend(rig, tokens)?;
        }
        walk.go_back(9);
        walk.attend(rig, 2)?;
        walk.move_house(rig)?;
        walk.attend(rig, 1)?;
        walk.attend(rig, 20)?;
    }
    Ok(())
}

pub(super) fn sparse(rig: &mut Rig) -> Outcome {
    use DType::{F16, F32, Q4_0, Q8_0};
    rig.require_extension("sparse attention", |claimed| claimed.sparse_attention && claimed.compact_kv)?;
    for (shape, rotated, sparsity) in [
        (cache(24, 2, 256, [F16, F16]), 64, Sparsity { pool: 4, budget: 5 }),
        (cache(3, 3, 40, [F32, F32]), 16, Sparsity { pool: 4, budget: 100 }),
        (cache(4, 2, 32, [Q8_0, Q4_0]), 16, Sparsity { pool: 16, budget: 4 }),
        (latent(20, 512, 512, F16), 0, Sparsity { pool: 4, budget: 16 }),
        (latent(3, 64, 64, Q4_0), 0, Sparsity { pool: 1, budget: 7 }),
    ] {
        let mut walk = Walk::new(rig, KvCache { sparse: true, ..shape }, rotated)?;
        walk.attend(rig, 1)?;
        walk.attend(rig, sparsity.pool * sparsity.budget - 2)?;
        for tokens in [1, 45, 1, 3] {
            walk.attend_sparsely(rig, tokens, sparsity)?;
        }
        walk.go_back(9);
        walk.attend_sparsely(rig, 2, sparsity)?;
        walk.move_house(rig)?;
        walk.attend_sparsely(rig, 1, sparsity)?;
    }
    Ok(())
}
