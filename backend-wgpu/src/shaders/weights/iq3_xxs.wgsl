// A row has 16 words of entries, then for each group a word with four times seven signs and a scale.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let opened = open_coded(tile, row, group, 196u);
    return with_scales(opened, vec2(own_bits(opened, 16u, 32u) >> 28u), 0.25, 0.0);
}

fn quants(group: Group, quad: u32) -> u32 {
    let signs = even_signs(own_bits(group, 16u, 32u) >> (quad / 2u * 7u), quad);
    return with_signs(entry_of_four(own_byte(group, 2u, quad)), signs);
}
