struct Params {
    gate_offset: u32, gate_stride: u32, gate_step: u32,
    up_offset: u32, up_stride: u32,
    output_offset: u32, output_stride: u32, width: u32,
    slope: f32, limit: f32, shift: f32, times_gate: u32,
}
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read> gates: array<f32>;
@group(0) @binding(1) var<storage, read> ups: array<f32>;
@group(0) @binding(2) var<storage, read_write> output: array<f32>;

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < params.width {
        let gate = min(gates[params.gate_offset + id.y * params.gate_stride + id.x * params.gate_step], params.limit);
        let up = clamp(ups[params.up_offset + id.y * params.up_stride + id.x], -params.limit, params.limit);
        let factor = select(1.0, gate, params.times_gate != 0u) * sigmoid(params.slope * gate);
        output[params.output_offset + id.y * params.output_stride + id.x] = factor * (up + params.shift);
    }
}
