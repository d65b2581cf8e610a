//! The cases, by operation.

use rand::Rng;

use super::{Failure, Rig, Rows, reference};
use crate::op::{Add, Attention, Experts, Gate, KvCache, Matmul, RmsNorm, RopePairs, Route, State};
use crate::{DType, Error, ExpertStore, Matrix, Op, PoolId};

type Outcome = Result<(), Failure>;

const FLOAT: f32 = 2e-5;
/// A back end may round activations to 8 bits for quantised weights: 1/254 of uniform inputs, and some luck.
const INT8: f32 = 8e-3;
/// Gated activations have long tails, and a softmax magnifies its scores' errors, so both lose more to that rounding.
const INT8_TWICE: f32 = 3e-2;
const HALF: f32 = 2e-3;

fn map_rows(rows: &Rows, each: impl Fn(usize, &[f32]) -> Vec<f32>) -> Rows {
    rows.iter().enumerate().map(|(at, row)| each(at, row)).collect()
}

pub(super) fn elementwise(rig: &mut Rig) -> Outcome {
    for (rows, width, span) in [(1, 96, 96), (70, 1280, 1280), (5, 200, 40)] {
        let (input, input_view) = rig.put_random(rows, width)?;
        let (weight, weight_view) = rig.put_random(1, width)?;
        let (start, output) = rig.put_random(rows, width)?;

        let want = map_rows(&start, |at, row| reference::add_scaled(row, 1.0, &input[at]));
        rig.expect("add", Op::Add(Add::new(input_view, output)), output, &want, FLOAT)?;

        let want = map_rows(&input, |_, row| reference::rms_norm(row, &weight[0], span, 0.01));
        for output in [output, input_view] {
            let op = RmsNorm::new(input_view, weight_view, output, span, 0.01);
            rig.expect("rms norm", Op::RmsNorm(op), output, &want, FLOAT)?;
        }

        let mut gates = rig.random(rows, 2 * width);
        gates[0][..3].copy_from_slice(&[-200.0, -20.0, 20.0]);
        let want = map_rows(&gates, |_, row| reference::gate(&row[..width], &row[width..]));
        let op = Gate::new(rig.put(&gates)?, output);
        rig.expect("gate", Op::Gate(op), output, &want, FLOAT)?;
    }
    Ok(())
}

pub(super) fn matmul(rig: &mut Rig) -> Outcome {
    for (seed, &dtype) in (0..).zip(DType::ALL) {
        let cols = if dtype.is_float() { 8 * 13 } else { dtype.block_weights() * 3 };
        let matrices = [Matrix::random(dtype, 131, cols, seed)?, Matrix::random(DType::F32, 5, cols, seed)?];
        let ids = [rig.backend.load_matrix(&matrices[0].to_tiled()?)?, rig.backend.load_matrix(&matrices[1])?];
        let untiled = [rig.backend.load_matrix(&matrices[0])?, ids[1]];
        let tolerance = if dtype.is_float() { FLOAT } else { INT8 };
        for tokens in [1, 3, 47] {
            let (input, input_view) = rig.put_random(tokens, cols)?;
            let (start, output) = rig.put_random(tokens, 136)?;
            let product = map_rows(&input, |_, row| matrices.iter().flat_map(|m| reference::matvec(m, row)).collect());

            let want = map_rows(&start, |at, row| reference::add_scaled(row, 3.0, &product[at]));
            let op = Matmul::new(input_view, &untiled, output).scaled(3.0).accumulating();
            rig.expect(
                &format!("accumulating matmul, {dtype}, {tokens} tokens"),
                Op::Matmul(op),
                output,
                &want,
                tolerance,
            )?;

            let op = Matmul::new(input_view, &ids, output);
            rig.expect(&format!("matmul, {dtype}, {tokens} tokens"), Op::Matmul(op), output, &product, tolerance)?;
        }
    }
    Ok(())
}

pub(super) fn attention(rig: &mut Rig) -> Outcome {
    use DType::{F16, F32, Q8_0};
    // Heads, KV heads, head length, rotated length, and the steps as (position, tokens); one step rolls back.
    let short: &[_] = &[(0, 1), (1, 70), (71, 1), (40, 3), (43, 1)];
    let long: &[_] = &[(0, 600), (600, 1), (601, 2)];
    for (heads, kv_heads, head_dim, rotated, pairs, types, steps) in [
        (4, 2, 64, 64, RopePairs::Adjacent, [F16, F16], long),
        (3, 3, 40, 16, RopePairs::Halves, [F32, F32], short),
        (8, 1, 128, 128, RopePairs::Halves, [F16, F32], short),
        (10, 2, 256, 64, RopePairs::Adjacent, [F32, F16], short),
        (4, 2, 96, 96, RopePairs::Halves, [Q8_0, Q8_0], short),
        (2, 1, 32, 16, RopePairs::Adjacent, [F16, Q8_0], short),
    ] {
        let shape =
            KvCache { key_type: types[0], value_type: types[1], ..KvCache::new(heads, kv_heads, head_dim, 603) };
        let state = rig.backend.create_state(&State::KvCache(shape))?;
        let scale = 6.0 / (head_dim as f32).sqrt();
        let mut history = Rows::new();
        for &(position, tokens) in steps {
            let (qkv, qkv_view) = rig.put_random(tokens, shape.qkv_width())?;
            let (rotation, rotation_view) = rig.put_random(tokens, rotated)?;
            let (_, output) = rig.put_random(tokens, heads * head_dim)?;
            history.truncate(position);
            history.extend(map_rows(&qkv, |at, row| reference::rope(&shape, row, &rotation[at], pairs)));
            let want = map_rows(&qkv, |at, _| reference::attend(&shape, &history[..=position + at], scale));
            let op = Attention::new(qkv_view, rotation_view, pairs, state, position, scale, output);
            let tolerance = match types {
                [F32, F32] => FLOAT,
                _ if types.contains(&Q8_0) => INT8_TWICE,
                _ => HALF,
            };
            rig.expect(&format!("attention, {shape:?}, at {position}"), Op::Attention(op), output, &want, tolerance)?;
        }
    }
    Ok(())
}

pub(super) fn route(rig: &mut Rig) -> Outcome {
    for (tokens, experts, top_k, normalise) in
        [(1, 8, 2, true), (33, 60, 4, false), (3, 512, 10, true), (2, 3, 3, false)]
    {
        let mut logits = rig.random(tokens, experts);
        logits[0][1..3].fill(2.0);
        let want = map_rows(&logits, |_, row| reference::route(row, top_k, normalise));
        let (_, routing) = rig.put_random(tokens, 2 * top_k)?;
        let op = Route::new(rig.put(&logits)?, routing, normalise);
        rig.expect(&format!("route, {top_k} of {experts}"), Op::Route(op), routing, &want, 1e-6)?;
    }
    Ok(())
}

const EXPERTS: usize = 5;
const TOP_K: usize = 3;

fn random_experts(rig: &mut Rig, [gate, up, down]: [DType; 3]) -> Result<ExpertStore, Error> {
    let (hidden, width) = (gate.block_weights().max(72), down.block_weights().max(40));
    let (hidden, width) = (hidden.next_multiple_of(gate.block_weights()), width.next_multiple_of(down.block_weights()));
    let mut matrix = |dtype, rows, cols| Matrix::random(dtype, rows, cols, rig.rng.random());
    let expert = |_| Ok([matrix(gate, width, hidden)?, matrix(up, width, hidden)?, matrix(down, hidden, width)?]);
    ExpertStore::new((0..EXPERTS).map(expert).collect::<Result<_, Error>>()?)
}

fn expect_experts(rig: &mut Rig, store: &ExpertStore, pool: PoolId, slots: Option<&[Option<u32>]>) -> Outcome {
    let shape = store.shape();
    for tokens in [1, 2, 67] {
        let (input, input_view) = rig.put_random(tokens, shape.hidden)?;
        let (start, output) = rig.put_random(tokens, shape.hidden)?;
        let routing = map_rows(&rig.random(tokens, EXPERTS), |_, logits| reference::route(logits, TOP_K, true));
        let scale = 100.0; // so that what was in the output hides nothing
        let want = map_rows(&start, |token, start| {
            let (ids, weights) = routing[token].split_at(TOP_K);
            let present =
                ids.iter().zip(weights).filter(|&(&id, _)| slots.is_none_or(|slots| slots[id as usize].is_some()));
            present.fold(start.to_vec(), |sum, (&id, weight)| {
                reference::add_scaled(
                    &sum,
                    scale * weight,
                    &reference::expert(store.matrices(id as usize), &input[token]),
                )
            })
        });
        let op = Experts { slots, ..Experts::new(pool, shape, input_view, rig.put(&routing)?, output, scale) };
        let tolerance = if shape.dtypes.iter().all(|dtype| dtype.is_float()) { FLOAT } else { INT8_TWICE };
        let case = format!("experts, {:?}, {tokens} tokens, slots {slots:?}", shape.dtypes);
        rig.expect(&case, Op::Experts(op), output, &want, tolerance)?;
    }
    Ok(())
}

pub(super) fn experts(rig: &mut Rig) -> Outcome {
    use DType::*;
    for dtypes in [[F32, F32, F32], [BF16, F16, BF16], [Q8_0, Q8_0, Q4_0], [Q4_K, Q4_K, Q6_K], [Q5_K, Q8_0, F16]] {
        let store = random_experts(rig, dtypes)?;
        let (untiled, tiled) = (rig.backend.load_experts(&store)?, rig.backend.load_experts(&store.to_tiled()?)?);
        expect_experts(rig, &store, tiled, None)?;
        expect_experts(rig, &store, untiled, Some(&[None, Some(1), None, None, Some(4)]))?;
    }
    Ok(())
}

pub(super) fn slots(rig: &mut Rig) -> Outcome {
    let store = random_experts(rig, [DType::Q4_K, DType::Q4_K, DType::Q6_K])?;
    let (pool, mut writer) = match rig.backend.create_slots(3, store.shape().bytes()) {
        Err(Error::Unsupported { .. }) => return Ok(()),
        created => created?,
    };
    // The second table rewrites slots that the first has read.
    for table in [[Some(2), None, None, Some(0), None], [None, Some(0), Some(1), None, Some(2)]] {
        for (expert, slot) in table.iter().enumerate().filter_map(|(expert, slot)| Some((expert, (*slot)? as usize))) {
            let mut scratch = Vec::new();
            let (head, tail) = store.slot_bytes(expert, &mut scratch).split_at(1000);
            writer.write(slot, 0, head)?;
            writer.write(slot, head.len(), tail)?;
        }
        expect_experts(rig, &store, pool, Some(&table))?;
    }
    Ok(writer.finish()?)
}

pub(super) fn misuse(rig: &mut Rig) -> Outcome {
    let ((_, narrow), (_, wide)) = (rig.put_random(2, 8)?, rig.put_random(2, 16)?);
    let matrix = [rig.backend.load_matrix(&Matrix::random(DType::F32, 8, 32, 0)?)?];
    let beyond = crate::View { rows: 99, ..narrow };
    for (case, outcome) in [
        ("unequal widths", rig.backend.enqueue(&Op::Add(Add::new(narrow, wide)))),
        ("a matrix that does not fit", rig.backend.enqueue(&Op::Matmul(Matmul::new(wide, &matrix, narrow)))),
        ("a read beyond a buffer", rig.backend.read(&[beyond], &mut Vec::new())),
        ("a write of the wrong length", rig.backend.write(narrow, &[0.0])),
    ] {
        if !matches!(outcome, Err(Error::Invalid(_))) {
            return Err(Failure::Mismatch(format!("{case} was not refused")));
        }
    }
    Ok(())
}
