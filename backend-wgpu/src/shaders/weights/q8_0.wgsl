// A block: 8 scales in 4 words, then 8 words a row.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + 68u * group;
    return Group(block + 4u + row, 0u, half_at(block, row) * vec4(1.0, 1.0, 0.0, 0.0));
}

fn quants(group: Group, quad: u32) -> u32 {
    return weights[group.block + 8u * quad];
}
