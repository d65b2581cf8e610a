// After the header, 32 words a row; two groups share eight of them.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + group / 8u * 288u + row;
    return Group(block, group % 8u, scale_and_minimum(block, group % 8u).xxyy);
}

fn quants(group: Group, quad: u32) -> u32 {
    return field(group, 4u + group.index / 2u * 8u + quad, group.index % 2u * 4u, 4u);
}
