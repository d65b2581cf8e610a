// As Q4_1, with a word of fifth bits before the nibbles.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + 48u * group + row;
    return Group(block, 0u, unpack2x16float(weights[block]).xxyy * vec4(1.0, 1.0, -1.0, -1.0));
}

fn quants(group: Group, quad: u32) -> u32 {
    return field(group, 2u + quad % 4u, quad / 4u * 4u, 4u) | (spread(weights[group.block + 8u] >> (4u * quad)) << 4u);
}
