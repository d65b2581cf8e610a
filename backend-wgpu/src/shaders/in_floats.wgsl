// Weights are widened to meet activations as they are.

fn activations_at(token: u32, group: u32, quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(input[token + 8u * group + quad]);
}

fn group_product(opened: Group, token: u32, group: u32) -> f32 {
    var sums = vec4(0.0);
    for (var quad = 0u; quad < 8u; quad++) {
        if has_quad(group, quad) {
            sums += unpack(opened, quad) * activations_at(token, group, quad);
        }
    }
    return dot(sums, vec4(1.0));
}
