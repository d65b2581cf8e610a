// A row has 8 words of entries, then 16 bits for each group: the entries' upper three, a scale and a shift's sign.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let opened = open_coded(tile, row, group, 100u);
    let upper = own_bits(opened, 8u, 16u);
    return with_scales(opened, vec2(extractBits(upper, 12u, 3u)), 0.125, select(15.0, 17.0, (upper & 0x8000u) != 0u));
}

fn quants(group: Group, quad: u32) -> u32 {
    let upper = extractBits(own_bits(group, 8u, 16u), quad / 2u * 3u, 3u);
    return entry_of_eight(own_byte(group, 1u, quad / 2u) | (upper << 8u), quad);
}
