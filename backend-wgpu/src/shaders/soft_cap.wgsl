struct Params { values: Rows, width: u32, cap: f32 }
var<immediate> params: Params;

@group(0) @binding(0) var<storage, read_write> values: array<f32>;
const ROUNDED_BINDING = 1u;

// From here on a float's tanh is 1. Some drivers work it out from exponentials, which would overflow further out.
const SATURATED = 10.0;

fn produce(row: u32, column: u32) -> f32 {
    let at = place_in(params.values, row, column);
    let value = params.cap * tanh(clamp(values[at] / params.cap, -SATURATED, SATURATED));
    values[at] = value;
    return value;
}
