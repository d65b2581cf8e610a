// A row has 32 words of nibbles, 16 of upper bit pairs and 4 of signed scales. The rows' 8 halves end the block.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + group / 8u * 420u;
    let four = bytes_of(weights[block + 384u + group % 8u / 2u * 8u + row] ^ 0x80808080u) - 128.0;
    let scales = half_at(block + 416u, row) * select(four.xy, four.zw, group % 2u == 1u);
    return Group(block + row, group % 8u, vec4(scales, 32.0 * scales));
}

fn quants(group: Group, quad: u32) -> u32 {
    let low = field(group, group.index / 4u * 16u + group.index % 2u * 8u + quad, group.index % 4u / 2u * 4u, 4u);
    return low | (field(group, 32u + group.index / 4u * 8u + quad, group.index % 4u * 2u, 2u) << 4u);
}
