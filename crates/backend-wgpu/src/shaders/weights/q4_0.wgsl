// A block: 8 scales in 4 words, then 4 words a row, whose low nibbles come first.
struct Group { quants: u32, scale: f32 }

fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + 36u * group;
    return Group(block + 4u + row, half_at(block, row));
}

fn unpack(group: Group, quad: u32) -> vec4<f32> {
    let word = weights[group.quants + 8u * (quad % 4u)] >> (quad / 4u * 4u);
    return group.scale * (bytes_of(word & 0x0f0f0f0fu) - 8.0);
}
