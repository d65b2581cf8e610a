//! Several residual streams.

use super::light::{BlockResult, EPSILON, Normed};
use crate::Op;
use crate::conformance::cases::{FLOAT, map_rows};
use crate::conformance::optional::Reader;
use crate::conformance::reference::{add_scaled, dot, sigmoid, softmax};
use crate::conformance::{Failure, Outcome, Rig, Rows};
use crate::op::{GateByMatch, GateStreams, Sinkhorn, StreamLogits, WeighStreams, WriteStreams};

#[derive(Clone, Copy, Debug)]
struct Size {
    rows: usize,
    streams: usize,
    width: usize,
}

const SIZES: [Size; 3] = [
    Size { rows: 1, streams: 4, width: 4096 },
    Size { rows: 37, streams: 3, width: 96 },
    Size { rows: 3, streams: 8, width: 200 },
];

/// Returns the logits after their factors and biases, too.
fn random_logits(rig: &mut Rig, rows: usize, count: usize) -> Result<(Rows, StreamLogits), Failure> {
    let raw = map_rows(&rig.random(rows, count), |_, row| add_scaled(row, 3.0, row));
    let (affine, affine_view) = rig.put_random(1, 2 * count)?;
    let logits =
        map_rows(&raw, |_, row| (0..count).map(|at| affine[0][at] * row[at] + affine[0][count + at]).collect());
    Ok((logits, StreamLogits::new(rig.put(&raw)?, affine_view)))
}

fn weighted_sum(streams: &[f32], weights: &[f32]) -> Vec<f32> {
    let width = streams.len() / weights.len();
    streams.chunks(width).zip(weights).fold(vec![0.0; width], |sum, (stream, &weight)| add_scaled(&sum, weight, stream))
}

pub(super) fn gate(rig: &mut Rig) -> Outcome {
    for size @ Size { rows, streams: count, width } in SIZES {
        let case = format!("gating streams, {size:?}");
        let (streams, streams_view) = rig.put_random(rows, count * width)?;
        let (gates, gates_view) = rig.put_random(rows, count * width)?;
        let (_, output) = rig.put_random(rows, width)?;
        let (_, product) = rig.put_random(rows, 64)?;
        let reader = Reader::of_width(rig, width)?;
        let want = map_rows(&streams, |at, row| {
            let gated: Vec<f32> = row.iter().zip(&gates[at]).map(|(value, &gate)| sigmoid(gate) * value).collect();
            weighted_sum(&gated, &vec![1.0 / count as f32; count])
        });
        rig.offer(&case, Op::GateStreams(GateStreams::new(streams_view, gates_view, output)))?;
        if let Some(reader) = reader {
            reader.expect(rig, &case, output, &want, product)?;
        }
        rig.compare(&case, output, &want, FLOAT)?;
    }
    Ok(())
}

pub(super) fn weigh(rig: &mut Rig) -> Outcome {
    let floor = 0.05;
    for size @ Size { rows, streams: count, width } in SIZES {
        let case = format!("weighing streams, {size:?}");
        let (streams, streams_view) = rig.put_random(rows, count * width)?;
        let (logits, logit_views) = random_logits(rig, rows, count)?;
        let normed = Normed::random(rig, rows, width, width)?;
        let sums = map_rows(&streams, |at, row| {
            weighted_sum(row, &logits[at].iter().map(|&logit| sigmoid(logit) + floor).collect::<Vec<_>>())
        });
        let op = WeighStreams::new(streams_view, logit_views, floor, normed.norm.weight, EPSILON, normed.norm.output);
        rig.offer(&case, Op::WeighStreams(op))?;
        normed.expect(rig, &case, &sums)?;
    }
    Ok(())
}

/// The mix, as `[from][to]`.
fn sinkhorn(logits: &[f32], count: usize, Sinkhorn { iterations, epsilon }: Sinkhorn) -> Rows {
    let first_row = |logits| softmax(logits).iter().map(|share| share + epsilon).collect();
    let mut mix: Rows = logits.chunks(count).map(first_row).collect();
    for iteration in 0..iterations {
        if iteration > 0 {
            mix =
                map_rows(&mix, |_, row| row.iter().map(|share| share / (row.iter().sum::<f32>() + epsilon)).collect());
        }
        let column_sums: Vec<f32> = (0..count).map(|to| mix.iter().map(|row| row[to]).sum()).collect();
        mix =
            map_rows(&mix, |_, row| row.iter().zip(&column_sums).map(|(share, sum)| share / (sum + epsilon)).collect());
    }
    mix
}

fn written(streams: &[f32], result: &[f32], logits: &[f32], mixing: Option<Sinkhorn>) -> Vec<f32> {
    let count = streams.len() / result.len();
    let mix = match mixing {
        Some(how) => sinkhorn(&logits[count..], count, how),
        None => (0..count).map(|from| (0..count).map(|to| f32::from(from == to)).collect()).collect(),
    };
    let stream = |to: usize| {
        let shares: Vec<f32> = mix.iter().map(|row| row[to]).collect();
        add_scaled(&weighted_sum(streams, &shares), 2.0 * sigmoid(logits[to]), result)
    };
    (0..count).flat_map(stream).collect()
}

pub(super) fn write(rig: &mut Rig) -> Outcome {
    for size @ Size { rows, streams: count, width } in SIZES {
        for (mixing, has_extra, span) in [
            (None, true, Some(width)),
            (Some(Sinkhorn::new(20, 1e-6)), false, Some(count * width)),
            (Some(Sinkhorn::new(2, 0.01)), true, None),
        ] {
            let case = format!("writing streams, {size:?}, {mixing:?}");
            let result = BlockResult::random(rig, rows, width, has_extra)?;
            let (start, streams) = rig.put_random(rows, count * width)?;
            let pairs = if mixing.is_some() { count * count } else { 0 };
            let (logits, logit_views) = random_logits(rig, rows, count + pairs)?;
            let normed = span.map(|span| Normed::random(rig, rows, count * width, span)).transpose()?;
            let plain = WriteStreams::new(result.addend, logit_views, mixing, streams);
            let next = normed.as_ref().map(|normed| normed.norm);
            rig.offer(&case, Op::WriteStreams(WriteStreams { extra: result.extra, next, ..plain }))?;

            let want = map_rows(&start, |at, row| written(row, &result.total[at], &logits[at], mixing));
            if let Some(normed) = normed {
                normed.expect(rig, &case, &want)?;
            }
            rig.compare(&case, streams, &want, FLOAT)?;
            result.expect_cleared(rig, &case)?;
        }
    }
    Ok(())
}

pub(super) fn gate_by_match(rig: &mut Rig) -> Outcome {
    for size @ Size { rows, streams: count, width } in SIZES {
        let case = format!("gating by match, {size:?}");
        let mut queries = rig.random(rows, count * width);
        queries[0][..width].fill(0.0);
        let (keys, keys_view) = rig.put_random(rows, count * width)?;
        let (values, value_view) = rig.put_random(rows, width)?;
        let (_, output) = rig.put_random(rows, count * width)?;
        let want = map_rows(&values, |at, value| {
            let gated = |(query, key): (&[f32], &[f32])| {
                let matched = dot(query, key) / (width as f32).sqrt();
                let root = matched.abs().max(GateByMatch::LEAST_MATCH).sqrt();
                let gate = if matched == 0.0 { 0.0 } else { root.copysign(matched) };
                weighted_sum(value, &[sigmoid(gate)])
            };
            queries[at].chunks(width).zip(keys[at].chunks(width)).flat_map(gated).collect()
        });
        let op = GateByMatch::new(rig.put(&queries)?, keys_view, value_view, output);
        rig.offer(&case, Op::GateByMatch(op))?;
        rig.compare(&case, output, &want, FLOAT)?;
    }
    Ok(())
}
