// For delta_rule.wgsl: each of a head's channels keeps a share of its own.

// The `vec4`s for a stretch's queries, for its keys, and for what it keeps.
const STAGED_QUADS = 256u;
var<workgroup> kept: array<vec4<f32>, STRETCH * PITCH>;

// `channel` counts through all heads.
fn share_kept(token: u32, head: u32, channel: u32) -> f32 {
    let gate = forget_gates[place_in(params.forget_gates, token, channel)];
    let bias = decay[params.decay_offset + VALUE_HEADS + channel];
    return exp(params.least_log * sigmoid(decay[params.decay_offset + head] * (gate + bias)));
}

fn stage_kept(head: u32, first: u32, count: u32, thread: u32) {
    for (var i = thread; i < count * PADDED_QUADS; i += THREADS) {
        let t = i / PADDED_QUADS;
        let quad = i % PADDED_QUADS;
        // Quads beyond the last repeat it, and multiply only zeros.
        let channel = head * KEY_DIM + 4u * min(quad, QUADS - 1u);
        kept[t * PITCH + quad] = vec4(
            share_kept(first + t, head, channel), share_kept(first + t, head, channel + 1u),
            share_kept(first + t, head, channel + 2u), share_kept(first + t, head, channel + 3u),
        );
    }
}

fn kept_of(t: u32, quad: u32) -> vec4<f32> {
    return kept[t * PITCH + quad];
}
