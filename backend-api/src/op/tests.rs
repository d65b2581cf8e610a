//! What the checks say. The conformance suite shows what they accept.

use super::*;
use crate::{MatrixId, StateId};

const FREED: usize = 9;

fn view(buffer: usize, rows: usize, width: usize) -> View {
    View::new(BufferId(buffer), rows, width)
}

#[track_caller]
fn assert_refused(op: Op, start: &str) {
    let error = op.check(|id| if id.0 == FREED { 0 } else { 100 }).unwrap_err().to_string();
    assert!(error.starts_with(start), "{error}");
}

#[test]
fn a_view_in_the_wrong_place_is_named() {
    let add_from = |input| Op::Add(Add::new(input, view(0, 2, 8)));
    assert_refused(add_from(view(1, 3, 8)), "Add.input: expected a row count of 2 (one for each token), got 3");
    assert_refused(add_from(view(0, 2, 8)), "Add.input: expected a buffer other than that of `output`");
    assert_refused(add_from(view(1, 2, 51)), "Add.input: expected rows that are not empty, do not overlap and end");
    assert_refused(add_from(view(FREED, 2, 8)), "Add.input: expected a buffer that is not empty, freed");

    let shifted = view(1, 2, 12).slice_columns(2..10);
    assert_refused(
        Op::Matmul(Matmul::new(shifted, &[], view(0, 2, 8))),
        "Matmul.input: expected an offset and a stride that are multiples of 4, got 2 and 12",
    );
    assert_refused(
        Op::Convolve(Convolve::new(view(1, 2, 8), view(2, 1, 16), view(1, 1, 8), true, view(0, 2, 8))),
        "Convolve.input: expected a buffer other than that of `state`",
    );
}

#[test]
fn a_figure_that_does_not_divide_is_named() {
    assert_refused(
        Op::RmsNorm(RmsNorm::new(view(0, 2, 8), view(1, 1, 8), view(0, 2, 8), 3, 0.0)),
        "RmsNorm.output: expected a width that is a multiple of 3 (the span), got 8",
    );
    assert_refused(
        Op::Route(Route::new(view(1, 1, 8), view(0, 1, 6), true).by_sigmoid(view(2, 1, 8), 4, 1)),
        "Route.routing: expected at most 2 chosen experts (those of the kept groups), got 3",
    );
    let error = KvCache::new(6, 4, 64, 10).check().unwrap_err();
    assert_eq!(error.to_string(), "KvCache.heads: expected a positive multiple of the 4 KV heads, got 6");
}

#[test]
fn what_does_not_fit_the_weights_or_the_cache_is_named() {
    let matmul = Matmul::new(view(1, 1, 8), &[MatrixId(3), MatrixId(4)], view(0, 1, 8));
    let error = matmul.check_weights(|_| Some((5, 8))).unwrap_err();
    assert_eq!(error.to_string(), "Matmul.output: expected a width of 10 (the rows of all the matrices), got 8");

    let op = Attention::new(view(1, 3, 24), view(2, 3, 8), RopePairs::Halves, StateId(0), 8, 1.0, view(0, 3, 8));
    let error = KvCache::new(1, 1, 8, 10).check_use(&op).unwrap_err().to_string();
    assert_eq!(error, "Attention.position: expected tokens that end within the context of 10, got 3 from position 8");
}

#[test]
fn the_qkv_row_is_as_drawn() {
    let plain = KvCache::new(4, 2, 8, 1);
    assert_eq!(plain.query_columns(3), [24..32, 0..0]);
    assert_eq!(plain.key_columns(1), 40..48);
    assert_eq!(plain.value_columns(1), 56..64);
    assert_eq!(plain.qkv_width(), 64);

    let latent = KvCache { latent: Some(16), ..KvCache::new(2, 1, 24, 1) };
    assert_eq!(latent.query_columns(1), [40..48, 16..32]);
    assert_eq!(latent.key_columns(0), 48..72);
    assert_eq!(latent.value_columns(0), 56..72);
    assert_eq!(latent.qkv_width(), 72);
}
