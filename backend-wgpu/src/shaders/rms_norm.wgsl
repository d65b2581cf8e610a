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

fn load(at: u32) -> f32 {
    if IN_PLACE { return output[at]; }
    return input[at];
}

fn run(group: vec3<u32>, thread: u32) {
    let column = group.x * params.span;
    let source = params.input_offset + group.y * params.input_stride + column;
    var sum = 0.0;
    for (var i = thread; i < params.span; i += THREADS) {
        let value = load(source + i);
        sum += value * value;
    }
    let scale = inverseSqrt(sum_of_all(sum, thread) / f32(params.span) + params.epsilon);
    let destination = params.output_offset + group.y * params.output_stride + column;
    for (var i = thread; i < params.span; i += THREADS) {
        output[destination + i] = load(source + i) * scale * weight[params.weight_offset + column + i];
    }
}
