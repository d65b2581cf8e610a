//! The cases for several sequences on one device: stepped together, saved, restored and freed. A back end may decline
//! each of them with [`Error::Unsupported`].

use std::ops::Range;

use super::cases::{FLOAT, attention_tolerance};
use super::{Failure, Outcome, Rig, Rows, reference};
use crate::op::{Attention, Convolve, DeltaHeads, DeltaRule, KvCache, RopePairs, State};
use crate::{DType, Error, Op, Result, StateId, View};

pub(super) const CASES: [fn(&mut Rig) -> Outcome; 7] = [
    attention_in_turns,
    convolve_in_turns,
    delta_rule_in_turns,
    saving_and_restoring,
    misuse_of_saving,
    freeing,
    freeing_keeps_the_peak_level,
];

/// For each step, the tokens of the first sequence and of the second. Both pass 64 positions, beyond which a GPU
/// shares one token's attention out through scratch memory.
const STEPS: [[usize; 2]; 4] = [[70, 3], [1, 66], [1, 1], [2, 1]];

const CONTEXT: usize = 150;
const ROTATED_DIMS: usize = 16;
const PAIRS: RopePairs = RopePairs::Halves;
const SCALE: f32 = 0.5;

/// Every type of key and of value, a window, and latent attention.
fn cache_shapes() -> [KvCache; 6] {
    let heads = |heads, kv_heads, head_dim| KvCache::new(heads, kv_heads, head_dim, CONTEXT);
    let all_in = |dtype, shape| KvCache { key_type: dtype, value_type: dtype, ..shape };
    [
        all_in(DType::F16, heads(4, 2, 64)),
        all_in(DType::F32, heads(3, 3, 40)),
        all_in(DType::Q8_0, heads(4, 2, 96)),
        KvCache { value_type: DType::Q8_0, ..heads(2, 1, 32) },
        KvCache { window: Some(5), ..all_in(DType::F32, heads(2, 1, 16)) },
        KvCache { latent: Some(32), ..all_in(DType::Q8_0, heads(5, 1, 64)) },
    ]
}

fn create_cache(rig: &mut Rig, shape: KvCache) -> Result<StateId> {
    rig.backend.create_state(&State::KvCache(shape))
}

/// The rows that each of a step's two sequences has in the step's buffers.
fn rows_of([first, second]: [usize; 2]) -> [Range<usize>; 2] {
    [0..first, first..first + second]
}

/// Random tokens for attention, on the host and on the device, and room for their results.
struct Batch {
    shape: KvCache,
    qkv: Rows,
    rotation: Rows,
    qkv_view: View,
    rotation_view: View,
    output: View,
}

impl Batch {
    fn random(rig: &mut Rig, shape: KvCache, tokens: usize) -> Result<Self, Failure> {
        let (qkv, qkv_view) = rig.put_random(tokens, shape.qkv_width())?;
        let (rotation, rotation_view) = rig.put_random(tokens, ROTATED_DIMS)?;
        let (_, output) = rig.put_random(tokens, shape.heads * shape.value_dim())?;
        Ok(Self { shape, qkv, rotation, qkv_view, rotation_view, output })
    }

    /// Attention for some of the rows, the first of them at `position`.
    fn op_for(&self, rows: Range<usize>, state: StateId, position: usize) -> Op<'static> {
        let qkv = self.qkv_view.slice_rows(rows.clone());
        let rotation = self.rotation_view.slice_rows(rows.clone());
        Op::Attention(Attention::new(qkv, rotation, PAIRS, state, position, SCALE, self.output.slice_rows(rows)))
    }

    /// Attention for all the rows.
    fn op(&self, state: StateId, position: usize) -> Op<'static> {
        self.op_for(0..self.output.rows, state, position)
    }

    /// Adds some of the rows to a sequence's history, and returns their results by the reference.
    fn reference(&self, rows: Range<usize>, history: &mut Vec<reference::Token>) -> Rows {
        let mut results = Rows::new();
        for row in rows {
            history.push(reference::Token::new(&self.shape, &self.qkv[row], &self.rotation[row], PAIRS));
            results.push(reference::attend(&self.shape, history, SCALE, None));
        }
        results
    }

    /// Attends with all the rows, and returns the bits of their results.
    fn run(&self, rig: &mut Rig, state: StateId, position: usize) -> Result<Vec<u32>> {
        // Otherwise an earlier run's results could pass for this one's.
        rig.backend.write(self.output, &vec![0.0; self.output.floats()])?;
        rig.backend.enqueue(&self.op(state, position))?;
        let mut results = Vec::new();
        rig.backend.read(&[self.output], &mut results)?;
        Ok(results.into_iter().map(f32::to_bits).collect())
    }
}

/// Two sequences have different rows of the same buffers, and an operation each, with no wait between the two.
fn attention_in_turns(rig: &mut Rig) -> Outcome {
    for shape in cache_shapes() {
        let states = [create_cache(rig, shape)?, create_cache(rig, KvCache { context: 71, ..shape })?];
        let mut histories = [Vec::new(), Vec::new()];
        for step in STEPS {
            let batch = Batch::random(rig, shape, step.iter().sum())?;
            let mut want = Rows::new();
            for (sequence, rows) in rows_of(step).into_iter().enumerate() {
                let history = &mut histories[sequence];
                rig.backend.enqueue(&batch.op_for(rows.clone(), states[sequence], history.len()))?;
                want.extend(batch.reference(rows, history));
            }
            let case = format!("attention in turns, {shape:?}, {step:?} tokens");
            rig.compare(&case, batch.output, &want, attention_tolerance(&shape))?;
        }
    }
    Ok(())
}

/// As [`attention_in_turns`].
fn convolve_in_turns(rig: &mut Rig) -> Outcome {
    const WIDTH: usize = 200;
    const TAPS: usize = 4;
    let (weight, weight_view) = rig.put_random(1, TAPS * WIDTH)?;
    let noise = rig.random(1, (TAPS - 1) * WIDTH);
    let states = [rig.put(&noise)?, rig.put(&noise)?];
    let mut histories = [Rows::new(), Rows::new()];
    for step in STEPS {
        let (input, input_view) = rig.put_random(step.iter().sum(), WIDTH)?;
        let (_, output) = rig.put_random(input.len(), WIDTH)?;
        let mut want = Rows::new();
        for (sequence, rows) in rows_of(step).into_iter().enumerate() {
            let history = &mut histories[sequence];
            let own_input = input_view.slice_rows(rows.clone());
            let own_output = output.slice_rows(rows.clone());
            let op = Convolve::new(own_input, weight_view, states[sequence], history.is_empty(), own_output);
            rig.backend.enqueue(&Op::Convolve(op))?;
            for row in rows {
                history.push(input[row].clone());
                want.push(reference::convolve(history, &weight[0]));
            }
        }
        rig.compare(&format!("convolve in turns, {step:?} tokens"), output, &want, FLOAT)?;
    }
    Ok(())
}

/// As [`attention_in_turns`].
fn delta_rule_in_turns(rig: &mut Rig) -> Outcome {
    let heads = DeltaHeads { in_turns: true, ..DeltaHeads::new(2, 6, 24, 16) };
    let mut decay = rig.random(1, 2 * heads.value_heads);
    decay[0][..heads.value_heads].fill(-0.05);
    let decay_view = rig.put(&decay)?;
    let noise = rig.random(1, heads.state_floats());
    let states = [rig.put(&noise)?, rig.put(&noise)?];
    let zeros = vec![vec![0.0; heads.key_dim * heads.value_dim]; heads.value_heads];
    let mut reference_states = [zeros.clone(), zeros];
    for (step_index, step) in STEPS.into_iter().enumerate() {
        let tokens = step.iter().sum();
        let (qkv, qkv_view) = rig.put_random(tokens, heads.qkv_width())?;
        let (gates, gates_view) = rig.put_random(tokens, 2 * heads.value_heads)?;
        let (_, output) = rig.put_random(tokens, heads.value_heads * heads.value_dim)?;
        let mut want = Rows::new();
        for (sequence, rows) in rows_of(step).into_iter().enumerate() {
            let inputs = [qkv_view.slice_rows(rows.clone()), gates_view.slice_rows(rows.clone()), decay_view];
            let op = DeltaRule::new(heads, inputs, states[sequence], step_index == 0, output.slice_rows(rows.clone()));
            rig.backend.enqueue(&Op::DeltaRule(op))?;
            for row in rows {
                let state = &mut reference_states[sequence];
                want.push(reference::delta_rule(&heads, state, &qkv[row], &gates[row], &decay[0]));
            }
        }
        rig.compare(&format!("delta rule in turns, {step:?} tokens"), output, &want, FLOAT)?;
    }
    Ok(())
}

/// A state's first `tokens` positions, and how the state went on from them.
struct Snapshot {
    tokens: usize,
    saved: Vec<u8>,
    next_results: Vec<u32>,
}

fn saving_and_restoring(rig: &mut Rig) -> Outcome {
    const PROMPT: usize = 72;
    for shape in cache_shapes() {
        let prompt = Batch::random(rig, shape, PROMPT)?;
        let next = Batch::random(rig, shape, 2)?;
        let original = create_cache(rig, shape)?;
        rig.backend.enqueue(&prompt.op(original, 0))?;

        // Back ends keep positions in blocks of 64. The longest goes first, since going on forgets what lies beyond.
        let mut snapshots = Vec::new();
        for tokens in [70, 64, 5, 0] {
            let saved = rig.backend.read_state(original, tokens)?;
            snapshots.push(Snapshot { tokens, saved, next_results: next.run(rig, original, tokens)? });
        }

        let other_prompt = Batch::random(rig, shape, PROMPT)?;
        rig.backend.enqueue(&other_prompt.op(original, 0))?;
        expect_to_continue(rig, original, &snapshots, &next, "the overwritten original")?;

        // A back end that saves need not free.
        match rig.backend.free_state(original) {
            Err(Error::Unsupported { .. }) => {}
            freed => freed?,
        }
        for context in [PROMPT, 2 * CONTEXT] {
            let state = create_cache(rig, KvCache { context, ..shape })?;
            expect_to_continue(rig, state, &snapshots, &next, &format!("a context of {context}"))?;
        }
    }
    Ok(())
}

/// Restores each snapshot, the shortest first so that none finds its positions already there, and goes on from it.
fn expect_to_continue(rig: &mut Rig, state: StateId, snapshots: &[Snapshot], next: &Batch, target: &str) -> Outcome {
    for Snapshot { tokens, saved, next_results } in snapshots.iter().rev() {
        let case = format!("{tokens} tokens of {:?}, restored into {target}", next.shape);
        rig.backend.write_state(state, *tokens, saved)?;
        if next.run(rig, state, *tokens)? != *next_results {
            return Err(Failure::Mismatch(format!("{case}: went on differently")));
        }
        let saved_again = rig.backend.read_state(state, *tokens)?.len();
        if saved_again != saved.len() {
            return Err(Failure::Mismatch(format!("{case}: saved as {saved_again} bytes, not {}", saved.len())));
        }
    }
    Ok(())
}

fn misuse_of_saving(rig: &mut Rig) -> Outcome {
    let [shape, ..] = cache_shapes();
    let long = create_cache(rig, shape)?;
    let short = create_cache(rig, KvCache { context: 8, ..shape })?;
    let saved = rig.backend.read_state(long, 9)?;
    let one_more = [&saved[..], &[0]].concat();
    expect_refusal("saving more than the context", rig.backend.read_state(short, 9))?;
    expect_refusal("restoring more than the context", rig.backend.write_state(short, 9, &saved))?;
    expect_refusal("restoring from a byte too few", rig.backend.write_state(long, 9, &saved[1..]))?;
    expect_refusal("restoring from a byte too many", rig.backend.write_state(long, 9, &one_more))
}

fn freeing(rig: &mut Rig) -> Outcome {
    let [shape, ..] = cache_shapes();
    let state = create_cache(rig, shape)?;
    let batch = Batch::random(rig, shape, 3)?;
    let qkv = batch.qkv_view;
    rig.backend.enqueue(&batch.op(state, 0))?;
    rig.backend.free_state(state)?;
    rig.backend.free_buffer(qkv.buffer)?;

    // These may take the memory and the table entries of the two that were freed.
    let new_state = create_cache(rig, shape)?;
    let new_buffer = rig.backend.create_buffer(qkv.rows * qkv.stride)?;
    let want = batch.reference(0..3, &mut Vec::new());
    rig.compare(
        "attention that was queued before its state was freed",
        batch.output,
        &want,
        attention_tolerance(&shape),
    )?;
    let mut contents = Vec::new();
    rig.backend.read(&[View { buffer: new_buffer, ..qkv }], &mut contents)?;
    if contents.iter().any(|&value| value != 0.0) {
        return Err(Failure::Mismatch("a buffer made after another was freed is not zeroed".into()));
    }

    let new_batch = Batch::random(rig, shape, 1)?;
    expect_refusal("attention with a freed state", rig.backend.enqueue(&new_batch.op(state, 0)))?;
    expect_refusal("attention with a freed buffer", rig.backend.enqueue(&batch.op(new_state, 0)))?;
    expect_refusal("a read of a freed buffer", rig.backend.read(&[qkv], &mut Vec::new()))?;
    expect_refusal("a write to a freed buffer", rig.backend.write(qkv, &batch.qkv.concat()))?;
    expect_refusal("freeing a buffer twice", rig.backend.free_buffer(qkv.buffer))?;
    expect_refusal("freeing a state twice", rig.backend.free_state(state))?;
    expect_refusal("saving a freed state", rig.backend.read_state(state, 0))?;
    expect_refusal("restoring a freed state", rig.backend.write_state(state, 0, &[]))
}

fn freeing_keeps_the_peak_level(rig: &mut Rig) -> Outcome {
    let [shape, ..] = cache_shapes();
    let mut peaks = Vec::new();
    for _ in 0..8 {
        let state = create_cache(rig, KvCache { context: 4096, ..shape })?;
        let buffer = rig.backend.create_buffer(1 << 19)?;
        rig.backend.free_state(state)?;
        rig.backend.free_buffer(buffer)?;
        peaks.push(rig.backend.usage().peak_bytes);
    }
    if peaks.first() != peaks.last() {
        return Err(Failure::Mismatch(format!("making and freeing in a loop raised the peak bytes: {peaks:?}")));
    }
    Ok(())
}

/// Requires [`Error::Invalid`], unless the back end declines the call altogether.
fn expect_refusal<T>(case: &str, outcome: Result<T>) -> Outcome {
    match outcome {
        Err(Error::Invalid(_)) => Ok(()),
        Err(other) => Err(other.into()),
        Ok(_) => Err(Failure::Mismatch(format!("{case} was not refused"))),
    }
}
