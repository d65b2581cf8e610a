// As Q4_0, with a word of fifth bits before the nibbles.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + 44u * group;
    return Group(block + 4u + row, 0u, half_at(block, row) * vec4(1.0, 1.0, 16.0, 16.0));
}

fn quants(group: Group, quad: u32) -> u32 {
    return field(group, 1u + quad % 4u, quad / 4u * 4u, 4u) | (spread(weights[group.block] >> (4u * quad)) << 4u);
}
