alias Group = u32;

fn open_group(tile: u32, row: u32, group: u32) -> Group { return tile + 128u * group + row; }

fn unpack(group: Group, quad: u32) -> vec4<f32> {
    return vec4(unpack2x16float(weights[group + 16u * quad]), unpack2x16float(weights[group + 16u * quad + 8u]));
}
