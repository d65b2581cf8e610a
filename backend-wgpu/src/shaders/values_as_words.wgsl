@group(0) @binding(3) var<storage, read> values: array<u32>;

fn value_at(start: u32, dimension: u32) -> f32 {
    let word = values[start + dimension / VALUE_TYPE];
    if VALUE_TYPE == F16 {
        return unpack2x16float(word >> (dimension % 2u * 16u)).x;
    } else if VALUE_TYPE == Q8_0 {
        return unpack4x8snorm(word >> (dimension % 4u * 8u)).x * bitcast<f32>(values[start + VALUE_DIM / 4u + dimension / 32u]);
    }
    return bitcast<f32>(word);
}
