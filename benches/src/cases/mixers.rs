//! The operations that mix tokens, through what a sequence remembers.

use anyhow::Result;
use hotseat_backend_api::op::{
    Attention, ChannelDeltaRule, ChoosePools, Convolve, DeltaHeads, DeltaRule, KvCache, PoolKeys, Pooling, RopePairs,
    SparseAttention, State,
};
use hotseat_backend_api::{DType, Op};

use super::{Case, Demand, EPSILON};
use crate::Rig;

/// The dimensions of a head that rope turns.
pub(super) const ROTATED: usize = 64;
/// For each float of its state, the delta rule does one product to fade it, and a multiply-add each to predict, to
/// correct and to read.
const DELTA_RULE_FLOPS: usize = 7;
const CONVOLUTION_TAPS: usize = 4;

// The indexer of sparse attention, as in Flash-Next.
const POOL_TOKENS: usize = 4;
const INDEX_HEADS: usize = 4;
const INDEX_DIM: usize = 128;
/// A token attends to one in so many pools.
const SPARSITY: usize = 4;

/// The heads of ordinary attention, with a cache of this type.
pub fn grouped_heads(dtype: DType, context: usize) -> KvCache {
    let mut cache = KvCache::new(16, 2, 256, context);
    cache.key_type = dtype;
    cache.value_type = dtype;
    cache
}

/// The heads of latent attention, as in GLM-4.7-Flash.
pub fn latent_heads(context: usize) -> KvCache {
    let mut cache = KvCache::new(20, 1, 576, context);
    cache.latent = Some(512);
    cache
}

pub(super) fn delta_heads() -> DeltaHeads {
    DeltaHeads::new(16, 32, 128, 128)
}

/// Attention of the last tokens that a new cache has room for.
fn last_attention(rig: &mut Rig, cache: KvCache, tokens: usize) -> Result<Attention> {
    let qkv = rig.activations(tokens, cache.qkv_width())?;
    // Beside a cache of four bits, rope is part of the Hadamard transform.
    let rotation =
        if cache.key_type == DType::Q4_0 { qkv.slice_columns(0..0) } else { rig.activations(tokens, ROTATED)? };
    let output = rig.zeros(tokens, cache.heads * cache.value_dim())?;
    let state = rig.backend.create_state(&State::KvCache(cache))?;
    Ok(Attention::new(qkv, rotation, RopePairs::Halves, state, cache.context - tokens, 0.1, output))
}

/// Attention of the tokens that fill a cache.
pub fn attention(rig: &mut Rig, cache: KvCache, tokens: usize) -> Result<Case> {
    // A token sees itself and those before it. Products that the causal mask throws away do not count.
    let pairs: usize = (cache.context - tokens + 1..=cache.context).sum();
    let flops = 2 * pairs * cache.heads * (cache.head_dim + cache.value_dim());
    let demand = Demand { tokens, held_bytes: cache.bytes(), moved_bytes: cache.bytes(), flops };
    Case::heavy(rig, demand, |rig| Ok(Op::Attention(last_attention(rig, cache, tokens)?)))
}

/// The pools that a token of sparse attention sees.
fn budget(rig: &Rig) -> usize {
    rig.sizes.depth / POOL_TOKENS / SPARSITY
}

pub(crate) fn sparse_attention(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let mut cache = grouped_heads(DType::F16, rig.sizes.depth);
    cache.sparse = true;
    let budget = budget(rig);
    // The choice is spread evenly over the pools that are complete before the first token.
    let complete_pools = (cache.context - tokens) / POOL_TOKENS;
    let pools: Vec<f32> = (0..budget).map(|nth| (nth * complete_pools / budget) as f32).collect();
    let chosen = rig.holding(tokens, &pools.repeat(tokens))?;

    let flops = 2 * tokens * budget * POOL_TOKENS * cache.heads * (cache.head_dim + cache.value_dim());
    let seen_bytes = cache.bytes() / SPARSITY;
    let demand = Demand { tokens, held_bytes: cache.bytes(), moved_bytes: seen_bytes, flops };
    Case::heavy(rig, demand, |rig| {
        Ok(Op::SparseAttention(SparseAttention::new(last_attention(rig, cache, tokens)?, chosen, POOL_TOKENS)))
    })
}

pub(crate) fn pool_keys(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let input = rig.activations(tokens, INDEX_DIM)?;
    let pooling = Pooling::Mean { rotation: rig.activations(tokens, ROTATED)? };
    let norm = rig.activations(1, INDEX_DIM)?;
    let unfinished = rig.activations(1, POOL_TOKENS * INDEX_DIM)?;
    let keys = rig.zeros(rig.sizes.depth / POOL_TOKENS, INDEX_DIM)?;
    let position = rig.sizes.depth - tokens;
    Ok(Case::light(Op::PoolKeys(PoolKeys::new(input, pooling, norm, EPSILON, position, unfinished, keys))))
}

pub(crate) fn choose_pools(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let queries = rig.activations(tokens, INDEX_HEADS * INDEX_DIM)?;
    let keys = rig.activations(rig.sizes.depth / POOL_TOKENS, INDEX_DIM)?;
    let chosen = rig.zeros(tokens, budget(rig))?;
    let mut choice = ChoosePools::new(queries, keys, POOL_TOKENS, rig.sizes.depth - tokens, chosen);
    choice.rotation = Some(rig.activations(tokens, ROTATED)?);
    Ok(Case::light(Op::ChoosePools(choice)))
}

pub(crate) fn convolve(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let width = delta_heads().qkv_width();
    let input = rig.activations(tokens, width)?;
    let weight = rig.activations(1, CONVOLUTION_TAPS * width)?;
    let state = rig.zeros(1, (CONVOLUTION_TAPS - 1) * width)?;
    let output = rig.zeros(tokens, width)?;
    Ok(Case::light(Op::Convolve(Convolve::new(input, weight, state, false, output))))
}

fn delta_demand(tokens: usize) -> Demand {
    let floats = delta_heads().state_floats();
    let held_bytes = floats * size_of::<f32>();
    // The state is read and written.
    Demand { tokens, held_bytes, moved_bytes: 2 * held_bytes, flops: DELTA_RULE_FLOPS * tokens * floats }
}

/// A delta rule with a state of its own, with `gates` columns of gates and these constants of decay.
fn new_delta_rule(rig: &mut Rig, tokens: usize, gates: usize, decay: &[f32]) -> Result<DeltaRule> {
    let heads = delta_heads();
    let inputs = [rig.activations(tokens, heads.qkv_width())?, rig.activations(tokens, gates)?, rig.holding(1, decay)?];
    let state = rig.zeros(1, heads.state_floats())?;
    let output = rig.zeros(tokens, heads.value_heads * heads.value_dim)?;
    Ok(DeltaRule::new(heads, inputs, state, false, output))
}

/// A gated delta net's memory.
pub fn delta_rule(rig: &mut Rig, tokens: usize) -> Result<Case> {
    let gates = 2 * delta_heads().value_heads;
    // A negative rate keeps the state finite.
    let decay = vec![-0.5; gates];
    Case::heavy(rig, delta_demand(tokens), |rig| Ok(Op::DeltaRule(new_delta_rule(rig, tokens, gates, &decay)?)))
}

pub(crate) fn channel_delta_rule(rig: &mut Rig, tokens: usize) -> Result<Case> {
    const LEAST_LOG: f32 = -5.0;
    let heads = delta_heads();
    let channels = heads.value_heads * heads.key_dim;
    let forget_gates = rig.activations(tokens, channels)?;
    let decay = vec![0.5; heads.value_heads + channels];
    Case::heavy(rig, delta_demand(tokens), |rig| {
        let rule = new_delta_rule(rig, tokens, heads.value_heads, &decay)?;
        Ok(Op::ChannelDeltaRule(ChannelDeltaRule::new(rule, forget_gates, LEAST_LOG)))
    })
}
