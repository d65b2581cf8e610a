// After the header, 8 words a row of fifth bits (one bit of each byte for each group), then nibbles as in Q4_K.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + group / 8u * 352u + row;
    return Group(block, group % 8u, scale_and_minimum(block, group % 8u).xxyy);
}

fn quants(group: Group, quad: u32) -> u32 {
    let low = field(group, 12u + group.index / 2u * 8u + quad, group.index % 2u * 4u, 4u);
    return low | (field(group, 4u + quad, group.index, 1u) << 4u);
}
