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
