// A row has 8 words of entries, 8 of signs, 2 of the entries' upper bit pairs and 2 of scales.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let opened = open_coded(tile, row, group, 164u);
    return with_scales(opened, two_fields(own_bits(opened, 18u, 8u), 4u), 0.125, 0.0);
}

fn quants(group: Group, quad: u32) -> u32 {
    let entry = own_byte(group, 1u, quad / 2u) | (extractBits(own_bits(group, 16u, 8u), quad / 2u * 2u, 2u) << 8u);
    return with_signs(entry_of_eight(entry, quad), own_bits(group, 8u, 32u) >> (4u * quad));
}
