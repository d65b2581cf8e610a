// After the header, 8 words a row of fifth bits (one bit of each byte for each group), then nibbles as in Q4_K.
struct Group { header: u32, index: u32, scales: vec2<f32> }

fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let header = tile + group / 8u * 352u + row;
    return Group(header, group % 8u, scale_and_minimum(header, group % 8u));
}

fn unpack(group: Group, quad: u32) -> vec4<f32> {
    let low = weights[group.header + 96u + group.index / 2u * 64u + 8u * quad] >> (group.index % 2u * 4u);
    let high = weights[group.header + 32u + 8u * quad] >> group.index;
    return group.scales.x * bytes_of((low & 0x0f0f0f0fu) | ((high & 0x01010101u) << 4u)) - group.scales.y;
}
