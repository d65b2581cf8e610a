// A block: 8 scales in 4 words, then 4 words a row, whose low nibbles come first.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + 36u * group;
    return Group(block + 4u + row, 0u, half_at(block, row) * vec4(1.0, 1.0, 8.0, 8.0));
}

fn quants(group: Group, quad: u32) -> u32 {
    return field(group, quad % 4u, quad / 4u * 4u, 4u);
}
