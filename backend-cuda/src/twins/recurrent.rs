//! The operations with a state of a fixed size.

use candle_core::{DType, Result, Tensor};
use hotseat_backend_api::View;
use hotseat_backend_api::op::{Convolve, DeltaHeads};

use super::sigmoid;
use crate::delta::{Delta, Fading};
use crate::strict::{self, Bind, Bound};

fn recall(state: Bound, fresh: bool) -> Result<Tensor> {
    if fresh { Tensor::zeros((1, state.view.width), DType::F32, state.buffer.device()) } else { state.get() }
}

pub(crate) fn convolve(op: &Convolve, [input, weight, state, output]: [Bound; 4]) -> Result<()> {
    let (tokens, taps) = (op.input.rows, op.taps());
    let history = Tensor::cat(&[recall(state, op.fresh)?.reshape((taps - 1, ()))?, input.get()?], 0)?;
    let weights = weight.get()?.reshape((taps, ()))?;
    let term = |tap| history.narrow(0, tap, tokens)?.broadcast_mul(&weights.narrow(0, tap, 1)?);
    output.set(&(1..taps).try_fold(term(0)?, |sum, tap| sum + term(tap)?)?.silu()?)?;
    state.set(&history.narrow(0, tokens, taps - 1)?)
}

/// In a form that cannot overflow.
fn softplus(values: &Tensor) -> Result<Tensor> {
    values.relu()? + (values.abs()?.neg()?.exp()? + 1.0)?.log()?
}

/// One token after another, with each head's matrix as `[key dimension, value dimension]`.
pub(crate) fn delta_rule(op: &Delta, bind: Bind) -> Result<()> {
    let DeltaHeads { key_heads, value_heads: heads, key_dim, value_dim, .. } = op.heads;
    let tokens = op.qkv.rows;
    let width = key_heads * key_dim;
    let qkv = bind(op.qkv).get()?;
    let state = bind(op.state);
    let owners: Vec<u32> = (0..heads).map(|head| op.heads.key_head(head) as u32).collect();
    let unit = |first: usize| {
        let vectors = qkv.narrow(1, first, width)?.reshape((tokens, key_heads, key_dim))?;
        let lengths = (vectors.sqr()?.sum_keepdim(2)? + f64::from(Delta::EPSILON))?.sqrt()?;
        strict::select(&vectors.broadcast_div(&lengths)?, &owners, 1)?.unsqueeze(3)
    };
    let (queries, keys) = ((unit(0)? / (key_dim as f64).sqrt())?, unit(width)?);
    let values = qkv.narrow(1, 2 * width, heads * value_dim)?.reshape((tokens, heads, 1, value_dim))?;
    // As `[token, head, key dimension or 1, 1]`.
    let by_head = |view: View| bind(view).get()?.reshape((view.rows, heads, (), 1));
    let learnt = sigmoid(&by_head(op.write_gates)?)?;
    let rates = by_head(op.decay.slice_columns(0..heads))?;
    let forgetting =
        by_head(op.forget_gates)?.broadcast_add(&by_head(op.decay.slice_columns(heads..op.decay.width))?)?;
    let kept = match op.fading {
        Fading::ByHead => softplus(&forgetting)?.broadcast_mul(&rates)?.exp()?,
        Fading::ByChannel { least_log } => {
            (sigmoid(&forgetting.broadcast_mul(&rates)?)? * f64::from(least_log))?.exp()?
        }
    };

    let (mut memory, mut results) = (recall(state, op.fresh)?.reshape((heads, key_dim, value_dim))?, Vec::new());
    for token in 0..tokens {
        let (key, faded) = (keys.get(token)?, memory.broadcast_mul(&kept.get(token)?)?);
        let surprise = (values.get(token)? - faded.broadcast_mul(&key)?.sum_keepdim(1)?)?;
        memory = (faded + key.broadcast_mul(&surprise.broadcast_mul(&learnt.get(token)?)?)?)?;
        results.push(memory.broadcast_mul(&queries.get(token)?)?.sum(1)?);
    }
    bind(op.output).set(&Tensor::stack(&results, 0)?)?;
    state.set(&memory)
}
