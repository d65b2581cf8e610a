// A thread rotates one column and shares it with its workgroup. It then adds up the columns of its span, each with
// the sign that the Walsh–Hadamard matrix gives it.

struct Params {
    input: Rows, output: Rows, rotation: Rows, width: u32,
    // The heads that are rotated. Without rope there are none.
    first_column: u32, end_column: u32, head_dim: u32, pairs: u32, halves: u32,
}
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read> rotation: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

const SPAN = 32u;
const THREADS = 128u;

var<workgroup> columns: array<f32, THREADS>;

fn rotated(row: u32, column: u32) -> f32 {
    let at = place_in(params.input, row, column);
    if column < params.first_column || column >= params.end_column { return input[at]; }
    let dimension = (column - params.first_column) % params.head_dim;
    if dimension >= 2u * params.pairs { return input[at]; }
    let halves = params.halves != 0u;
    let is_second = select(dimension % 2u == 1u, dimension >= params.pairs, halves);
    let gap = select(1u, params.pairs, halves);
    let cosine = place_in(params.rotation, row, select(dimension / 2u, dimension % params.pairs, halves));
    let partner = input[select(at + gap, at - gap, is_second)];
    return input[at] * rotation[cosine] + select(-partner, partner, is_second) * rotation[cosine + params.pairs];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    columns[thread] = rotated(id.y, min(id.x, params.width - 1u));
    workgroupBarrier();
    var sum = 0.0;
    for (var other = 0u; other < SPAN; other++) {
        let value = columns[thread / SPAN * SPAN + other];
        sum += select(value, -value, countOneBits(thread & other) % 2u == 1u);
    }
    if id.x < params.width {
        output[place_in(params.output, id.y, id.x)] = sum / sqrt(f32(SPAN));
    }
}
