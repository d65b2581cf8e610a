@group(0) @binding(3) var<storage, read> values: array<u32>;

fn value_at(start: u32, dimension: u32) -> f32 {
    let stored = BEFORE_VALUE + dimension;
    let word = values[start + stored / VALUE_TYPE];
    let scales = start + VALUE_SCALES_AT;
    if VALUE_TYPE == F16 {
        return unpack2x16float(word >> (stored % 2u * 16u)).x;
    } else if VALUE_TYPE == Q8_0 {
        return unpack4x8snorm(word >> (stored % 4u * 8u)).x * bitcast<f32>(values[scales + stored / 32u]);
    } else if VALUE_TYPE == Q4_0 {
        let scale = unpack2x16float(values[scales + stored / 64u] >> (stored / 32u % 2u * 16u)).x;
        return (f32(extractBits(word, stored % 8u * 4u, 4u)) - 8.0) * scale;
    }
    return bitcast<f32>(word);
}
