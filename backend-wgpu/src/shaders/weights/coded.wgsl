// What the types with a codebook share. Theirs starts at word CODEBOOK, and has a byte for each weight.

@group(0) @binding(2) var<storage, read> codebooks: array<u32>;

// A group of a block that starts with its rows' 8 halves.
fn open_coded(tile: u32, row: u32, group: u32, block_words: u32) -> Group {
    let block = tile + group / 8u * block_words;
    return Group(block + 4u + row, group % 8u, vec4(half_at(block, row)));
}

// Scales are odd numbers, one for each 16 weights, in some unit.
fn with_scales(group: Group, stored: vec2<u32>, unit: f32, offset: f32) -> Group {
    let scales = unit * vec2<f32>(2u * stored + 1u);
    return scaled(group, vec4(scales, offset * scales));
}

fn two_fields(bits: u32, count: u32) -> vec2<u32> {
    return vec2(extractBits(bits, 0u, count), extractBits(bits, count, count));
}

// The `index`th of the group's bytes, where each group has `words` words of them at the start of the row.
fn own_byte(group: Group, words: u32, index: u32) -> u32 {
    return extractBits(weights[group.block + 8u * (words * group.index + index / 4u)], index % 4u * 8u, 8u);
}

fn entry_of_four(entry: u32) -> u32 {
    return codebooks[CODEBOOK + entry];
}

fn entry_of_eight(entry: u32, quad: u32) -> u32 {
    return codebooks[CODEBOOK + 2u * entry + quad % 2u];
}

// Negates the bytes that the lowest four bits name. No level is zero, so nothing carries.
fn with_signs(four: u32, signs: u32) -> u32 {
    let ones = spread(signs);
    return (four ^ (255u * ones)) + ones;
}

// An even number of each eight weights are negative, so only seven signs are stored.
fn even_signs(bits: u32, quad: u32) -> u32 {
    let seven = bits & 127u;
    return (seven | (countOneBits(seven) << 7u)) >> (quad % 2u * 4u);
}
