// One thread rounds 32 activations to 8 bits, as `Packed` in in_integers.wgsl.

struct Params { input_offset: u32, input_stride: u32, groups: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> input: array<vec4<f32>>;
@group(0) @binding(1) var<storage, read_write> output: array<u32>;

@compute @workgroup_size(32)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= params.groups {
        return;
    }
    let source = (params.input_offset + id.y * params.input_stride) / 4u + 8u * id.x;
    let out = 12u * (id.y * params.groups + id.x);
    var most = vec4(0.0);
    for (var quad = 0u; quad < 8u; quad++) {
        most = max(most, abs(input[source + quad]));
    }
    let scale = max(max(max(most.x, most.y), max(most.z, most.w)), 1e-30) / 127.0;
    for (var half = 0u; half < 2u; half++) {
        var sums = vec4(0.0);
        for (var quad = 4u * half; quad < 4u * half + 4u; quad++) {
            let rounded = round(input[source + quad] / scale);
            output[out + quad] = pack4xI8(vec4<i32>(rounded));
            sums += rounded;
        }
        output[out + 8u + half] = bitcast<u32>(scale);
        output[out + 10u + half] = bitcast<u32>(scale * dot(sums, vec4(1.0)));
    }
}
