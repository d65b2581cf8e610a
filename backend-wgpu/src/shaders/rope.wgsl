struct Rope {
    qkv_offset: u32, qkv_stride: u32,
    rotation_offset: u32, rotation_stride: u32, pairs: u32, halves: u32,
    position: u32, capacity_blocks: u32,
}

@group(0) @binding(0) var<storage, read> qkv: array<f32>;
@group(0) @binding(1) var<storage, read> rotation: array<f32>;

fn qkv_at(token: u32, column: u32) -> u32 {
    return params.rope.qkv_offset + token * params.rope.qkv_stride + column;
}

// Latent queries have all their ends first, and then all their starts. Only a start is rotated.
fn query_column(head: u32, dimension: u32) -> u32 {
    const START = DIM - LATENT;
    return select(HEADS * LATENT + head * START + dimension, head * LATENT + dimension - START, dimension >= START);
}

fn key_column(head: u32, dimension: u32) -> u32 {
    return (HEADS + head) * DIM + dimension;
}

fn value_column(head: u32, dimension: u32) -> u32 {
    return key_column(head, dimension) + select(KV_HEADS * DIM, DIM - LATENT, LATENT > 0u);
}

fn rotated(token: u32, column: u32, dimension: u32) -> f32 {
    let at = qkv_at(token, column);
    let pairs = params.rope.pairs;
    if dimension >= 2u * pairs { return qkv[at]; }
    let halves = params.rope.halves != 0u;
    let is_second = select(dimension % 2u == 1u, dimension >= pairs, halves);
    let gap = select(1u, pairs, halves);
    let cosine = params.rope.rotation_offset + token * params.rope.rotation_stride
        + select(dimension / 2u, dimension % pairs, halves);
    let partner = qkv[select(at + gap, at - gap, is_second)];
    return qkv[at] * rotation[cosine] + select(-partner, partner, is_second) * rotation[cosine + pairs];
}
