// A block: 8 scales in 4 words, then 8 words a row.
struct Group { quants: u32, scale: f32 }

fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + 68u * group;
    return Group(block + 4u + row, half_at(block, row));
}

fn unpack(group: Group, quad: u32) -> vec4<f32> {
    return group.scale * (bytes_of(weights[group.quants + 8u * quad] ^ 0x80808080u) - 128.0);
}
