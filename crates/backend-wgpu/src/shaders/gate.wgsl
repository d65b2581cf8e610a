struct Params { input_offset: u32, input_stride: u32, output_offset: u32, output_stride: u32, width: u32 }
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> gate_then_up: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < params.width {
        let at = params.input_offset + id.y * params.input_stride + id.x;
        let gate = gate_then_up[at];
        // WGSL leaves an overflow undefined, so the exponent is bounded.
        let silu = gate / (1.0 + exp(min(-gate, 80.0)));
        output[params.output_offset + id.y * params.output_stride + id.x] = silu * gate_then_up[at + params.width];
    }
}
