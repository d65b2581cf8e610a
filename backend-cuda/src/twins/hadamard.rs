//! The Walsh–Hadamard transform, as a product with its matrix.

use candle_core::{Result, Tensor};
use hotseat_backend_api::op::Hadamard;

use super::attention::rotate;
use crate::strict::{self, Bind};

pub(crate) fn transform(op: &Hadamard, bind: Bind) -> Result<()> {
    const SPAN: usize = Hadamard::SPAN;
    let output = bind(op.output);
    output.set(&bind(op.input).get()?)?;
    if let Some(rope) = op.rope {
        let columns = rope.first_column..rope.end_column();
        let heads = bind(op.input.slice_columns(columns.clone())).get()?.reshape(((), rope.heads, rope.head_dim))?;
        let rotated = rotate(&heads, &bind(rope.rotation).get()?, rope.pairs)?;
        bind(op.output.slice_columns(columns)).set(&rotated.flatten_from(1)?)?;
    }

    let spans = output.get()?.reshape(((), SPAN))?;
    let share = (SPAN as f32).sqrt().recip();
    let element = |at: usize| if ((at / SPAN) & (at % SPAN)).count_ones().is_multiple_of(2) { share } else { -share };
    let matrix = Tensor::from_iter((0..SPAN * SPAN).map(element), spans.device())?.reshape((SPAN, SPAN))?;
    output.set(&strict::matmul(&spans, &matrix, true)?.reshape((op.output.rows, ()))?)
}
