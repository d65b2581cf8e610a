// `Pooling::Mean`, for pool_keys.wgsl.

const INPUT_FLOATS = DIM;
var<workgroup> unrotated: array<f32, THREADS>;

// One dimension of the key of the pool that starts at position `first`. All threads must call it.
fn key_of(first: u32, thread: u32) -> f32 {
    var sum = 0.0;
    for (var i = 0u; i < params.pool; i++) { sum += input_at(first + i, 0u, thread); }
    let mean = sum / f32(params.pool);
    let gain = inverseSqrt(mean_of_dimensions(mean * mean, thread) + params.epsilon);
    let own = mean * gain * norm[params.norm_offset + min(thread, DIM - 1u)];
    unrotated[thread] = own;
    workgroupBarrier();

    let pairs = params.pairs;
    if thread >= 2u * pairs { return own; }
    let cosine = place_in(params.table, first + params.pool - 1u - params.position, thread % pairs);
    let partner = unrotated[(thread + pairs) % (2u * pairs)];
    return own * table[cosine] + select(-partner, partner, thread >= pairs) * table[cosine + pairs];
}
