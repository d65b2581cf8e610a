alias Group = u32;

fn open_group(tile: u32, row: u32, group: u32) -> Group { return tile + 128u * group + row; }

fn unpack(group: Group, quad: u32) -> vec4<f32> {
    let words = vec2(weights[group + 16u * quad], weights[group + 16u * quad + 8u]);
    return bitcast<vec4<f32>>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}
