//! Operations that carry a state of fixed size from token to token.

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::Result;
use hotseat_backend_api::op::{ChannelDeltaRule, Convolve, DeltaRule};

use super::{Buffers, Executor, Rows, cut};
use crate::dispatch::Dispatch;
use crate::kernels::{Fading, Kernel};

/// Tokens that one thread convolves.
const STRETCH: usize = 32;
/// The columns that one workgroup convolves.
const CONVOLVED_COLUMNS: usize = 128;
/// No stretch but the first may reach back into the state.
pub(crate) const MOST_TAPS: usize = STRETCH;
/// A thread holds a quarter of this many floats of state.
pub(crate) const LONGEST_DELTA_KEY: usize = 256;
/// `COLUMNS` of delta_rule.wgsl: the columns of a head's state that one workgroup takes.
const DELTA_COLUMNS: usize = 32;
/// lavapipe abandons a shader's loops after 65,535 turns, and a token with the longest key takes about fifty.
const TOKENS_AT_ONCE: usize = 256;

/// `Params` of convolve.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct ConvolveParams {
    input: Rows,
    output: Rows,
    weight_offset: u32,
    state_offset: u32,
    width: u32,
    tokens: u32,
    stretch: u32,
    /// 1 if the state starts from zeros.
    fresh: u32,
}

/// `Params` of delta_rule.wgsl.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct DeltaParams {
    qkv: Rows,
    write_gates: Rows,
    forget_gates: Rows,
    output: Rows,
    decay_offset: u32,
    state_offset: u32,
    tokens: u32,
    /// 1 if the state starts from zeros.
    fresh: u32,
    epsilon: f32,
    /// Only for fading by channel.
    least_log: f32,
}

impl Executor {
    pub(super) fn convolve(&mut self, op: &Convolve, buffers: Buffers) -> Result<()> {
        self.dispatch_struct(&Dispatch {
            kernel: Kernel::Convolve { taps: op.taps() },
            reads: &[buffers.of(op.input), buffers.of(op.weight)],
            writes: &[buffers.of(op.state), buffers.of(op.output)],
            params: &ConvolveParams {
                input: op.input.into(),
                output: op.output.into(),
                weight_offset: op.weight.offset as u32,
                state_offset: op.state.offset as u32,
                width: op.output.width as u32,
                tokens: op.output.rows as u32,
                stretch: STRETCH as u32,
                fresh: op.fresh.into(),
            },
            groups: [op.output.width.div_ceil(CONVOLVED_COLUMNS), op.output.rows.div_ceil(STRETCH), 1],
        })
    }

    pub(super) fn delta_rule(&mut self, op: &DeltaRule, buffers: Buffers) -> Result<()> {
        // The kernels differ only in how they fade, so this one takes its views in the other's form.
        let heads = op.heads.value_heads;
        let mut split = ChannelDeltaRule::new(*op, op.gates.slice_columns(heads..2 * heads), 0.0);
        split.write_gates = op.gates.slice_columns(0..heads);
        self.fade_and_write(&split, Fading::ByHead, buffers)
    }

    pub(super) fn fade_and_write(&mut self, op: &ChannelDeltaRule, fading: Fading, buffers: Buffers) -> Result<()> {
        // A token meets the state three times: with its key, with its query, and in the update.
        let work_per_token = 3 * op.heads.state_floats();
        let at_once = (self.recorder.most_work() / work_per_token).clamp(1, TOKENS_AT_ONCE);
        for tokens in cut(op.output.rows, at_once) {
            self.recorder.make_room(tokens.len() * work_per_token)?;
            self.dispatch_struct(&Dispatch {
                kernel: Kernel::DeltaRule(op.heads, fading),
                reads: &[op.qkv, op.write_gates, op.forget_gates, op.decay].map(|view| buffers.of(view)),
                writes: &[buffers.of(op.state), buffers.of(op.output)],
                params: &DeltaParams {
                    qkv: op.qkv.slice_rows(tokens.clone()).into(),
                    write_gates: op.write_gates.slice_rows(tokens.clone()).into(),
                    forget_gates: op.forget_gates.slice_rows(tokens.clone()).into(),
                    output: op.output.slice_rows(tokens.clone()).into(),
                    decay_offset: op.decay.offset as u32,
                    state_offset: op.state.offset as u32,
                    tokens: tokens.len() as u32,
                    fresh: (op.fresh && tokens.start == 0).into(),
                    epsilon: DeltaRule::EPSILON,
                    least_log: op.least_log,
                },
                groups: [op.heads.value_dim.div_ceil(DELTA_COLUMNS), op.heads.value_heads, 1],
            })?;
        }
        Ok(())
    }
}

#[test]
fn the_shaders_take_the_same_parameters() {
    use crate::tests::params::assert_shader_takes;

    assert_shader_takes::<ConvolveParams>(Kernel::Convolve { taps: 4 });
    let heads = hotseat_backend_api::op::DeltaHeads::new(1, 2, 8, 8);
    assert_shader_takes::<DeltaParams>(Kernel::DeltaRule(heads, Fading::ByHead));
}
