// `Pooling::Gated`, for pool_keys.wgsl.

const INPUT_FLOATS = 2u * DIM;

// One dimension of the key of the pool that starts at position `first`, by a running softmax. All threads must call it.
fn key_of(first: u32, thread: u32) -> f32 {
    let dimension = min(thread, DIM - 1u);
    let factor = norm[params.norm_offset + dimension];
    let bias = norm[params.norm_offset + DIM + dimension];
    var largest = -1e30;
    var sum = 0.0;
    var total = 0.0;
    for (var i = 0u; i < params.pool; i++) {
        let raw = input_at(first + i, 0u, thread);
        let gate = input_at(first + i, 1u, thread) + table[place_in(params.table, i, dimension)];
        let centred = raw - mean_of_dimensions(raw, thread);
        let gain = inverseSqrt(mean_of_dimensions(centred * centred, thread) + params.epsilon);

        let most = max(largest, gate);
        let correction = exp(largest - most);
        let share = exp(gate - most);
        sum = correction * sum + share * (centred * gain * factor + bias);
        total = correction * total + share;
        largest = most;
    }
    return sum / total;
}
