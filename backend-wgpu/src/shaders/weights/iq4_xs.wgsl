// A row has a word with a half and its scales' upper bit pairs, one with their nibbles, then 4 for each group.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + group / 8u * 272u + row;
    let index = group % 8u;
    let stored = extractBits(weights[block + 8u], 4u * index, 4u) | (extractBits(weights[block], 16u + 2u * index, 2u) << 4u);
    let scale = unpack2x16float(weights[block]).x * (f32(stored) - 32.0);
    return Group(block, index, vec4(scale, scale, 0.0, 0.0));
}

fn quants(group: Group, quad: u32) -> u32 {
    return levels(group, 2u + 4u * group.index, quad);
}
