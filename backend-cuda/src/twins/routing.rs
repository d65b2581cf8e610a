//! Choosing experts.

use candle_core::{DType, Result, Tensor};
use hotseat_backend_api::op::{Route, SigmoidRouting};

use super::{sigmoid, softmax};
use crate::strict::Bound;

/// Taken from a score, it leaves it below all others.
const BARRED: f64 = 1e30;

/// Each row's k largest: their ids as `[row, k]`, and as `[row, k, column]` ones where they are.
///
/// It takes the largest k times over, since neither device's sort promises an order for ties.
fn largest(scores: &Tensor, k: usize) -> Result<(Tensor, Tensor)> {
    let count = scores.dim(1)?;
    let ids = Tensor::arange(0f32, count as f32, scores.device())?.unsqueeze(0)?;
    let (mut left, mut chosen, mut places) = (scores.clone(), Vec::new(), Vec::new());
    for _ in 0..k {
        let beaten = left.broadcast_lt(&left.max_keepdim(1)?)?.to_dtype(DType::F32)?;
        let id = (beaten * count as f64)?.broadcast_add(&ids)?.min_keepdim(1)?;
        let taken = id.broadcast_eq(&ids)?.to_dtype(DType::F32)?;
        left = (left - (&taken * BARRED)?)?;
        chosen.push(id);
        places.push(taken);
    }
    Ok((Tensor::cat(&chosen, 1)?, Tensor::stack(&places, 1)?))
}

/// What to add to scores so that only each row's k largest are left in the running.
fn bar_all_but(scores: &Tensor, k: usize) -> Result<Tensor> {
    (largest(scores, k)?.1.sum(1)? - 1.0)? * BARRED
}

/// Bars the experts whose groups are not kept.
fn in_best_groups(scores: Tensor, how: SigmoidRouting) -> Result<Tensor> {
    if how.kept_groups == how.groups {
        return Ok(scores);
    }
    let tokens = scores.dim(0)?;
    let by_group = scores.reshape((tokens * how.groups, ()))?;
    let best_two = (largest(&by_group, 2)?.1.sum(1)? * &by_group)?.sum(1)?.reshape((tokens, ()))?;
    by_group.broadcast_add(&bar_all_but(&best_two, how.kept_groups)?.reshape(((), 1))?)?.reshape((tokens, ()))
}

pub(crate) fn route(op: &Route, [logits, routing]: [Bound; 2], bias: Option<Bound>) -> Result<()> {
    let (logits, top_k) = (logits.get()?, op.routing.width / 2);
    let (ranked, shares) = if let Some((how, bias)) = op.sigmoid.zip(bias) {
        let shares = sigmoid(&logits)?;
        let scores = in_best_groups(shares.broadcast_add(&bias.get()?)?, how)?;
        ((logits + bar_all_but(&scores, top_k)?)?, shares)
    } else {
        let shares = softmax(&logits, 1)?;
        (logits, shares)
    };
    let (ids, places) = largest(&ranked, top_k)?;
    let weights = places.broadcast_mul(&shares.unsqueeze(1)?)?.sum(2)?;
    let weights = if op.normalise { weights.broadcast_div(&(weights.sum_keepdim(1)? + 1e-20)?)? } else { weights };
    routing.set(&Tensor::cat(&[ids, weights], 1)?)
}
