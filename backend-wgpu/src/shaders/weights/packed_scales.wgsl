// The first four words of a Q4_K or Q5_K row: two halves, then eight 6-bit scales and eight 6-bit minimums.
fn scale_and_minimum(header: u32, group: u32) -> vec2<f32> {
    let bytes = (vec3(weights[header + 8u], weights[header + 16u], weights[header + 24u]) >> vec3(group % 4u * 8u)) & vec3(255u);
    let last_four = vec2(bytes.z & 15u, bytes.z >> 4u) | ((bytes.xy >> vec2(6u)) << vec2(4u));
    return unpack2x16float(weights[header]) * vec2<f32>(select(bytes.xy & vec2(63u), last_four, group >= 4u));
}
