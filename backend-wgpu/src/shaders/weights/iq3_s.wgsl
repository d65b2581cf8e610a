// A row has 16 words of entries, 2 of their ninth bits, 8 of signs and one of scales.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let opened = open_coded(tile, row, group, 220u);
    return with_scales(opened, vec2(own_bits(opened, 26u, 4u) & 15u), 1.0, 0.0);
}

fn quants(group: Group, quad: u32) -> u32 {
    let entry = own_byte(group, 2u, quad) | (extractBits(own_bits(group, 16u, 8u), quad, 1u) << 8u);
    return with_signs(entry_of_four(entry), own_bits(group, 18u, 32u) >> (4u * quad));
}
