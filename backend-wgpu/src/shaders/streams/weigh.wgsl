// Leaves the streams' weighted sum in the output in the norm's first pass, and normalises it there in the second.

struct Params { norm: Norm, streams: Rows, logits: Logits, least_share: f32, output: Rows, width: u32 }
var<immediate> params: Params;

@group(0) @binding(1) var<storage, read> streams: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;
const ROUNDED_BINDING = 5u;

var<private> shares: array<f32, STREAMS>;

fn take(row: u32, column: u32) -> f32 {
    var sum = 0.0;
    for (var stream = 0u; stream < STREAMS; stream++) {
        sum += shares[stream] * streams[place_in(params.streams, row, stream * params.width + column)];
    }
    output[place_in(params.output, row, column)] = sum;
    return sum;
}

fn produce(row: u32, column: u32) -> f32 {
    let at = place_in(params.output, row, column);
    let value = normalised(output[at], column);
    output[at] = value;
    return value;
}

fn run(id: vec3<u32>, thread: u32) {
    for (var stream = 0u; stream < STREAMS; stream++) {
        shares[stream] = sigmoid(logit_at(id.y, stream)) + params.least_share;
    }
    normalise_span(id, thread);
}
