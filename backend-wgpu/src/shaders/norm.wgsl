// What all norms share. One workgroup takes one span of one row, and passes over it twice: for its mean square, and
// then to write it. The kernel gives `fn take(row, column) -> f32` for the first pass, and `produce` for the second.
// A thread has the same columns in both, so it may read back what it has stored.

struct Norm { weight_offset: u32, span: u32, epsilon: f32 }

@group(0) @binding(0) var<storage, read> weight: array<f32>;

// One over the span's root mean square.
var<private> inverse_rms: f32;

fn normalised(value: f32, column: u32) -> f32 {
    return value * inverse_rms * weight[params.norm.weight_offset + column];
}

// One thread's share of the squares of some columns.
fn squares_of(row: u32, start: u32, end: u32, thread: u32) -> f32 {
    var squares = 0.0;
    for (var column = start + thread; column < end; column += THREADS) {
        let value = take(row, column);
        squares += value * value;
    }
    return squares;
}

// All threads must call it.
fn normalise_span(id: vec3<u32>, thread: u32) {
    let start = id.x * params.norm.span;
    let end = start + params.norm.span;
    let squares = sum_of_all(squares_of(id.y, start, end, thread), thread);
    inverse_rms = inverseSqrt(squares / f32(params.norm.span) + params.norm.epsilon);
    produce_columns(id.y, start, end, thread);
}
