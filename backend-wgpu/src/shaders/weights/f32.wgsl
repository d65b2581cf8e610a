alias Group = u32;

fn open_group(tile: u32, row: u32, group: u32) -> Group { return tile + 256u * group + row; }

fn unpack(group: Group, quad: u32) -> vec4<f32> {
    let at = group + 32u * quad;
    return bitcast<vec4<f32>>(vec4(weights[at], weights[at + 8u], weights[at + 16u], weights[at + 24u]));
}
