// A row has 32 words of nibbles, 16 of upper bit pairs and 4 of signed scales. The rows' 8 halves end the block.
struct Group { lows: u32, highs: u32, quarter: u32, scales: vec2<f32> }

fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let block = tile + group / 8u * 420u;
    let half = group % 8u / 4u;
    let scales = bytes_of(weights[block + 384u + group % 8u / 2u * 8u + row] ^ 0x80808080u) - 128.0;
    return Group(
        block + 128u * half + group % 2u * 64u + row,
        block + 256u + 64u * half + row,
        group % 4u,
        half_at(block + 416u, row) * select(scales.xy, scales.zw, group % 2u == 1u),
    );
}

fn unpack(group: Group, quad: u32) -> vec4<f32> {
    let low = weights[group.lows + 8u * quad] >> (group.quarter / 2u * 4u);
    let high = weights[group.highs + 8u * quad] >> (2u * group.quarter);
    let quants = bytes_of((low & 0x0f0f0f0fu) | ((high & 0x03030303u) << 4u));
    return select(group.scales.x, group.scales.y, quad >= 4u) * (quants - 32.0);
}
