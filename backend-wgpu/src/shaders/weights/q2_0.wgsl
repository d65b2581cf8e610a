// A block is two groups: 8 scales in 4 words, then 4 words a row, with the quants in order.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + group / 2u * 36u;
    // Quants are offset by 1, so the minimum is the scale.
    return Group(block + 4u + row, group % 2u, vec4(half_at(block, row)));
}

fn quants(group: Group, quad: u32) -> u32 {
    let byte = extractBits(weights[group.block + 8u * (2u * group.index + quad / 4u)], quad % 4u * 8u, 8u);
    let nibbles_apart = byte | (byte << 12u);
    return (nibbles_apart | (nibbles_apart << 6u)) & 0x03030303u;
}
