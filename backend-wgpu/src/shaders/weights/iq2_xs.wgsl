// A row has 16 words, each with two 9-bit entries and their seven signs, then 2 of scales.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let opened = open_coded(tile, row, group, 148u);
    return with_scales(opened, two_fields(own_bits(opened, 16u, 8u), 4u), 0.125, 0.0);
}

fn quants(group: Group, quad: u32) -> u32 {
    let eight = own_bits(group, quad / 4u, 64u) >> (quad / 2u % 2u * 16u);
    return with_signs(entry_of_eight(eight & 511u, quad), even_signs(eight >> 9u, quad));
}
