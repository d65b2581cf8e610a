//! The delta rule whose memory fades channel by channel.

use crate::Op;
use crate::conformance::cases::{FLOAT, RECURRENT_STEPS};
use crate::conformance::reference::{self, sigmoid};
use crate::conformance::{Outcome, Rig, Rows};
use crate::op::{ChannelDeltaRule, DeltaHeads, DeltaRule};

const LEAST_LOG: f32 = -5.0;

pub(super) fn delta_rule(rig: &mut Rig) -> Outcome {
    for heads in [DeltaHeads::new(2, 2, 128, 72), DeltaHeads::new(2, 6, 24, 16)] {
        let count = heads.value_heads;
        let channels = count * heads.key_dim;
        // With these biases some channels keep nearly all, and others nearly nothing.
        let rates: Vec<f32> = rig.random(1, count)[0].iter().map(|rate| 2.0 + rate).collect();
        let biases: Vec<f32> = rig.random(1, channels)[0].iter().map(|bias| 3.0 * bias - 2.0).collect();
        let decay = rig.put(&[[rates.as_slice(), &biases].concat()])?;
        let (_, state) = rig.put_random(1, heads.state_floats())?;
        let mut states = Rows::new();
        for (tokens, fresh) in RECURRENT_STEPS {
            let (qkv, qkv_view) = rig.put_random(tokens, heads.qkv_width())?;
            let (write_gates, write_view) = rig.put_random(tokens, count)?;
            let (forget_gates, forget_view) = rig.put_random(tokens, channels)?;
            let (_, output) = rig.put_random(tokens, count * heads.value_dim)?;
            if fresh {
                states = vec![vec![0.0; heads.key_dim * heads.value_dim]; count];
            }
            let mut want = Rows::new();
            for token in 0..tokens {
                let kept = |head: usize, channel: usize| {
                    let at = head * heads.key_dim + channel;
                    (LEAST_LOG * sigmoid(rates[head] * (forget_gates[token][at] + biases[at]))).exp()
                };
                want.push(reference::fade_and_write(&heads, &mut states, &qkv[token], &write_gates[token], kept));
            }
            let case = format!("channel decay, {heads:?}, {tokens} tokens");
            let rule = DeltaRule::new(heads, [qkv_view, write_view, decay], state, fresh, output);
            rig.offer(&case, Op::ChannelDeltaRule(ChannelDeltaRule::new(rule, forget_view, LEAST_LOG)))?;
            rig.compare(&case, output, &want, FLOAT)?;
        }
    }
    Ok(())
}
