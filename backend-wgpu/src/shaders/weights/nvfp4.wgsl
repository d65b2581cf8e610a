// A block is two groups. A row has a word of 4 scales, then 2 words for each 16 weights, whose low nibbles come first.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + group / 2u * 72u + row;
    let codes = weights[block] >> (group % 2u * 16u);
    return Group(block, group % 2u, vec4(scale_of(codes & 255u), scale_of((codes >> 8u) & 255u), 0.0, 0.0));
}

// As `codebook::nvfp4_scale`.
fn scale_of(code: u32) -> f32 {
    let exponent = (code >> 3u) & 15u;
    let fraction = code & 7u;
    let in_1024ths = select(((8u + fraction) << exponent) / 2u, fraction, exponent == 0u);
    return select(f32(in_1024ths) / 1024.0, 0.0, code == 0x7fu);
}

fn quants(group: Group, quad: u32) -> u32 {
    let word = 1u + 4u * group.index + quad / 4u * 2u + quad % 2u;
    return levels_of(field(group, word, quad / 2u % 2u * 4u, 4u));
}
