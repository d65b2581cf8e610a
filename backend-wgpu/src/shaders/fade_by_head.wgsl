// For delta_rule.wgsl: all of a head's channels keep the same share.

// The `vec4`s for a stretch's queries, and for its keys.
const STAGED_QUADS = 384u;
var<workgroup> kept: array<f32, STRETCH>;

// A head with a long memory has a tiny softplus, which `log(1 + x)` would round away.
fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + e), e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - 0.25 * e))), e < 0.03);
}

fn stage_kept(head: u32, first: u32, count: u32, thread: u32) {
    if thread < count {
        let rate = params.decay_offset + head;
        let gate = forget_gates[place_in(params.forget_gates, first + thread, head)];
        kept[thread] = exp(decay[rate] * softplus(gate + decay[rate + VALUE_HEADS]));
    }
}

fn kept_of(t: u32, quad: u32) -> vec4<f32> {
    return vec4(kept[t]);
}
