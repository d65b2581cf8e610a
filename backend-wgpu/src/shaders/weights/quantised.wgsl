// weight = scale × quant − minimum, with signed quants. `factors` has a scale for each 16, and then the minimums.
struct Group { block: u32, index: u32, factors: vec4<f32> }

fn unpack(group: Group, quad: u32) -> vec4<f32> {
    let factors = select(group.factors.xz, group.factors.yw, quad >= 4u);
    return factors.x * (bytes_of(quants(group, quad) ^ 0x80808080u) - 128.0) - factors.y;
}

// In every byte of the row's `word`th word, the `count` bits from bit `first` on.
fn field(group: Group, word: u32, first: u32, count: u32) -> u32 {
    return (weights[group.block + 8u * word] >> first) & (0x01010101u * ((1u << count) - 1u));
}

// From the row's `word`th word on, each group has `count` bits. This group's come out lowest, with others above them.
fn own_bits(group: Group, word: u32, count: u32) -> u32 {
    let first = group.index * count;
    return weights[group.block + 8u * (word + first / 32u)] >> (first % 32u);
}

// The lowest four bits, one to a byte.
fn spread(bits: u32) -> u32 {
    return ((bits & 15u) * 0x00204081u) & 0x01010101u;
}

fn scaled(group: Group, factors: vec4<f32>) -> Group {
    return Group(group.block, group.index, group.factors * factors);
}
