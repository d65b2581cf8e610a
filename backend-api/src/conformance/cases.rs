//! The cases, by operation.

use rand::Rng;

use super::{Failure, Outcome, Rig, Rows, reference};
use crate::op::{
    Activation, Add, Attention, Convolve, DeltaHeads, DeltaRule, Experts, Gate, KvCache, Matmul, RmsNorm, RopePairs,
    Route, State,
};
use crate::{DType, Error, ExpertStore, Matrix, Op, PoolId};

pub(super) const FLOAT: f32 = 2e-5;
/// A back end may round activations to 8 bits for quantised weights: 1/254 of uniform inputs, and some luck.
pub(super) const INT8: f32 = 8e-3;
/// Gated activations have long tails, and a softmax magnifies its scores' errors, so both lose more to that rounding.
pub(super) const INT8_TWICE: f32 = 3e-2;
const HALF: f32 = 2e-3;

pub(super) const CLAMPED: Activation = Activation::Clamped { slope: 1.7, limit: 0.6 };

pub(super) fn map_rows(rows: &Rows, each: impl Fn(usize, &[f32]) -> Vec<f32>) -> Rows {
    rows.iter().enumerate().map(|(at, row)| each(at, row)).collect()
}

pub(super) fn elementwise(rig: &mut Rig) -> Outcome {
    for (rows, width, span) in [(1, 96, 96), (70, 1280, 1280), (5, 200, 40)] {
        let (input, input_view) = rig.put_random(rows, width)?;
        let (weight, weight_view) = rig.put_random(1, width)?;
        let (start, output) = rig.put_random(rows, width)?;

        let want = map_rows(&start, |at, row| reference::add_scaled(row, 1.0, &input[at]));
        rig.expect("add", Op::Add(Add::new(input_view, output)), output, &want, FLOAT)?;
        let want = map_rows(&want, |_, row| reference::add_scaled(row, 1.0, &weight[0]));
        rig.expect("add a bias", Op::Add(Add::new(weight_view, output)), output, &want, FLOAT)?;

        let want = map_rows(&input, |_, row| reference::rms_norm(row, &weight[0], span, 0.01));
        for output in [output, input_view] {
            let op = RmsNorm::new(input_view, weight_view, output, span, 0.01);
            rig.expect("rms norm", Op::RmsNorm(op), output, &want, FLOAT)?;
        }

        let mut gates = rig.random(rows, 2 * width);
        gates[0][..3].copy_from_slice(&[-200.0, -20.0, 20.0]);
        let both = rig.put(&gates)?;
        for (activation, columns) in [(Activation::Silu, 0..width), (CLAMPED, 0..width), (Activation::Sigmoid, 3..4)] {
            let want = map_rows(&gates, |_, row| reference::gate(activation, &row[columns.clone()], &row[width..]));
            let op = Gate::new(both.slice_columns(columns), both.slice_columns(width..2 * width), activation, output);
            rig.expect(&format!("gate, {activation:?}"), Op::Gate(op), output, &want, FLOAT)?;
        }
    }
    Ok(())
}

/// The weight types that a back end need not have.
pub(super) const NEWER_TYPES: [DType; 2] = [DType::Q2_0, DType::NVFP4];

pub(super) fn matmul(rig: &mut Rig) -> Outcome {
    for (seed, &dtype) in (0..).zip(DType::ALL) {
        if !NEWER_TYPES.contains(&dtype) {
            matmul_of_type(rig, dtype, seed)?;
        }
    }
    Ok(())
}

pub(super) fn matmul_of_type(rig: &mut Rig, dtype: DType, seed: u64) -> Outcome {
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
    Ok(())
}

/// Rows of more than 4,096 weights, whose activations a GPU takes a stretch at a time.
pub(super) fn matmul_of_long_rows(rig: &mut Rig) -> Outcome {
    for (dtype, cols, tolerance) in [(DType::F16, 4200, FLOAT), (DType::Q8_0, 4192, INT8), (DType::Q4_K, 8448, INT8)] {
        let matrix = Matrix::random(dtype, 40, cols, 0)?;
        let ids = [rig.backend.load_matrix(&matrix)?];
        for tokens in [1, 9] {
            let (input, input_view) = rig.put_random(tokens, cols)?;
            let (_, output) = rig.put_random(tokens, matrix.rows())?;
            let want = map_rows(&input, |_, row| reference::matvec(&matrix, row));
            let op = Op::Matmul(Matmul::new(input_view, &ids, output));
            rig.expect(&format!("matmul of long rows, {dtype}, {tokens} tokens"), op, output, &want, tolerance)?;
        }
    }
    Ok(())
}

pub(super) fn matmul_in_heads(rig: &mut Rig) -> Outcome {
    for (dtype, cols, tolerance) in [(DType::F32, 40, FLOAT), (DType::BF16, 64, FLOAT), (DType::Q8_0, 96, INT8)] {
        let matrix = Matrix::random(dtype, 5 * 72, cols, 0)?.in_heads(5)?;
        let ids = [rig.backend.load_matrix(&matrix.to_tiled()?)?];
        for tokens in [1, 37] {
            let ((input, input_view), (_, output)) =
                (rig.put_random(tokens, 5 * cols)?, rig.put_random(tokens, 5 * 72)?);
            let want = map_rows(&input, |_, row| reference::matvec(&matrix, row));
            let op = Op::Matmul(Matmul::new(input_view, &ids, output));
            rig.expect(&format!("matmul in heads, {dtype}, {tokens} tokens"), op, output, &want, tolerance)?;
        }
    }
    Ok(())
}

/// What the coarser of a cache's two types allows. The reference rounds to `Q4_0` itself, but a number that lies on the
/// edge between two quants may go either way.
pub(super) fn attention_tolerance(shape: &KvCache) -> f32 {
    match [shape.key_type, shape.value_type] {
        [DType::F32, DType::F32] => FLOAT,
        [DType::Q8_0 | DType::Q4_0, _] | [_, DType::Q8_0 | DType::Q4_0] => INT8_TWICE,
        _ => HALF,
    }
}

pub(super) fn attention(rig: &mut Rig) -> Outcome {
    use DType::{F16, F32, Q8_0};
    use RopePairs::{Adjacent, Halves};
    // The steps as (position, tokens); one step rolls back.
    let short: &[_] = &[(0, 1), (1, 70), (71, 1), (40, 3), (43, 1)];
    let long: &[_] = &[(0, 600), (600, 1), (601, 2)];
    let heads = |heads, kv_heads, head_dim| KvCache::new(heads, kv_heads, head_dim, 603);
    for (shape, rotated, pairs, types, has_sinks, steps) in [
        (heads(4, 2, 64), 64, Adjacent, [F16, F16], false, long),
        (heads(3, 3, 40), 16, Halves, [F32, F32], true, short),
        (heads(8, 1, 128), 128, Halves, [F16, F32], false, short),
        (heads(10, 2, 256), 64, Adjacent, [F32, F16], false, short),
        (heads(4, 2, 96), 96, Halves, [Q8_0, Q8_0], false, short),
        (heads(2, 1, 32), 16, Adjacent, [F16, Q8_0], false, short),
        (KvCache { window: Some(520), ..heads(2, 1, 16) }, 16, Halves, [F32, F32], true, long),
        (KvCache { window: Some(5), ..heads(2, 1, 16) }, 16, Halves, [F32, F32], false, long),
        (KvCache { latent: Some(512), ..heads(3, 1, 576) }, 64, Adjacent, [F16, F16], false, short),
        (KvCache { latent: Some(32), ..heads(5, 1, 64) }, 32, Halves, [Q8_0, Q8_0], false, short),
    ] {
        let shape = KvCache { key_type: types[0], value_type: types[1], ..shape };
        let state = rig.backend.create_state(&State::KvCache(shape))?;
        let scale = 6.0 / (shape.head_dim as f32).sqrt();
        let sinks = map_rows(&rig.random(1, shape.heads), |_, row| reference::add_scaled(row, 5.0, row));
        let (sinks, sinks_view) = has_sinks.then_some((&*sinks[0], rig.put(&sinks)?)).unzip();
        let mut history = Vec::new();
        for &(position, tokens) in steps {
            let (qkv, qkv_view) = rig.put_random(tokens, shape.qkv_width())?;
            let (rotation, rotation_view) = rig.put_random(tokens, rotated)?;
            let (_, output) = rig.put_random(tokens, shape.heads * shape.value_dim())?;
            history.truncate(position);
            history
                .extend(qkv.iter().zip(&rotation).map(|(qkv, turn)| reference::Token::new(&shape, qkv, turn, pairs)));
            let want = map_rows(&qkv, |at, _| reference::attend(&shape, &history[..=position + at], scale, sinks));
            let op = Attention {
                sinks: sinks_view,
                ..Attention::new(qkv_view, rotation_view, pairs, state, position, scale, output)
            };
            let tolerance = attention_tolerance(&shape);
            rig.expect(&format!("attention, {shape:?}, at {position}"), Op::Attention(op), output, &want, tolerance)?;
        }
    }
    Ok(())
}

/// Tokens, and whether they are the first. The state starts as noise.
pub(super) const RECURRENT_STEPS: [(usize, bool); 5] = [(1, true), (2, false), (300, false), (1, false), (9, true)];

pub(super) fn convolve(rig: &mut Rig) -> Outcome {
    convolve_with(rig, 200, 4)?;
    convolve_with(rig, 8, 2)
}

pub(super) fn convolve_with(rig: &mut Rig, width: usize, taps: usize) -> Outcome {
    let ((weight, weight_view), (_, state)) =
        (rig.put_random(1, taps * width)?, rig.put_random(1, (taps - 1) * width)?);
    let mut history = Rows::new();
    for (tokens, fresh) in RECURRENT_STEPS {
        let ((input, input_view), (_, output)) = (rig.put_random(tokens, width)?, rig.put_random(tokens, width)?);
        let earlier = if fresh { 0 } else { history.len() };
        history.splice(earlier.., input.clone());
        let want = map_rows(&input, |at, _| reference::convolve(&history[..=earlier + at], &weight[0]));
        let op = Op::Convolve(Convolve::new(input_view, weight_view, state, fresh, output));
        rig.expect(&format!("convolve, {taps} taps, {tokens} tokens"), op, output, &want, FLOAT)?;
    }
    Ok(())
}

pub(super) fn delta_rule(rig: &mut Rig) -> Outcome {
    for heads in [DeltaHeads::new(1, 2, 128, 72), DeltaHeads { in_turns: true, ..DeltaHeads::new(2, 6, 24, 16) }] {
        let count = heads.value_heads;
        // One head forgets at once, and the others slowly.
        let mut decay = rig.random(1, 2 * count);
        decay[0][..count].iter_mut().for_each(|rate| *rate = -0.1 * rate.abs());
        decay[0][0] = -16.0;
        let (decay_view, (_, state)) = (rig.put(&decay)?, rig.put_random(1, heads.state_floats())?);
        let mut states = Rows::new();
        for (tokens, fresh) in RECURRENT_STEPS {
            let ((qkv, qkv_view), (gates, gates_view)) =
                (rig.put_random(tokens, heads.qkv_width())?, rig.put_random(tokens, 2 * count)?);
            let (_, output) = rig.put_random(tokens, count * heads.value_dim)?;
            if fresh {
                states = vec![vec![0.0; heads.key_dim * heads.value_dim]; count];
            }
            let want: Rows = qkv
                .iter()
                .zip(&gates)
                .map(|(qkv, gates)| reference::delta_rule(&heads, &mut states, qkv, gates, &decay[0]))
                .collect();
            let op = Op::DeltaRule(DeltaRule::new(heads, [qkv_view, gates_view, decay_view], state, fresh, output));
            rig.expect(&format!("delta rule, {heads:?}, {tokens} tokens"), op, output, &want, FLOAT)?;
        }
    }
    Ok(())
}

pub(super) fn route(rig: &mut Rig) -> Outcome {
    for (tokens, experts, top_k, normalise, groups) in
        [(1, 8, 2, true, [1, 1]), (33, 60, 4, false, [5, 2]), (3, 512, 10, true, [8, 4]), (2, 3, 3, false, [1, 1])]
    {
        let mut logits = rig.random(tokens, experts);
        logits[0][1..3].fill(2.0);
        let ((_, routing), (bias, bias_view)) = (rig.put_random(tokens, 2 * top_k)?, rig.put_random(1, experts)?);
        let op = Route::new(rig.put(&logits)?, routing, normalise);
        let want = map_rows(&logits, |_, row| reference::route(row, top_k, normalise));
        rig.expect(&format!("route, {top_k} of {experts}"), Op::Route(op), routing, &want, 1e-6)?;

        let op = op.by_sigmoid(bias_view, groups[0], groups[1]);
        let want = map_rows(&logits, |_, row| reference::route_by_sigmoid(row, &bias[0], groups, top_k, normalise));
        rig.expect(&format!("route by sigmoid, {top_k} of {experts}"), Op::Route(op), routing, &want, 1e-6)?;
    }
    Ok(())
}

pub(super) const EXPERTS: usize = 5;
const TOP_K: usize = 3;

pub(super) fn random_experts(rig: &mut Rig, [gate, up, down]: [DType; 3]) -> Result<ExpertStore, Error> {
    let (hidden, width) = (gate.block_weights().max(72), down.block_weights().max(40));
    let (hidden, width) = (hidden.next_multiple_of(gate.block_weights()), width.next_multiple_of(down.block_weights()));
    let mut matrix = |dtype, rows, cols| Matrix::random(dtype, rows, cols, rig.rng.random());
    let expert = |_| Ok([matrix(gate, width, hidden)?, matrix(up, width, hidden)?, matrix(down, hidden, width)?]);
    ExpertStore::new((0..EXPERTS).map(expert).collect::<Result<_, Error>>()?)
}

/// Who knows which experts the tokens have chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Routing {
    OnDevice,
    AlsoOnHost,
}

fn expect_experts(rig: &mut Rig, store: &ExpertStore, pool: PoolId, slots: Option<&[Option<u32>]>) -> Outcome {
    expect_experts_for(rig, store, pool, slots, &[1, 2, 67], Routing::OnDevice)
}

pub(super) fn expect_experts_for(
    rig: &mut Rig,
    store: &ExpertStore,
    pool: PoolId,
    slots: Option<&[Option<u32>]>,
    batch_sizes: &[usize],
    known: Routing,
) -> Outcome {
    let shape = store.shape();
    for &tokens in batch_sizes {
        let (input, input_view) = rig.put_random(tokens, shape.hidden)?;
        let (start, output) = rig.put_random(tokens, shape.hidden)?;
        let routing = map_rows(&rig.random(tokens, EXPERTS), |_, logits| reference::route(logits, TOP_K, true));
        let scale = 100.0; // so that what was in the output hides nothing
        let want = map_rows(&start, |token, start| {
            let (ids, weights) = routing[token].split_at(TOP_K);
            let present =
                ids.iter().zip(weights).filter(|&(&id, _)| slots.is_none_or(|slots| slots[id as usize].is_some()));
            present.fold(start.to_vec(), |sum, (&id, weight)| {
                reference::add_scaled(&sum, scale * weight, &reference::expert(store, id as usize, &input[token]))
            })
        });
        let ids: Vec<u16> = routing.iter().flat_map(|row| &row[..TOP_K]).map(|&id| id as u16).collect();
        let chosen = (known == Routing::AlsoOnHost).then_some(&*ids);
        let op = Experts { slots, chosen, ..Experts::new(pool, shape, input_view, rig.put(&routing)?, output, scale) };
        let tolerance = if shape.dtypes.iter().all(|dtype| dtype.is_float()) { FLOAT } else { INT8_TWICE };
        let case = format!("experts, {:?}, {tokens} tokens, slots {slots:?}, routing {known:?}", shape.dtypes);
        rig.expect(&case, Op::Experts(op), output, &want, tolerance)?;
    }
    Ok(())
}

fn biased(rig: &mut Rig, store: ExpertStore) -> Result<ExpertStore, Error> {
    let biases = rig.random(EXPERTS, 2 * store.shape().width + store.shape().hidden).concat();
    store.with_activation(CLAMPED).with_biases(biases)
}

pub(super) fn experts(rig: &mut Rig) -> Outcome {
    use DType::*;
    for dtypes in [
        [F32, F32, F32],
        [BF16, F16, BF16],
        [Q8_0, Q8_0, Q4_0],
        [Q4_K, Q4_K, Q6_K],
        [Q5_K, Q8_0, F16],
        [MXFP4; 3],
        [IQ1_S, IQ2_XXS, IQ3_S],
    ] {
        let store = random_experts(rig, dtypes)?;
        let store = if matches!(dtypes[0], BF16 | MXFP4) { biased(rig, store)? } else { store };
        let (untiled, tiled) = (rig.backend.load_experts(&store)?, rig.backend.load_experts(&store.to_tiled()?)?);
        expect_experts(rig, &store, tiled, None)?;
        expect_experts(rig, &store, untiled, Some(&[None, Some(1), None, None, Some(4)]))?;
    }
    Ok(())
}

/// More than the 4,096 visits to experts that a GPU takes in one pass. Without a table they fill a second pass; with
/// one they might, but do not.
pub(super) fn experts_of_a_large_batch(rig: &mut Rig) -> Outcome {
    let store = random_experts(rig, [DType::Q8_0; 3])?;
    let pool = rig.backend.load_experts(&store)?;
    expect_experts_for(rig, &store, pool, None, &[1500], Routing::OnDevice)?;
    expect_experts_for(rig, &store, pool, Some(&[Some(0), None, Some(2), None, Some(4)]), &[1500], Routing::OnDevice)
}

/// With one expert of the five, some tokens have none. With all and 1,500 tokens, the visits fill a second pass.
pub(super) fn experts_whose_routing_is_known(rig: &mut Rig) -> Outcome {
    use DType::*;
    let one = [None, None, None, Some(3), None];
    let three = [Some(0), None, Some(2), None, Some(4)];
    for dtypes in [[Q8_0; 3], [BF16, F16, BF16]] {
        let store = random_experts(rig, dtypes)?;
        let store = if dtypes[0] == BF16 { biased(rig, store)? } else { store };
        let pool = rig.backend.load_experts(&store)?;
        for slots in [one, three, [None; EXPERTS]] {
            expect_experts_for(rig, &store, pool, Some(&slots), &[1, 3, 150], Routing::AlsoOnHost)?;
        }
        if dtypes[0] == Q8_0 {
            expect_experts_for(rig, &store, pool, None, &[1500], Routing::AlsoOnHost)?;
        }
    }
    Ok(())
}

pub(super) fn slots(rig: &mut Rig) -> Outcome {
    let store = random_experts(rig, [DType::Q4_K, DType::Q4_K, DType::Q6_K])?;
    let store = biased(rig, store)?;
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

    let tiled = store.to_tiled()?;
    writer.write_all(&[(2, tiled.slot_bytes(0, &mut Vec::new())), (0, tiled.slot_bytes(3, &mut Vec::new()))])?;
    let table = [Some(2), None, Some(1), Some(0), None];
    expect_experts_for(rig, &store, pool, Some(&table), &[1, 67], Routing::AlsoOnHost)?;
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
