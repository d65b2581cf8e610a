// A block: 8 exponents in 2 words, then 4 words of nibbles a row.
fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + 34u * group;
    let exponent = extractBits(weights[block + row / 4u], row % 4u * 8u, 8u);
    // 2^(exponent − 128), of which the least two are subnormal.
    let scale = bitcast<f32>(select((exponent - 1u) << 23u, (exponent + 1u) << 21u, exponent < 2u));
    return Group(block + 2u + row, 0u, vec4(scale, scale, 0.0, 0.0));
}

fn quants(group: Group, quad: u32) -> u32 {
    return levels(group, 0u, quad);
}
