@group(0) @binding(3) var<storage, read> values: array<f16>;

fn value_at(start: u32, dimension: u32) -> f32 {
    return f32(values[2u * start + BEFORE_VALUE + dimension]);
}
