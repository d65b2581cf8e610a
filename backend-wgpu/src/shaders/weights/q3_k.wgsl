// A row has 8 words of third bits, 16 of bit pairs and 3 of 6-bit scales. The rows' 8 halves end the block.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + group / 8u * 220u;
    let index = group % 8u;
    let opened = Group(block + row, index, half_at(block + 216u, row) * vec4(1.0, 1.0, 4.0, 4.0));
    let low = field(opened, 24u + index % 4u / 2u, index / 4u * 4u, 4u);
    let four = bytes_of(low | (field(opened, 26u, index / 2u * 2u, 2u) << 4u)) - 32.0;
    return scaled(opened, select(four.xyxy, four.zwzw, index % 2u == 1u));
}

fn quants(group: Group, quad: u32) -> u32 {
    let low = field(group, 8u + group.index / 4u * 8u + quad, group.index % 4u * 2u, 2u);
    return low | (field(group, quad, group.index, 1u) << 2u);
}
