// Where an expert's matrix is, in the piece of the pool that is bound. Distances count 32-bit words.

struct Slots {
    first: u32, count: u32, slot_words: u32,
    // From the start of a slot to the matrix.
    matrix_start: u32,
    // From the matrix to its biases, or 0 if it has none.
    bias_distance: u32,
    // From the matrix to its factor, or 0 if it has none.
    factor_distance: u32,
    // Where gate and up are taken as one matrix, the rows from this one on have the next factor.
    own_rows: u32,
}

fn weights_in(slot: u32) -> u32 {
    if slot < params.slots.first || slot - params.slots.first >= params.slots.count { return NO_WEIGHTS; }
    return (slot - params.slots.first) * params.slots.slot_words + params.slots.matrix_start;
}

fn with_factor_and_bias(product: f32, matrix: u32, column: u32) -> f32 {
    var value = product;
    if params.slots.factor_distance != 0u {
        value *= bitcast<f32>(weights[matrix + params.slots.factor_distance + u32(column >= params.slots.own_rows)]);
    }
    if params.slots.bias_distance != 0u {
        value += bitcast<f32>(weights[matrix + params.slots.bias_distance + column]);
    }
    return value;
}
