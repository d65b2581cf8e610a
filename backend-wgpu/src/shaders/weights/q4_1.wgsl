// A row has a word with its scale and what it adds, then nibbles as in Q4_0.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + 40u * group + row;
    return Group(block, 0u, unpack2x16float(weights[block]).xxyy * vec4(1.0, 1.0, -1.0, -1.0));
}

fn quants(group: Group, quad: u32) -> u32 {
    return field(group, 1u + quad % 4u, quad / 4u * 4u, 4u);
}
