// After the header, 32 words a row; two groups share eight of them.
struct Group { quants: u32, shift: u32, scales: vec2<f32> }

fn open_group(tile: u32, row: u32, group: u32) -> Group {
    let header = tile + group / 8u * 288u + row;
    return Group(header + 32u + group % 8u / 2u * 64u, group % 2u * 4u, scale_and_minimum(header, group % 8u));
}

fn unpack(group: Group, quad: u32) -> vec4<f32> {
    let quants = (weights[group.quants + 8u * quad] >> group.shift) & 0x0f0f0f0fu;
    return group.scales.x * bytes_of(quants) - group.scales.y;
}
