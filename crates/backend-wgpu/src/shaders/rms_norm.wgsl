// One workgroup for each span of each row.

struct Params {
    input_offset: u32, input_stride: u32,
    output_offset: u32, output_stride: u32,
    weight_offset: u32, span: u32, epsilon: f32,
}
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read> weight: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

const THREADS = 128u;
var<workgroup> squares: array<f32, THREADS>;
var<workgroup> subtotals: array<f32, 8>;

fn load(at: u32) -> f32 {
    if IN_PLACE { return output[at]; }
    return input[at];
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let column = group.x * params.span;
    let source = params.input_offset + group.y * params.input_stride + column;
    var sum = 0.0;
    for (var i = thread; i < params.span; i += THREADS) {
        let value = load(source + i);
        sum += value * value;
    }
    squares[thread] = sum;
    workgroupBarrier();
    if thread < 8u {
        for (var i = thread + 8u; i < THREADS; i += 8u) { sum += squares[i]; }
        subtotals[thread] = sum;
    }
    workgroupBarrier();

    var total = 0.0;
    for (var i = 0u; i < 8u; i++) { total += subtotals[i]; }
    let scale = inverseSqrt(total / f32(params.span) + params.epsilon);
    let destination = params.output_offset + group.y * params.output_stride + column;
    for (var i = thread; i < params.span; i += THREADS) {
        output[destination + i] = load(source + i) * scale * weight[params.weight_offset + column + i];
    }
}
