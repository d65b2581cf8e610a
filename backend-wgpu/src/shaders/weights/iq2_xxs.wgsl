// Each group has a word of entries, and one with four times seven signs and a scale.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let opened = open_coded(tile, row, group, 132u);
    return with_scales(opened, vec2(own_bits(opened, 1u, 64u) >> 28u), 0.125, 0.0);
}

fn quants(group: Group, quad: u32) -> u32 {
    let signs = even_signs(own_bits(group, 1u, 64u) >> (quad / 2u * 7u), quad);
    return with_signs(entry_of_eight(own_byte(group, 2u, quad / 2u), quad), signs);
}
