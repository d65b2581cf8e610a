struct Params { input_offset: u32, input_stride: u32, output_offset: u32, output_stride: u32, width: u32 }
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < params.width {
        let term = input[params.input_offset + id.y * params.input_stride + id.x];
        output[params.output_offset + id.y * params.output_stride + id.x] += term;
    }
}
