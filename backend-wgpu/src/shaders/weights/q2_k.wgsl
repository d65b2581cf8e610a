// A row has 4 words of 4-bit scales and minimums, 16 of bit pairs, and one with a half for each of the two.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + group / 8u * 168u + row;
    let opened = Group(block, group % 8u, unpack2x16float(weights[block + 160u]).xxyy);
    return scaled(opened, vec4<f32>((vec4(own_bits(opened, 0u, 16u)) >> vec4(0u, 8u, 4u, 12u)) & vec4(15u)));
}

fn quants(group: Group, quad: u32) -> u32 {
    return field(group, 4u + group.index / 4u * 8u + quad, group.index % 4u * 2u, 2u);
}
