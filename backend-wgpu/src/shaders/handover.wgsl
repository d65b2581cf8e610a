// What the kernels share that take a block's result, update the residual with it, and normalise that for the next
// block. One workgroup takes a whole row: a norm needs all of it, and the result may be cleared only when all have
// read it.
//
// The residual is one or more streams, each as wide as the result. A thread has the same columns of each stream in
// every pass, so it may read back what it has stored.

struct Handover {
    addend: Rows,
    extra: Rows,
    has_extra: u32,
    residual: Rows,
    stream_width: u32,
    // Where the next block's norm goes.
    output: Rows,
    has_next: u32,
}

// The kernel's own inputs lie between these two.
@group(0) @binding(1) var<storage, read> extras: array<f32>;
@group(0) @binding(FIRST_WRITTEN) var<storage, read_write> addends: array<f32>;
@group(0) @binding(FIRST_WRITTEN + 1u) var<storage, read_write> residual: array<f32>;
@group(0) @binding(FIRST_WRITTEN + 2u) var<storage, read_write> output: array<f32>;
const ROUNDED_BINDING = FIRST_WRITTEN + 3u;

fn block_result(row: u32, column: u32) -> f32 {
    let addend = addends[place_in(params.handover.addend, row, column)];
    if params.handover.has_extra == 0u { return addend; }
    return addend + extras[place_in(params.handover.extra, row, column)];
}

fn clear_addend(row: u32, column: u32) {
    addends[place_in(params.handover.addend, row, column)] = 0.0;
}

fn take(row: u32, column: u32) -> f32 {
    return residual[place_in(params.handover.residual, row, column)];
}

fn produce(row: u32, column: u32) -> f32 {
    let value = normalised(take(row, column), column);
    output[place_in(params.handover.output, row, column)] = value;
    return value;
}

// All threads must call it.
fn normalise_for_next_block(row: u32, thread: u32) {
    if params.handover.has_next == 0u { return; }
    let stream_width = params.handover.stream_width;
    for (var start = 0u; start < params.width; start += params.norm.span) {
        let end = start + params.norm.span;
        var squares = 0.0;
        for (var first = start; first < end; first += stream_width) {
            squares += squares_of(row, first, first + stream_width, thread);
        }
        inverse_rms = inverseSqrt(another_sum_of_all(squares, thread) / f32(params.norm.span) + params.norm.epsilon);
        for (var first = start; first < end; first += stream_width) {
            produce_columns(row, first, first + stream_width, thread);
        }
    }
}
