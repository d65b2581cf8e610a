//! The indexer of sparse attention.

use candle_core::{Result, Tensor};
use hotseat_backend_api::op::{ChoosePools, PoolKeys, Pooling, RopePairs};

use super::attention::rotate;
use super::{normalised, softmax};
use crate::strict::{self, Bind};

pub(crate) fn pool_keys(op: &PoolKeys, bind: Bind) -> Result<()> {
    let pool = op.pool();
    let earlier = op.position % pool;
    let state = bind(op.state).get()?.reshape((pool, ()))?;
    // From the start of the first token's pool.
    let mut inputs = bind(op.input).get()?;
    if earlier > 0 {
        inputs = Tensor::cat(&[state.narrow(0, 0, earlier)?, inputs], 0)?;
    }

    let pools = op.completed().len();
    if pools > 0 {
        let complete = inputs.narrow(0, 0, pools * pool)?.reshape((pools, pool, ()))?;
        bind(op.keys).slice_rows(op.completed()).set(&keys_of(&complete, op, bind)?)?;
    }
    let unfinished = (earlier + op.input.rows) % pool;
    if unfinished > 0 {
        let places = op.state.slice_columns(0..unfinished * op.input.width);
        bind(places).set(&inputs.narrow(0, pools * pool, unfinished)?)?;
    }
    Ok(())
}

/// `inputs` are `[pool, token, column]`.
fn keys_of(inputs: &Tensor, op: &PoolKeys, bind: Bind) -> Result<Tensor> {
    let dim = op.keys.width;
    match op.pooling {
        Pooling::Mean { rotation } => {
            let last_token = |pool: usize| ((pool + 1) * op.pool() - 1 - op.position) as u32;
            let rotations = strict::select(&bind(rotation).get()?, &Vec::from_iter(op.completed().map(last_token)), 0)?;
            let keys = normalised(&inputs.mean(1)?, bind(op.norm), dim, op.epsilon)?;
            rotate(&keys.unsqueeze(1)?, &rotations, RopePairs::Halves)
        }
        Pooling::Gated { biases } => {
            let raw = inputs.narrow(2, 0, dim)?.reshape(((), dim))?;
            let centred = raw.broadcast_sub(&raw.mean_keepdim(1)?)?;
            let scaled = normalised(&centred, bind(op.norm.slice_columns(0..dim)), dim, op.epsilon)?;
            let keys = scaled.broadcast_add(&bind(op.norm.slice_columns(dim..2 * dim)).get()?)?;
            let gates = inputs.narrow(2, dim, dim)?.broadcast_add(&bind(biases).get()?.reshape(((), dim))?)?;
            (softmax(&gates, 1)? * keys.reshape(gates.shape())?)?.sum(1)
        }
        other => candle_core::bail!("no twin pools as {other:?}"),
    }
}

/// Reads each token's scores back and sorts them on the host, since neither device's sort promises an order for ties.
pub(crate) fn choose_pools(op: &ChoosePools, bind: Bind) -> Result<()> {
    let tokens = op.output.rows;
    let mut queries = bind(op.queries).get()?.reshape((tokens, op.heads(), ()))?;
    if let Some(rotation) = op.rotation {
        queries = rotate(&queries, &bind(rotation).get()?, RopePairs::Halves)?;
    }
    let keys = bind(op.keys).slice_rows(0..op.candidates(tokens - 1)).get()?;

    let mut chosen = Vec::new();
    for token in 0..tokens {
        let mut matches =
            strict::matmul(&queries.get(token)?, &keys.narrow(0, 0, op.candidates(token))?, true)?.relu()?;
        if let Some(weights) = op.head_weights {
            matches = matches.broadcast_mul(&bind(weights).slice_rows(token..token + 1).get()?.t()?)?;
        }
        let scores = strict::download::<f32>(&[matches.sum(0)?])?;
        let mut pools = Vec::from_iter(0..scores.len());
        // The sort is stable, and adding zero turns −0 into 0.
        pools.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
        pools.truncate(op.output.width);
        pools.sort_unstable();
        chosen.extend(pools.into_iter().map(|pool| pool as f32));
    }
    bind(op.output).set(&Tensor::new(chosen, keys.device())?)
}
