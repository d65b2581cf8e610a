// A row has 8 words of entries, 4 with each entry's upper three bits and its shift's sign, and 2 of 3-bit scales.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + group / 8u * 112u + row;
    let words = vec2(weights[block + 96u], weights[block + 104u]);
    // The block's own scale is spread over the nibble that ends each four scales.
    let bytes = ((words >> vec2(12u)) & vec2(15u)) | ((words >> vec2(24u)) & vec2(240u));
    let opened = Group(block, group % 8u, vec4(unpack2x16float(bytes.x | (bytes.y << 8u)).x));
    let scales = select(words.x, words.y, opened.index >= 4u) >> (group / 2u % 2u * 16u + group % 2u * 6u);
    return with_scales(opened, two_fields(scales, 3u), 0.125, 17.0);
}

// A minimum serves 16 weights and a shift only eight, so the minimum shifts all down and the quants some up again.
fn quants(group: Group, quad: u32) -> u32 {
    let upper = own_bits(group, 8u, 16u) >> (quad / 2u * 4u);
    let entry = own_byte(group, 1u, quad / 2u) | ((upper & 7u) << 8u);
    return entry_of_eight(entry, quad) + select(0x02020202u, 0u, (upper & 8u) != 0u);
}
